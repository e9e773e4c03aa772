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
from ..ops.problem import Arrays, Tensor, lengths_of
from .interpreter import statement
from .memory import POISON, Fault, Memory, Pointer
from .state import LANES, Block, Helpers, Wait, Warp
from .tma import MappedTensor

Arguments: TypeAlias = dict[Var, Pointer | MappedTensor | int]


def run_program(program: Program, inputs: Arrays, helpers: Helpers) -> Array:
    """Returns the output, which starts out poisoned. Run-time lengths are those of the inputs."""
    tensors = program.task.tensors
    lengths = lengths_of(tensors, [inputs[x.name].shape for x in tensors[:-1]])
    *given, output = (x.at(*lengths) for x in tensors)
    launches = [x.at(*lengths) for x in program.all_launches]
    memories = {x.name: Memory(x.name, x.bytes) for x in (*given, output)}
    for x in given:
        x.view(memories[x.name].bytes)[...] = inputs[x.name]
    for name, size in program.workspaces:
        memories[name] = Memory(name, size, fill=0) if name in COUNTERS else Memory(name, size)
    if prepare := program.prepare:
        memories[prepare.packed] = Memory(prepare.packed, prepare.bytes)
    with np.errstate(all="ignore"):  # poison is NaN
        for launch in launches:
            function = program.module[launch.function]
            body = statement(function.body)
            warps = _warps(program, launch, _arguments(function, launch, memories), helpers)
            _interleave({warp: body(warp) for warp in warps})
    return _result(output, memories[output.name])


def _result(output: Tensor, memory: Memory) -> Array:
    elements, unwritten = output.view(memory.bytes), output.view(Memory("", output.bytes).bytes)
    result, elements[...] = elements.copy(), unwritten
    if stray := np.count_nonzero(memory.bytes != POISON):
        raise Fault(f"{stray} bytes between the output's elements changed")
    return result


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
