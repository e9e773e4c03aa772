"""Stages `A.shared` and `B.shared`: every thread copies 16 bytes at a time into the pipeline's slots.

    before:  X[x, k], read from global memory
    after:   slot[row][k], swizzled for ldmatrix

Past the end of k, a slot gets zeros. Past the end of the columns it gets the last one again, which needs
no mask, as those results are dropped. Most of a tile's rows may be missing, so they are not fetched at all.
"""

from collections.abc import Callable
from typing import TypeAlias

from tvm import tirx

from ....aliases import Condition, Index, IRExpr
from ....dag import Contraction, Operand
from ....dag.packing import packed
from ....geometry import Load
from ....hardware import LINE
from ....instructions import Instruction
from ....ir import flat_pointer
from ....lowering.layout import CHUNK, swizzled
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....rules.tiled.dequantize import PackedPart, PackedTiles
from ....rules.tiled.rows import OutputTile
from ....space import Expr, Term
from .warps import Warps

# (row, chunk) -> the address in shared memory, that in global memory, and whether there is anything there
Chunk: TypeAlias = Callable[[IRExpr, IRExpr], tuple[IRExpr, IRExpr, Condition]]


def readable_by_cp_async(product: Contraction, instruction: Instruction) -> Contraction:
    """Each operand where it lies, if it has aligned rows that ldmatrix can take, and else a packed copy."""
    chunk = CHUNK // instruction.operand.size

    def readable(x: Operand) -> Operand:
        is_plain = x.in_memory and not x.in_memory.limits and x.contiguous % chunk == 0
        is_usable = is_plain and (instruction.transposes or not x.transposed)
        return x if is_usable or (x.axis and product.quantization) else packed(x, chunk)

    return product.map_operands(readable)


def copy_chunks(w: KernelWriter, threads: int, rows: int, chunks: int, chunk_at: Chunk) -> None:
    with w.unrolled("sweep", -(-rows * chunks // threads)) as sweep:
        item = sweep * threads + w.thread
        with w.when(rows * chunks % threads == 0 or item < rows * chunks):
            target, source, inside = chunk_at(item // chunks, item % chunks)
            w.call(f"cp_async<{CHUNK}, 1>", target, 0, source, 0, inside)


class TileCopy:
    def __init__(
        self, stage: Stage, x: Operand, warps: Warps, positions: Expr, tile_k: Expr, slots: Expr
    ) -> None:
        self.operand, self._threads, self._tile_k = x, warps.threads, tile_k
        self._rows, columns = x.stored(positions, tile_k)
        self._row_bytes = columns * x.dtype.size
        if x.transposed:
            can_swizzle = (LINE % self._row_bytes == 0) | (self._row_bytes % LINE == 0)
            stage.require(can_swizzle, "a transposed tile's rows fit the swizzle")
        elements = stage.derive("elements", self._rows * columns)
        self._slot_bytes = elements * x.dtype.size
        self._buffer = stage.shared_buffer(stage.derive("bytes", self._slot_bytes * slots), LINE)
        self.geometry: Load[Term] = Load(
            elements, self._row_bytes, self._row_bytes, CHUNK // x.dtype.size, swizzled=1, bypass_l1=1
        )

    def address(self, w: KernelWriter, slot: Index, row: Index, chunk: Index) -> IRExpr:
        row_bytes = w.at[self._row_bytes]
        within = row * row_bytes + swizzled(row, chunk, row_bytes) * CHUNK
        return w.shared(self._buffer, slot * w.at[self._slot_bytes], within)

    def row_address(self, w: KernelWriter, slot: IRExpr, row: IRExpr, byte: IRExpr) -> IRExpr:
        return w.shared(self._buffer, slot * w.at[self._slot_bytes], row * w.at[self._row_bytes] + byte)

    def start(self, w: KernelWriter, tile: OutputTile, step: Index, slot: Index) -> None:
        x, vector = self.operand, CHUNK // self.operand.dtype.size
        access = x.in_memory
        assert access, "`readable_by_cp_async` has seen to it"
        tensor = w.workspace(access.name, access.shape, x.dtype.storage)  # a packed copy, or else an input
        last = (x.position.extent if x.axis else tile.row_end) - (vector if x.transposed else 1)

        def chunk_at(row: IRExpr, chunk: IRExpr) -> tuple[IRExpr, IRExpr, Condition]:
            position, k = x.stored(row, chunk * vector)
            position, k = tile.origin[x.axis] + position, step * w.at[self._tile_k] + k
            inside = k < x.k.extent if x.axis else tirx.all(k < x.k.extent, position <= last)
            position = tirx.min(position, last)
            folds = (x.batch, tile.batch), (x.position, position), (x.k, k)
            offset = sum(fold.offset(access.offset, index) for fold, index in folds) + access.offset.constant
            return self.address(w, slot, row, chunk), flat_pointer(tensor, offset), inside

        copy_chunks(w, w.at[self._threads], w.at[self._rows], w.at[self._row_bytes] // CHUNK, chunk_at)


class PackedCopy:
    """Of quantised weights, whose words and scales already lie in the order in which lanes read them."""

    def __init__(
        self, stage: Stage, x: Operand, warps: Warps, positions: Expr, tile_k: Expr, slots: Expr
    ) -> None:
        self.tiles = PackedTiles(stage, x, warps, positions, tile_k, slots)
        self._threads, self._tile_k = warps.threads, tile_k
        self.geometry = self.tiles.geometry()

    def start(self, w: KernelWriter, tile: OutputTile, step: Index, slot: Index) -> None:
        for part in self.tiles.parts:
            self._start(w, part, tile, step, slot)

    def _start(self, w: KernelWriter, part: PackedPart, tile: OutputTile, step: Index, slot: Index) -> None:
        (strips, runs, _), per_run = part.shape, part.run_bytes // CHUNK

        def chunk_at(row: IRExpr, chunk: IRExpr) -> tuple[IRExpr, IRExpr, Condition]:
            strip = tirx.min(self.tiles.strip_at(tile) + row, strips - 1)
            run = part.run_at(step * w.at[self._tile_k]) + chunk // per_run
            source = w.tensors[part.tensor].ptr_to([strip, run, chunk % per_run * (CHUNK // part.dtype.size)])
            return self.tiles.address(w, part, slot, row, 0, chunk * CHUNK), source, run < runs

        copy_chunks(w, w.at[self._threads], w.at[self.tiles.strips], w.at[part.runs] * per_run, chunk_at)
