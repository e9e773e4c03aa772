"""The schedule that the rules work on, and the two loop shapes in which they copy tiles."""

from dataclasses import dataclass

from tvm.s_tir import Schedule

from ...aliases import BlockRV, LoopRV
from ...hardware import WARP
from ...space import Binding
from .intrinsics import Intrinsics

UNROLL = "heron.unroll"  # "pragma_unroll", held back because TVM would wrap the loop in it


@dataclass(frozen=True)
class LoopNest:
    """One point's schedule, once the product has been tiled: grid, warp, k0, k1, k2, fragment."""

    at: Binding
    sch: Schedule
    intrinsics: Intrinsics
    product: BlockRV
    grid: LoopRV
    warp: LoopRV
    k_levels: tuple[LoopRV, LoopRV, LoopRV]
    fragment: LoopRV

    def copy_by_fragments(self, block: BlockRV, rows: int, columns: int) -> tuple[LoopRV, LoopRV, LoopRV]:
        """Cut a tile into fragments. Returns the two loops over them, then the top loop of one."""
        sch = self.sch
        y, x = sch.get_loops(block)[-2:]
        y0, y1 = sch.split(y, [None, rows])
        x0, x1 = sch.split(x, [None, columns])
        sch.reorder(y0, x0, y1, x1)
        sch.unroll(y0)
        sch.unroll(x0)
        return y0, x0, y1

    def copy_by_threads(
        self, block: BlockRV, warps: int | None, vector: int, unroll: int, computed: bool = False
    ) -> LoopRV:
        """Deal a tile out to a block's `warps`, or within one warp. Returns the loop over sweeps."""
        sch = self.sch
        rows, columns = sch.get_loops(block)[-2:]
        # Split before fusing, or TVM cannot see that a vector stays within a row of any width.
        vectors, elements = sch.split(columns, [None, vector])
        sweeps, *warp, lane = sch.split(
            sch.fuse(rows, vectors), [None, warps, WARP] if warps else [None, WARP]
        )
        for loop in warp:
            sch.bind(loop, "threadIdx.y")
        sch.bind(lane, "threadIdx.x")
        (sch.unroll if computed else sch.vectorize)(elements)  # computed elements may come from anywhere
        sch.annotate(sweeps, UNROLL, unroll)
        return sweeps
