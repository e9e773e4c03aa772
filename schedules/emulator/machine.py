"""Runs every warp of a launch, each until it has to wait."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from ..aliases import PrimFunc, Var
from ..dtypes import Array, accumulator_type
from ..hardware import WARP
from ..kernel import COUNTERS, Launch, TensorMap
from ..lowering.program import Program
from ..ops.problem import Arrays
from ..task import Task
from .interpreter import statement
from .memory import Fault, Memory, Pointer
from .state import LANES, Block, Helpers, Wait, Warp
from .tma import MappedTensor

Arguments: TypeAlias = dict[Var, Pointer | MappedTensor | int]


def run_program(program: Program, inputs: Arrays, helpers: Helpers) -> Array:
    """Returns the output, which starts out poisoned. A run-time M is that of the inputs."""
    task, launches = program.task, program.all_launches
    if task.problem.rows:
        rows = len(inputs[task.tensors[0].name])
        task, launches = Task(task.problem.at_rows(rows), task.hardware), tuple(x.at(rows) for x in launches)
    output = task.tensors[-1]
    memories = {name: Memory.holding(name, values) for name, values in inputs.items()}
    for name, size in program.workspaces:
        memories[name] = Memory(name, size, fill=0) if name in COUNTERS else Memory(name, size)
    memories[output.name] = Memory(output.name, output.bytes)
    if prepare := program.prepare:
        memories[prepare.packed] = Memory(prepare.packed, prepare.bytes)
    with np.errstate(all="ignore"):  # poison is NaN
        for launch in launches:
            function = program.module[launch.function]
            body = statement(function.body)
            warps = _warps(program, launch, _arguments(function, launch, memories), helpers)
            _interleave({warp: body(warp) for warp in warps})
    return memories[output.name].array(output.dtype.numpy, output.shape)


def _arguments(function: PrimFunc, launch: Launch, memories: Mapping[str, Memory]) -> Arguments:
    def value(argument: str | int | TensorMap) -> Pointer | MappedTensor | int:
        if isinstance(argument, int):
            return argument
        if isinstance(argument, TensorMap):
            return MappedTensor(argument, memories[argument.tensor])
        return Pointer(memories[argument], 0)

    return dict(zip(function.params, map(value, launch.arguments), strict=True))


def _warps(program: Program, launch: Launch, arguments: Arguments, helpers: Helpers) -> Iterator[Warp]:
    cluster: list[Block] = []
    width, height, _ = launch.block
    problem = program.task.problem
    operand = problem.in_dtype
    accumulator = problem.accumulate if problem.sums_in_fp16 else accumulator_type(operand)
    for y, x in itertools.product(range(launch.grid[1]), range(launch.grid[0])):
        cluster = cluster if x % launch.cluster else []
        shared = Memory("shared memory", launch.shared_bytes)
        cluster.append(block := Block((x, y), shared, cluster, operand, accumulator, helpers))
        for index in range(width * height // WARP):
            row, first = divmod(index * WARP, width)
            threads = first + LANES, row
            block.warps.append(
                Warp(block, index, threads, dict(arguments), overlaps_previous_kernel=launch.dependent)
            )
        yield from block.warps


def _interleave(running: dict[Warp, Iterator[Wait]]) -> None:
    waits: dict[Warp, Wait] = dict.fromkeys(running, lambda: True)
    while waits:
        stuck = True
        for warp in list(waits):
            while warp in waits and waits[warp]():
                stuck = False
                if wait := next(running[warp], None):
                    waits[warp] = wait
                else:
                    warp.finished = True
                    del waits[warp]
        if stuck:
            raise Fault(f"a deadlock: {len(waits)} warps wait for each other")
