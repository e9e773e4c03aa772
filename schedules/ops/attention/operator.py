"""The attention operator: its keys, its tensors and its DAG."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from ...aliases import Index, IRExpr
from ...dtypes import BFLOAT16, BOOL, FLOAT16
from ...elementwise.nodes import apply, axis, constant, read, total
from ...errors import InputError
from ..custom.bounds import Scope
from ..custom.definition import Input
from ..operator import Formula, Operator, Placeholders
from ..problem import Arrays, Problem, Shape, Tensor, Values
from . import data
from .layouts import (
    GRANULE,
    as_bhsd,
    closed_up,
    extents,
    from_bhsd,
    from_order,
    full_shapes,
    in_order,
    operands,
    score_shape,
    stride_obstacle,
)
from .variant import AXES, MASK, MASKED, OPERANDS, Variant, from_text, scores_in

MASKS = ("additive", "boolean")
LAYOUTS = ("BHSD", "BSHD")
LARGEST_HEAD = 256


@functools.lru_cache(maxsize=256)
def attention_operator(definition: str) -> "Attention":
    return Attention(from_text(definition) if definition else None)


class Attention(Operator):
    """dense = softmax(score(Q @ Kᵀ)) @ V, for each head. A row with every key masked gives zeros.

    Each run of heads // kv_heads heads shares one head of K and V.
    """

    arguments = ("batch", "heads", "kv_heads", "queries", "keys", "head")
    scalable = ("batch", "kv_heads", "queries", "keys")
    step_cost = 4
    untiled = ("batch", "kv_heads")
    in_dtypes = (FLOAT16, BFLOAT16)
    layouts = (Problem.layout, "BSHD")
    is_product = False
    is_chain = True
    row_argument, key_argument = "queries", "keys"
    takes_attention_keys = True

    def __init__(self, own: Variant | None) -> None:
        self._own = own

    def variant(self, problem: Problem) -> Variant:
        if self._own:
            return self._own
        score = total() * float(problem.args[-1] ** -0.5 if problem.scale is None else problem.scale)
        variant = Variant(score, (None, 0 if problem.causal else None))
        if not problem.mask:
            return variant
        shape = tuple(x if x in AXES else 1 for x in problem.mask_shape)
        mask = read(MASK, *(constant(0) if x == 1 else axis(place) for place, x in enumerate(shape)))
        if problem.mask == "additive":
            score, dtype = score + mask, problem.in_dtype
        else:
            score, dtype = apply("if", apply("ne", mask, 0), score, MASKED), BOOL
        return replace(variant, score=score, others={MASK: Input(dtype, shape, MASK)})

    def obstacle(self, problem: Problem) -> str | None:
        _, heads, kv_heads, _, _, head = problem.args
        if head % GRANULE or head > LARGEST_HEAD:
            return f"head must be a multiple of {GRANULE} up to {LARGEST_HEAD}, not {head}"
        if heads % kv_heads:
            return f"heads must be a multiple of kv_heads, and {heads} is no multiple of {kv_heads}"
        if problem.in_dtype not in self.in_dtypes:
            return f"attention takes in_dtype float16 or bfloat16, not {problem.in_dtype.name}"
        if problem.out_dtype != problem.in_dtype:
            return f"attention's out_dtype must be its in_dtype, not {problem.out_dtype.name}"
        if problem.epilogue:
            return "attention takes no epilogue"
        if problem.scale is not None and not 1e-18 <= abs(problem.scale) <= 1e18:
            return f"the size of scale must be from 1e-18 to 1e18, not {problem.scale:g}"
        if self._own:
            return self._own_obstacle(problem, self._own)
        return _mask_obstacle(problem) or stride_obstacle(problem)

    def _own_obstacle(self, problem: Problem, variant: Variant) -> str | None:
        if problem.attention_keys or problem.least_rows or problem.layout != Problem.layout:
            key = [*problem.attention_keys, "a range of queries" if problem.least_rows else "layout"][0]
            return f"the definition says all about this attention, so {key} does not apply"
        for order, shape in zip(variant.orders, full_shapes(problem), strict=True):
            if math.prod(in_order(order, shape)) != math.prod(shape):
                return "the arguments contradict the operator's definition"
        definition = variant.definition(score_shape(problem))
        try:
            Scope(definition, definition.shape).check(variant.score)
        except InputError as error:
            return str(error)
        return None

    def shapes(self, problem: Problem) -> list[Shape]:
        orders = self.variant(problem).orders
        return [in_order(*x) for x in zip(orders, full_shapes(problem), strict=True)]

    def tensors(self, problem: Problem) -> list[Tensor]:
        return list(_tensors(self, problem))

    def terms(self, problem: Problem) -> int:
        return problem.numbers[-2]

    def flops(self, problem: Problem) -> int:
        batch, heads, _, queries, keys, head = problem.numbers
        return 4 * batch * heads * head * max(scores_in(self.variant(problem).band, queries, keys), 1)

    def traffic(self, problem: Problem) -> int:
        """The gaps of strided tensors are never read, nor are keys that the band hides from every query."""
        (low, high), (queries, keys) = self.variant(problem).band, problem.numbers[3:5]
        seen = max((keys if high is None else min(queries + high, keys)) - max(low or 0, 0), 0)
        sizes = {x.name: x.dense_bytes for x in self.tensors(problem)}
        return sum(size * seen // keys if name in ("K", "V") else size for name, size in sizes.items())

    def independent_arguments(self, problem: Problem) -> tuple[str, ...]:
        variant = self.variant(problem)
        return tuple(name for place, name in enumerate(self.untiled) if variant.repeats_along(place))

    def simpler(self, problem: Problem, share: Fraction) -> Iterator[Problem]:
        """Smaller groups. One of several heads keeps several, and an odd one stays odd."""
        group, kv_heads = problem.args[1] // problem.args[2], problem.args[2]
        smaller = max(math.ceil(group * share), 2) | group % 2
        yield self.resized(problem, "heads", min(smaller, group) * kv_heads)

    def resized(self, problem: Problem, argument: str, size: int) -> Problem:
        """`kv_heads` takes its groups along. Strided tensors keep their order and have small gaps."""
        smaller = super().resized(problem, argument, size)
        if argument == "kv_heads":
            smaller = super().resized(smaller, "heads", problem.args[1] // problem.args[2] * size)
        pairs = zip(problem.strides, full_shapes(smaller), strict=False)
        return replace(smaller, strides=tuple(closed_up(*x) for x in pairs))

    def structured_inputs(self, problem: Problem, rng: np.random.Generator) -> Arrays:
        return data.structured_inputs(self.tensors(problem)[:-1], self.terms(problem), rng)

    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        from tvm import te, tirx

        from ...elementwise.to_tvm import to_tvm

        variant, (_, heads, kv_heads, _, keys, head) = self.variant(problem), problem.args
        shape, orders = score_shape(problem), dict(zip(OPERANDS, variant.orders, strict=True))
        d = te.reduce_axis((0, head), "d")
        j0, j1, j2 = (te.reduce_axis((0, keys), "key") for _ in range(3))

        def operand(name: str, b: Index, h: Index, token: Index, d: Index) -> IRExpr:
            index = b, h if name == "Q" else h // (heads // kv_heads), token, d
            return inputs[name](*in_order(orders[name], index)).astype("float32")

        def score(b: Index, h: Index, i: Index, j: Index) -> IRExpr:
            value, (low, high) = to_tvm(variant.score, inputs, (b, h, i, j), [dots(b, h, i, j)]), variant.band
            for inside in ([] if low is None else [j - i >= low]) + ([] if high is None else [j - i <= high]):
                value = tirx.if_then_else(inside, value, to_tvm(MASKED, {}, ()))
            return value

        dots = te.compute(
            shape, lambda b, h, i, j: te.sum(operand("Q", b, h, i, d) * operand("K", b, h, j, d), d), "dots"
        )
        scores = te.compute(shape, score, "scores")
        row_max = te.compute(shape[:-1], lambda b, h, i: te.max(scores(b, h, i, j0), j0), "row_max")
        weights = te.compute(
            shape, lambda b, h, i, j: te.exp(scores(b, h, i, j) - row_max(b, h, i)), "weights"
        )
        row_sum = te.compute(shape[:-1], lambda b, h, i: te.sum(weights(b, h, i, j1), j1), "row_sum")
        sums = te.compute(
            (*shape[:-1], head),
            lambda b, h, i, e: te.sum(weights(b, h, i, j2) * operand("V", b, h, j2, e), j2),
            "sums",
        )

        def element(*index: Index) -> IRExpr:
            b, h, i, e = from_order(orders["dense"], index, 0)
            return sums(b, h, i, e) / row_sum(b, h, i)

        return element

    def values(self, problem: Problem, inputs: Arrays) -> Values:
        return self.answer(problem, inputs)[0]

    def answer(self, problem: Problem, inputs: Arrays) -> tuple[Values, float]:
        from .reference import attend

        variant = self.variant(problem)
        q, k, v = (as_bhsd(inputs[name], x) for name, x in zip("QKV", variant.orders, strict=False))
        output, largest_score = attend(variant, q, k, v, inputs)
        tolerance = data.tolerance(problem, variant.score, (q, k, v), largest_score)
        return np.ascontiguousarray(from_bhsd(output, variant.orders[-1])), tolerance


def _mask_obstacle(problem: Problem) -> str | None:
    shape = problem.mask_shape
    if problem.mask not in ("", *MASKS):
        return f"mask must be {' or '.join(MASKS)}, not {problem.mask!r:.40}"
    if not problem.mask and shape != AXES:
        return "mask_shape describes a mask; set mask too"
    if shape[3:] != AXES[3:] or any(x not in (name, "1") for x, name in zip(shape, AXES, strict=False)):
        return (
            f"mask_shape is [{', '.join(AXES)}], with 1 in place of any of the first three along which the "
            f"mask is broadcast, not [{', '.join(map(str, shape)):.60}]"
        )
    return None


@functools.lru_cache(maxsize=256)
def _tensors(operator: Attention, problem: Problem) -> tuple[Tensor, ...]:
    variant = operator.variant(problem)
    definition = variant.definition(score_shape(problem))
    tensors = operands(problem, variant.orders)
    for name, x in definition.inputs.items():
        tensors[name] = Tensor(name, x.shape, x.dtype, extents=extents(problem, variant.others[name].shape))
    spreads, names = data.spreads(problem, definition), variant.given or ("Q", "K", "V", *variant.others)
    return tuple(replace(tensors[name], spread=spreads.get(name, 1)) for name in (*names, "dense"))
