"""Stage `dense.*.accumulator.shared`: each warp stores its accumulator fragments to shared memory.

A fragment's layout is opaque, so the result passes through shared memory to be reordered. It reuses the
memory of the operands, unless a persistent block is already filling that for its next tile.

    before:  sums[i, j] += ...
    after:   accumulator[i, j] += ...;  for each fragment: staged[i, j] = accumulator[i, j]
"""

from dataclasses import dataclass

from ...aliases import BlockRV, LoopRV
from ...ir import SHARED
from ...plan import Stage
from ...shared_memory import Arena
from ...space import Expr, Term, pick, where
from ..common import AXES
from .accumulator import Accumulator
from .loop_nest import LoopNest
from .output import BY_BLOCK, BY_FRAGMENT_ROW, BlockTiling
from .pipeline import STAGE_RESULT
from .tile_layout import TILE_ALIGNMENT, TileLayout

WARPS = (1, 2, 3, 4, 8)
LAST = -9  # a priority below those of the operands' tiles


class WarpTiling:
    """Each warp computes a rectangle of its block's tile."""

    def __init__(self, stage: Stage) -> None:
        self.counts: list[Expr] = [
            stage.knob(f"warps_{x}", WARPS, f"a block's warps along {x}") for x in AXES
        ]
        self.count = stage.derive("warps", self.counts[0] * self.counts[1])


@dataclass(frozen=True)
class StagedResult:
    copy: BlockRV  # from shared to global memory
    row_loop: LoopRV  # over a warp's rows of fragments
    column_loop: LoopRV
    fragment: LoopRV


class Staging:
    def __init__(
        self,
        stage: Stage,
        accumulator: Accumulator,
        blocks: BlockTiling,
        warps: WarpTiling,
        position: Expr,
        persistent: Term,
    ) -> None:
        self._accumulator, self._position, self._persistent = accumulator, position, persistent
        for axis, name in enumerate(AXES):
            covers = accumulator.warp_tile(axis) * warps.counts[axis] == blocks.tile[axis]
            stage.require(covers, f"the warps' tiles make up the block's along {name}")
        offset = stage.knob("offset", (0, 4, 8, 16), "elements added to each row")
        self._pitch = stage.derive("pitch", blocks.tile[1] + offset)
        rows = where(position == BY_FRAGMENT_ROW, warps.counts[0] * accumulator.shape[0], blocks.tile[0])
        itemsize = accumulator.instruction.accumulator.size
        size = stage.derive("bytes", rows * self._pitch * itemsize)
        own = size * (persistent > 0) if isinstance(persistent, Expr) else 0
        self._overlay = stage.shared_buffer(size, TILE_ALIGNMENT, Arena.AFTER_MAINLOOP)
        self._own = stage.shared_buffer(own, TILE_ALIGNMENT, priority=LAST)
        self.pitch_bytes = self._pitch * itemsize
        self.row_elements = pick(
            position, [blocks.tile[1], accumulator.warp_tile(1)]
        )  # that are stored together

    def place(self, nest: LoopNest) -> StagedResult:
        sch = nest.sch
        copy = sch.cache_write(nest.product, 0, SHARED)
        store = sch.cache_write(nest.product, 0, nest.intrinsics.scope("accumulator"))
        sch.reverse_compute_at(store, nest.warp, preserve_unit_loops=True)
        return StagedResult(
            copy, *nest.copy_by_fragments(store, *(nest.at[x] for x in self._accumulator.shape))
        )

    def tensorize(self, nest: LoopNest, result: StagedResult) -> dict[str, TileLayout]:
        """Returns the layout of its buffer, by TVM's name for that."""
        at, sch, by_rows = nest.at, nest.sch, nest.at[self._position] == BY_FRAGMENT_ROW
        # tensorize discards an inner block's annotations, so wrap first and annotate the wrapper.
        store = sch.blockize(result.fragment)
        name = sch.get(store).writes[0].source.name
        sch.storage_align(store, 0, axis=-2, factor=at[self._pitch], offset=0)
        sch.tensorize(store, nest.intrinsics.named("store"))
        barrier = "syncthreads" if at[self._position] == BY_BLOCK else "syncwarp"
        sch.annotate(result.column_loop if by_rows else result.row_loop, STAGE_RESULT, barrier)
        live_rows = (at[self._accumulator.shape[0]], at[self._accumulator.warp_tile(0)]) if by_rows else None
        buffer = self._own if at[self._persistent] else self._overlay
        return {name: TileLayout(buffer, live_rows=live_rows)}
