"""A matrix product in the hopper family: which parts it has, and which stage owns each.

`parts.py` gives the contracts between the parts of such a kernel, and `kernel.py` joins any set of them.

wgmma covers 64 rows of one operand and any multiple of 8 rows of the other. Inside a kernel these are
called X and Y: A and B, or B and A when the operands are swapped. Ragged edges need no code in the
mainloop, because TMA reads zeros outside a tensor and drops writes outside it.
"""

from collections.abc import Sequence

from ...dag import product_of
from ...geometry import Geometry
from ...lowering.program import Program
from ...plan import Plan, PlanBuilder
from ...rules.common import block_tile, require_instruction
from ...rules.pack import PackingKernel
from ...rules.tiled.block_scales import BlockScales
from ...rules.tiled.dequantize import Dequantizer
from ...rules.tiled.stages import ProductStages
from ...space import Binding, Term, where
from ...task import Task
from .consumers import Consumers
from .epilogue import StoreEpilogue
from .inbox import Inbox
from .kernel import WarpSpecializedKernel, dependent_launch
from .layouts import readable_by_tma
from .loads import MatrixDescriptors, TmaLoad, multicast
from .mainloop import InPlaceUpdate, Mainloop, PromotedUpdate
from .norm import ConsumerNorm, SquaringReader
from .partial import KPartition, ReducingEpilogue, split_k
from .parts import AccumulatorUpdate
from .pipeline import Pipeline
from .quantized import ConvertingUpdate, PackedLoad
from .scheduler import Grid, StaticScheduler
from .slices import SliceReduction
from .wgmma import WGMMA_M


def plan_product(task: Task, family: str) -> Plan:
    instruction = require_instruction(task, family, "wgmma")
    builder = PlanBuilder(task, family, instruction.unit)
    product = readable_by_tma(product_of(task.problem, instruction.operand), instruction)
    stages = ProductStages.of(builder, product, instruction.unit)
    output, partial, staging, accumulator, converting, squares, shared = stages

    # How the work is divided: into tiles, among a block's warpgroups, and among a cluster's blocks.
    tile = block_tile(output, product.shape, range(8, 257, 8), floor=WGMMA_M)
    consumers = Consumers(accumulator, instruction, product, tile)
    dequantizer = Dequantizer(converting, consumers, (64, 32, 128, 256)) if converting else None
    scales = BlockScales(accumulator, consumers) if product.has_block_scales else None
    norm = ConsumerNorm(squares, consumers) if squares else None
    consumers.limit_registers(
        (dequantizer.registers + 2 * dequantizer.converted if dequantizer else 0)
        + (scales.registers if scales else 0)
        + (norm.registers if norm else 0)
    )
    split = split_k(partial)
    cluster = multicast(shared[product.b], product.a, tile), multicast(shared[product.a], product.b, tile)
    grid = Grid(output, product, tile, consumers, cluster, split)
    k_partition = KPartition(partial, product, consumers, grid)

    # The parts
    scheduler = StaticScheduler(
        output, grid, k_partition.steps, k_partition.slices, k_partition.streamed_tiles, k_partition.stream_k
    )
    pipeline = Pipeline(accumulator, consumers, grid, k_partition.steps)
    a = TmaLoad(shared[product.a], product.a, consumers, grid, pipeline)
    weights: Sequence[TmaLoad | PackedLoad]
    update: AccumulatorUpdate
    in_place = [a]
    if converting and dequantizer:
        weights = [PackedLoad(shared[x], x, consumers, grid, pipeline) for x in product.operands[1:]]
        update = ConvertingUpdate(converting, consumers, dequantizer, [x.tiles for x in weights])
    else:
        weights = [TmaLoad(shared[x], x, consumers, grid, pipeline) for x in product.operands[1:]]
        in_place += weights
        update = InPlaceUpdate(consumers) if instruction.full_precision else PromotedUpdate(consumers, scales)
    reader = SquaringReader(norm, a, grid.persistent) if norm else None
    operands = [*map(MatrixDescriptors, in_place)]
    mainloop = Mainloop(accumulator, consumers, pipeline, operands, update, k_partition.is_whole, reader)
    store = StoreEpilogue(staging, product, consumers, grid, scheduler, k_partition.grid_split)
    inbox = Inbox(partial, consumers, grid, store, norm, sum(x.buffer.bytes for x in in_place))
    slices = SliceReduction(partial, k_partition.slices, consumers, grid, scheduler, store.direct)
    epilogue = ReducingEpilogue(k_partition, consumers, grid, scheduler, store, inbox, slices, norm)
    shared_memory, shared_bytes = builder.plan_shared_memory(output)

    # B is mostly weights, which wait for no kernel. If it is not, L2 still sees the later writes.
    early_loads = [x for x in weights if x.can_prefetch and not product.has_experts]
    dependent = dependent_launch(output, product, can_prefetch=bool(early_loads))
    kernel = WarpSpecializedKernel(
        task,
        shared_memory,
        consumers,
        grid,
        scheduler,
        pipeline,
        (a, *weights),
        mainloop,
        epilogue,
        dependent,
        early_loads,
        is_followed=k_partition.grid_split,
    )
    packing = PackingKernel(builder, product, dependent)

    def emit(at: Binding) -> Program:
        return packing.emit_ahead_of(at, slices.emit_after(at, kernel.emit(at)))

    swap, n = consumers.swap, consumers.wgmma_n
    geometry: Geometry[Term] = Geometry(
        tile=(*tile, consumers.tile_k),
        warp_tile=(where(swap, n, WGMMA_M), where(swap, WGMMA_M, n)),
        tiles=grid.rows.typical_tiles * grid.counts[1] * product.batches * grid.multicast_blocks,
        k_steps=k_partition.steps,
        blocks=scheduler.blocks,
        threads=grid.threads,
        math_warps=consumers.tile_warps,
        registers=consumers.registers,
        shared_bytes=shared_bytes,
        stages=pipeline.stages,
        loads=(a.geometry, weights[0].geometry),
        store=store.geometry,
        split=split * k_partition.slices,
        cluster=grid.cluster_size,
        raster=grid.raster,
        ping_pong=consumers.ping_pong,
        stream_k=k_partition.stream_k,
        grid_split=k_partition.grid_split,
        reuses_slots=inbox.in_slots,
        packs=packing.geometry,
        dependent_launch=dependent,
        squared_chunks=norm.chunks if norm else 0,
    )
    return builder.finish(geometry, emit, product)
