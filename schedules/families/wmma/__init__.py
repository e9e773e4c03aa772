"""The wmma family: the seven stages of `rules/warp`, around CUDA's opaque `nvcuda::wmma` fragments.

It gathers scattered operands where they lie, whereas mma packs them, so the search tries both ways.
"""

from typing import TYPE_CHECKING

from ...analytic.tensor_cores import Costs, TensorCoreModel
from ...geometry import Column, Geometry
from ...glossary import ACCUMULATOR, FRAGMENTS, STAGING, Entry
from ...plan import Plan
from ...rules.warp import GLOSSARY, WarpUnit, plan_warp_kernel
from ...task import Task
from ..protocol import Family
from .intrinsics import WmmaIntrinsics

if TYPE_CHECKING:
    from ...emulator import Helpers


class WmmaModel(TensorCoreModel):
    # Fitted to 416 records: median error 7%, median Spearman 0.74
    costs = Costs(
        math_share=0.605, launch=1570.0, per_block=224.0, per_cluster=300.0, per_multicast=500.0,
        latency=433.0, miss_latency=1170.0, sm_bytes=61.2, first_bytes=195.0, refill=138.0, l2_bytes=26.2,
        repeats=0.564, multicast=0.7, eviction=0.1, short_rows=0.698, straddle=0.197, through_l1=0.318,
        dram_share=0.823, rereads=0.5, per_barrier=31.9, per_step=25.1, per_instruction=67.8, per_copy=7.54,
        rolled=1.32, exposed=0.802, prefetch=4.0, per_output=0.731, per_store=3.52, per_rolled_store=355.0,
        per_conflict=6.0, store_bytes=43.4, reduce=3000.0, stream=3000.0, reduce_bytes=20.0, blend=1.89,
        memory_blend=22.4, per_promotion=0, per_input=0,
    )  # fmt: skip

    def promotion_clocks(self) -> float:
        """A fragment is converted by one more instruction, of 16 terms, at the rate of fp32 sums."""
        return super().promotion_clocks() + 2 * 16 / self.plan.task.hardware.flops_per_sm_clock()


class Wmma(Family):
    name = "wmma"
    sums_in_fp16 = True
    glossary = (
        *GLOSSARY,
        Entry("tvm_load_matrix_sync", "load_matrix_sync", FRAGMENTS),
        Entry("tvm_fill_fragment", "clear an fp16 fragment", ACCUMULATOR, reads="unpromoted"),
        Entry("tvm_fill_fragment", "clear a fragment", ACCUMULATOR),
        Entry("tvm_mma_sync", "mma_sync, in fp16", ACCUMULATOR, reads="unpromoted"),
        Entry("tvm_mma_sync", "mma_sync", ACCUMULATOR),
        Entry("tvm_store_matrix_sync", "store_matrix_sync", STAGING),
    )

    def plan(self, task: Task) -> Plan:
        return plan_warp_kernel(task, self.name, WarpUnit("wmma", WmmaIntrinsics))

    def model(self, plan: Plan, geometry: Geometry[Column], cold: bool) -> WmmaModel:
        return WmmaModel(plan, geometry, cold)

    def emulated_helpers(self) -> "Helpers":
        from .emulation import HELPERS

        return HELPERS


FAMILY = Wmma()
