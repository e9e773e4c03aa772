"""Test data on which a wrong key or mask shows, and how far from the answer a correct kernel may be."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...dtypes import Array
from ...elementwise.nodes import Node, constant, total
from ..custom.definition import Definition
from ..custom.spreads import POSITIVE, positive_inputs
from ..problem import Arrays, Problem, Tensor
from .variant import AXES, MASK, scale_of

SCORE_SPREAD = 2.0  # a few keys then outweigh the rest
KEPT_SHARE = 0.75  # of the keys, by a mask


def spreads(problem: Problem, definition: Definition) -> dict[str, float]:
    """The standard deviations that are not 1.

    What multiplies a distance, as ALiBi's slopes do, must be small, or else one key would take all.
    """
    *_, keys, head = problem.args
    operand = math.sqrt(SCORE_SPREAD / (abs(_slope(definition.result)) or 1) / math.sqrt(head))
    found = dict.fromkeys("QK", min(max(operand, 2**-6), 8))
    for product in (x for x in definition.result.walk() if x.op == "mul"):
        if any(x.is_static and x.axes & {AXES.index("queries"), AXES.index("keys")} for x in product.args):
            found |= dict.fromkeys(product.reads, SCORE_SPREAD / keys)
    return found | dict.fromkeys(positive_inputs(definition), POSITIVE)


def structured_inputs(tensors: Sequence[Tensor], keys: int, rng: np.random.Generator) -> Arrays:
    """V is bounded, because the tolerance grows with its largest element."""
    inputs: dict[str, Array] = {}
    for x in tensors:
        if x.name == "V":
            inputs[x.name] = (rng.random(x.shape, np.float32) * 4 - 2).astype(x.dtype.numpy)
        elif x.name == MASK or (x.dtype.is_integer and x.dtype.size == 1):
            inputs[x.name] = _random_mask(x, rng)
        elif x.dtype.is_integer:  # it may hold lengths, or labels that are compared
            inputs[x.name] = rng.integers(0, rng.choice([3, keys + 1], x.shape)).astype(x.dtype.numpy)
    return inputs


def tolerance(problem: Problem, score: Node, operands: Sequence[Array], largest_score: float) -> float:
    """An output is a mean of V's rows, so it is off by at most the weights' error times V's largest."""
    q, k, v = operands
    largest_dot = _longest_row(q) * _longest_row(k) * abs(_slope(score))
    in_float32 = 1e-5 + (largest_score + largest_dot) * 2**-22 + problem.numbers[-2] * 2**-27
    return (problem.in_dtype.rounding + in_float32) * _longest_row(v[..., None])


def _longest_row(values: Array) -> float:
    squares = np.square(values.astype(np.float32)).sum(axis=-1)
    return math.sqrt(squares.max(where=np.isfinite(squares), initial=0))


@functools.lru_cache(maxsize=256)
def _slope(score: Node) -> float:
    """Roughly how fast the score grows with a small dot product, where nothing masks it."""
    if scale := scale_of(score):
        return scale
    from ...elementwise.to_numpy import evaluated  # which loads SciPy

    def unmasked(node: Node) -> Node:
        if node.op == "if" and total() not in node.args[0].walk():
            return unmasked(max(node.args[1:], key=lambda x: (total() in x.walk(), x.is_zero)))
        return (
            constant(1.0)
            if node.op == "read"
            else Node(node.op, tuple(map(unmasked, node.args)), node.detail)
        )

    with np.errstate(all="ignore"):
        ends = [evaluated(unmasked(score), [np.array(0)] * len(AXES), [np.array(x)], {}) for x in (0.0, 1.0)]
        return float(np.nan_to_num(ends[1] - ends[0], nan=1, posinf=1, neginf=1))


def _random_mask(tensor: Tensor, rng: np.random.Generator) -> Array:
    """The last row starts with many masked keys, as after padding, and the second has no others."""
    kept = rng.random(tensor.shape, np.float32) < KEPT_SHARE
    rows = kept.reshape(-1, tensor.shape[-1])
    rows[-1, : rows.shape[1] // 2] = False
    if len(rows) > 2:
        rows[1] = False
    if tensor.dtype.is_integer:
        return kept.astype(tensor.dtype.numpy)
    return np.where(kept, rng.standard_normal(tensor.shape, np.float32), -np.inf).astype(tensor.dtype.numpy)
