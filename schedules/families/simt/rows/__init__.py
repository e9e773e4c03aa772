"""The simt family's kernel for a chain of row reductions, such as a softmax or a norm.

A row belongs to some lanes of a warp, to some warps of a block, or to a cluster. They pass over it once for
each link of the chain, and once more to write the output.
"""

from collections.abc import Sequence

from tvm import tirx

from ....aliases import IRExpr
from ....dag.access import Access
from ....dag.chain import Chain, Read, chain_of
from ....geometry import Load, Store
from ....glossary import ACCUMULATOR, OUTPUT, PARTIAL, STAGING, Entry
from ....hardware import WARP
from ....ir import itemsize
from ....lowering.program import Program, cuda_source
from ....lowering.writer import KernelWriter
from ....plan import Plan, PlanBuilder
from ....rules.repair import FIRST_DEPENDENT_LAUNCH
from ....space import Binding, Term, lookup, maximum
from .layout import RowLayout, Thread
from .loads import RowLoads, RowReader
from .model import RowGeometry
from .totals import RowTotals

GLOSSARY = (
    Entry("prefetch_line", "prefetch a line of weights into L2", OUTPUT),
    Entry("griddep_wait", "wait for the previous kernel"),
    Entry("load_piece", "load {0} bytes", "*.local"),
    Entry("subtotal", "take in a term", ACCUMULATOR, reads="subtotal"),
    Entry("combine_lanes", "combine across{1} lanes", STAGING),
    Entry("send_partial", "send a warp's total to each block of the cluster", PARTIAL),
    Entry("wait_for_partials", "wait for the cluster's totals"),
    Entry("combine_partials", "combine the totals of{1} warps", STAGING),
)


def plan_rows(builder: PlanBuilder) -> Plan:
    task, chain = builder.task, chain_of(builder.task.problem)
    output = builder.stage(builder.output)
    partial = builder.stage(f"{builder.output}.partial")
    staging = builder.stage(f"{builder.accumulator}.shared")
    accumulator = builder.stage(builder.accumulator)
    local = builder.stage("A.local")

    layout = RowLayout(output, partial, staging, accumulator, chain)
    loads = RowLoads(local, output, chain, layout)
    totals = RowTotals(staging, partial, chain, layout)
    may_overlap = task.problem.dependent_launch and task.hardware.capability >= FIRST_DEPENDENT_LAUNCH
    dependent = output.knob(
        "dependent_launch",
        (0, 1) if may_overlap else (0,),
        "set up, and prefetch the weights into L2, while the previous kernel ends",
    )
    shared_memory, shared_bytes = builder.plan_shared_memory(output)

    def emit(at: Binding) -> Program:
        w = KernelWriter(task, at, layout.blocks, layout.threads, shared_memory)
        thread = layout.locate(w)
        totals.set_up(w)
        if at[dependent]:
            loads.prefetch_weights(w)
            w.call("griddep_wait")
            w.call("griddep_launch_dependents")
        reader = RowReader(w, loads, thread)
        result = totals.reduce(w, thread, reader)
        (_store_rows if chain.keeps_columns else _store_totals)(w, chain, layout, thread, reader, result)
        return w.finish(
            cuda_source(__package__.rpartition(".")[0], "simt") + cuda_source(__package__, "rows"),
            cluster=at[layout.split],
            dependent=bool(at[dependent]),
            row_tiles=layout.grid(at),
        )

    return builder.finish(_geometry(chain, layout, loads, shared_bytes, dependent), emit)


def _store_rows(
    w: KernelWriter, chain: Chain, layout: RowLayout, thread: Thread, reader: RowReader, result: IRExpr
) -> None:
    buffer = w.tensors[chain.output.name]
    for tile in reader.sweep([result]):
        pieces, width = tile.pieces, layout.access_width(chain.output, tile.pieces.width)
        with w.unrolled("piece", pieces.count) as piece, w.unrolled("part", pieces.width // width) as part:
            registers = w.registers("results", width, str(buffer.dtype))
            with w.unrolled("entry", width) as entry:
                w.assign(registers, entry, reader.at(result, tile, piece, part * width + entry))
            target = layout.address(buffer, chain.output, thread, pieces.start(piece) + part * width)
            inside = tirx.all(thread.has_row, pieces.is_live(piece))
            w.call(f"store_vector<{width * chain.output.itemsize}>", target, registers.ptr_to([0]), inside)


def _store_totals(
    w: KernelWriter, chain: Chain, layout: RowLayout, thread: Thread, reader: RowReader, result: IRExpr
) -> None:
    buffer = w.tensors[chain.output.name]
    w.assign(registers := w.registers("results", 1, str(buffer.dtype)), 0, reader.of_row(result))
    target, inside = layout.address(buffer, chain.output, thread), tirx.all(thread.has_row, thread.sharer < 1)
    w.call(f"store_vector<{chain.output.itemsize}>", target, registers.ptr_to([0]), inside)


def _geometry(
    chain: Chain, layout: RowLayout, loads: RowLoads, shared_bytes: Term, dependent: Term
) -> RowGeometry[Term]:
    """The first load stands for what the reductions read, and the second for what only the output reads."""

    def load(reads: Sequence[Read]) -> Load[Term]:
        if not reads:
            return Load(0, 1, 0, 1, swizzled=1)
        size = itemsize(reads[0].tensor.dtype)
        return Load(
            elements=len(reads) * loads.count * layout.vector * layout.threads,
            row_bytes=layout.lanes * layout.vector * size,
            pitch_bytes=layout.vector * size,
            vector=width(reads[0].access),
            swizzled=1,
            evict_first=loads.cache == 2,
            bypass_l1=loads.cache == 1,
        )

    def width(access: Access | None) -> Term:
        return lookup(layout.vector, {n: layout.access_width(access, n) for n in layout.vector.values})

    return RowGeometry(
        tile=(layout.rows, 1, layout.lanes * layout.vector * loads.count),
        warp_tile=(maximum(WARP // layout.lanes, 1), layout.vector),
        tiles=layout.row_tiles,
        k_steps=loads.turns,
        blocks=layout.blocks,
        threads=layout.threads,
        math_warps=layout.threads // WARP,
        registers=loads.registers,
        shared_bytes=shared_bytes,
        stages=1,
        loads=(load(loads.early), load(loads.late)),
        store=Store(width(chain.output), layout.lanes * layout.vector * chain.output.itemsize),
        split=layout.split,
        cluster=layout.split,
        prefetch=loads.preloads,
        unroll=loads.count,
        dependent_launch=dependent,
        lanes=layout.lanes,
        rereads=loads.rereads,
    )
