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
    "erf": special.erf,
    "sigmoid": special.expit,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def apply_in_place(epilogue: Node, sums: Sequence[Array], inputs: Mapping[str, Array]) -> None:
    """The first of `sums` is overwritten. The epilogue has no casts or conditions, as no named one does."""
    values = sums[0]
    with np.errstate(all="ignore"):  # exp overflows to the right limit
        for block in blocks(values.shape, [set(range(values.ndim))], OUTPUT_BLOCK):
            values[block] = _in_block(epilogue, block, sums, inputs)


def _in_block(root: Node, block: Block, sums: Sequence[Array], inputs: Mapping[str, Array]) -> Array:
    known: dict[Node, Array] = {
        Node("axis", (), axis): index for axis, index in enumerate(np.ix_(*(np.r_[x] for x in block)))
    }

    def value(node: Node) -> Array:
        if node.is_constant:
            return np.asarray(node.detail)
        if node.op == "sum":
            return np.asarray(sums[node.detail][block])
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
    elements: Array = tensor[inside].astype(np.int64 if tensor.dtype.kind == "i" else np.float64)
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
