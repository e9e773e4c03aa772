"""Random inputs for a task, the right answer, and how far from it a correct kernel may be.

The reference of a large task would take NumPy many seconds. So its inputs repeat along the axes that are
computed independently, and then the answer repeats too: NumPy works out one period, and every output
is still compared with it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .dtypes import TFLOAT32, Array
from .ops.problem import Arrays, Tensor
from .task import Task

CHUNK = 2**22
QUICK_COST = 2**21  # elements; NumPy takes about a tenth of a second over these
FLOPS_PER_ELEMENT = 1000  # that take as long as one element takes to draw or to finish
# Primes, so that a kernel that is off by a few tiles cannot land on equal data.
PERIODS = (1021, 509, 251, 127, 61, 31, 13, 7, 3)
SHORTEST_TILED_PERIOD = 61  # no tile's extent is a multiple of it
RAGGED_STEPS = ((36, 332), (-2, 130), (1, -2))  # of queries and keys: above the least, or below the most
LEAST_SAVING = 0.1  # of the cost, for which a period is halved


@dataclass(frozen=True)
class TestData:
    """A kernel is right if |output - expected| <= absolute + relative * |expected| everywhere."""

    inputs: Arrays
    expected: NDArray[np.float64]
    absolute: float
    relative: float


def make_test_data(task: Task, seed: int = 0) -> TestData:
    problem = task.problem
    rng = np.random.default_rng(seed)
    given = task.operator.structured_inputs(problem, rng)
    inputs = {x.name: given[x.name] if x.name in given else _random(x, rng) for x in task.tensors[:-1]}
    expected, absolute = task.operator.answer(problem, inputs)
    if problem.out_dtype.is_integer:
        return TestData(inputs, expected, 0, 0)
    return TestData(inputs, expected, absolute, 1.01 * problem.out_dtype.rounding + 2**-20)


def other_lengths(task: Task) -> list[tuple[int, int]]:
    """The run-time rows and keys, below the most, at which every kernel is checked.

    Beside the least, attention has ragged ones, with more keys than queries and with fewer. One of the two
    stays near its least, because other keys need a reference of their own.
    """
    rows, keys = task.problem.rows or [0], task.problem.keys or [0]
    steps = [(0, 0), *(RAGGED_STEPS if task.operator.key_argument else ())]
    found = ((_stepped(rows, down), _stepped(keys, across)) for down, across in steps)
    return [x for x in dict.fromkeys(found) if x != task.problem.most]


def _stepped(lengths: Sequence[int], step: int) -> int:
    return lengths[step % max(len(lengths) - 1, 1)]


def lengths_text(task: Task, rows: int, keys: int) -> str:
    names = ("queries" if task.operator.key_argument else "M", "keys")
    return " and ".join(f"{name} = {x}" for name, x in zip(names, (rows, keys), strict=True) if x)


def data_at(task: Task, data: TestData, rows: int, keys: int) -> TestData:
    """The corner of `data` that a call with these run-time lengths has, with its own answer.

    `data` is for the task, or for one period of it.
    """
    if (rows, keys) == task.problem.most:
        return data
    call = Task(task.problem.at(rows, keys), task.hardware)
    inputs = {x.name: data.inputs[x.name][tuple(map(slice, x.shape))] for x in call.tensors[:-1]}
    if keys == task.problem.most[1]:  # rows are computed independently
        expected = np.ascontiguousarray(data.expected[tuple(map(slice, call.tensors[-1].shape))])
        return TestData(inputs, expected, data.absolute, data.relative)
    expected, absolute = task.operator.answer(call.problem, inputs)
    return TestData(inputs, expected, absolute, data.relative)


@functools.lru_cache(maxsize=1024)
def one_period(task: Task) -> Task:
    """The task whose test data, repeated along each axis, is test data for `task`. It may be `task`."""
    period, arguments = task, task.operator.independent_arguments(task.problem)
    while _cost(period) > QUICK_COST:
        options = {name: _halved(period, name) for name in arguments}
        fit = (
            x for name, x in options.items() if name in task.operator.untiled or _tells_tiles_apart(x, task)
        )
        cheapest = min(fit, key=_cost, default=period)
        if _cost(cheapest) > (1 - LEAST_SAVING) * _cost(period):
            break
        period = cheapest
    return period


def _cost(task: Task) -> float:
    return sum(math.prod(tensor.shape) for tensor in task.tensors) + task.flops / FLOPS_PER_ELEMENT


def _halved(task: Task, argument: str) -> Task:
    """With `argument` cut to the next period that is about half of it or less, if there is one."""
    size = task.problem.args[task.operator.arguments.index(argument)]
    periods = (x * task.operator.period_granule(task.problem, argument) for x in PERIODS)
    size = next((x for x in periods if x <= 0.6 * size), size)
    return Task(task.operator.resized(task.problem.at(*task.problem.most), argument, size), task.hardware)


def _tells_tiles_apart(period: Task, task: Task) -> bool:
    """Only a batch of matrices or of images may have a short period."""
    sides = [pair for pair in zip(*(x.tensors[-1].shape for x in (period, task)), strict=True) if pair[1] > 1]
    tiled = sides[1:] if len(sides) > 2 else sides
    return all(short >= min(full, SHORTEST_TILED_PERIOD) for short, full in tiled)


def _random(tensor: Tensor, rng: np.random.Generator) -> Array:
    values = np.empty(tensor.shape, tensor.dtype.numpy)
    flat = values.reshape(-1)
    for start in range(0, flat.size, CHUNK):
        part = flat[start : start + CHUNK]
        if tensor.dtype.is_integer:
            part[:] = rng.integers(-128, 128, part.size, np.int8)
        elif tensor.spread == 0:  # a scale: near 1, but not so near that leaving it out passes
            part[:] = rng.uniform(1.1, 1.3, part.size)
        else:
            part[:] = rng.standard_normal(part.size, np.float32) * tensor.spread
    if tensor.dtype == TFLOAT32:  # drop the bits that tensor cores do not read
        flat.view(np.uint32)[:] &= np.uint32(0xFFFFE000)
    return values
