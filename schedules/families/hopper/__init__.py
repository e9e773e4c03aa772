"""The hopper family: a producer thread streams tiles in with TMA, and consumer warpgroups run wgmma on them.

`product.py` plans a matrix product, and `attention/` plans attention.
"""

from typing import TYPE_CHECKING

from ...analytic import AnalyticModel
from ...dag.attention import attention_of
from ...geometry import Column, Geometry
from ...glossary import ACCUMULATOR, COMMON, OUTPUT, PARTIAL, SHARED_TILE, SQUARES, STAGING, Entry
from ...plan import Plan
from ...rules import attention as attention_rules
from ...rules.tiled import GLOSSARY
from ...task import Task
from ..protocol import Family
from .attention import plan_attention
from .model import HopperAttentionModel, HopperModel
from .product import plan_product

if TYPE_CHECKING:
    from ...emulator import Helpers


class Hopper(Family):
    name = "hopper"
    takes_extensions = True
    unused_factors = ("sweeps", "thread_util")  # no thread copies a tile
    glossary = (
        *attention_rules.GLOSSARY,
        Entry("wgmma", "wgmma, 64 x {0}", attention_rules.SCORES, reads="scores*"),
        Entry("load_coherent", "load a slice's partial accumulators", PARTIAL, reads="partial*"),
        Entry("store_pair", "stage a pair of results", STAGING, reads="pair"),
        *COMMON,
        *GLOSSARY,
        Entry("tma_load", "TMA load", SHARED_TILE),
        Entry("tma_prefetch", "TMA prefetch to L2", SHARED_TILE),
        Entry("wgmma", "wgmma, 64 x {0}", ACCUMULATOR),
        Entry("preload", "load {0} bytes of the epilogue's inputs, ahead of the mainloop", OUTPUT),
        Entry("stmatrix", "stmatrix", STAGING),
        Entry("stmatrix_trans", "stmatrix, transposed", STAGING),
        Entry("st_async_partials", "send the rows' squares to a peer block", PARTIAL, reads="table_part"),
        Entry("add_partials", "read the rows' squares", PARTIAL, reads="table_part"),
        Entry("total", "scale by the row's norm", SQUARES, reads="row_scales"),
        Entry("st_async_partials", "send partial accumulators to a peer block", PARTIAL),
        Entry("store_partials", "store partial accumulators for another block", PARTIAL),
        Entry("add_partials", "add another block's partial accumulators", PARTIAL),
        Entry("tma_store", "TMA store", OUTPUT),
        Entry("store_staged", "store {0} staged bytes", OUTPUT),
        Entry("dense", "store to global memory", OUTPUT),
        Entry("mbarrier_wait", "wait on the pipeline's mbarrier"),
        Entry("wgmma_wait", "wait for all wgmma but the last {0} groups"),
        Entry("mbarrier_wait_cluster", "wait for the peers' partial accumulators"),
        Entry("flag_acquire", "wait for another block's partial accumulators"),
    )

    def plan(self, task: Task) -> Plan:
        if task.problem.op == "attention" and (attention := attention_of(task.problem)):
            return plan_attention(task, self.name, attention)
        return plan_product(task, self.name)

    def model(self, plan: Plan, geometry: Geometry[Column], cold: bool) -> AnalyticModel:
        return (HopperModel if plan.product else HopperAttentionModel)(plan, geometry, cold)

    def emulated_helpers(self) -> "Helpers":
        from .emulation import HELPERS

        return HELPERS


FAMILY = Hopper()
