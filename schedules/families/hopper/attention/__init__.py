"""Attention in the hopper family: a producer streams Q, K and V in with TMA, and each consumer takes 64 rows.

The stages that it shares with the mma family are in `rules/attention`.
"""

import contextlib
from collections.abc import Iterator

from tvm import tirx

from .... import ir
from ....aliases import IRExpr
from ....dag.attention import Attention
from ....hardware import WARP
from ....lowering.program import Program, cuda_source
from ....plan import Plan, PlanBuilder, Stage
from ....rules.attention import PROBABILITIES, SCORES, attention_source
from ....rules.attention.model import geometry_of
from ....rules.attention.output import Output
from ....rules.attention.softmax import OnlineSoftmax
from ....rules.attention.work import QueryTile, Work
from ....rules.common import require_instruction
from ....space import Binding, minimum, where
from ....task import Task
from ..parts import ClusterWriter
from ..wgmma import WARPGROUP_WARPS, WGMMA_M
from .loads import KeyLoad, QueryLoad
from .mainloop import Mainloop


class Scheduler:
    """A block takes one work tile, or stays and takes every so many."""

    def __init__(self, stage: Stage, work: Work) -> None:
        self._work, sms = work, stage.task.hardware.sms
        self.persistent = stage.knob("persistent", (0, 1), "one block for each SM, looping over tiles")
        has_several = (work.tiles > sms) & (work.split == 1)
        stage.require(self.persistent.implies(has_several), "a persistent block has more than one whole tile")
        self.blocks = stage.derive("blocks", where(self.persistent, minimum(work.items, sms), work.items))

    @contextlib.contextmanager
    def tiles(self, w: ClusterWriter) -> Iterator[tuple[IRExpr, QueryTile]]:
        """Each of this block's tiles, after how many of them came before."""
        if not w.at[self.persistent]:
            yield tirx.const(0), self._work.locate(w, w.block)
            return
        blocks, count = w.at[self.blocks], self._work.count(w)
        with w.loop("turn", (count + blocks - 1) // blocks) as turn:
            # Tiles get shorter as they go, so every other wave is dealt out backwards.
            item = w.let("item", turn * blocks + tirx.Select(turn % 2 > 0, blocks - 1 - w.block, w.block))
            with w.when(item < count):
                yield turn, self._work.locate(w, item)


def plan_attention(task: Task, family: str, attention: Attention) -> Plan:
    instruction = require_instruction(task, family, "wgmma")
    builder = PlanBuilder(task, family, instruction.unit)
    output, partial = builder.stage(builder.output), builder.stage(f"{builder.output}.partial")
    accumulator = builder.stage(builder.accumulator)
    probabilities, scores = builder.stage(PROBABILITIES), builder.stage(SCORES)
    v_shared, k_shared, q_shared = (
        builder.stage(f"{x.name}.shared") for x in (attention.v, attention.k, attention.q)
    )

    consumers = accumulator.knob("consumers", (1, 2, 3), "consumer warpgroups, of 64 rows each")
    widths = [x for x in range(16, 257, 16) if x < attention.keys + 16]
    tile_j = scores.knob("keys", widths, "the keys of one step")
    work = Work(output, partial, attention, output.derive("tile_i", consumers * WGMMA_M), tile_j)
    scheduler = Scheduler(output, work)
    softmax = OnlineSoftmax(scores, work, 1, tile_j, attention.head)
    q = QueryLoad(q_shared, work, consumers, scheduler.persistent)
    k, v = (KeyLoad(*x, work, consumers) for x in ((k_shared, attention.k), (v_shared, attention.v)))
    mainloop = Mainloop(accumulator, probabilities, instruction, softmax, consumers, (q, k, v))
    result = Output(partial, softmax, 1, consumers * WARPGROUP_WARPS * WARP)
    threads = output.derive("threads", (consumers * WARPGROUP_WARPS + mainloop.producer_warps) * WARP)
    modes = (0, 1) if task.problem.dependent_launch else (0,)
    dependent = output.knob("dependent_launch", modes, "set up while the previous kernel ends")
    shared_memory, shared_bytes = builder.plan_shared_memory(output)

    def begin_role(w: ClusterWriter, barrier: str) -> None:
        w.call(f"{barrier}<{w.at[threads]}>")
        if w.at[dependent]:
            w.call("griddep_wait")
            w.call("griddep_launch_dependents")

    def produce(w: ClusterWriter, is_first_warp: IRExpr) -> None:
        with w.when(is_first_warp):
            for load in q, k, v:
                load.set_up(w)
            w.call("fence_mbarrier_init")
        begin_role(w, "bar_arrive")
        mainloop.reallocate_registers(w, is_producer=True)
        with w.when(is_first_warp), w.when(ir.helper("elect_one", returns="bool")):
            w.clear(steps_before := w.registers("steps_before", 1, "int32"))
            with scheduler.tiles(w) as (turn, tile):
                with w.loop("step", tile.steps) as step:
                    k.load(w, tile, step, steps_before[0] + step)
                    with w.when(step < 1):  # only now, as the last tile may hold on to Q's slot for longer
                        q.load(w, tile, turn)
                    v.load(w, tile, step, steps_before[0] + step)
                w.assign(steps_before, 0, steps_before[0] + tile.steps)

    def consume(w: ClusterWriter) -> None:
        begin_role(w, "bar_sync")
        mainloop.reallocate_registers(w, is_producer=False)
        mainloop.open(w)
        w.clear(steps_before := w.registers("steps_before", 1, "int32"))
        with scheduler.tiles(w) as (turn, tile):
            result.emit(w, mainloop.emit(w, tile, turn, steps_before[0]))
            w.assign(steps_before, 0, steps_before[0] + tile.steps)

    def emit(at: Binding) -> Program:
        w = ClusterWriter(task, at, scheduler.blocks, threads, shared_memory, 1)
        producer_warp = at[consumers] * WARPGROUP_WARPS
        with w.when(w.warp >= producer_warp):
            produce(w, w.warp == producer_warp)
        with w.otherwise():
            consume(w)
        return w.finish(
            attention_source(task.problem)
            + cuda_source(__package__.rpartition(".")[0], "hopper")
            + mainloop.wgmma_source(at),
            dependent=bool(at[dependent]),
            whole_sm=bool(at[mainloop.reallocates]),
            row_tiles=None if at[scheduler.persistent] else work.row_tiles(at),
        )

    geometry = geometry_of(
        work,
        warp_tile=(WGMMA_M, tile_j),
        blocks=scheduler.blocks,
        threads=threads,
        math_warps=consumers * WARPGROUP_WARPS,
        registers=mainloop.registers,
        shared_bytes=shared_bytes,
        stages=minimum(k.ring.stages, v.ring.stages),
        prefetch=mainloop.overlap,
        ping_pong=mainloop.ping_pong,
        dependent_launch=dependent,
    )
    return builder.finish(geometry, emit)
