"""Quantised weights: TMA brings them in packed, and the consumers convert them as wgmma's X, in registers.

before:  wgmma(accumulator, descriptor of B's slot, descriptor of A's slot)
after:   for each part of the slot:  fragments = dequantize(words);  wgmma(accumulator, fragments, A's)
"""

from collections.abc import Sequence

from tvm import tirx

from ...aliases import Buffer, Index, IRExpr
from ...dag import Operand
from ...dag.axes import row_major
from ...kernel import TensorMap
from ...ops.quantization import FRAGMENT_K
from ...plan import Stage
from ...rules.tiled.dequantize import FRAGMENT_REGISTERS, Dequantizer, PackedPart, PackedTiles
from .consumers import Consumers
from .mainloop import InPlaceUpdate
from .parts import ClusterWriter, Issue, KStep, Release, Step, WorkTile
from .pipeline import Pipeline
from .scheduler import Grid
from .wgmma import WGMMA_M

BOX_ALIGNMENT = 128  # bytes, in shared memory


class PackedLoad:
    """An OperandLoad. One box takes a step's words of all the tile's strips, and another their scales."""

    can_prefetch = True

    def __init__(
        self, stage: Stage, x: Operand, consumers: Consumers, grid: Grid, pipeline: Pipeline
    ) -> None:
        self._tile_k = consumers.tile_k
        self.tiles = tiles = PackedTiles(
            stage, x, consumers, grid.tile[1], self._tile_k, pipeline.stages, BOX_ALIGNMENT
        )
        stage.require(grid.tile[1] % WGMMA_M == 0, "every warp has a strip of weights to convert")
        if x.term == 0:
            stage.require(grid.cluster[0] == 1, "packed weights are not multicast")
        self._evict_first = stage.knob(
            "evict_first", (0, 1), "hint to L2 that the tile will not be read again"
        )
        self.geometry = tiles.geometry(self._evict_first)

    def tensor_maps(self, w: ClusterWriter, depth: int) -> list[IRExpr]:
        return [self._tensor_map(w, part) for part in self.tiles.parts]

    def transaction_bytes(self, w: ClusterWriter, depth: int) -> Index:
        return w.at[self.tiles.slot_bytes]

    def load(self, w: ClusterWriter, step: KStep, slot: IRExpr, mbarrier: IRExpr, alone: bool) -> None:
        # A line of scales serves several steps, so it must not be hinted away.
        for part, evict_first in zip(self.tiles.parts, (w.at[self._evict_first], 0), strict=True):
            target, box = self.tiles.address(w, part, slot, 0, 0, 0), self._box(w, part, step)
            w.call(f"tma_load<0, {evict_first}, 3>", target, self._tensor_map(w, part), mbarrier, 0, *box)

    def prefetch(self, w: ClusterWriter, step: KStep) -> None:
        for part in self.tiles.parts:
            w.call("tma_prefetch", self._tensor_map(w, part), *self._box(w, part, step))

    def _tensor_map(self, w: ClusterWriter, part: PackedPart) -> IRExpr:
        box, strides = (w.at[self.tiles.strips], w.at[part.runs], part.shape[-1]), row_major(part.shape)
        spec = TensorMap(part.tensor, part.dtype, part.shape[::-1], tuple(strides[::-1]), box)
        return w.tensor_map(part.tensor, spec)

    def _box(self, w: ClusterWriter, part: PackedPart, step: KStep) -> list[Index]:
        return [0, part.run_at(step.in_tile * w.at[self._tile_k]), self.tiles.strip_at(step.work)]


class ConvertingUpdate(InPlaceUpdate):
    """Stage `B.shared.wgmma.matrix_a`: a slot is converted a part at a time.

    One part's wgmmas read their registers while the next part is converted, so there are two sets of them.
    """

    def __init__(
        self, stage: Stage, consumers: Consumers, dequantizer: Dequantizer, weights: Sequence[PackedTiles]
    ) -> None:
        super().__init__(consumers)
        self._dequantizer, self._weights = dequantizer, weights
        stage.require(
            consumers.tile_k % (2 * dequantizer.depth) == 0, "a slot takes both sets of registers in turn"
        )

    def begin(self, w: ClusterWriter, work: WorkTile, release: Release) -> tuple[Buffer, Step]:
        c, dequantizer = self.consumers, self._dequantizer
        depth, warp = w.at[dequantizer.depth], w.warp % w.at[c.tile_warps]
        parts, per_part = w.at[c.tile_k] // depth, w.at[dequantizer.converted]
        accumulator = c.new_accumulator(w)
        loaded = [dequantizer.allocate(w, x) for x in self._weights]
        fragments = w.registers("fragments", 2 * per_part, "int32")

        def fragment(term: int, m_tile: Index, k: Index) -> IRExpr:
            number = (k % (2 * depth) // FRAGMENT_K * c.product.terms + term) * w.at[c.m_tiles] + m_tile
            return fragments.ptr_to([number * FRAGMENT_REGISTERS])

        def update(step: KStep, slot: IRExpr, issue: Issue) -> None:
            for x in loaded:
                dequantizer.load(w, x, warp, slot, 0)
            with w.unrolled("part", parts) as part:
                with (
                    w.unrolled("k", depth // FRAGMENT_K) as number,
                    w.unrolled("m_tile", w.at[c.m_tiles]) as m_tile,
                ):
                    k = number * FRAGMENT_K
                    for term, x in enumerate(loaded):
                        dequantizer.convert(w, x, fragment(term, m_tile, part * depth + k), m_tile, k)
                w.call(f"fence_operands<{per_part}>", fragment(0, 0, part * depth))
                with w.when(part + 1 < parts):
                    for x in loaded:
                        dequantizer.load(w, x, warp, slot, (part + 1) * depth)
                self._multiply(w, accumulator, step.number, part * depth, depth, issue, fragment)
                self._wait(w, ends_peeled_step=step.is_peeled and part + 1 >= parts)
                with w.when(tirx.all(part < 1, step.number > 0)):
                    release(step.in_block - 1)

        return accumulator, update
