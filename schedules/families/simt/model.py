"""The analytic model of the simt family, in SM clocks."""

from dataclasses import dataclass

import numpy as np

from ...analytic.gpu import PER_ACCESS, PER_THREAD, GpuCosts, GpuModel, overlapped
from ...geometry import Column
from ...hardware import LINE, SCHEDULERS, WARP


@dataclass(frozen=True)
class SimtCosts(GpuCosts):
    per_block: float = 40  # for an SM to start one
    per_shuffle: float = 30
    per_barrier: float = 120
    per_split: float = 2500
    per_line: float = 1  # of L1, that a warp's access touches
    per_thread: float = PER_THREAD  # instructions, as are the next three
    per_access: float = PER_ACCESS
    per_step: float = 12
    per_term: float = 1
    blend: float = 2  # how sharply the busiest unit dominates: the p of a p-norm


class SimtModel(GpuModel):
    starting_costs: SimtCosts = SimtCosts()
    # Fitted to 932 records: median error 7%, median Spearman 0.62
    costs: SimtCosts = SimtCosts(
        launch=3010, latency=344, miss_latency=529, l2_bytes=34.7, dram_share=0.855, per_block=13.5,
        per_shuffle=27.9, per_barrier=114, per_split=3230, per_line=0.167, per_thread=10.3, per_access=2.53,
        per_step=6, per_term=1.44, blend=1.92,
    )  # fmt: skip

    def clocks(self) -> Column:
        launch, *others = self.demand_clocks().values()
        return launch + overlapped(*others, power=self.costs.blend)

    def demand_clocks(self) -> dict[str, Column]:
        g, c, task = self.g, self.costs, self.plan.task
        outputs, terms = g.warp_tile[0] * g.warp_tile[1], len(self.plan.reduction.terms)
        lanes = g.threads * g.warp_tile[1] / g.tile[1]
        blocks = np.ceil(g.blocks / task.hardware.sms)  # on the busiest SM
        warps, waves = blocks * g.math_warps, np.ceil(blocks / self.phases.blocks_per_sm)

        held = [load.elements / g.threads for load in g.loads]
        loads = [count / load.vector for count, load in zip(held, g.loads, strict=True)]
        lines = sum(count * _lines(x.pitch_bytes, lanes) for count, x in zip(loads, g.loads, strict=True))
        stores, shuffles = outputs / g.store.vector, np.log2(lanes) * outputs * terms
        epilogue = 2 + task.epilogue_instructions

        step = (
            c.per_step
            + c.per_access * sum(loads)
            + c.per_term * (sum(held) + outputs * terms * g.tile[2] / lanes)
        )
        thread = c.per_thread + g.k_steps * step + 2 * shuffles + outputs * epilogue + c.per_access * stores
        reduction = (
            c.per_shuffle * np.log2(lanes) + c.per_barrier * (lanes > WARP) + c.per_split * (g.split > 1)
        )
        written = stores * _lines(g.store.row_bytes, 1) / np.minimum(lanes, WARP)
        busy = np.minimum(g.blocks / task.hardware.sms, 1)
        return {
            "launch": c.launch + c.per_block * blocks,
            "load latency": waves * (g.k_steps * self.streaming_latency + reduction + thread),
            "instructions": thread * np.ceil(warps / SCHEDULERS),
            "L1": c.per_line * warps * (g.k_steps * lines + written),
            "memory": self.streaming_clocks(task.bytes) / np.minimum(2 * busy, 1),
        }


def _lines(pitch_bytes: Column, lanes: Column | int) -> Column:
    """The cache lines that a warp's access touches. Its lanes lie `pitch_bytes` apart, in groups by row."""
    rows = np.where(lanes > 1, np.maximum(WARP / lanes, 1), 1)
    lines: Column = np.clip(WARP * pitch_bytes / LINE, rows, WARP)
    return lines
