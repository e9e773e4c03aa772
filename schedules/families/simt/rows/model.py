"""The analytic model of a chain of row reductions, in SM clocks."""

from dataclasses import dataclass

import numpy as np

from ....analytic.gpu import PER_ACCESS, PER_THREAD, GpuCosts, GpuModel, overlapped
from ....dag.chain import chain_of
from ....geometry import Column, Geometry, T
from ....hardware import LINE, SCHEDULERS, WARP


@dataclass(frozen=True)
class RowCosts(GpuCosts):
    overlapped_launch: float = 0.5  # the share of a launch that dependent launch hides
    cluster_launch: float = 600
    per_block: float = 150  # between the starts of two on one SM
    per_shuffle: float = 30
    per_barrier: float = 120
    per_exchange: float = 500  # of totals across a cluster
    per_line: float = 1  # of L1, that a warp's access touches
    per_thread: float = PER_THREAD  # instructions, as are the next three
    per_access: float = PER_ACCESS
    per_term: float = 3  # for each column
    per_result: float = 3
    lone_issue: float = 2.5  # between the instructions of a warp that has its scheduler to itself
    late_load: float = 500  # of weights that are not prefetched
    narrow_loss: float = 0.05  # of memory's bandwidth, each time that loads are halved
    sm_bytes: float = 48  # in a clock, that one SM can move while others are idle
    blend: float = 2  # how sharply the busiest unit dominates: the p of a p-norm


@dataclass(frozen=True, kw_only=True)
class RowGeometry(Geometry[T]):
    lanes: T
    rereads: T

    @property
    def tiling(self) -> list[T]:
        return [self.tile[0], self.lanes, self.warp_tile[1], self.split, self.rereads]


class RowModel(GpuModel):
    g: RowGeometry[Column]
    starting_costs: RowCosts = RowCosts()
    # Fitted to 1,670 records: median error 5%, median Spearman 0.51
    costs: RowCosts = RowCosts(
        launch=1720, latency=418, miss_latency=539, l2_bytes=23.7, dram_share=0.898, overlapped_launch=0.381,
        cluster_launch=495, per_block=146, per_shuffle=41, per_barrier=131, per_exchange=520, per_line=1.7,
        per_thread=18.7, per_access=2.21, per_term=1.17, per_result=1.31, lone_issue=2.63, late_load=149,
        narrow_loss=0.00886, sm_bytes=31.5, blend=3.3,
    )  # fmt: skip

    def clocks(self) -> Column:
        launch, *others = self.demand_clocks().values()
        return launch + overlapped(*others, power=self.costs.blend)

    def demand_clocks(self) -> dict[str, Column]:
        g, c, task, chain = self.g, self.costs, self.plan.task, chain_of(self.plan.task.problem)
        blocks = np.ceil(g.blocks / task.hardware.sms)  # on the busiest SM
        warps, waves = blocks * g.math_warps, np.ceil(blocks / self.phases.blocks_per_sm)
        passes, (row, weights) = len(chain.passes), g.loads
        sweeps = np.where(g.rereads, passes + chain.keeps_columns, 1)

        # For one thread
        columns = g.k_steps * g.tile[2] / g.lanes
        loads = (
            g.k_steps * (sweeps * row.elements / row.vector + weights.elements / weights.vector) / g.threads
        )
        stores = columns / g.store.vector if chain.keeps_columns else 1
        arithmetic = c.per_term * len(chain.reductions) + sweeps + c.per_result + task.epilogue_instructions
        shuffles = np.log2(np.minimum(g.lanes, WARP)) + np.log2(np.maximum(g.lanes * g.split / WARP, 1))
        instructions = (
            c.per_thread
            + columns * arithmetic
            + c.per_access * (loads + stores + shuffles * len(chain.reductions))
        )
        exchange = np.where(g.split > 1, c.per_exchange, c.per_barrier * (g.lanes > WARP))
        late_loads = (weights.elements > 0) * (1 - g.prefetch)
        waits = g.k_steps * (self.streaming_latency + c.latency * (sweeps - 1)) + c.late_load * late_loads

        lines = np.maximum(WARP / g.lanes, 1) * np.ceil(np.minimum(g.lanes, WARP) * row.pitch_bytes / LINE)
        traffic = task.bytes * (sweeps + 1) / 2
        # A block loads, computes and stores in turn, so only other blocks can keep its SM busy meanwhile.
        life = waits + passes * (c.per_shuffle * shuffles + exchange) + traffic / g.blocks / c.sm_bytes
        life = life + instructions * np.maximum(g.math_warps / SCHEDULERS, c.lone_issue)
        return {
            "launch": c.launch * (1 - c.overlapped_launch * g.dependent_launch)
            + c.cluster_launch * (g.split > 1),
            "block starts": c.per_block * blocks,
            "load latency": waves * life,
            "instructions": instructions * np.ceil(warps / SCHEDULERS),
            "L1": c.per_line * warps * (loads + stores) * lines,
            "L2": traffic / g.blocks * blocks / c.sm_bytes,
            "memory": self.streaming_clocks(task.bytes)
            * (1 - c.narrow_loss * np.log2(self.phases.load_a.p_load)),
        }
