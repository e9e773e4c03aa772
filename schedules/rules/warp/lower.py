"""Lower a finished `s_tir` schedule to a Program."""

import functools
from collections.abc import Callable, Sequence

import tvm
from tvm import s_tir, tirx

from ... import ir
from ...aliases import PrimFunc, Stmt
from ...dag.concatenation import Concatenation
from ...lowering.hiding import despite_overflow, hide_constants, hiding
from ...lowering.program import Program, assemble, cuda_source
from ...shared_memory import SharedLayout
from ...task import Task
from .accumulator import Accumulator
from .addresses import split_addresses
from .loop_nest import LoopNest
from .pieces import read_in_place
from .pipeline import Pipeline, mainloop
from .scheduler import TileWalk, block_axis
from .tile_layout import TileLayout, place_tiles


def lower_schedule(
    task: Task,
    nest: LoopNest,
    tiles: dict[str, TileLayout],
    shared: SharedLayout,
    walk: TileWalk,
    scatter: Callable[[Stmt], Stmt],
    concatenations: Sequence[Concatenation],
    accumulator: Accumulator,
) -> Program:
    passes, promotion = s_tir.transform, accumulator.promotion
    module = nest.sch.mod
    for lower in (
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.LiftThreadBinding(),
        hiding(despite_overflow(passes.CompactBufferAllocation()), _hide_crops_to_one),
        passes.UnifyThreadBinding(),
        passes.LowerMatchBuffer(),
        passes.StmtSimplify(),
        passes.LowerOpaqueBlock(),
    ):
        module = lower(module)

    def expand(body: Stmt) -> Stmt:
        pipeline, k0 = Pipeline(walk, block_axis(product).var), mainloop(body).loop_var
        body = pipeline.synchronize(place_tiles(body, tiles, shared, pipeline.turn))
        return promotion.rewrite(nest, body, k0) if promotion else body

    # The product is the first kernel. With split-K, one that adds up the slices follows.
    function = functools.reduce(read_in_place, concatenations, module["main"])
    product, *rest = ir.statements(scatter(function.body))
    function = function.with_body(ir.sequence([ir.inside_threads(product, expand), *rest]))
    function = _simplified(function)

    # Last, because the simplifier proves more about bounds from the plain block index.
    product, *rest = ir.statements(function.body)
    function = function.with_body(ir.sequence([walk.deal_out(product), *rest]))
    helpers = cuda_source(__package__, "warp") + nest.intrinsics.helpers()
    split = functools.partial(split_addresses, uniform_slots=bool(nest.at[accumulator.uniform_slots]))
    return assemble(task, function, helpers, rewrite_flat=split)


def _hide_crops_to_one(body: Stmt) -> Stmt:
    """TVM solves a crop to one row or column as an equation, which can leak a loop's variable into a
    buffer's bounds. The staged result is whole tiles in any case.
    """
    return hide_constants(body, tirx.LT, lambda extent: extent == 1)


def _simplified(function: PrimFunc) -> PrimFunc:
    module = tirx.transform.ConvertSSA()(tvm.IRModule({"main": function}))
    return tirx.transform.StmtSimplify()(module)["main"]
