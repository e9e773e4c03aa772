"""The analytic model of a pipelined matrix product on tensor cores.

Times are in SM clocks. Each k step costs what its busiest unit takes, blocks run in waves, and the
whole cannot beat the roofline of the traffic that the tiling causes.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ..dag import Contraction
from ..dtypes import FLOAT8
from ..geometry import Column, Geometry, Load
from ..hardware import LINE, SCHEDULERS, SECTOR, WARP
from ..lowering.layout import CHUNK
from ..plan import Plan
from .gpu import GpuCosts, GpuModel, overlapped
from .packing import packing_clocks
from .phases import LoadPhase

SHARED_BYTES_PER_CLOCK = 128
PROMOTION_INSTRUCTIONS = 2.5  # for an entry: a conversion, an addition, and clearing half a register
FP8_PROMOTED_EVERY = 128  # terms


@dataclass(frozen=True)
class Costs(GpuCosts):
    math_share: float = 0.62  # of the tensor cores' peak that this instruction reaches on Hopper
    fp8_share: float = 1  # and of that in fp8, for which Hopper's mma.sync converts its operands
    launch: float = 2200
    overlap: float = 400  # that a dependent launch hides
    early: float = 1  # the share of its first load's latency that it hides by a prefetch
    packing: float = 1  # what the packing kernel takes, relative to its own model's figure
    packing_launch: float = 1800
    packing_overlap: float = 1200  # that the product hides of it, if it sets itself up meanwhile
    per_block: float = 200  # starting one
    per_cluster: float = 300  # for each doubling of its size
    per_multicast: float = 500
    latency: float = 700
    sm_bytes: float = 64  # that one SM can fetch in a clock
    first_bytes: float = 64  # the same, while the pipeline first fills
    refill: float = 200  # from a slot's last read to the start of its next load
    l2_bytes: float = 40
    repeats: float = 0.4  # the cost of a line that another block reads too, relative to the first
    multicast: float = 0.7  # multicast to n blocks cuts L2's traffic by n to this power
    eviction: float = 0.1  # extra share for hinting away a line that is read again
    short_rows: float = 0.3  # likewise, the cost of rows shorter than a cache line
    second_line: float = 0.5  # extra share of L2's time, for a row of a tile that lies in two lines
    second_fetch: float = 0.3  # the same, of the SM's
    straddle: float = 0.5  # extra share for copies that bypass L1 into padded rows
    through_l1: float = 0.3  # and for those that pass through it
    dram_share: float = 0.9
    kept: float = 0.3  # share of a warm L2 that still holds the tensors, where they do not all fit
    rereads: float = 0.5  # share of the operands' repeated reads that miss a crowded L2
    per_barrier: float = 80  # for each k step, and hidden by nothing
    per_step: float = 100  # the least that a k step takes, apart from its instructions
    per_instruction: float = 20  # each depends on the one before it along k
    per_copy: float = 10  # one warp's copy instruction, or one TMA box
    windowed: float = 0.5  # extra share for one that works out its place in a convolution's window
    stall: float = 1  # latencies that a copy through registers waits for
    rolled: float = 1  # extra share for a copy that is not unrolled
    exposed: float = 0.5  # share of a lone warp's loads that its arithmetic does not hide
    prefetch: float = 1  # how much of that prefetch wins back, relative to what is left
    serpentine: float = 0.3  # likewise, for a serpentine order of the instructions
    uniform_slots: float = 0.15  # and for slots' offsets in uniform registers
    per_conversion: float = 2.5  # issue slots, for a quantised weight with its share of the loads
    per_group: float = 16  # likewise, for the scale and zero point of a group of weights
    converting: float = 0.3  # share of a lone warp's conversions that its arithmetic does not hide
    per_promotion: float = 1  # issue slots, for an fp8 product's sum that is added to an fp32 one
    per_block_scale: float = 1  # added where that also applies block scales
    per_square: float = 18  # for a chunk of a folded norm: a load, 8 conversions and 9 additions
    norm: float = 200  # for its shuffles, its barrier and its root, one after another
    per_output: float = 1  # issue slots, for each element that a thread stores
    per_epilogue: float = 1  # for each of the epilogue's instructions
    per_input: float = 8  # for an element of one of its inputs that is as large as the output
    preloaded: float = 0.5  # the share of that which it still costs if it is loaded before the mainloop
    per_store: float = 12
    per_rolled_store: float = 100
    per_conflict: float = 1.5
    store_bytes: float = 32  # that one SM can write in a clock
    short_stores: float = 0.15  # a row shorter than a line costs more for each byte, to this power
    half_sectors: float = 2  # sectors that it costs to write a row whose ends lie within sectors
    reduce: float = 3000  # fixed cost of split-K
    handshake: float = 400  # added where a cluster's blocks first wait for each other
    second_kernel: float = 2400  # fixed cost of split-K across the grid
    through_l2: float = 0.5  # what its partial accumulators cost, relative to those within a cluster
    stream: float = 3000  # fixed cost of stream-K
    reduce_bytes: float = 20  # partial accumulators that one SM moves in a clock
    blend: float = 4  # how sharply the busiest unit dominates: the p of a p-norm
    memory_blend: float = 6  # the same, where one of the units is the memory system


class TensorCoreModel(GpuModel):
    """A family gives its constants, and overrides the three methods on loads if threads do not do them."""

    costs: Costs
    starting_costs: Costs = Costs()

    def __init__(self, plan: Plan, g: Geometry[Column], cold: bool) -> None:
        super().__init__(plan, g, cold)
        assert plan.product
        self.product: Contraction = plan.product
        product = plan.product
        # Experts count as a batch of equal products.
        self.batches = (
            min(product.b.batch.extent, product.shape[0]) if product.has_experts else product.batches
        )
        self.shape = -(-product.shape[0] * product.batches // self.batches), product.shape[1]
        # What a row of A and of B takes, relative to A's. All the terms' weights count as B.
        bits = product.quantization.bits if product.quantization else 8 * self.size
        self.widths = 1, product.terms * bits / (8 * self.size)

    def clocks(self) -> Column:
        g, c, together, waves = self.g, self.costs, self.together, self.waves
        loop, ending = g.k_steps * self.k_step(), self.epilogue()

        # A persistent block loads its next tile during the epilogue. Whatever one block or one
        # ping-pong consumer does outside its loop, another on the same SM can hide.
        outside = ending + np.where(g.blocks < g.tiles, 0, self.begin)
        hidden = self.blend(loop, loop / np.maximum(together, 2) + outside)
        wave = np.where((together > 1) | (g.ping_pong > 0), hidden, loop + outside)
        busy = np.maximum(waves - 1, 0) * wave + np.minimum(waves, 1) * loop
        memory = self.device_memory() * self.misses_l2
        steady = overlapped(busy, memory, power=c.memory_blend)
        clocks: Column = c.launch + self.begin + steady + ending * together**0.5 + self.reduction()
        if g.packs:
            return clocks + self.packing()
        # A dependent launch hides a block's start. With room beside the last kernel, its prefetch hides more.
        prefetch = (
            (g.dependent_launch > 1)
            * self.misses_l2
            * np.where(self.phases.blocks_per_sm > together, self.streaming_latency, c.miss_latency)
        )
        hidden_start: Column = (g.dependent_launch > 0) * c.overlap + c.early * prefetch
        return clocks - np.minimum(hidden_start, c.launch + self.begin)

    def demand_clocks(self) -> dict[str, Column]:
        steps, (units, latency) = self.waves * self.g.k_steps, self.k_step_parts()
        demands = {name: clocks * self.together * steps for name, clocks in units.items()} | {
            "load latency": latency * steps,
            "device memory": self.device_memory() * self.misses_l2,
            "launch and pipeline fill": self.costs.launch + self.begin,
            "epilogue": self.epilogue() * np.where(self.g.ping_pong, 1, self.waves) + self.reduction(),
        }
        return demands | {"packing": self.packing()} if self.g.packs else demands

    @functools.cached_property
    def waves(self) -> Column:
        runs = self.g.tiles * self.g.split / self.sms
        waves: Column = np.where(self.g.stream_k, runs, np.ceil(runs)) / self.together
        return waves

    @functools.cached_property
    def begin(self) -> Column:
        """From a block's start to its first arithmetic."""
        g, c = self.g, self.costs
        first_stage = (g.tile[0] + g.tile[1] * self.widths[1]) * g.tile[2] * self.size / c.first_bytes
        is_multicast = g.loads[0].multicast * g.loads[1].multicast > 1
        cluster = c.per_cluster * np.log2(g.cluster) + c.per_multicast * is_multicast
        clocks: Column = c.per_block + self.streaming_latency + first_stage + cluster
        return clocks

    @property
    def size(self) -> int:
        return self.plan.task.problem.in_dtype.size

    @functools.cached_property
    def sms(self) -> Column:
        hardware, cluster = self.plan.task.hardware, self.g.cluster
        return np.where(cluster > 2, np.maximum(hardware.clustered_sms // cluster, 1) * cluster, hardware.sms)

    @functools.cached_property
    def together(self) -> Column:
        """Blocks that share an SM."""
        blocks: Column = np.minimum(self.phases.blocks_per_sm, np.ceil(self.g.blocks / self.sms))
        return blocks

    def blend(self, *times: Column | float) -> Column:
        return overlapped(*times, power=self.costs.blend)

    def packing(self) -> Column:
        c = self.costs
        hidden = c.packing_overlap * self.g.dependent_launch
        return np.maximum(c.packing_launch - hidden, 0) + c.packing * packing_clocks(self)

    def k_step(self) -> Column:
        """Clocks in which every block on an SM advances by one k tile."""
        g, c, (units, latency) = self.g, self.costs, self.k_step_parts()
        throughput = self.blend(*units.values())
        alone = latency + throughput / np.where(g.stages > 1, self.in_flight, 1)
        serial = c.per_step + c.per_instruction * g.tile[2] * self.size / SECTOR
        return self.blend(throughput * self.together + c.per_barrier, alone, serial)

    @functools.cached_property
    def in_flight(self) -> Column:
        """Loads that overlap; in effect all of them, if the pipeline holds the whole loop."""
        g = self.g
        return np.where(g.stages >= g.k_steps * g.tiles / g.blocks, 99, np.maximum(g.stages - 1, 1))

    def k_step_parts(self) -> tuple[dict[str, Column], Column]:
        """Clocks for which one block's k step keeps each unit busy, and for which it waits for loads."""
        g, c, hardware = self.g, self.costs, self.plan.task.hardware
        depth = g.tile[2] * self.size
        covered = [np.maximum(tile, part) for tile, part in zip(g.tile, g.warp_tile, strict=False)]
        warps = g.math_warps * self.together / SCHEDULERS  # for each tensor core

        reads = writes = fetched = copies = stalls = np.zeros_like(depth)
        for axis, (load, phase) in enumerate(
            zip(g.loads, (self.phases.load_a, self.phases.load_b), strict=True)
        ):
            extent, tile_bytes = self.shape[axis], g.tile[axis] * depth * self.widths[axis]
            real = extent / (np.ceil(extent / g.tile[axis]) * g.tile[axis])
            refills = tile_bytes / (load.elements * self.size)
            reads = (
                reads
                + covered[0] * covered[1] * depth * self.widths[axis] / g.warp_tile[1 - axis] / phase.p_banks
            )
            misaligned = 1 - load.alignment / LINE
            detour = self.load_overhead(load, real) * (1 + c.second_fetch * misaligned)
            writes = writes + tile_bytes * detour * np.maximum(LINE / load.row_bytes, 1) ** c.short_rows
            # L2 serves a line faster to the further blocks that want it at the same time.
            readers = np.minimum(np.ceil(self.shape[1 - axis] / g.tile[1 - axis]), 16)
            repeats = c.repeats * (readers - 1) / load.multicast**c.multicast
            evicted = c.eviction * load.evict_first * ((readers > load.multicast) | (not self.misses_l2))
            lines = 1 + c.second_line * misaligned
            fetched = fetched + tile_bytes * real * lines * (1 + repeats + evicted * readers) / readers
            is_window = len(self.product.operands[axis].k.axes) > 1
            copies = copies + self.copy_instructions(phase, refills, warps) * (1 + c.windowed * is_window)
            waits = (g.stages == 1) | (load.vector * self.size < 4)  # where cp.async cannot serve
            stalls = stalls + waits * refills * np.ceil(phase.sweeps / g.unroll) * c.stall

        problem = self.plan.task.problem
        on_hopper = c.math_share * (c.fp8_share if problem.in_dtype == FLOAT8 else 1)
        share = on_hopper if hardware.peak_needs_later_mma else 0.95
        peak = hardware.flops_per_sm_clock(problem.in_dtype.is_integer, problem.sums_in_fp16)
        math = covered[0] * covered[1] * depth * self.product.terms / (peak * share * np.minimum(warps, 1))
        if problem.sums_in_fp16:
            promoted = covered[0] * covered[1] * (g.promote > 0) / np.maximum(g.promote, 1)
            math = math + promoted * self.promotion_clocks() / np.minimum(warps, 1)
        if problem.in_dtype == FLOAT8:
            slots = c.per_promotion + c.per_block_scale * self.product.has_block_scales
            promoted = covered[0] * covered[1] * g.tile[2] / FP8_PROMOTED_EVERY
            math = math + promoted * slots / (SCHEDULERS * WARP) / warps
        issue = copies * c.per_copy
        # A warp does one thing at a time; only other warps, or prefetch, hide its loads.
        exposed = c.exposed * (reads / SHARED_BYTES_PER_CLOCK / (1 + c.prefetch * g.prefetch) + issue)
        exposed = exposed / (1 + c.serpentine * g.serpentine + c.uniform_slots * g.uniform_slots)
        math = math + exposed / np.maximum(warps, 1)
        squared = g.squared_chunks * g.math_warps * WARP
        shared = self.shared_traffic(reads + squared * CHUNK, writes) / SHARED_BYTES_PER_CLOCK
        filled = np.minimum(g.blocks / self.together / hardware.sms, 1)
        fetch = overlapped(writes / c.sm_bytes, fetched * filled / c.l2_bytes, power=c.memory_blend)
        units = {"tensor cores": math, "shared memory": shared, "L2": fetch, "copy instructions": issue}
        rate = SCHEDULERS * WARP * np.minimum(warps / 2, 1)  # one warp alone cannot fill a scheduler
        if self.product.quantization:  # each warp along i converts the weights for itself
            slots = c.per_conversion + c.per_group * (1 + problem.zero_points) / (
                problem.group_size or np.inf
            )
            converted = g.tile[1] * g.tile[2] * self.product.terms * covered[0] / g.warp_tile[0]
            units["conversion"] = converted * slots / rate
            units["tensor cores"] = math + c.converting * units["conversion"] / np.maximum(warps, 1)
        if problem.norm:
            units["sums of squares"] = squared * c.per_square / rate
        return units, np.where(
            g.stages > 1, (c.refill + self.streaming_latency) / self.in_flight, 0
        ) + stalls * self.streaming_latency

    def promotion_clocks(self) -> float:
        """For which promoting one fp16 sum keeps an SM from multiplying. It is counted, not fitted."""
        return PROMOTION_INSTRUCTIONS / (SCHEDULERS * WARP)

    def load_overhead(self, load: Load[Column], in_bounds: Column) -> Column:
        """What a tile's load costs, relative to its size. `in_bounds` is its share within the tensor."""
        # A copy that bypasses L1 writes whole lines, which a padded row straddles.
        straddles = load.bypass_l1 * (load.pitch_bytes != load.row_bytes)
        overhead: Column = 1 + self.costs.straddle * straddles + self.costs.through_l1 * (1 - load.bypass_l1)
        return overhead

    def copy_instructions(self, phase: LoadPhase, refills: Column, warps: Column) -> Column:
        """That load one operand's k tile, one after another. Each scheduler has `warps`."""
        # An index is worked out once if the copy is unrolled, and on every sweep if not.
        rolled = 1 + self.costs.rolled * (phase.sweeps > self.g.unroll)
        issued = refills * phase.sweeps * rolled * self.g.threads / WARP
        serial: Column = issued / (SCHEDULERS * np.minimum(warps, 1))
        return serial

    def shared_traffic(self, reads: Column, writes: Column) -> Column:
        """The bytes that compete for shared memory's bandwidth."""
        return reads + writes

    def epilogue(self) -> Column:
        g, c, problem = self.g, self.costs, self.plan.task.problem
        sharing = np.where(g.cluster + g.grid_split > 1, g.split, 1)
        outputs = np.minimum(g.tile[0], self.shape[0]) * g.tile[1] / sharing
        work = c.per_output + c.per_store / g.store.vector + c.per_conflict / self.phases.p_staging
        work = work + c.per_epilogue * self.plan.task.epilogue_instructions
        inputs = self.plan.task.elementwise_inputs - (1 - c.preloaded) * g.store.preloaded
        work = work + c.per_input * inputs
        work = work + c.per_rolled_store / (g.unroll * g.store.vector)
        row = np.maximum(g.store.row_bytes, SECTOR)
        row = row * np.maximum(LINE / row, 1) ** c.short_stores
        row = row + c.half_sectors * SECTOR * (g.store.alignment < SECTOR)
        written = outputs * problem.out_dtype.size / g.store.row_bytes * row / c.store_bytes
        clocks = self.blend(outputs * work / (np.minimum(g.math_warps, SCHEDULERS) * WARP), written)
        return clocks + c.norm if problem.norm else clocks

    def reduction(self) -> Column:
        """Of the partial accumulators of split-K or stream-K."""
        g, c = self.g, self.costs
        partials = 4 * g.tile[0] * g.tile[1] / c.reduce_bytes
        sent = np.where(g.cluster > 1, 1 - 1 / g.split, 1) * np.ceil(g.tiles * g.split / self.sms)
        split = c.reduce + g.reuses_slots * c.handshake + partials * sent
        split = np.where(g.grid_split, c.second_kernel + partials * c.through_l2, split)
        streamed = c.stream + partials * (1 + np.ceil(g.blocks / g.tiles))
        return np.where(g.stream_k, streamed, np.where(g.split > 1, split, 0))

    def device_memory(self) -> Column:
        """Each wave reads the rows of A and B that it covers, unless L2 still holds them."""
        g, task, (m, n) = self.g, self.plan.task, self.shape
        hardware, line = task.hardware, self.product.depth * self.size
        wave = np.minimum(self.together * self.sms / g.split, g.tiles)
        down = np.maximum(g.raster * g.loads[1].multicast, wave / np.ceil(n / g.tile[1]))
        down = np.minimum(down, np.ceil(m / g.tile[0]))
        rows, columns = np.minimum(down * g.tile[0], m), np.minimum(wave / down * g.tile[1], n)
        columns, weights = columns * self.widths[1], n * self.widths[1]
        again = np.maximum((rows + columns) * g.tiles / wave - (m + weights) * self.batches, 0) * line
        crowding = min(min(m, weights) * line / (0.5 * hardware.l2_bytes), 1) ** 2
        kept = 0 if self.cold else self.costs.kept * min(hardware.l2_bytes, task.bytes)
        traffic = task.bytes - kept + again * crowding * self.costs.rereads
        per_clock = hardware.bandwidth_gbs * 1e3 / hardware.clock_mhz * self.costs.dram_share
        clocks: Column = traffic / per_clock
        return clocks
