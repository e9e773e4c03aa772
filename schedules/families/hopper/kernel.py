"""The skeleton of a warp-specialised kernel: it gives each warp its role, and joins the parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ... import ir
from ...aliases import IRExpr
from ...dag import Contraction
from ...lowering.program import Program, cuda_source
from ...plan import Stage
from ...rules.pack import is_packed_on_every_call
from ...rules.tiled import shared_source
from ...shared_memory import SharedMemoryPlanner
from ...space import Binding, Expr, Term
from ...task import Task
from .consumers import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Consumers
from .mainloop import Mainloop
from .parts import ClusterWriter, Epilogue, KStep, OperandLoad, TileScheduler
from .pipeline import Pipeline
from .scheduler import Grid
from .wgmma import WARPGROUP_WARPS

SERIAL, EARLY_SETUP, EARLY_PREFETCH = range(3)  # what a kernel does before the previous one has ended


def dependent_launch(stage: Stage, product: Contraction, can_prefetch: bool) -> Expr:
    """Our packing kernel may always be overlapped. A caller's kernel may be only if the caller says so."""
    packs = any(is_packed_on_every_call(stage.task, x) for x in product.operands)
    allowed = stage.task.problem.dependent_launch
    modes = [SERIAL]
    if allowed or packs:
        modes.append(EARLY_SETUP)
    if allowed and can_prefetch and not packs:
        modes.append(EARLY_PREFETCH)
    return stage.knob(
        "dependent_launch", modes, "set up while the previous kernel ends (1), and prefetch B into L2 too (2)"
    )


@dataclass(frozen=True)
class WarpSpecializedKernel:
    task: Task
    shared_memory: SharedMemoryPlanner
    consumers: Consumers
    grid: Grid
    scheduler: TileScheduler
    pipeline: Pipeline
    loads: Sequence[OperandLoad]
    mainloop: Mainloop
    epilogue: Epilogue
    dependent_launch: Expr
    early_loads: Sequence[OperandLoad]  # those that may be prefetched before the previous kernel has ended
    is_followed: Term = 0  # whether a kernel of our own is a dependent launch after it

    def emit(self, at: Binding) -> Program:
        grid = self.grid
        w = ClusterWriter(
            self.task, at, self.scheduler.blocks, grid.threads, self.shared_memory, grid.cluster_size
        )
        if grid.rows.reads_memory and at[self.dependent_launch] != SERIAL:
            w.call("griddep_wait")
        w.row_tiles = grid.rows.count(w)
        producer_warp = at[self.consumers.count] * WARPGROUP_WARPS
        with w.when(w.warp >= producer_warp):
            self._producer(w, w.warp == producer_warp)
        with w.otherwise():
            self._consumer(w)
        return w.finish(
            shared_source(self.task.problem)
            + cuda_source(__package__, "hopper")
            + self.mainloop.wgmma_source(at),
            cluster=at[grid.cluster_size],
            dependent=at[self.dependent_launch] != SERIAL,
            whole_sm=bool(at[self.consumers.reallocates_registers]),
            row_tiles=self.scheduler.row_tiles(at),
        )

    def _producer(self, w: ClusterWriter, is_first_warp: IRExpr) -> None:
        """It initialises the mbarriers itself, so that its first loads wait for no other warp."""
        at, prefetches = w.at, w.at[self.dependent_launch] == EARLY_PREFETCH
        with w.when(is_first_warp):
            with w.when(w.lane < 1):
                loads, depths = self.consumers.as_xy(at, self.loads), self.mainloop.depths(at)
                tensor_maps = [x for depth in depths for load in loads for x in load.tensor_maps(w, depth)]
                for tensor_map in tensor_maps + self.epilogue.tensor_maps(w):
                    w.call("prefetch_tensormap", tensor_map)
            self.epilogue.init_mbarriers(w)
            self.pipeline.init_mbarriers(w)
            self.mainloop.init_mbarriers(w)
            w.call("fence_mbarrier_init")
        self._sync_after_init(w, "bar_arrive")
        if prefetches:
            with w.when(is_first_warp), w.when(w.lane < 1):
                self._prefetch_first_steps(w)
        self._wait_for_previous_kernel(w)
        if at[self.consumers.reallocates_registers]:
            w.call(f"setmaxnreg_dec<{PRODUCER_REGISTERS}>")
        with w.when(is_first_warp), w.when(ir.helper("elect_one", returns="bool")):
            self._load_all_steps(w)
            if (
                prefetches
            ):  # only now, so that the next kernel's prefetch keeps memory busy while this one ends
                w.call("griddep_launch_dependents")
            self.pipeline.producer_tail(w, self.scheduler.total_steps(w))

    def _load_all_steps(self, w: ClusterWriter) -> None:
        with self.scheduler.work_tiles(w) as work:
            for step in self.mainloop.steps(w, work):
                size = sum(x.transaction_bytes(w, step.depth) for x in self.loads)
                self._load_step(w, step, *self.pipeline.producer_acquire(w, step.in_block, size))

    def _load_step(self, w: ClusterWriter, step: KStep, slot: IRExpr, mbarrier: IRExpr) -> None:
        """A block's first step is not multicast, so that it is in flight while the cluster gets ready."""

        def load(alone: bool) -> None:
            for operand in self.loads:
                operand.load(w, step, slot, mbarrier, alone)

        if w.at[self.grid.multicast_blocks] == 1:
            load(alone=True)
            return
        with w.when(step.in_block < 1):
            load(alone=True)
            w.call("cluster_wait")
        with w.otherwise():
            load(alone=False)

    def _prefetch_first_steps(self, w: ClusterWriter) -> None:
        with (
            self.scheduler.work_tiles(w) as work,
            w.when(work.number < 1),
            w.loop("step", tirx.min(work.steps, w.at[self.pipeline.stages])) as number,
        ):
            for operand in self.early_loads:
                operand.prefetch(w, KStep(work, number, w.at[self.consumers.tile_k]))

    def _consumer(self, w: ClusterWriter) -> None:
        at, consumers = w.at, self.consumers
        self._sync_after_init(w, "bar_sync")
        if at[self.grid.multicast_blocks] > 1:  # split-K alone waits later, when it first touches a peer
            w.call("cluster_wait")
        self._wait_for_previous_kernel(w)
        if at[consumers.reallocates_registers]:
            w.call(f"setmaxnreg_inc<{CONSUMER_REGISTERS[at[consumers.count] - 1]}>")
        multiply = self.mainloop.open(w)
        first, stride = (w.warp // WARPGROUP_WARPS, 2) if at[consumers.ping_pong] else (0, 1)
        with self.epilogue.open(w) as begin_tile, self.scheduler.work_tiles(w, first, stride) as work:
            finish_tile = begin_tile(work)
            accumulator = multiply(work)
            with w.when(consumers.stores(w)):
                finish_tile(accumulator)

    def _sync_after_init(self, w: ClusterWriter, barrier: str) -> None:
        """No warp may touch an mbarrier, here or in a peer block, before it has been initialised."""
        w.call(f"{barrier}<{w.at[self.grid.threads]}>")
        if w.at[self.grid.cluster_size] > 1:
            w.call("cluster_arrive")

    def _wait_for_previous_kernel(self, w: ClusterWriter) -> None:
        if w.at[self.dependent_launch] != SERIAL:
            w.call("griddep_wait")
        if w.at[self.dependent_launch] == EARLY_SETUP or w.at[self.is_followed]:
            w.call("griddep_launch_dependents")
