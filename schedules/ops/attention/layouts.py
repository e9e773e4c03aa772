"""How attention's operands lie in memory: the order of their axes, and their strides."""

from collections.abc import Sequence
from typing import TypeVar

from ...dtypes import Array
from ...kernel import KEYS, ROWS, Size
from ..problem import Problem, Shape, Tensor
from .variant import OPERANDS

T = TypeVar("T")

GRANULE = 8  # elements; rows are moved 16 bytes at a time


def full_shapes(problem: Problem) -> list[Shape]:
    batch, heads, kv_heads, queries, keys, head = problem.args
    of_queries, of_keys = (batch, heads, queries, head), (batch, kv_heads, keys, head)
    return [of_queries, of_keys, of_keys, of_queries]


def score_shape(problem: Problem) -> Shape:
    batch, heads, _, queries, keys, _ = problem.args
    return batch, heads, queries, keys


def operands(problem: Problem, orders: Sequence[str]) -> dict[str, Tensor]:
    """Q, K, V and the output. Those with strides or run-time lengths are all [B, H, S, D]."""
    found = {}
    for place, (name, shape) in enumerate(zip(OPERANDS, full_shapes(problem), strict=True)):
        varying = extents(problem, ("batch", "heads", "keys" if name in ("K", "V") else "queries", "head"))
        (_, heads, tokens, head), strides = shape, tuple[int | Size, ...]()
        if problem.strides and (given := problem.strides[place]):
            # An axis of extent 1 may be given any stride, and TMA would refuse some.
            strides = (*(stride if size > 1 else head for stride, size in zip(given, shape, strict=False)), 1)
        elif problem.layout == "BSHD":
            length = Size(1, (varying[2],)) if varying else tokens
            strides = length * heads * head, head, heads * head, 1
        found[name] = Tensor(
            name, in_order(orders[place], shape), problem.in_dtype, extents=varying, strides=strides
        )
    return found


def extents(problem: Problem, sides: Sequence[object]) -> tuple[str, ...]:
    """The `Tensor.extents` of a tensor whose sides have these names."""
    lengths: dict[object, str] = {
        "queries": ROWS if problem.rows else "",
        "keys": KEYS if problem.keys else "",
    }
    found = tuple(lengths.get(side, "") for side in sides)
    return found if any(found) else ()


def stride_obstacle(problem: Problem) -> str | None:
    if not problem.strides:
        return None
    if len(problem.strides) != len(OPERANDS) or any(len(x) not in (0, 3) for x in problem.strides):
        return "strides takes [batch, head, token], or [] if it is dense, for each of Q, K, V and the output"
    for name, given, shape in zip(OPERANDS, problem.strides, full_shapes(problem), strict=True):
        name, reach = "the output" if name == OPERANDS[-1] else name, shape[-1]
        for stride, extent in sorted(x for x in zip(given, shape, strict=False) if x[1] > 1):
            if stride % GRANULE:
                return f"the strides of {name} must be multiples of {GRANULE}, not {list(given)}"
            if stride < reach:
                return f"with strides {list(given)}, the elements of {name} {list(shape)} would overlap"
            reach += stride * (extent - 1)
    return None


def closed_up(strides: Shape, shape: Shape) -> Shape:
    """Strides in the same order, for a smaller shape, that leave a small gap after every axis."""
    closed, reach = list(strides), shape[-1]
    for place in sorted(range(len(strides)), key=strides.__getitem__):
        closed[place] = reach + GRANULE
        reach = closed[place] * shape[place]
    return tuple(closed)


def in_order(order: str, bhsd: Sequence[T]) -> tuple[T, ...]:
    return tuple(bhsd["BHSD".index(letter)] for letter in order)


def from_order(order: str, values: Sequence[T], missing: T) -> tuple[T, ...]:
    return tuple(values[order.index(letter)] if letter in order else missing for letter in "BHSD")


def _completed(order: str) -> str:
    return "".join(letter for letter in "BHSD" if letter not in order) + order


def as_bhsd(values: Array, order: str) -> Array:
    return values[(None,) * (4 - len(order))].transpose([_completed(order).index(x) for x in "BHSD"])


def from_bhsd(values: Array, order: str) -> Array:
    moved = values.transpose(["BHSD".index(x) for x in _completed(order)])
    return moved.reshape(moved.shape[-len(order) :])
