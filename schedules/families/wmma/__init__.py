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
    # Round figures near the mma family's, which has the same rules and far more records
    starting_costs = Costs(
        launch=3000, latency=250, miss_latency=250, math_share=0.45, refill=50, short_rows=0.7, straddle=1,
        through_l1=1, per_copy=25, stall=2, prefetch=4, store_bytes=20, blend=3, memory_blend=3,
    )  # fmt: skip
    # Fitted to 524 records: median error 17%, median Spearman 0.60
    costs = Costs(
        launch=3020, latency=254, miss_latency=250, l2_bytes=40.1, dram_share=0.833, math_share=0.297,
        sm_bytes=66.1, first_bytes=63.8, refill=50, short_rows=1.02, straddle=0.963, through_l1=1.54,
        kept=0.297, per_barrier=78.5, per_step=99.8, per_instruction=19.9, per_copy=18.8, windowed=0.501,
        stall=2.03, rolled=1.01, exposed=0.481, prefetch=4.01, per_epilogue=0.998, per_rolled_store=101,
        store_bytes=20.4, blend=2.38, memory_blend=2.37,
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
