"""The analytic model of attention, in SM clocks."""

from dataclasses import dataclass

import numpy as np

from ...analytic.gpu import GpuCosts, GpuModel, overlapped
from ...dag.attention import attention_of
from ...geometry import Column, Geometry, Load, Store
from ...hardware import SCHEDULERS, WARP
from ...lowering.layout import CHUNK
from ...plan import Plan
from ...space import Term
from .work import Work

EXPONENTIALS = 16  # that an SM works out in a clock


@dataclass(frozen=True)
class AttentionCosts(GpuCosts):
    math_share: float = 0.9  # of the tensor cores' peak that the instruction reaches on Hopper
    overlap: float = 400  # that a dependent launch hides
    sm_bytes: float = 40  # that one SM can fetch in a clock
    store_bytes: float = 40  # of a tile's queries and outputs, that it moves in one
    merge_bytes: float = 40  # and of the splits' partial outputs
    per_score: float = 5  # instructions, for the softmax
    per_change: float = 6  # and for any change to the score
    per_warp_step: float = 120  # and for barriers, addresses and the rows' figures
    per_step: float = 250
    per_tile: float = 900
    per_merge: float = 2200
    prefetch: float = 0.7  # further warps that would hide as much of the softmax as overlapping it does
    ping_pong: float = 0.5  # likewise
    persistent: float = 2  # blocks on an SM that would hide as much between tiles as a persistent one does
    waits: float = 2  # loads that a step of a single stage waits for
    uneven: float = 0.4  # the turns that are lost where tiles differ in length
    unsorted: float = 0.3  # and where each head's long tiles wait for the short ones of the head before
    spills: float = 0.2  # extra share of a step, if a thread needs all the registers that it can have
    spill_power: float = 8  # how steeply that falls with fewer
    longest: float = 1.6  # of such tiles, relative to a typical one
    blend: float = 4  # how sharply the busiest unit dominates: the p of a p-norm


def geometry_of(work: Work, **more: Term | tuple[Term, Term]) -> Geometry[Term]:
    """Its k is the two products' together. `more` has what the families choose."""
    head, size = work.attention.head, 2
    load: Load[Term] = Load(work.tile_j * head, head * size, head * size, CHUNK // size, swizzled=1)
    known = {
        "tile": (work.tile_i, work.tile_j, 2 * head),
        "tiles": work.tiles,
        "k_steps": work.typical_steps,
        "loads": (load, load),
        "store": Store(4, head * size),
        "split": work.split,
        "raster": work.section,
    }
    return Geometry(**known, **more)  # type: ignore[arg-type]


class AttentionModel(GpuModel):
    costs: AttentionCosts
    starting_costs: AttentionCosts = AttentionCosts()

    def __init__(self, plan: Plan, g: Geometry[Column], cold: bool) -> None:
        super().__init__(plan, g, cold)
        hardware, attention = plan.task.hardware, attention_of(plan.task.problem)
        assert attention
        self._attention = attention
        self._together = np.minimum(self.phases.blocks_per_sm, np.ceil(g.blocks / hardware.sms))

    @property
    def _turns(self) -> Column:
        """The work tiles of the busiest SM. Those of unequal length even out, as the longest go first."""
        items, c = self.g.tiles * self.g.split / self.plan.task.hardware.sms, self.costs
        lost = c.uneven + c.unsorted / self.g.raster
        is_even = self._attention.band == (None, None)
        return np.ceil(items) if is_even else np.maximum(items + lost, c.longest)

    def clocks(self) -> Column:
        g, c, units = self.g, self.costs, self._step()
        math, softmax = units["tensor cores"], np.maximum(units["exponentials"], units["instructions"])
        # A warp multiplies and exponentiates in turn. Other warps, or the overlap, fill the gaps.
        warps = g.math_warps * self._together / SCHEDULERS
        hiding = np.maximum(warps, 1) + c.prefetch * g.prefetch + c.ping_pong * g.ping_pong
        own = np.maximum(math, softmax) + np.minimum(math, softmax) / hiding
        own = own / np.minimum(warps, 1) + c.per_step / (hiding * np.minimum(self._together, 2))
        own = own * (1 + c.spills * self.register_pressure**c.spill_power)
        waits = c.waits * self.streaming_latency / (self._together * g.stages**2)
        step = overlapped(own, units["L2"], units["shared memory"], waits, power=c.blend)
        outside = self._per_tile() / np.where(g.blocks < g.tiles, c.persistent, self._together)
        busy = self._turns * (g.k_steps * step + outside)
        memory = self.streaming_clocks(self.plan.task.bytes)
        return self._fixed() + overlapped(busy, memory, power=c.blend)

    def demand_clocks(self) -> dict[str, Column]:
        steps = self._turns * self.g.k_steps
        return {name: clocks * steps for name, clocks in self._step().items()} | {
            "device memory": np.full_like(
                steps, self.streaming_clocks(self.plan.task.bytes) * self.misses_l2
            ),
            "launch and pipeline fill": self._fixed(),
            "epilogue": self._turns * self._per_tile(),
        }

    def _step(self) -> dict[str, Column]:
        """Clocks for which one block's step keeps each unit busy."""
        (rows, keys, depth), attention, c = self.g.tile, self._attention, self.costs
        hardware = self.plan.task.hardware
        rate = hardware.flops_per_sm_clock() * (c.math_share if hardware.peak_needs_later_mma else 0.95)
        per_score = c.per_score + c.per_change * (attention.scale is None)
        rescaling = np.minimum(self.g.warp_tile[0], 16) * attention.head / WARP
        per_warp = c.per_warp_step + rescaling
        return {
            "tensor cores": 2 * rows * keys * depth / rate,
            "exponentials": rows * keys / EXPONENTIALS,
            "instructions": (rows * keys * per_score / WARP + self.g.math_warps * per_warp) / SCHEDULERS,
            "shared memory": (rows / self.g.warp_tile[0] * keys * depth + rows * attention.head) * 2 / 128,
            "L2": keys * depth * 2 / c.sm_bytes,
        }

    def _per_tile(self) -> Column:
        c = self.costs
        clocks: Column = c.per_tile + self.g.tile[0] * self._attention.head * 4 / c.store_bytes
        return clocks

    def _fixed(self) -> Column:
        g, c, attention = self.g, self.costs, self._attention
        parts = g.split * g.tile[1] / g.warp_tile[1]
        rows = np.minimum(g.tile[0], attention.batch * attention.heads * attention.queries / g.tiles)
        turns = np.ceil(g.tiles / self.plan.task.hardware.sms)
        merge = c.per_merge + 2 * parts * rows * attention.head * 4 / c.merge_bytes * turns
        launch = np.maximum(c.launch - c.overlap * (g.dependent_launch > 0), 0)
        return launch + self.streaming_latency + np.where(parts > 1, merge, 0)
