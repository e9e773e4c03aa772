"""Expressions computed by NumPy, in float64 and int64, a block at a time."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import TypeAlias

import numpy as np
from scipy import special

from ..dtypes import Array
from .nodes import COMPARISONS, Node

Block: TypeAlias = tuple[slice, ...]

OUTPUT_BLOCK = 2**16  # elements; small enough to stay in cache

OPERATIONS: dict[str, Callable[..., Array]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", *COMPARISONS)},
    **{op: getattr(np, op) for op in ("abs", "cos", "exp", "log", "sin", "sqrt", "tanh")},
    "div": np.divide,
    "floormod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "if": np.where,
    "erf": special.erf,
    "sigmoid": special.expit,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def apply_in_place(epilogue: Node, sums: Sequence[Array], inputs: Mapping[str, Array]) -> None:
    """The first of `sums` is overwritten. The epilogue rounds nothing, as no named one does."""
    values = sums[0]
    with np.errstate(all="ignore"):  # exp overflows to the right limit
        for block in blocks(values.shape, [set(range(values.ndim))], OUTPUT_BLOCK):
            values[block] = evaluated(epilogue, np.ogrid[block], [x[block] for x in sums], inputs)


def evaluated(
    root: Node, index: Sequence[Array], sums: Sequence[Array], inputs: Mapping[str, Array]
) -> Array:
    """The values on the open grid `index`, where the sums are `sums`."""
    known = {Node("axis", (), axis): x for axis, x in enumerate(index)}

    def value(node: Node) -> Array:
        if node.is_constant:
            return np.asarray(node.detail)
        if node.op == "sum":
            return np.asarray(sums[node.detail])
        if node.op == "cast":
            cast = value(node.args[0]).astype(node.detail.numpy)
            return cast.astype(np.int64 if node.detail.is_integer else np.float64)
        if node not in known:
            args = list(map(value, node.args))
            known[node] = (
                gather(inputs[node.detail], args) if node.op == "read" else OPERATIONS[node.op](*args)
            )
        return known[node]

    return value(root)


def gather(tensor: Array, index: Sequence[Array]) -> Array:
    """An index outside the tensor is clamped: it can only be under a condition that drops the element."""
    inside = tuple(np.clip(x, 0, size - 1) for x, size in zip(index, tensor.shape, strict=True))
    elements: Array = tensor[inside].astype(np.int64 if tensor.dtype.kind in "iu" else np.float64)
    return elements


def blocks(extents: Sequence[int], groups: Sequence[Set[int]], most: int) -> Iterator[Block]:
    """Blocks that cover `extents`, each with at most `most` elements along any one group of axes."""
    sides = list(extents)
    for axes in groups:
        while math.prod(sides[axis] for axis in axes) > most:
            longest = max(axes, key=sides.__getitem__)
            sides[longest] = -(-sides[longest] // 2)
    pairs = zip(extents, sides, strict=True)
    return itertools.product(*([slice(x, min(x + side, n)) for x in range(0, n, side)] for n, side in pairs))
