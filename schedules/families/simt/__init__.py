"""The simt family: plain CUDA cores, for reductions in which tensor cores would mostly multiply padding.

A thread takes a small tile of outputs and of terms, and loads what they touch in the widest vectors
that its alignment allows. Its accumulators are then added up across lanes and blocks. A chain of row
reductions has a kernel of its own, in `rows/`.
"""

from typing import TYPE_CHECKING

from tvm import tirx

from ...analytic import AnalyticModel
from ...dag import contraction_in, reduction_of
from ...dtypes import BFLOAT16, FLOAT8
from ...errors import InputError, OldGpuError
from ...geometry import Column, Geometry, Load, Store
from ...glossary import ACCUMULATOR, COMMON, PARTIAL, STAGING, Entry
from ...hardware import WARP
from ...lowering.program import Program, cuda_source
from ...lowering.writer import KernelWriter
from ...plan import Plan, PlanBuilder
from ...space import Binding, Term, maximum
from ...task import Task
from ..protocol import Family
from .accumulator import Accumulator
from .model import SimtModel
from .reduce import LaneReduction, SplitK
from .rows import GLOSSARY, plan_rows
from .rows.model import RowModel
from .tiling import Grid, OutputTiling, TermTiling, distinct_reads
from .traffic import Traffic

if TYPE_CHECKING:
    from ...emulator import Helpers

LOWEST = {BFLOAT16: 80, FLOAT8: 89}  # the compute capability that converts a type
MOST_REUSE = 4  # rows or columns, in a product that is worth trying without tensor cores
_NO_LOAD: Load[Term] = Load(1, 1, 0, 1, swizzled=1)


class Simt(Family):
    name = "simt"
    glossary = (
        *COMMON,
        *GLOSSARY,
        Entry("accumulator", "take in a piece's total", ACCUMULATOR, reads="subtotal"),
        Entry("accumulator", "add a term", ACCUMULATOR, reads="accumulator"),
        Entry("warp_reduce", "add across {0} lanes", STAGING),
        Entry("store_partial", "store a partial accumulator", PARTIAL, reads="partial*"),
        Entry("load_partial", "load a partial accumulator", PARTIAL, reads="partial*"),
        Entry("store_partial", "store a partial accumulator", STAGING),
        Entry("load_partial", "load a partial accumulator", STAGING),
    )

    def is_promising(self, task: Task) -> bool:
        try:
            product = contraction_in(reduction_of(task.problem), task.problem.in_dtype)
        except InputError:  # tensor cores have nothing to multiply
            return True
        has_only_wmma = task.hardware.capability < LOWEST[BFLOAT16]  # which has one accumulator
        return min(product.shape) <= MOST_REUSE or (product.terms > 1 and has_only_wmma)

    def plan(self, task: Task) -> Plan:
        _require_conversions(task)
        builder = PlanBuilder(task, self.name, unit=self.name)
        if task.operator.is_chain:
            return plan_rows(builder)
        reduction, reads = builder.reduction, distinct_reads(builder.reduction)
        output = builder.stage(builder.output)
        partial = builder.stage(f"{builder.output}.partial")
        staging = builder.stage(f"{builder.accumulator}.shared")
        accumulator_stage = builder.stage(builder.accumulator)

        outputs = OutputTiling(output, reduction, reads)
        terms = TermTiling(accumulator_stage, reduction, reads, outputs)
        lanes = LaneReduction(staging, outputs, terms)
        split = SplitK(partial, outputs, terms, lanes.count)
        grid = Grid(output, outputs, lanes.count, split.count)
        split.limit_workspace(grid.output_tiles)
        traffic = Traffic(outputs, terms, lanes.count)
        accumulator = Accumulator(accumulator_stage, reduction, terms, grid, traffic, reads)
        shared_memory, shared_bytes = builder.plan_shared_memory(output)

        def emit(at: Binding) -> Program:
            w = KernelWriter(task, at, grid.blocks * split.count, outputs.threads, shared_memory)
            thread = grid.locate(w)
            registers = accumulator.accumulate(w, thread)
            lanes.reduce(w, registers)
            is_writer = tirx.all(thread.lane < 1, thread.output_tile < at[grid.output_tiles])
            with w.when(is_writer), split.reduced(w, thread, registers):
                outputs.store(w, thread, registers)
            return w.finish(cuda_source(__package__, "simt"))

        (down, across), groups = outputs.tiles.last, maximum(outputs.threads // lanes.count, 1)
        a, b, *_ = [traffic.load(x, accumulator.unroll) for x in reads] + [_NO_LOAD] * 2
        geometry: Geometry[Term] = Geometry(
            tile=(down, across * groups, terms.tiles.volume * accumulator.unroll * lanes.count),
            warp_tile=(down, across),
            tiles=grid.blocks,
            k_steps=accumulator.steps,
            blocks=grid.blocks * split.count,
            threads=outputs.threads,
            math_warps=outputs.threads // WARP,
            registers=accumulator.registers,
            shared_bytes=shared_bytes,
            stages=1,
            loads=(a, b),
            store=Store(traffic.vector(reduction.output), across * reduction.output.itemsize),
            split=split.count,
            unroll=accumulator.unroll,
        )
        return builder.finish(geometry, emit)

    def model(self, plan: Plan, geometry: Geometry[Column], cold: bool) -> AnalyticModel:
        return (RowModel if plan.task.operator.is_chain else SimtModel)(plan, geometry, cold)

    def emulated_helpers(self) -> "Helpers":
        from .emulation import HELPERS

        return HELPERS


def _require_conversions(task: Task) -> None:
    dtype, hardware = task.problem.in_dtype, task.hardware
    if hardware.capability < (lowest := LOWEST.get(dtype, 0)):
        raise OldGpuError(
            f"{dtype.name} needs sm_{lowest} or later, and {hardware.name} is sm_{hardware.capability}",
            lowest,
        )


FAMILY = Simt()
