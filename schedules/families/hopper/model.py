"""The analytic models of the hopper family: the shared ones, with TMA in place of threads that copy."""

from ...analytic.phases import LoadPhase
from ...analytic.tensor_cores import Costs, TensorCoreModel
from ...geometry import Column, Load
from ...rules.attention.model import AttentionCosts, AttentionModel
from .wgmma import PANEL_ROW


class HopperModel(TensorCoreModel):
    starting_costs = Costs(
        math_share=0.9, per_barrier=5, per_copy=30, exposed=0.02, per_rolled_store=0.1, reduce=600, blend=16
    )
    # Fitted to 10,270 records: median error 7%, median Spearman 0.64
    costs = Costs(
        launch=2550, latency=336, miss_latency=755, l2_bytes=31.1, dram_share=0.909, math_share=0.93,
        overlap=1480, early=0.627, packing=0.926, packing_launch=3080, packing_overlap=1780, per_block=1200,
        per_cluster=59.8, per_multicast=465, sm_bytes=83.7, first_bytes=228, refill=74.3, repeats=0.506,
        multicast=0.809, eviction=0.133, second_line=0.781, second_fetch=0.277, kept=0.166, rereads=0.748,
        per_barrier=9.75, per_step=192, per_instruction=13, per_copy=28.3, windowed=0.487, exposed=0.0204,
        per_conversion=2.79, per_group=39.5, converting=0.347, per_promotion=2.29, per_block_scale=1.68,
        per_square=21.1, norm=613, per_output=0.972, per_epilogue=1.32, per_input=21.9, preloaded=0.625,
        per_store=32.1, per_rolled_store=0.1, per_conflict=1.44, short_stores=0.184, half_sectors=4.99,
        reduce=616, handshake=374, second_kernel=1870, through_l2=0.997, stream=3070, reduce_bytes=8.85,
        blend=4.15, memory_blend=3.33,
    )  # fmt: skip

    def load_overhead(self, load: Load[Column], in_bounds: Column) -> Column:
        return in_bounds

    def copy_instructions(self, phase: LoadPhase, refills: Column, warps: Column) -> Column:
        return self.g.tile[2] * self.size / PANEL_ROW

    def shared_traffic(self, reads: Column, writes: Column) -> Column:
        return reads


class HopperAttentionModel(AttentionModel):
    # Fitted to 824 records: median error 7%, median Spearman 0.60
    costs = AttentionCosts(
        launch=2150, latency=454, miss_latency=888, l2_bytes=25, dram_share=0.786, math_share=0.998,
        overlap=2130, sm_bytes=36.7, store_bytes=18.3, merge_bytes=36, per_score=9.54, per_change=9.02,
        per_warp_step=105, per_step=210, per_tile=2270, per_merge=1530, prefetch=0.232, ping_pong=0.24,
        persistent=1.54, waits=0.885, uneven=0.287, unsorted=1.07, spills=0.119, spill_power=8.54, blend=2.59,
    )  # fmt: skip
