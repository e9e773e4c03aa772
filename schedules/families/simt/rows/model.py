"""The analytic model of a chain of row reductions, in SM clocks. Its constants are round, and not fitted."""

from dataclasses import dataclass

import numpy as np

from ....analytic.gpu import HIT, L2_BYTES, LAUNCH, PER_ACCESS, PER_THREAD, GpuModel, overlapped
from ....dag.chain import chain_of
from ....geometry import Column, Geometry, T
from ....hardware import LINE, SCHEDULERS, WARP
from ..model import PER_BARRIER, PER_SHUFFLE

PER_TERM, PER_RESULT = 3, 3  # instructions, for each column
PER_BLOCK = 150  # between the starts of two on one SM
LONE_ISSUE = 2.5  # between the instructions of a warp that has its scheduler to itself
PER_EXCHANGE, CLUSTER_LAUNCH = 500, 600  # of totals across a cluster, and to place one
NARROW_LOSS = 0.05  # of memory's bandwidth, each time that loads are halved
SM_BYTES = 2 * L2_BYTES  # in a clock, that one SM can move while others are idle
OVERLAPPED_LAUNCH = 0.5  # the share of a launch that dependent launch hides


@dataclass(frozen=True, kw_only=True)
class RowGeometry(Geometry[T]):
    lanes: T
    rereads: T

    @property
    def tiling(self) -> list[T]:
        return [self.tile[0], self.lanes, self.warp_tile[1], self.split, self.rereads]


class RowModel(GpuModel):
    g: RowGeometry[Column]

    def clocks(self) -> Column:
        launch, *others = self.demand_clocks().values()
        return launch + overlapped(*others)

    def demand_clocks(self) -> dict[str, Column]:
        g, task, chain = self.g, self.plan.task, chain_of(self.plan.task.problem)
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
        arithmetic = PER_TERM * len(chain.reductions) + sweeps + PER_RESULT + task.epilogue_instructions
        shuffles = np.log2(np.minimum(g.lanes, WARP)) + np.log2(np.maximum(g.lanes * g.split / WARP, 1))
        instructions = (
            PER_THREAD
            + columns * arithmetic
            + PER_ACCESS * (loads + stores + shuffles * len(chain.reductions))
        )
        exchange = np.where(g.split > 1, PER_EXCHANGE, PER_BARRIER * (g.lanes > WARP))
        late_loads = (weights.elements > 0) * (1 - g.prefetch)
        waits = g.k_steps * (self.streaming_latency + HIT * (sweeps - 1)) + HIT * late_loads

        lines = np.maximum(WARP / g.lanes, 1) * np.ceil(np.minimum(g.lanes, WARP) * row.pitch_bytes / LINE)
        traffic = task.bytes * (sweeps + 1) / 2
        # A block loads, computes and stores in turn, so only other blocks can keep its SM busy meanwhile.
        life = waits + passes * (PER_SHUFFLE * shuffles + exchange) + traffic / g.blocks / SM_BYTES
        life += instructions * np.maximum(g.math_warps / SCHEDULERS, LONE_ISSUE)
        return {
            "launch": LAUNCH * (1 - OVERLAPPED_LAUNCH * g.dependent_launch) + CLUSTER_LAUNCH * (g.split > 1),
            "block starts": PER_BLOCK * blocks,
            "load latency": waves * life,
            "instructions": instructions * np.ceil(warps / SCHEDULERS),
            "L1": warps * (loads + stores) * lines,
            "L2": traffic / g.blocks * blocks / SM_BYTES,
            "memory": self.streaming_clocks(task.bytes)
            * (1 - NARROW_LOSS * np.log2(self.phases.load_a.p_load)),
        }
