"""Which tasks are likely to want the same schedules."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heron_tune.schedules.ops.attention.operator import Attention
from heron_tune.schedules.ops.custom.definition import Definition
from heron_tune.schedules.ops.custom.operator import Custom
from heron_tune.schedules.task import Task

OTHER_KIND = 2.0  # another operator, type or layout is as far as doubling two of the sizes
CHANNELS_LAST = ("c2d_nhwc", "c2d_ohwi", "dil")  # one kind, as their data is loaded in the same way


def nearest_first(tasks: Sequence[Task]) -> NDArray[np.intp]:
    """A row for each task: the places of all the others, the most similar first."""
    sizes, kinds = _coordinates(tasks)
    order = np.empty((len(tasks), len(tasks) - 1), np.intp)
    for place in range(len(tasks)):
        distance = _distances_from(place, sizes, kinds)
        distance[place] = np.inf
        order[place] = np.argsort(distance, kind="stable")[:-1]
    return order


def distances(task: Task, others: Sequence[Task]) -> NDArray[np.float64]:
    """In doublings of a size."""
    return _distances_from(0, *_coordinates([task, *others]))[1:]


def _coordinates(tasks: Sequence[Task]) -> tuple[NDArray[np.float64], NDArray[np.str_]]:
    kinds = np.array([(_operator_kind(x), _types(x), x.problem.layout) for x in tasks])
    return np.log2([_sizes(task) for task in tasks]), kinds


def _types(task: Task) -> str:
    if isinstance(task.operator, Attention):
        variant = task.operator.variant(task.problem)
        return f"{task.problem.in_dtype.name} {task.problem.args[-1]} {variant.band} {len(variant.others)}"
    return f"{task.problem.in_dtype.name} {task.problem.weight_dtype} {task.problem.scales}"


def _distances_from(place: int, sizes: NDArray[np.float64], kinds: NDArray[np.str_]) -> NDArray[np.float64]:
    apart: NDArray[np.float64] = np.abs(sizes - sizes[place]).sum(axis=1)
    apart += OTHER_KIND * (kinds != kinds[place]).sum(axis=1)
    return apart


@functools.lru_cache(maxsize=4096)
def _sizes(task: Task) -> list[float]:
    """For a GEMM these go as N, M and K: the work for each byte of either operand and of the output."""
    if isinstance(task.operator, Attention):  # the keys, the rows that share them, and how many such sets
        batch, heads, kv_heads, queries, keys, _ = task.problem.numbers
        return [keys, queries * heads / kv_heads, batch * kv_heads]
    tensors = task.tensors
    if task.operator.is_chain:  # the length of a row decides more than their number does
        columns = task.operator.terms(task.problem)
        return [columns, columns, task.flops / columns]
    named = {tensor.name: tensor for tensor in tensors}  # a user's operands may come in any order
    operands = named.get("A", tensors[0]), named.get("B", tensors[1])
    return [max(task.flops, 1) / tensor.bytes for tensor in (*operands, tensors[-1])]


@functools.lru_cache(maxsize=4096)
def _operator_kind(task: Task) -> str:
    if isinstance(task.operator, Custom):
        return _built_in_like(task.operator.definition)
    return CHANNELS_LAST[0] if task.problem.op in CHANNELS_LAST else task.problem.op


def _built_in_like(definition: Definition) -> str:
    """The built-in operator that reads its operands most as a user's own does."""
    term, spatial = definition.terms[0], set(range(len(definition.spatial)))
    if definition.combiners:
        return "softmax"
    if term.op != "mul":
        return "mean"
    for read in (x for x in term.walk() if x.op == "read" and len(x.args) > 2):
        if any(index.op != "axis" and index.axes & spatial for index in read.args):  # a window, or a stride
            return CHANNELS_LAST[0] if read.args[-1].op == "axis" else "c2d"
    first, second = (factor.axes & spatial for factor in term.args)
    if not (first and second):
        return "gemv"
    return "bmm" if first & second else "gemm"
