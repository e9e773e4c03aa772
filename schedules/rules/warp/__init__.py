"""The stages that the wmma and mma families share. Every warp loads, multiplies and stores.

    A.shared -> A.shared.*.matrix_a \\
                                     dense.*.accumulator -> dense.*.accumulator.shared -> dense
    B.shared -> B.shared.*.matrix_b /

Their rules emit by applying primitives to one `s_tir` schedule, which `lower.py` then pipelines.
"""

from dataclasses import dataclass

from ...aliases import BlockRV
from ...dag import Operand, contraction_in
from ...errors import InputError
from ...geometry import Geometry
from ...glossary import ACCUMULATOR, COMMON, OUTPUT, PARTIAL, SHARED_TILE, STAGING, Entry
from ...instructions import Unit
from ...lowering.program import Program
from ...plan import Plan, PlanBuilder
from ...space import Binding, Term
from ...task import Task
from ..common import require_instruction
from ..pack import PackingKernel
from .accumulator import FIRST_CP_ASYNC, Accumulator
from .index_range import limit_indices, require_a_point
from .intrinsics import KINDS, Intrinsics
from .layouts import lay_out_operands
from .lower import lower_schedule
from .operands import FragmentLoad, SharedCopy
from .output import BlockTiling, OutputStore, limit_threads
from .partial import split_k
from .scheduler import TileScheduler
from .staging import Staging, WarpTiling
from .tile_layout import TileLayout

GLOSSARY = (
    *COMMON,
    Entry("cp_async", "cp.async {0} bytes", SHARED_TILE),
    Entry("copy_sync", "copy {0} bytes", SHARED_TILE),
    Entry("*_tile_shared.dyn", "copy", SHARED_TILE),
    Entry("promote", "promote a fragment from fp16 to fp32", ACCUMULATOR),
    Entry("partial_shared.dyn", "store accumulators to shared memory", STAGING),
    Entry("partial", "store partial accumulators", PARTIAL),
    Entry("dense", "store to global memory", OUTPUT),
    Entry("cp_async_wait", "wait for all copies but the last {0} groups"),
)


@dataclass(frozen=True)
class WarpUnit:
    """What sets one of these families apart."""

    name: Unit
    intrinsics: type[Intrinsics]
    packs_operands: bool = False  # rather than gathering those that cp.async cannot load
    splits_k: bool = False
    rasterizes: bool = False
    swizzles: bool = False
    persists: bool = False
    is_ptx: bool = False  # so the order of its instructions and their addresses are ours to choose


def plan_warp_kernel(task: Task, family: str, unit: WarpUnit) -> Plan:
    instruction = require_instruction(task, family, unit.name)
    builder = PlanBuilder(task, family, unit.name)
    # Turing has no family that packs by choice, so there this one does.
    packs = unit.packs_operands or task.hardware.capability < FIRST_CP_ASYNC
    product = contraction_in(builder.reduction, instruction.operand)
    if product.terms > 1:
        raise InputError(
            f"{product.name} needs two accumulators, and the {family} family has one; try --family auto"
        )
    product = lay_out_operands(product, instruction, packs, task.frozen_weights)

    output = builder.stage(builder.output)
    blocks = BlockTiling(output, product)
    split = split_k(builder.stage(f"{builder.output}.partial"), blocks) if unit.splits_k else 1
    staging_stage = builder.stage(f"{builder.accumulator}.shared")
    warps = WarpTiling(staging_stage)
    threads = limit_threads(output, warps.count)
    scheduler = TileScheduler(output, blocks, split, unit.rasterizes, unit.persists)
    accumulator = Accumulator(
        builder.stage(builder.accumulator), instruction, blocks, warps.counts, split, unit.is_ptx
    )
    store = OutputStore(output, product, warps.count, split)
    limit_indices(output, blocks, accumulator, store, split)
    staging = Staging(staging_stage, accumulator, blocks, warps, store.position, scheduler.persistent)

    fragments, copies = {}, {}
    for x in (product.b, product.a):
        stage = builder.stage(f"{x.name}.shared.{unit.name}.{KINDS[x.axis]}")
        fragments[x] = FragmentLoad(stage, x, accumulator)
        stage = builder.stage(f"{x.name}.shared")
        copies[x] = SharedCopy(stage, fragments[x], blocks, warps.count, store.unroll, unit.swizzles)
    packing = PackingKernel(builder, product)
    shared_memory, shared_bytes = builder.plan_shared_memory(output)
    registers = accumulator.limit_registers([fragments[x].registers for x in product.operands], warps.count)
    scheduler.require_residence(accumulator.stages, shared_bytes, registers, threads)

    def emit(at: Binding) -> Program:
        nest = accumulator.tile_loops(at, unit.intrinsics)
        # Every stage is placed before any is tensorized, which hides its loops from the others.
        result = staging.place(nest)
        store.place(nest, result.copy, result.row_loop)
        loads: dict[Operand, BlockRV] = {}
        tiles: dict[str, TileLayout] = {}
        for x in (product.b, product.a):
            loads[x] = fragments[x].place(nest)
            tiles |= copies[x].place(nest, loads[x])
        tiles |= staging.tensorize(nest, result)
        for x in product.operands:
            fragments[x].tensorize(nest, loads[x])
        accumulator.tensorize(nest)

        layout = shared_memory.layout(at)
        program = lower_schedule(
            task,
            nest,
            tiles,
            layout,
            scheduler.walk(at),
            store.scatter,
            product.concatenations,
            accumulator,
        )
        return packing.emit_ahead_of(at, program)

    geometry: Geometry[Term] = Geometry(
        tile=(*blocks.tile, accumulator.k_tiles[0]),
        warp_tile=(accumulator.warp_tile(0), accumulator.warp_tile(1)),
        tiles=scheduler.tiles,
        k_steps=accumulator.k_steps,
        blocks=scheduler.blocks,
        threads=threads,
        math_warps=warps.count,
        registers=registers,
        shared_bytes=shared_bytes,
        stages=accumulator.stages,
        loads=(copies[product.a].geometry, copies[product.b].geometry),
        store=store.geometry(staging.row_elements, staging.pitch_bytes),
        split=split,
        raster=scheduler.raster,
        prefetch=accumulator.prefetch,
        serpentine=accumulator.serpentine,
        uniform_slots=accumulator.uniform_slots,
        unroll=store.unroll,
        packs=packing.geometry,
        promote=accumulator.promotion.interval if accumulator.promotion else 0,
    )
    require_a_point(plan := builder.finish(geometry, emit, product))
    return plan
