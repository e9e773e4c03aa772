"""The pipeline between the producer and the consumers: a full and an empty mbarrier for each slot.

A block's k steps are numbered from 0 across all its work tiles, and step n uses slot n % stages.
"""

from ... import ir
from ...aliases import Index, IRExpr
from ...plan import Stage
from ...space import Expr
from .consumers import Consumers
from .parts import MBARRIER, ClusterWriter
from .scheduler import Grid, K

DEPTHS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16)  # a slot is released one step late, so two at least


class Ring:
    """Slots that one producer fills, and that so many `warps` must each release."""

    def __init__(self, stage: Stage, stages: Expr, warps: Expr) -> None:
        self.stages, self._warps = stages, warps
        self._mbarriers = stage.shared_buffer(2 * MBARRIER * stages, MBARRIER)

    def init_mbarriers(self, w: ClusterWriter) -> None:
        with w.when(w.lane < w.at[self.stages]):
            w.call("mbarrier_init", self._full(w, w.lane), 1)
            w.call("mbarrier_init", self._empty(w, w.lane), w.at[self._warps])

    def producer_acquire(
        self, w: ClusterWriter, step: IRExpr, transaction_bytes: Index
    ) -> tuple[IRExpr, IRExpr]:
        """Wait until the step's slot is empty. Returns it, and the mbarrier that its loads complete."""
        slot = self._wait_until_empty(w, step)
        w.call("mbarrier_arrive_expect_tx", self._full(w, slot), transaction_bytes)
        return slot, self._full(w, slot)

    def consumer_wait(self, w: ClusterWriter, step: IRExpr) -> IRExpr:
        """Wait until the step's slot is full, and return it."""
        slot = self._slot(w, step)
        w.call("mbarrier_wait", self._full(w, slot), self._parity(w, step))
        return slot

    def consumer_release(self, w: ClusterWriter, step: IRExpr) -> None:
        """Tell the producer that this warp has done with this step's slot."""
        slot = self._slot(w, step)
        with w.when(w.lane < 1):
            w.call("mbarrier_arrive", self._empty(w, slot))

    def _wait_until_empty(self, w: ClusterWriter, step: IRExpr) -> IRExpr:
        slot = self._slot(w, step)
        with w.when(step >= w.at[self.stages]):  # in the first phase, every slot is
            w.call("mbarrier_wait", self._empty(w, slot), self._parity(w, step) ^ 1)
        return slot

    def _slot(self, w: ClusterWriter, step: IRExpr) -> IRExpr:
        return w.let("slot", ir.helper(f"pipeline_slot<{w.at[self.stages]}>", step, returns="int32"))

    def _parity(self, w: ClusterWriter, step: IRExpr) -> IRExpr:
        return ir.helper(f"phase_parity<{w.at[self.stages]}>", step, returns="int32")

    def _full(self, w: ClusterWriter, slot: Index) -> IRExpr:
        return w.shared(self._mbarriers, slot * MBARRIER)

    def _empty(self, w: ClusterWriter, slot: Index) -> IRExpr:
        return w.shared(self._mbarriers, w.at[self.stages] * MBARRIER, slot * MBARRIER)


class Pipeline(Ring):
    """A product's ring. With multicast, a slot has a producer in each of several blocks."""

    def __init__(self, stage: Stage, consumers: Consumers, grid: Grid, k_steps: Expr) -> None:
        self._grid, stages = grid, stage.knob("stages", DEPTHS, "operand tiles in flight")
        useful = grid.persistent | (stages == 2) | (stages <= k_steps)
        stage.require(useful, "a pipeline is no deeper than its loop is long")
        super().__init__(stage, stages, consumers.tile_warps * grid.multicast_blocks)

    def producer_tail(self, w: ClusterWriter, total_steps: IRExpr) -> None:
        """With multicast, peers arrive on this block's mbarriers, so it must not exit before they have."""
        if w.at[self._grid.multicast_blocks] > 1:
            with w.loop("extra", w.at[self.stages]) as extra:
                self._wait_until_empty(w, total_steps + extra)

    def consumer_release(self, w: ClusterWriter, step: IRExpr) -> None:
        if (producers := w.at[self._grid.multicast_blocks]) == 1:
            super().consumer_release(w, step)
            return
        slot = self._slot(w, step)
        with w.when(w.lane < producers):
            rank = self._grid.coordinate(w, K) * producers + w.lane
            w.call("mbarrier_arrive_cluster", self._empty(w, slot), rank)
