"""An estimate of a point's latency from first principles: the prior before any measurement.

Times are in SM clocks. Each k step costs what its busiest unit takes, blocks run in waves, and the
whole cannot beat the roofline of the traffic that the tiling causes.
"""

from dataclasses import dataclass

import numpy as np

from heron_tune.schedules.hardware import WARP
from heron_tune.schedules.ops.epilogue import EPILOGUES
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.task import Task

from .batch import Batch, Column
from .phases import Phases

SHARED_BYTES_PER_CLOCK = 128
SCHEDULERS = 4


@dataclass(frozen=True)
class Costs:
    """What one unit's kernels pay, in clocks unless a name says otherwise."""

    math_share: float  # of the tensor cores' peak that this instruction reaches on Hopper
    launch: float
    per_block: float  # starting one, for the SM that takes it
    latency: float  # of a load that hits L2
    miss_latency: float  # added when it goes to device memory
    sm_bytes: float  # that one SM can fetch in a clock
    l2_bytes: float  # that L2 serves in a clock, for each SM
    dram_share: float  # of the nominal bandwidth
    per_step: float  # barriers and loop overhead
    per_copy: float  # one warp's copy instruction, or one TMA box
    exposed: float  # share of the shared-memory reads that the arithmetic does not hide
    per_output: float  # for each element that a thread stores
    store_bytes: float  # that one SM can write in a clock
    per_cluster: float
    reduce: float  # fixed cost of split-K or stream-K
    reduce_bytes: float  # partial sums that one SM moves in a clock
    blend: float  # how sharply the busiest unit dominates


COSTS = {
    "wmma": Costs(0.6, 2500, 100, 700, 500, 45, 40, 0.9, 60, 8, 0.5, 8, 24, 0, 3000, 20, 3),
    "mma": Costs(0.62, 2500, 100, 700, 500, 45, 40, 0.9, 60, 8, 0.4, 8, 24, 0, 3000, 20, 3),
    "wgmma": Costs(0.9, 2500, 300, 900, 500, 64, 50, 0.9, 100, 30, 0.0, 3, 24, 400, 800, 24, 6),
}


def roofline_seconds(task: Task, cold: bool) -> float:
    """No kernel is faster. Tensors that a warm L2 holds cost no traffic to device memory."""
    hardware = task.hardware
    traffic = task.bytes if cold else max(task.bytes - hardware.l2_bytes, 0)
    arithmetic = task.flops / hardware.peak_flops(task.problem.in_dtype.size)
    return max(arithmetic, traffic / (hardware.bandwidth_gbs * 1e9))


