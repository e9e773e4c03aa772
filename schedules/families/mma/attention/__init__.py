"""Attention in the mma family: all threads copy K and V with cp.async, and each warp takes its own rows.

The stages that it shares with the hopper family are in `rules/attention`. For decoding, where there are
too few rows to go round, warps also take slices of each step's keys, which are merged as splits are.
"""

from ....dag.attention import Attention
from ....hardware import WARP
from ....lowering.program import Program
from ....lowering.writer import KernelWriter
from ....plan import Plan, PlanBuilder
from ....rules.attention import PROBABILITIES, SCORES, attention_source
from ....rules.attention.model import geometry_of
from ....rules.attention.output import Output
from ....rules.attention.softmax import OnlineSoftmax
from ....rules.attention.work import Work
from ....rules.common import require_instruction
from ....rules.repair import FIRST_DEPENDENT_LAUNCH
from ....rules.tiled.fragments import FRAGMENT_ROWS
from ....space import Binding
from ....task import Task
from ..multistage import multistage_source
from .loads import RowCopy, padded_head
from .mainloop import Mainloop

MOST_WARPS = 8


def plan_attention(task: Task, family: str, attention: Attention) -> Plan:
    instruction = require_instruction(task, family, "mma")
    builder = PlanBuilder(task, family, instruction.unit)
    output, partial = builder.stage(builder.output), builder.stage(f"{builder.output}.partial")
    accumulator = builder.stage(builder.accumulator)
    builder.stage(PROBABILITIES)
    scores = builder.stage(SCORES)
    v_shared, k_shared, q_shared = (
        builder.stage(f"{x.name}.shared") for x in (attention.v, attention.k, attention.q)
    )

    down = accumulator.knob("warps_i", (1, 2, 4, 8), "warps that each take rows of their own")
    slices = accumulator.knob("warps_j", (1, 2, 4), "warps that share each step's keys")
    m_tiles = accumulator.knob("m_tiles", (1, 2), "tiles of 16 rows for a warp")
    accumulator.require(down * slices <= MOST_WARPS, "a block has at most 8 warps")
    threads = output.derive("threads", down * slices * WARP)
    widths = [x for x in range(16, 129, 16) if x < attention.keys + 16]
    keys = scores.knob("keys", widths, "the keys that a warp takes in one step")
    scores.require((slices - 1) * keys < attention.keys, "every warp has keys")
    tile_i, tile_j = (
        output.derive("tile_i", down * m_tiles * FRAGMENT_ROWS),
        scores.derive("tile_j", keys * slices),
    )
    work = Work(output, partial, attention, tile_i, tile_j)
    softmax = OnlineSoftmax(scores, work, m_tiles, keys, padded_head(attention))
    stages = accumulator.knob("stages", (2, 3, 4), "tiles of keys in flight")
    copies = (
        RowCopy(q_shared, attention.q, attention, tile_i, 1, threads),
        RowCopy(k_shared, attention.k, attention, tile_j, stages, threads),
        RowCopy(v_shared, attention.v, attention, tile_j, stages, threads),
    )
    mainloop = Mainloop(accumulator, q_shared, softmax, stages, copies)
    result = Output(partial, softmax, slices, threads)
    blocks = output.derive("blocks", work.items)
    may_overlap = task.problem.dependent_launch and task.hardware.capability >= FIRST_DEPENDENT_LAUNCH
    modes = (0, 1) if may_overlap else (0,)
    dependent = output.knob("dependent_launch", modes, "start while the previous kernel ends")
    shared_memory, shared_bytes = builder.plan_shared_memory(output)

    def emit(at: Binding) -> Program:
        w = KernelWriter(task, at, blocks, threads, shared_memory)
        if at[dependent]:
            w.call("griddep_wait")
            w.call("griddep_launch_dependents")
        first_row, k_slice = w.warp % at[down] * (at[m_tiles] * FRAGMENT_ROWS), w.warp // at[down]
        result.emit(w, mainloop.emit(w, work.locate(w, w.block), first_row, k_slice * at[keys]), k_slice)
        return w.finish(
            attention_source(task.problem) + multistage_source(instruction),
            dependent=bool(at[dependent]),
            row_tiles=work.row_tiles(at),
        )

    geometry = geometry_of(
        work,
        warp_tile=(m_tiles * FRAGMENT_ROWS, keys),
        blocks=blocks,
        threads=threads,
        math_warps=down * slices,
        registers=mainloop.registers,
        shared_bytes=shared_bytes,
        stages=stages,
        dependent_launch=dependent,
    )
    return builder.finish(geometry, emit)
