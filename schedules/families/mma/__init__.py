"""The mma family: the stages of `rules/warp`, around `mma.sync` and `ldmatrix`.

`ldmatrix` takes an address for each row, so tiles can be swizzled. It also has split-K, rasterisation,
persistent blocks and a serpentine order of its instructions.
Products that one static `s_tir` schedule cannot express take the rules of `multistage/` instead.
"""

from typing import TYPE_CHECKING

from ...analytic import AnalyticModel
from ...analytic.tensor_cores import Costs, TensorCoreModel
from ...dag import reduction_of
from ...dag.attention import attention_of
from ...geometry import Column, Geometry
from ...glossary import ACCUMULATOR, FRAGMENTS, SHARED_TILE, STAGING, Entry
from ...plan import Plan
from ...rules import attention as attention_rules
from ...rules.attention.model import AttentionCosts, AttentionModel
from ...rules.warp import GLOSSARY, WarpUnit, plan_warp_kernel
from ...task import Task
from ..protocol import Family
from .attention import plan_attention
from .intrinsics import MmaIntrinsics
from .multistage import GLOSSARY as MULTISTAGE_GLOSSARY
from .multistage import plan_multistage_kernel

if TYPE_CHECKING:
    from ...emulator import Helpers

UNIT = WarpUnit(
    "mma",
    MmaIntrinsics,
    packs_operands=True,
    splits_k=True,
    rasterizes=True,
    swizzles=True,
    persists=True,
    is_ptx=True,
)


class MmaModel(TensorCoreModel):
    # Fitted to 2,364 records: median error 9%, median Spearman 0.61
    costs = Costs(
        launch=3580, latency=147, miss_latency=212, l2_bytes=40.3, dram_share=0.916, math_share=0.64,
        fp8_share=0.24, packing=0.613, packing_launch=6460, per_block=211, sm_bytes=70.4, first_bytes=66.1,
        refill=49.2, repeats=0.458, short_rows=0.736, straddle=1, through_l1=1.06, kept=0.14, rereads=0.508,
        per_barrier=68.9, per_step=98.6, per_instruction=19.8, per_copy=25.1, windowed=0.475, stall=2.2,
        rolled=0.769, exposed=0.641, prefetch=5.99, serpentine=0.142, per_promotion=1.04, per_output=0.959,
        per_epilogue=0.624, per_input=8.44, per_store=12.8, per_rolled_store=69.8, per_conflict=1.68,
        store_bytes=20.7, short_stores=0.14, reduce=2400, reduce_bytes=9.82, blend=3.23, memory_blend=2.51,
    )  # fmt: skip


class MultistageModel(TensorCoreModel):
    # Fitted to 1,696 records: median error 5%, median Spearman 0.68
    costs = Costs(
        launch=2590, latency=212, miss_latency=691, l2_bytes=31, dram_share=0.895, math_share=0.468,
        fp8_share=0.28, per_block=215, sm_bytes=96.8, first_bytes=44.3, refill=147, repeats=0.589,
        short_rows=1.66, through_l1=0.309, kept=0.0698, rereads=0.501, per_barrier=161, per_step=91.7,
        per_instruction=16, per_copy=27.7, exposed=0.382, prefetch=1.11, per_conversion=4.2, per_group=16.5,
        converting=0.112, per_square=18.3, norm=131, per_epilogue=1.14, per_input=8.69, per_store=71.2,
        per_rolled_store=101, store_bytes=30.8, short_stores=0.151, reduce=2500, reduce_bytes=4.57,
        blend=3.17, memory_blend=4.07,
    )  # fmt: skip


class MmaAttentionModel(AttentionModel):
    starting_costs = AttentionCosts(math_share=0.6)
    # Fitted to 316 records: median error 10%, median Spearman 0.67
    costs = AttentionCosts(
        launch=2890, latency=506, miss_latency=528, l2_bytes=16.8, dram_share=0.75, math_share=0.373,
        overlap=864, sm_bytes=33.8, store_bytes=41.9, merge_bytes=13.5, per_score=6.46, per_change=6.25,
        per_warp_step=128, per_step=330, per_tile=980, per_merge=1080, waits=1.92, uneven=0.285,
        unsorted=0.873, spills=0.124, spill_power=12.5, blend=1.97,
    )  # fmt: skip


class Mma(Family):
    name = "mma"
    sums_in_fp16 = True
    takes_extensions = True
    glossary = (
        *attention_rules.GLOSSARY,
        Entry("mma_sync", "mma.sync", attention_rules.SCORES, reads="scores*"),
        Entry("ldmatrix", "ldmatrix", SHARED_TILE, reads="[QKV]_fragments"),
        *MULTISTAGE_GLOSSARY,
        *GLOSSARY,
        Entry("ldmatrix", "ldmatrix", FRAGMENTS),
        Entry("partial_shared.dyn_local", "clear an accumulator", ACCUMULATOR),
        Entry("clear_fp16", "clear an fp16 fragment", ACCUMULATOR),
        Entry("mma_sync", "mma.sync, in fp16", ACCUMULATOR, reads="unpromoted"),
        Entry("mma_sync", "mma.sync", ACCUMULATOR),
        Entry("mma_sync_promoted", "mma.sync, promoted to fp32", ACCUMULATOR),
        Entry("promote_and_store", "promote accumulators to fp32, and store them to shared memory", STAGING),
    )

    def plan(self, task: Task) -> Plan:
        if task.problem.op == "attention" and (attention := attention_of(task.problem)):
            return plan_attention(task, self.name, attention)
        if _is_multistage(task):
            return plan_multistage_kernel(task, self.name)
        return plan_warp_kernel(task, self.name, UNIT)

    def model(self, plan: Plan, geometry: Geometry[Column], cold: bool) -> AnalyticModel:
        if not plan.product:
            return MmaAttentionModel(plan, geometry, cold)
        return (MultistageModel if _is_multistage(plan.task) else MmaModel)(plan, geometry, cold)

    def emulated_helpers(self) -> "Helpers":
        from .emulation import HELPERS

        return HELPERS


def _is_multistage(task: Task) -> bool:
    return bool(task.problem.extensions) or len(reduction_of(task.problem).terms) > 1


FAMILY = Mma()
