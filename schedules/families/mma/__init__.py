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
    # Fitted to 885 records: median error 4%, median Spearman 0.77
    costs = Costs(
        math_share=0.541, launch=550.0, per_block=101.0, per_cluster=300.0, per_multicast=500.0,
        latency=486.0, miss_latency=1600.0, sm_bytes=55.2, first_bytes=24.5, refill=62.2, l2_bytes=29.8,
        repeats=0.348, multicast=0.7, eviction=0.1, short_rows=0.484, straddle=1.53, through_l1=1.2,
        dram_share=0.865, rereads=0.5, per_barrier=165.0, per_step=274.0, per_instruction=80.0,
        per_copy=12.8, rolled=2.44, exposed=0.791, prefetch=4.0, per_output=0.681, per_store=3.0,
        per_rolled_store=191.0, per_conflict=6.0, store_bytes=19.2, reduce=3420.0, stream=3000.0,
        reduce_bytes=6.45, blend=5.81, memory_blend=7.18,
        per_group=0, converting=0, per_promotion=0, per_block_scale=0, per_input=0,
    )  # fmt: skip


class MultistageModel(TensorCoreModel):
    costs = MmaModel.costs


class MmaAttentionModel(AttentionModel):
    starting_costs = AttentionCosts(math_share=0.6)
    costs = starting_costs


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
