"""The analytic model's constants. `python -m benchmarks.calibrate` fits them to measurements."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """What one unit's kernels pay, in clocks unless a comment says otherwise."""

    math_share: float = 0.62  # of the tensor cores' peak that this instruction reaches on Hopper
    launch: float = 2200
    per_block: float = 200  # starting one
    per_cluster: float = 300  # for each doubling of its size
    per_multicast: float = 500
    latency: float = 700  # of a load that hits L2
    miss_latency: float = 500  # added when it goes to device memory
    sm_bytes: float = 64  # that one SM can fetch in a clock
    first_bytes: float = 64  # the same, while the pipeline first fills
    refill: float = 200  # from a slot's last read to the start of its next load
    l2_bytes: float = 40  # that L2 serves in a clock, for each SM
    repeats: float = 0.4  # the cost of a line that another block reads too, relative to the first
    multicast: float = 0.7  # n sharers cut L2's traffic by n to this power
    eviction: float = 0.1  # extra share for hinting away a line that is read again
    short_rows: float = 0.3  # likewise, the cost of rows shorter than a cache line
    straddle: float = 0.5  # extra share for 16-byte copies into padded rows
    dram_share: float = 0.9  # of the nominal bandwidth
    rereads: float = 0.5  # share of the operands' repeated reads that miss a crowded L2
    per_barrier: float = 80  # for each k step, and hidden by nothing
    per_step: float = 100  # the least that a k step takes, apart from its instructions
    per_instruction: float = 20  # each depends on the one before it along k
    per_copy: float = 10  # one warp's copy instruction, or one TMA box
    rolled: float = 1  # extra share for a copy that is not unrolled
    exposed: float = 0.5  # share of a lone warp's loads that its arithmetic does not hide
    prefetch: float = 1  # how much of that prefetch wins back, relative to what is left
    per_output: float = 1  # issue slots, for each element that a thread stores
    per_store: float = 12
    per_rolled_store: float = 100
    per_conflict: float = 1.5
    store_bytes: float = 32  # that one SM can write in a clock
    reduce: float = 3000  # fixed cost of split-K
    stream: float = 3000  # fixed cost of stream-K
    reduce_bytes: float = 20  # partial sums that one SM moves in a clock
    blend: float = 4  # how sharply the busiest unit dominates: the p of a p-norm
    memory_blend: float = 6  # the same, where one of the units is the memory system


STARTING_POINTS = {
    "wmma": Costs(),
    "mma": Costs(),
    "wgmma": Costs(
        math_share=0.9, per_barrier=5, per_copy=30, exposed=0.02, per_rolled_store=0.1, reduce=600, blend=16
    ),
}

COSTS = {
    # 248 records: median error 9%, median Spearman 0.78
    "wmma": Costs(math_share=0.506, launch=550.0, per_block=153.0, per_cluster=300.0, per_multicast=500.0, latency=458.0, miss_latency=975.0, sm_bytes=59.4, first_bytes=222.0, refill=111.0, l2_bytes=53.1, repeats=0.373, multicast=0.7, short_rows=0.42, straddle=0.903, dram_share=1.0, rereads=0.5, per_barrier=107.0, per_step=26.6, per_instruction=64.1, per_copy=21.2, rolled=0.637, exposed=0.126, prefetch=1.52, per_output=0.867, per_store=5.86, per_rolled_store=317.0, per_conflict=1.37, store_bytes=31.6, reduce=3000.0, stream=3000.0, reduce_bytes=20.0, blend=1.89, memory_blend=9.92),
    # 348 records: median error 8%, median Spearman 0.73
    "mma": Costs(math_share=0.885, launch=550.0, per_block=111.0, per_cluster=300.0, per_multicast=500.0, latency=489.0, miss_latency=125.0, sm_bytes=104.0, first_bytes=229.0, refill=137.0, l2_bytes=19.1, repeats=0.135, multicast=0.7, short_rows=0.461, straddle=1.65, dram_share=0.632, rereads=0.5, per_barrier=320.0, per_step=89.9, per_instruction=17.9, per_copy=22.7, rolled=0.618, exposed=0.877, prefetch=4.0, per_output=0.953, per_store=4.02, per_rolled_store=260.0, per_conflict=6.0, store_bytes=29.3, reduce=757.0, stream=3000.0, reduce_bytes=5.61, blend=2.97, memory_blend=6.0),
    # 1378 records: median error 7%, median Spearman 0.64
    "wgmma": Costs(math_share=0.96, launch=550.0, per_block=50.0, per_cluster=75.0, per_multicast=659.0, latency=191.0, miss_latency=307.0, sm_bytes=72.6, first_bytes=213.0, refill=800.0, l2_bytes=37.1, repeats=0.794, multicast=0.175, short_rows=0.3, straddle=0.5, dram_share=1.0, rereads=0.125, per_barrier=3.02, per_step=267.0, per_instruction=15.4, per_copy=120.0, rolled=1.0, exposed=0.08, prefetch=1.0, per_output=1.2, per_store=48.0, per_rolled_store=0.106, per_conflict=5.11, store_bytes=21.4, reduce=2400.0, stream=6560.0, reduce_bytes=7.29, blend=5.41, memory_blend=1.84),
}
