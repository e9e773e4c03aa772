"""The analytic model of attention, in SM clocks. Its constants are round, and are not fitted."""

import numpy as np

from ...analytic.gpu import LAUNCH, GpuModel
from ...dag.attention import attention_of
from ...geometry import Column, Geometry, Load, Store
from ...hardware import SCHEDULERS, WARP
from ...lowering.layout import CHUNK
from ...plan import Plan
from ...space import Term
from .work import Work

EXPONENTIALS = 16  # that an SM works out in a clock
PER_SCORE, PER_CHANGE = 5, 6  # instructions: the softmax, and any change to the score
PER_WARP_STEP = 120  # instructions, for barriers, addresses and the rows' figures
L2_BYTES = 40  # that one SM can fetch in a clock
PER_STEP, PER_TILE, PER_MERGE = 250, 900, 2200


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
    def __init__(self, plan: Plan, g: Geometry[Column], cold: bool, math_share: float) -> None:
        """`math_share` is what the instruction reaches of the peak, on a GPU whose peak needs wgmma."""
        super().__init__(plan, g, cold)
        hardware, attention = plan.task.hardware, attention_of(plan.task.problem)
        assert attention
        self._attention = attention
        self._rate = hardware.flops_per_sm_clock() * (math_share if hardware.peak_needs_later_mma else 0.95)
        self._items = g.tiles * g.split / hardware.sms  # for an SM
        self._together = np.minimum(self.phases.blocks_per_sm, np.ceil(g.blocks / hardware.sms))
        # Tiles of unequal length even out, as the longest go first.
        is_even = attention.band == (None, None)
        self._turns = np.ceil(self._items) if is_even else np.maximum(self._items + 0.4, 1.6)

    def clocks(self) -> Column:
        g, units = self.g, self._step()
        math, softmax = units["tensor cores"], np.maximum(units["exponentials"], units["instructions"])
        # A warp multiplies and exponentiates in turn. Other warps, or the overlap, fill the gaps.
        warps = g.math_warps * self._together / SCHEDULERS
        hiding = np.maximum(warps, 1) + 0.7 * g.prefetch + 0.5 * g.ping_pong
        own = np.maximum(math, softmax) + np.minimum(math, softmax) / hiding
        own = own / np.minimum(warps, 1) + PER_STEP / (hiding * np.minimum(self._together, 2))
        waits = 2 * self.streaming_latency / (self._together * g.stages**2)
        step = (own**4 + units["L2"] ** 4 + units["shared memory"] ** 4 + waits**4) ** 0.25
        outside = self._per_tile() / np.where(g.blocks < g.tiles, 2, self._together)
        busy = self._turns * (g.k_steps * step + outside)
        memory = self.streaming_clocks(self.plan.task.bytes)
        clocks: Column = self._fixed() + (busy**4 + memory**4) ** 0.25
        return clocks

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
        (rows, keys, depth), attention = self.g.tile, self._attention
        per_score = PER_SCORE + PER_CHANGE * (attention.scale is None)
        per_warp = (
            PER_WARP_STEP + np.minimum(self.g.warp_tile[0], 16) * attention.head / WARP
        )  # which rescales
        return {
            "tensor cores": 2 * rows * keys * depth / self._rate,
            "exponentials": rows * keys / EXPONENTIALS,
            "instructions": (rows * keys * per_score / WARP + self.g.math_warps * per_warp) / SCHEDULERS,
            "shared memory": (rows / self.g.warp_tile[0] * keys * depth + rows * attention.head) * 2 / 128,
            "L2": keys * depth * 2 / L2_BYTES,
        }

    def _per_tile(self) -> Column:
        clocks: Column = PER_TILE + self.g.tile[0] * self._attention.head * 4 / L2_BYTES
        return clocks

    def _fixed(self) -> Column:
        g, attention = self.g, self._attention
        parts = g.split * g.tile[1] / g.warp_tile[1]
        rows = np.minimum(g.tile[0], attention.batch * attention.heads * attention.queries / g.tiles)
        merge = PER_MERGE + 2 * parts * rows * attention.head * 4 / L2_BYTES * np.ceil(
            g.tiles / self.plan.task.hardware.sms
        )
        return LAUNCH + self.streaming_latency + np.where(parts > 1, merge, 0)
