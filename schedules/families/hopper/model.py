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
    # Fitted to 3081 records: median error 4%, median Spearman 0.70
    costs = Costs(
        math_share=0.988, launch=550.0, per_block=480.0, per_cluster=569.0, per_multicast=468.0,
        latency=604.0, miss_latency=282.0, sm_bytes=166.0, first_bytes=78.5, refill=155.0, l2_bytes=50.8,
        repeats=1.0, multicast=0.175, eviction=0.0502, short_rows=0.3, straddle=0.5, through_l1=0.3,
        dram_share=0.824, rereads=0.54, per_barrier=3.3, per_step=268.0, per_instruction=6.31,
        per_copy=120.0, rolled=1.0, exposed=0.08, prefetch=1.0, per_output=4.0, per_store=48.0,
        per_rolled_store=0.118, per_conflict=6.0, store_bytes=8.03, reduce=1390.0, stream=9920.0,
        reduce_bytes=9.62, blend=4.0, memory_blend=6.47, overlap=480.0,
        per_group=0, converting=0, per_promotion=0, per_block_scale=0, per_input=0, short_stores=0.1,
    )  # fmt: skip

    def load_overhead(self, load: Load[Column], in_bounds: Column) -> Column:
        return in_bounds

    def copy_instructions(self, phase: LoadPhase, refills: Column, warps: Column) -> Column:
        return self.g.tile[2] * self.size / PANEL_ROW

    def shared_traffic(self, reads: Column, writes: Column) -> Column:
        return reads


class HopperAttentionModel(AttentionModel):
    costs = AttentionCosts()
