"""The ring of shared-memory stages between producer and consumers, and its barriers."""

from dataclasses import dataclass

from ...lowering.ir import IRExpr, helper
from ...lowering.writer import KernelWriter, SharedArray
from ...plan import Bound, Plan, Step
from ...space import Expr
from .grid import Grid
from .tiling import Cluster, Tiling

BARRIER = 8  # bytes
DEPTHS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16)  # a stage is released one step late, so two at least


@dataclass(frozen=True)
class Barriers:
    """A block's k steps are numbered from 0 across all its tiles; step n uses slot n % stages."""

    w: KernelWriter
    stages: int
    full: SharedArray
    empty: SharedArray
    sharing: int  # blocks that write into each other's slots
    first_sharer: IRExpr

    def _locate(self, step: IRExpr) -> tuple[IRExpr, IRExpr]:
        slot, lap = (helper(f"ring_{x}<{self.stages}>", step, returns="int32") for x in ("slot", "lap"))
        return self.w.let("slot", slot), lap

    def wait_until_empty(self, step: IRExpr) -> IRExpr:
        slot, lap = self._locate(step)
        with self.w.when(step >= self.stages):  # on the first lap, all are
            self.w.call("wait_barrier", self.empty.at(slot), lap ^ 1)
        return slot

    def wait_until_full(self, step: IRExpr) -> IRExpr:
        slot, lap = self._locate(step)
        self.w.call("wait_barrier", self.full.at(slot), lap)
        return slot

    def release(self, step: IRExpr) -> None:
        """Tell every producer that writes to this step's slot that this warp is done with it."""
        w, (slot, _) = self.w, self._locate(step)
        with w.when(w.lane < self.sharing):
            if self.sharing > 1:
                w.call("arrive_at_peer", self.empty.at(slot), self.first_sharer + w.lane)
            else:
                w.call("arrive", self.empty.at(slot))


@dataclass(frozen=True)
class Ring:
    stages: Expr
    bytes: Expr
    barriers: Step[Barriers]


def stage_ring(plan: Plan, tiling: Tiling, cluster: Cluster, grid: Grid) -> Ring:
    stage = plan.stage(plan.accumulator_name)
    stages = stage.knob("stages", DEPTHS, "operand tiles in flight")
    useful = grid.persistent | (stages == 2) | (stages <= grid.k_steps)
    stage.require(useful, "a pipeline is no deeper than its loop is long")

    @Step
    def barriers(at: Bound) -> Barriers:
        w, sharing = at[grid.writer], at[cluster.sharing]
        full, empty = w.shared(at[stages], BARRIER), w.shared(at[stages], BARRIER)
        with w.when(w.lane < at[stages]):
            w.call("init_barrier", full.at(w.lane), 1)
            w.call("init_barrier", empty.at(w.lane), at[tiling.tile_warps] * sharing)
        return Barriers(w, at[stages], full, empty, sharing, at[grid.walk].coordinate(2) * sharing)

    return Ring(stages, 2 * BARRIER * stages, barriers)
