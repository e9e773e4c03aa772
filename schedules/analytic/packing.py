"""The time of the kernel that packs operands ahead of a product, in SM clocks."""

import numpy as np

from ..geometry import Column
from ..hardware import LINE, SCHEDULERS, SECTOR, WARP
from .gpu import PER_ACCESS, PER_THREAD, GpuCosts, GpuModel, overlapped

ROUND_COSTS = GpuCosts()  # the product's own constants say nothing of this kernel


def packing_clocks(model: GpuModel) -> Column:
    """Apart from its launch."""
    g, sms = model.g, model.plan.task.hardware.sms
    lines = instructions = chain = moved = np.zeros_like(g.threads)
    for x in g.packs:
        warps, groups = x.threads / WARP / sms, WARP / x.lanes
        # The bytes that a lane reads, and writes, at a time
        read, written = x.bytes / x.threads / np.maximum(x.loads, 1), x.bytes / x.threads / x.stores
        runs = np.where(x.read_pitch < LINE, groups, x.lanes)
        row_lines = runs * np.ceil(np.minimum(groups, 8) * read / LINE)
        # Half a sector costs L2 as much as a whole one.
        sectors = groups * np.maximum(SECTOR / (x.lanes * written), 1)
        scattered = np.where(x.write_pitch > x.lanes * written, sectors, 4)
        lines = lines + warps * (x.loads * row_lines + x.stores * np.maximum(scattered, 4))
        thread = PER_THREAD + PER_ACCESS * (x.loads + x.stores) + x.bytes / x.threads / 4
        instructions, chain = instructions + warps * thread / SCHEDULERS, np.maximum(chain, 4 * thread)
        moved = moved + 2 * x.bytes
    work = overlapped(lines, instructions, chain, model.streaming_clocks(moved, ROUND_COSTS))
    return ROUND_COSTS.latency + ROUND_COSTS.miss_latency * model.misses_l2 + work