def estimate_seconds(
    plan: Plan, g: Batch, phases: Phases, cold: bool, costs: Costs | None = None
) -> Column:
    c, hardware = costs or COSTS[plan.instruction.unit], plan.task.hardware
    from_memory = cold or plan.task.bytes > 0.7 * hardware.l2_bytes
    latency = c.latency + c.miss_latency * from_memory
    # A large cluster must fit within one GPC, which leaves some SMs without a block.
    sms = np.where(g.cluster > 2, hardware.sms // 16 * (16 // g.cluster) * g.cluster, hardware.sms)
    sms = np.maximum(sms, g.cluster)
    together = np.minimum(phases.blocks_per_sm, np.ceil(g.blocks / sms))  # blocks that share an SM
    runs = g.tiles * g.split / sms
    waves = np.where(g.stream_k, runs, np.ceil(runs)) / together

    step = _k_step(plan, g, phases, c, together, np.minimum(g.blocks / hardware.sms, 1), latency)
    loop, ending = g.k_steps * step, _epilogue(plan, g, phases, c)
    begin = c.per_block + latency + c.per_cluster * (g.cluster > 1)
    # Whatever one block does outside its loop, another on the same SM can hide.
    outside = np.where(g.blocks < g.tiles, ending, (begin + ending))
    overlaps = (together > 1) | (g.ping_pong > 0)
    wave = np.where(
        overlaps, _blend(c, loop, (loop / np.maximum(together, 2) + outside)), loop + outside
    )
    busy = np.maximum(waves - 1, 0) * wave + np.minimum(waves, 1) * loop
    memory = _dram_clocks(plan, g, c, together * sms, cold) if from_memory else 0
    clocks = c.launch + begin + _blend(c, busy, memory) + ending * together + _reduction(plan, g, c)
    seconds: Column = clocks / (hardware.clock_mhz * 1e6)
    return seconds


def _blend(c: Costs, *times: Column | float) -> Column:
    """A little more than the largest: units that are nearly as busy get in each other's way."""
    total: Column = sum(np.asarray(time) ** c.blend for time in times) ** (1 / c.blend)
    return total


def _k_step(
    plan: Plan, g: Batch, phases: Phases, c: Costs, together: Column, filled: Column, latency: float
) -> Column:
    """Clocks in which every block on an SM advances by one k tile."""
    hardware, size = plan.task.hardware, plan.task.problem.in_dtype.size
    by_tma, (rows, columns, depth) = plan.instruction.unit == "wgmma", g.tile
    share = c.math_share if hardware.capability >= 90 else 0.95
    fed = np.minimum(g.math_warps * together / SCHEDULERS, 1)
    math = rows * columns * depth * size / (hardware.flops_per_sm_clock * share * fed)

    reads = writes = fetched = copies = stalls = np.zeros_like(rows)
    for axis, (load, phase) in enumerate(zip(g.loads, (phases.load_a, phases.load_b), strict=True)):
        tile_bytes = g.tile[axis] * depth * size
        refills = tile_bytes / (load.elements * size)
        real = plan.dag.shape[axis] / (np.ceil(plan.dag.shape[axis] / g.tile[axis]) * g.tile[axis])
        reads = reads + tile_bytes * g.tile[1 - axis] / g.warp_tile[1 - axis] / phase.p_banks
        writes = writes + tile_bytes
        fetched = fetched + tile_bytes * real / load.sharers * np.maximum(64 / load.row_bytes, 1)
        copies = copies + (
            depth * size / 128 if by_tma else refills * phase.sweeps * g.threads / WARP
        )
        # A copy that cp.async cannot take waits for its loads, a few at a time.
        waits = (g.stages == 1) | (load.vector * size < 4)
        stalls = stalls + waits * refills * np.ceil(phase.sweeps / g.unroll) * latency

    shared = (reads + writes * (not by_tma)) / SHARED_BYTES_PER_CLOCK
    math = math + c.exposed * reads / SHARED_BYTES_PER_CLOCK / (1 + g.prefetch) / np.maximum(
        g.math_warps * together / SCHEDULERS, 1
    )
    fetch = np.maximum(writes / c.sm_bytes, fetched * filled / c.l2_bytes)
    issue = (
        copies * c.per_copy / (1 if by_tma else np.minimum(g.threads / WARP * together, SCHEDULERS))
    )
    throughput = _blend(c, math, shared, fetch, issue)
    alone = (
        np.where(g.stages > 1, (latency + throughput) / np.maximum(g.stages - 1, 1), throughput)
        + stalls
    )
    return _blend(c, throughput * together + c.per_step * (not by_tma), alone, c.per_step)


def _epilogue(plan: Plan, g: Batch, phases: Phases, c: Costs) -> Column:
    problem = plan.task.problem
    outputs = np.minimum(g.tile[0], plan.dag.shape[0]) * g.tile[1]
    outputs = outputs / np.where(g.cluster > 1, g.split, 1)
    work = c.per_output * (1 / g.store.vector + 0.25 / phases.p_staging)
    work = work + sum(EPILOGUES[name].instructions for name in problem.epilogue)
    sectors = np.maximum(32 / g.store.row_bytes, 1)  # a write costs at least 32 bytes
    written = outputs * problem.out_dtype.size * sectors / c.store_bytes
    return _blend(c, outputs * work / (np.minimum(g.math_warps, SCHEDULERS) * WARP), written)


def _reduction(plan: Plan, g: Batch, c: Costs) -> Column:
    sums = 4 * g.tile[0] * g.tile[1]
    crowding = np.maximum(g.tiles * g.split / plan.task.hardware.sms, 1)
    shares = np.where(
        g.stream_k, 1 + np.ceil(g.blocks / g.tiles), np.where(g.split > 1, crowding, 0)
    )
    return np.where(shares > 0, c.reduce + shares * sums / c.reduce_bytes, 0)


def _dram_clocks(plan: Plan, g: Batch, c: Costs, resident: Column, cold: bool) -> Column:
    """Each wave reads the rows of A and B that it covers, unless L2 still holds them."""
    task, (m, n) = plan.task, plan.dag.shape
    hardware, line = task.hardware, plan.dag.depth * task.problem.in_dtype.size
    wave = np.minimum(resident / g.split, g.tiles)
    down = np.minimum(
        np.maximum(g.raster * g.loads[1].sharers, wave / np.ceil(n / g.tile[1])),
        np.ceil(m / g.tile[0]),
    )
    rows, columns = np.minimum(down * g.tile[0], m), np.minimum(wave / down * g.tile[1], n)
    again = np.maximum((rows + columns) * g.tiles / wave - (m + n), 0) * line
    missed = min(min(m, n) * line / (0.5 * hardware.l2_bytes), 1) ** 2
    traffic = task.bytes * (1 if cold else 0.8) + again * missed
    clocks: Column = traffic * hardware.clock_mhz / (hardware.bandwidth_gbs * 1e3 * c.dram_share)
    return clocks
