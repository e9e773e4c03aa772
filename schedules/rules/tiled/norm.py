"""Stage `A.shared.squares`: the sums of squares of a folded norm, taken from the slots that hold A anyway.

    before:  dense[i, j] = epilogue(accumulator[i, j] * rsqrt(mean over k of A[i, k]^2 + epsilon))
    after:   for each k step:  while the tensor cores work, a few lanes add up each row of A's slot
             the lanes' sums -> a table in shared memory;  barrier;  each lane reads its own rows' sums
             accumulator *= rsqrt(sum / K + epsilon)

Reading the rows from L2 instead would double a decoding kernel's traffic there, and more with split-K. Blocks
that share a tile's k add up their squares just as they do their accumulators.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from tvm import tirx

from ... import ir
from ...aliases import Buffer, Index, IRExpr
from ...dtypes import BFLOAT16
from ...hardware import LINE, WARP
from ...lowering.layout import CHUNK
from ...lowering.writer import KernelWriter
from ...plan import Stage
from ...space import Expr, Term, ceil_div, maximum, minimum, where
from .fragments import FRAGMENT_ENTRIES, Fragments
from .rows import WORD

MOST_CHUNKS = 32  # that a thread reads in one step, which is unrolled

Table: TypeAlias = Callable[[IRExpr], IRExpr]  # an offset in bytes -> its address in shared memory


class SlotRows(Protocol):
    def row_address(self, w: KernelWriter, slot: IRExpr, row: IRExpr, byte: IRExpr) -> IRExpr:
        """Within one row of a slot. A swizzle only reorders a row, so a sum need not undo it."""


class FoldedNorm:
    def __init__(
        self, stage: Stage, layout: Fragments, tile_k: Expr, threads: Expr, tables: Term = 1
    ) -> None:
        """So many `threads` work on a tile, and so many groups of them need `tables` at once."""
        self._layout, self._threads, self._problem = layout, threads, stage.task.problem
        self._lanes = lanes = stage.knob("lanes", (8, 16, 32, 4), "lanes that share the squares of one row")
        row_bytes = tile_k * layout.product.a.dtype.size
        stage.require(lanes * CHUNK <= row_bytes, "every lane has 16 bytes of its row")
        stage.require(lanes * CHUNK >= minimum(row_bytes, LINE), "the reads have no bank conflicts")

        tile_rows = where(layout.swap, layout.y_rows, layout.x_rows)
        self._rows = stage.derive("rows", minimum(tile_rows, layout.product.shape[0]))
        self._sweeps = stage.derive("sweeps", ceil_div(self._rows * lanes, threads))
        self._per_row = ceil_div(row_bytes, lanes * CHUNK)
        self.chunks = stage.derive("chunks", self._sweeps * self._per_row)  # for a thread, in one step
        stage.require(self.chunks <= MOST_CHUNKS, "a step's squares fit in the instruction cache")

        # A lane has two rows and two columns of each fragment. Its sums travel as whole fragments do.
        self._own = 2 * where(layout.swap, layout.across, layout.m_tiles)
        self.fragments = stage.derive("fragments", ceil_div(self._own, FRAGMENT_ENTRIES))
        self.registers = stage.derive("registers", maximum(self._sweeps + CHUNK // WORD, self._own))
        self.table_bytes = ceil_div(tile_rows * WORD, WARP * CHUNK) * (WARP * CHUNK)  # as a warp copies it
        self._tables = stage.shared_buffer(stage.derive("bytes", self.table_bytes * tables), CHUNK)

    def table(self, w: KernelWriter, offset: Index) -> IRExpr:
        return w.shared(self._tables, self._group(w) * w.at[self.table_bytes], offset)

    def begin(self, w: KernelWriter) -> Buffer:
        """A thread's share of the squares of some rows."""
        w.clear(shares := w.registers("square_shares", w.at[self._sweeps], "float32"))
        return shares

    def add(self, w: KernelWriter, shares: Buffer, source: SlotRows, slot: IRExpr) -> None:
        """Spare threads take the last row again, as a branch would keep wgmma from staying in flight."""
        lanes, is_bfloat = w.at[self._lanes], self._problem.in_dtype == BFLOAT16
        with (
            w.unrolled("sweep", w.at[self._sweeps]) as sweep,
            w.unrolled("chunk", w.at[self._per_row]) as chunk,
        ):
            row = tirx.min(self._row(w, sweep), w.at[self._rows] - 1)
            address = source.row_address(w, slot, row, (chunk * lanes + w.lane % lanes) * CHUNK)
            w.call(f"add_squares<{is_bfloat:d}>", shares.ptr_to([sweep]), address)

    def publish(self, w: KernelWriter, shares: Buffer) -> None:
        """Fill the table. A barrier of the tile's threads must come before anything reads it."""
        lanes = w.at[self._lanes]
        with w.unrolled("sweep", w.at[self._sweeps]) as sweep:
            row = w.let("row", self._row(w, sweep))
            writes = tirx.all(w.lane % lanes < 1, row < w.at[self._rows])
            w.call(f"store_row_sum<{lanes}>", self.table(w, row * WORD), shares.ptr_to([sweep]), writes)

    def own_squares(self, w: KernelWriter, warp: IRExpr) -> Buffer:
        """From the table, those of the rows of this lane's accumulator."""
        across, swap = w.at[self._layout.across], w.at[self._layout.swap]
        w.clear(squares := w.registers("squares", w.at[self.fragments] * FRAGMENT_ENTRIES, "float32"))
        with w.unrolled("number", w.at[self._own]) as number:
            fragment, entry = (number // 2, number % 2) if swap else (number // 2 * across, number % 2 * 2)
            w.assign(squares, number, _load(self.table(w, self._offset(w, warp, fragment, entry))))
        return squares

    def scale_all(self, w: KernelWriter, accumulator: Buffer, squares: Buffer) -> None:
        across, swap = w.at[self._layout.across], w.at[self._layout.swap]
        with w.unrolled("number", w.at[self._own]) as number:
            w.assign(squares, number, self._scale(squares[number]))
        with w.unrolled("entry", int(accumulator.shape[0])) as entry:
            fragment = entry // FRAGMENT_ENTRIES % w.at[self._layout.fragments]
            own = fragment % across * 2 + entry % 2 if swap else fragment // across * 2 + entry // 2 % 2
            w.assign(accumulator, entry, accumulator[entry] * squares[own])

    def scale_fragment(
        self, w: KernelWriter, total: Buffer, warp: IRExpr, fragment: IRExpr, tables: Sequence[Table]
    ) -> None:
        """`total` has one fragment of each term. Each of the `tables` has the squares of a slice of k."""
        step = 1 if w.at[self._layout.swap] else 2  # from one of a lane's two rows to the other
        scales = w.registers("row_scales", 2, "float32")
        with w.unrolled("number", 2) as number:
            offset = self._offset(w, warp, fragment, number * step)
            first, *others = (_load(table(offset)) for table in tables)
            w.assign(scales, number, self._scale(sum(others, first)))
        with w.unrolled("entry", int(total.shape[0])) as entry:
            w.assign(total, entry, total[entry] * scales[entry // step % 2])

    def _group(self, w: KernelWriter) -> Index:
        """Which of the tables this thread uses."""
        return 0

    def _row(self, w: KernelWriter, sweep: IRExpr) -> IRExpr:
        threads = w.at[self._threads]
        return (sweep * threads + w.thread % threads) // w.at[self._lanes]

    def _offset(self, w: KernelWriter, warp: IRExpr, fragment: Index, entry: Index) -> IRExpr:
        """In a table, of an entry's row. What lies past the output's rows is dropped, whatever it holds."""
        return self._layout.within_tile(w, warp, fragment, entry)[0] * WORD

    def _scale(self, squares: IRExpr) -> IRExpr:
        return tirx.rsqrt(squares * (1 / self._layout.product.depth) + self._problem.epsilon)


def _load(address: IRExpr) -> IRExpr:
    return ir.helper("load_row_sum", address, returns="float32")
