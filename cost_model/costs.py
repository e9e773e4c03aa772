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
    straddle: float = 0.5  # extra share for copies that bypass L1 into padded rows
    through_l1: float = 0.3  # and for those that pass through it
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
    # 416 records: median error 7%, median Spearman 0.74
    "wmma": Costs(
        math_share=0.605,
        launch=1570.0,
        per_block=224.0,
        per_cluster=300.0,
        per_multicast=500.0,
        latency=433.0,
        miss_latency=1170.0,
        sm_bytes=61.2,
        first_bytes=195.0,
        refill=138.0,
        l2_bytes=26.2,
        repeats=0.564,
        multicast=0.7,
        eviction=0.1,
        short_rows=0.698,
        straddle=0.197,
        through_l1=0.318,
        dram_share=0.823,
        rereads=0.5,
        per_barrier=31.9,
        per_step=25.1,
        per_instruction=67.8,
        per_copy=7.54,
        rolled=1.32,
        exposed=0.802,
        prefetch=4.0,
        per_output=0.731,
        per_store=3.52,
        per_rolled_store=355.0,
        per_conflict=6.0,
        store_bytes=43.4,
        reduce=3000.0,
        stream=3000.0,
        reduce_bytes=20.0,
        blend=1.89,
        memory_blend=22.4,
    ),
    # 885 records: median error 4%, median Spearman 0.77
    "mma": Costs(
        math_share=0.541,
        launch=550.0,
        per_block=101.0,
        per_cluster=300.0,
        per_multicast=500.0,
        latency=486.0,
        miss_latency=1600.0,
        sm_bytes=55.2,
        first_bytes=24.5,
        refill=62.2,
        l2_bytes=29.8,
        repeats=0.348,
        multicast=0.7,
        eviction=0.1,
        short_rows=0.484,
        straddle=1.53,
        through_l1=1.2,
        dram_share=0.865,
        rereads=0.5,
        per_barrier=165.0,
        per_step=274.0,
        per_instruction=80.0,
        per_copy=12.8,
        rolled=2.44,
        exposed=0.791,
        prefetch=4.0,
        per_output=0.681,
        per_store=3.0,
        per_rolled_store=191.0,
        per_conflict=6.0,
        store_bytes=19.2,
        reduce=3420.0,
        stream=3000.0,
        reduce_bytes=6.45,
        blend=5.81,
        memory_blend=7.18,
    ),
    # 3081 records: median error 4%, median Spearman 0.70
    "wgmma": Costs(
        math_share=0.988,
        launch=550.0,
        per_block=480.0,
        per_cluster=569.0,
        per_multicast=468.0,
        latency=604.0,
        miss_latency=282.0,
        sm_bytes=166.0,
        first_bytes=78.5,
        refill=155.0,
        l2_bytes=50.8,
        repeats=1.0,
        multicast=0.175,
        eviction=0.0502,
        short_rows=0.3,
        straddle=0.5,
        through_l1=0.3,
        dram_share=0.824,
        rereads=0.54,
        per_barrier=3.3,
        per_step=268.0,
        per_instruction=6.31,
        per_copy=120.0,
        rolled=1.0,
        exposed=0.08,
        prefetch=1.0,
        per_output=4.0,
        per_store=48.0,
        per_rolled_store=0.118,
        per_conflict=6.0,
        store_bytes=8.03,
        reduce=1390.0,
        stream=9920.0,
        reduce_bytes=9.62,
        blend=4.0,
        memory_blend=6.47,
    ),
}
