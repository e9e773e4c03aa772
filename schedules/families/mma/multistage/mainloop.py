"""The loop over k, and the stages that take an operand from its slot to fragments in registers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ....aliases import Buffer, Index, IRExpr
from ....dtypes import TFLOAT32
from ....hardware import MAX_REGISTERS, REGISTER_FILE
from ....lowering.layout import CHUNK
from ....lowering.writer import KernelWriter
from ....ops.scaling import BLOCK
from ....plan import Stage
from ....rules.tiled.block_scales import BlockScales, Scale
from ....rules.tiled.dequantize import FRAGMENT_REGISTERS, Dequantizer, PackedTiles
from ....rules.tiled.fragments import FRAGMENT_ENTRIES
from ....rules.tiled.norm import FoldedNorm
from ....rules.tiled.rows import OutputTile
from ....space import Term, minimum, where
from .loads import PackedCopy, TileCopy
from .warps import Pipeline, Warps

Y_REGISTERS = 2  # of a fragment
ADDRESS_REGISTERS = 40
MOST_INSTRUCTIONS = 1024  # mma.sync in one step, which is unrolled

# k, within the part -> registers that hold the warp's fragments of the operand for one instruction's k
FragmentsAt: TypeAlias = Callable[[Index], Buffer]


@contextlib.contextmanager
def pipelined_steps(
    w: KernelWriter, stages: int, steps: Index, start_copies: Callable[[Index, Index], None]
) -> Iterator[tuple[IRExpr, IRExpr]]:
    """A loop over steps and their slots, each of which `start_copies(step, slot)` has filled by then."""

    def fill(step: Index) -> None:
        with w.when(step < steps):
            start_copies(step, w.let("next_slot", step % stages))
        w.call("cp_async_commit")

    with w.loop("early", stages - 1) as early:
        fill(early)
    with w.loop("step", steps) as step:
        w.call(f"cp_async_wait<{stages - 2}>")
        w.call("syncthreads")  # which also says that every warp has done with the last step's slot
        fill(step + stages - 1)
        yield step, w.let("slot", step % stages)


class FragmentSource(Protocol):
    def open(self, w: KernelWriter, slot: IRExpr, first: Index) -> FragmentsAt:
        """Begin the part of a slot that starts at k = `first`."""


@dataclass(frozen=True)
class LoadedFragments:
    """By ldmatrix. Lanes 8q to 8q + 7 name the rows of quadrant q. X's run down first, and Y's along k."""

    copy: TileCopy
    warps: Warps

    def open(self, w: KernelWriter, slot: IRExpr, first: Index) -> FragmentsAt:
        return lambda k: self._load(w, slot, first + k)

    def _load(self, w: KernelWriter, slot: IRExpr, k: Index) -> Buffer:
        x, across = self.copy.operand, w.at[self.warps.across]
        side, vector = x.axis ^ w.at[self.warps.swap], CHUNK // x.dtype.size
        count = -(-across // 2) if side else w.at[self.warps.m_tiles]
        fragments = w.registers(f"{x.name}_fragments", count * FRAGMENT_REGISTERS, "int32")
        is_lone = side and across == 1
        halves = w.lane // 8 % 2, 0 if is_lone else w.lane // 16
        with w.unrolled("square", count) as square:
            position = self.warps.corner(w, w.warp, square * (2 if side else across))[side] + halves[side] * 8
            row, column = x.stored(position, k + halves[1 - side] * vector)
            source = self.copy.address(w, slot, row + w.lane % 8, column // vector)
            target = fragments.ptr_to([square * FRAGMENT_REGISTERS])
            if is_lone:
                w.call(f"ldmatrix_x2<{x.transposed:d}>", target, source)
            else:
                w.call(f"ldmatrix<{x.transposed:d}>", target, source, 0)
            if x.dtype == TFLOAT32:
                w.call("round_to_tf32", target)
        return fragments


@dataclass(frozen=True)
class ConvertedFragments:
    tiles: PackedTiles
    dequantizer: Dequantizer
    warps: Warps

    def open(self, w: KernelWriter, slot: IRExpr, first: Index) -> FragmentsAt:
        self.dequantizer.load(w, loaded := self.dequantizer.allocate(w, self.tiles), w.warp, slot, first)

        def converted(k: Index) -> Buffer:
            count = w.at[self.warps.m_tiles]
            fragments = w.registers(
                f"{self.tiles.operand.name}_fragments", count * FRAGMENT_REGISTERS, "int32"
            )
            with w.unrolled("m_tile", count) as m_tile:
                self.dequantizer.convert(
                    w, loaded, fragments.ptr_to([m_tile * FRAGMENT_REGISTERS]), m_tile, k
                )
            return fragments

        return converted


class Mainloop:
    """A slot is taken in parts: as much k as one load of packed weights, or one block of scales, covers."""

    def __init__(
        self,
        stage: Stage,
        warps: Warps,
        pipeline: Pipeline,
        copies: Sequence[TileCopy | PackedCopy],
        sources: Sequence[FragmentSource],
        dequantizer: Dequantizer | None,
        scales: BlockScales | None,
        norm: FoldedNorm | None,
    ) -> None:
        self._warps, self._pipeline, self._copies, self._sources = warps, pipeline, copies, sources
        self._scales, self._norm, terms = scales, norm, warps.product.terms
        share = pipeline.tile_k // warps.along_k
        self._part: Term = dequantizer.depth if dequantizer else minimum(share, BLOCK) if scales else share
        least = dequantizer.depth if dequantizer else pipeline.instruction.k
        stage.require(share >= least, "every warp has a whole part of each slot")

        x, y = warps.m_tiles * FRAGMENT_REGISTERS, warps.across * Y_REGISTERS
        operands = where(warps.swap, x * terms + y, x + y * terms) + sum(
            part.registers for part in (dequantizer, scales, norm) if part
        )
        self.registers = stage.derive(
            "registers", warps.fragments * (terms * FRAGMENT_ENTRIES) + operands + ADDRESS_REGISTERS
        )
        limit = minimum(MAX_REGISTERS, REGISTER_FILE // warps.threads)
        stage.require(self.registers <= limit, "the accumulators fit in registers")
        unrolled = warps.fragments * terms * (share // pipeline.instruction.k)
        stage.require(unrolled <= MOST_INSTRUCTIONS, "a step's code fits in the instruction cache")

    def emit(self, w: KernelWriter, tile: OutputTile, first_step: IRExpr, steps: int) -> list[Buffer]:
        """Returns the accumulator, and with a folded norm the squares of its rows."""
        norm, a = self._norm, self._copies[0]
        assert isinstance(a, TileCopy), "only weights are quantised"

        def start_copies(step: Index, slot: Index) -> None:
            for copy in self._copies:
                copy.start(w, tile, first_step + step, slot)

        w.clear(accumulator := self._warps.new_accumulator(w))
        first = first_step * w.at[self._pipeline.tile_k] + self._part_start(w, 0)
        scales = self._scales.open(w, tile, w.warp, first // BLOCK) if self._scales else None
        shares = norm.begin(w) if norm else None
        with pipelined_steps(w, w.at[self._pipeline.stages], steps, start_copies) as (step, slot):
            self._step(w, accumulator, first_step + step, slot, scales)
            if norm:
                norm.add(w, shares, a, slot)
        if not norm:
            return [accumulator]
        norm.publish(w, shares)
        w.call("syncthreads")
        return [accumulator, norm.own_squares(w, w.warp)]

    def _step(
        self,
        w: KernelWriter,
        accumulator: Buffer,
        step: IRExpr,
        slot: IRExpr,
        next_scales: Callable[[IRExpr], Scale] | None,
    ) -> None:
        tile_k, depth, instruction = w.at[self._pipeline.tile_k], w.at[self._part], self._pipeline.instruction
        with w.unrolled("part", tile_k // (depth * w.at[self._warps.along_k])) as part:
            scale = (
                next_scales((step * tile_k + self._part_start(w, part + 1)) // BLOCK) if next_scales else None
            )
            opened = [x.open(w, slot, self._part_start(w, part)) for x in self._sources]
            with w.unrolled("k", depth // instruction.k) as k:
                a, *weights = [fragments_at(k * instruction.k) for fragments_at in opened]
                for term, b in enumerate(weights):
                    self._multiply(w, accumulator, term, *self._warps.as_xy(w.at, (a, b)), scale=scale)

    def _part_start(self, w: KernelWriter, part: Index) -> Index:
        """The warps along k take a slot's parts in turn."""
        slices = w.at[self._warps.along_k]
        own = w.warp // w.at[self._warps.per_slice] if slices > 1 else 0
        return (part * slices + own) * w.at[self._part]

    def _multiply(
        self, w: KernelWriter, accumulator: Buffer, term: int, x: Buffer, y: Buffer, *, scale: Scale | None
    ) -> None:
        fragments, across = w.at[self._warps.fragments], w.at[self._warps.across]
        with w.unrolled("fragment", fragments) as fragment:
            first = (term * fragments + fragment) * FRAGMENT_ENTRIES
            operands = (
                x.ptr_to([fragment // across * FRAGMENT_REGISTERS]),
                y.ptr_to([fragment % across * Y_REGISTERS]),
            )
            if not scale:
                name = "mma_sync" if self._pipeline.instruction.full_precision else "mma_sync_promoted"
                w.call(name, accumulator.ptr_to([first]), *operands)
                return
            w.clear(unpromoted := w.registers("sums", FRAGMENT_ENTRIES, "float32"))
            w.call("mma_sync", unpromoted.ptr_to([0]), *operands)
            with w.unrolled("entry", FRAGMENT_ENTRIES) as entry:
                number = first + entry
                w.assign(accumulator, number, accumulator[number] + unpromoted[entry] * scale(number))
