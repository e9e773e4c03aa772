"""The mma family's kernel for a run-time M, quantised weights, block scales, two terms, a norm or experts.

    for each k step:  wait for its slot;  __syncthreads;  cp.async the step `stages - 1` ahead
                      for each instruction's k:  ldmatrix or dequantise;  mma.sync
    add up the slices of k;  epilogue

Its rules write statements, as hopper's do, and share with those all that works on registers (`rules/tiled`).
"""

from ....dag import product_of
from ....geometry import Geometry, Store
from ....glossary import ACCUMULATOR, FRAGMENTS, PARTIAL, STAGING, Entry
from ....hardware import WARP
from ....instructions import Instruction
from ....lowering.program import Program, cuda_source
from ....lowering.writer import KernelWriter
from ....plan import Plan, PlanBuilder
from ....rules import tiled, warp
from ....rules.common import block_tile, require_instruction
from ....rules.pack import PackingKernel
from ....rules.tiled.block_scales import BlockScales
from ....rules.tiled.dequantize import Dequantizer
from ....rules.tiled.fragments import FRAGMENT_COLUMNS, FRAGMENT_ROWS, FragmentStore
from ....rules.tiled.norm import FoldedNorm
from ....rules.tiled.stages import ProductStages
from ....space import Binding, Term, where
from ....task import Task
from ..intrinsics import mma_source
from .grid import Grid, SplitK, WarpReduction
from .loads import PackedCopy, TileCopy, readable_by_cp_async
from .mainloop import ConvertedFragments, FragmentSource, LoadedFragments, Mainloop
from .warps import Pipeline, Warps

TILES = (8, 16, 32, 48, 64, 96, 128, 192, 256)
GLOSSARY = (
    *tiled.GLOSSARY,
    Entry("ldmatrix_x2", "ldmatrix", FRAGMENTS),
    Entry("store_partials", "store partial accumulators", PARTIAL, reads="partial*"),
    Entry("store_partials", "hand partial accumulators to the first warp along k", STAGING),
    Entry("add_partials", "add another warp's partial accumulators", STAGING),
    Entry("load_coherent", "load a slice's partial accumulators", PARTIAL, reads="partial*"),
    Entry("accumulator", "add scaled sums to the accumulator", ACCUMULATOR, reads="sums"),
)


def multistage_source(instruction: Instruction) -> str:
    """The device functions for cp.async, ldmatrix and mma.sync."""
    family = __package__.rpartition(".")[0]
    sources = cuda_source(warp.__name__, "warp"), mma_source(instruction), cuda_source(family, "mma")
    return "".join(sources) + cuda_source(__package__, "multistage")


def plan_multistage_kernel(task: Task, family: str) -> Plan:
    instruction = require_instruction(task, family, "mma")
    builder = PlanBuilder(task, family, instruction.unit)
    product = readable_by_cp_async(product_of(task.problem, instruction.operand), instruction)
    stages = ProductStages.of(builder, product, instruction.unit)
    output, partial, staging, accumulator, converting, squares, shared = stages

    tile = block_tile(output, product.shape, TILES, floor=64)
    warps = Warps(accumulator, product, tile)
    pipeline = Pipeline(accumulator, instruction, product)
    across_warps = WarpReduction(staging, warps)
    split = SplitK(partial, warps, pipeline)
    grid = Grid(output, warps, tile, split.count)
    norm = FoldedNorm(squares, warps, pipeline.tile_k, warps.threads) if squares else None
    split.limit_workspace(grid.tiles, norm)

    copies: list[TileCopy | PackedCopy] = []
    sources: list[FragmentSource] = []
    dequantizer = Dequantizer(converting, warps, (64, 32, 128)) if converting else None
    for x in product.operands:
        if dequantizer and x.axis:
            copies.append(
                packed := PackedCopy(shared[x], x, warps, tile[1], pipeline.tile_k, pipeline.stages)
            )
            sources.append(ConvertedFragments(packed.tiles, dequantizer, warps))
        else:
            copies.append(
                plain := TileCopy(shared[x], x, warps, tile[x.axis], pipeline.tile_k, pipeline.stages)
            )
            sources.append(LoadedFragments(plain, warps))
    scales = BlockScales(accumulator, warps) if product.has_block_scales else None
    mainloop = Mainloop(accumulator, warps, pipeline, copies, sources, dequantizer, scales, norm)
    store = FragmentStore(warps, task.problem.out_dtype, grid.overhangs)
    packing = PackingKernel(builder, product)
    shared_memory, shared_bytes = builder.plan_shared_memory(output)

    def emit(at: Binding) -> Program:
        w = KernelWriter(task, at, grid.blocks, warps.threads, shared_memory)
        with grid.own_tile(w) as (number, own, k_slice):
            sums = mainloop.emit(w, own, k_slice * at[split.steps], at[split.steps])
            with across_warps.reduced(w, sums[0]), split.reduced(w, sums, number, k_slice, at[grid.tiles]):
                if norm:
                    norm.scale_all(w, *sums)
                store.store_all(w, own, w.warp, sums[0])
        helpers = tiled.shared_source(task.problem) + multistage_source(instruction)
        return packing.emit_ahead_of(at, w.finish(helpers, row_tiles=grid.row_tiles(at)))

    x_extent, y_extent = warps.m_tiles * FRAGMENT_ROWS, warps.across * FRAGMENT_COLUMNS
    geometry: Geometry[Term] = Geometry(
        tile=(*tile, pipeline.tile_k),
        warp_tile=(where(warps.swap, y_extent, x_extent), where(warps.swap, x_extent, y_extent)),
        tiles=grid.typical_tiles,
        k_steps=split.steps,
        blocks=grid.typical_tiles * split.count,
        threads=warps.threads,
        math_warps=warps.threads // WARP,
        registers=mainloop.registers,
        shared_bytes=shared_bytes,
        stages=pipeline.stages,
        loads=(copies[0].geometry, copies[1].geometry),
        store=Store(store.vector, FRAGMENT_COLUMNS * task.problem.out_dtype.size),
        split=split.count,
        raster=grid.raster,
        prefetch=1,  # the loop over a slot is unrolled, so the compiler loads ahead
        unroll=64,
        packs=packing.geometry,
        squared_chunks=norm.chunks if norm else 0,
    )
    return builder.finish(geometry, emit, product)
