"""The attention operator: its tensors, its DAG, its test data and its tolerance."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ...aliases import Index, IRExpr
from ...dtypes import BFLOAT16, BOOL, FLOAT16, Array
from ...elementwise.nodes import Node, apply, axis, constant, read, total
from ...errors import InputError
from ...kernel import KEYS, ROWS, Size
from ..custom.bounds import Scope
from ..custom.definition import Input
from ..custom.spreads import POSITIVE, positive_inputs
from ..operator import Formula, Operator, Placeholders
from ..problem import Arrays, Problem, Shape, Tensor, Values
from .variant import AXES, MASKED, OPERANDS, Variant, from_text

T = TypeVar("T")

MASK, MASKS = "mask", ("additive", "boolean")
LAYOUTS = ("BHSD", "BSHD")
GRANULE, LARGEST_HEAD = 8, 256  # elements; rows are moved 16 bytes at a time
SCORE_SPREAD = 2.0  # in the test data: a few keys then outweigh the rest, so that a wrong one shows
KEPT_SHARE = 0.75  # of the keys, by a mask in the test data


@functools.lru_cache(maxsize=256)
def attention_operator(definition: str) -> "Attention":
    return Attention(from_text(definition) if definition else None)


class Attention(Operator):
    """dense = softmax(score(Q @ Kᵀ)) @ V, for each head. A row with every key masked gives zeros.

    Each run of heads // kv_heads heads shares one head of K and V.
    """

    arguments = ("batch", "heads", "kv_heads", "queries", "keys", "head")
    scalable = ("batch", "kv_heads", "queries", "keys")
    untiled = ("batch", "kv_heads")
    in_dtypes = (FLOAT16, BFLOAT16)
    layouts = (Problem.layout, "BSHD")
    is_product = False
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
        return _mask_obstacle(problem) or self._stride_obstacle(problem)

    def _own_obstacle(self, problem: Problem, variant: Variant) -> str | None:
        if problem.attention_keys or problem.least_rows or problem.layout != Problem.layout:
            key = [*problem.attention_keys, "a range of queries" if problem.least_rows else "layout"][0]
            return f"the definition says all about this attention, so {key} does not apply"
        for order, shape in zip(variant.orders, _full_shapes(problem), strict=True):
            if math.prod(in_order(order, shape)) != math.prod(shape):
                return "the arguments contradict the operator's definition"
        definition = variant.definition(_score_shape(problem))
        try:
            Scope(definition, definition.shape).check(variant.score)
        except InputError as error:
            return str(error)
        return None

    def _stride_obstacle(self, problem: Problem) -> str | None:
        if not problem.strides:
            return None
        if len(problem.strides) != len(OPERANDS) or any(len(x) not in (0, 3) for x in problem.strides):
            return (
                "strides takes [batch, head, token], or [] if it is dense, for each of Q, K, V and the output"
            )
        for name, given, shape in zip(OPERANDS, problem.strides, _full_shapes(problem), strict=True):
            name, reach = "the output" if name == OPERANDS[-1] else name, shape[-1]
            for stride, extent in sorted(x for x in zip(given, shape, strict=False) if x[1] > 1):
                if stride % GRANULE:
                    return f"the strides of {name} must be multiples of {GRANULE}, not {list(given)}"
                if stride < reach:
                    return f"with strides {list(given)}, the elements of {name} {list(shape)} would overlap"
                reach += stride * (extent - 1)
        return None

    def shapes(self, problem: Problem) -> list[Shape]:
        orders = self.variant(problem).orders
        return [in_order(*x) for x in zip(orders, _full_shapes(problem), strict=True)]

    def tensors(self, problem: Problem) -> list[Tensor]:
        return list(_tensors(self, problem))

    def terms(self, problem: Problem) -> int:
        return problem.numbers[-2]

    def flops(self, problem: Problem) -> int:
        from .reference import scores_in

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

    def resized(self, problem: Problem, argument: str, size: int) -> Problem:
        """Groups keep their size, and strided tensors keep their order and have small gaps."""
        smaller = super().resized(problem, argument, size)
        if argument == "kv_heads":
            smaller = super().resized(smaller, "heads", problem.args[1] // problem.args[2] * size)
        pairs = zip(problem.strides, _full_shapes(smaller), strict=False)
        return replace(smaller, strides=tuple(_closed_up(*x) for x in pairs))

    def spread(self, problem: Problem) -> float:
        """Of Q and of K."""
        slope = abs(_slope(self.variant(problem).score)) or 1
        return min(max(math.sqrt(SCORE_SPREAD / slope / math.sqrt(problem.args[-1])), 2**-6), 8)

    def structured_inputs(self, problem: Problem, rng: np.random.Generator) -> Arrays:
        """V is bounded, because the tolerance grows with its largest element."""
        inputs: dict[str, Array] = {}
        for x in self.tensors(problem)[:-1]:
            if x.name == "V":
                inputs[x.name] = (rng.random(x.shape, np.float32) * 4 - 2).astype(x.dtype.numpy)
            elif x.name == MASK or (x.dtype.is_integer and x.dtype.size == 1):
                inputs[x.name] = _random_mask(x, rng)
            elif x.dtype.is_integer:  # it may hold lengths, or labels that are compared
                limits = rng.choice([3, problem.args[-2] + 1], x.shape)
                inputs[x.name] = rng.integers(0, limits).astype(x.dtype.numpy)
        return inputs

    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        from tvm import te, tirx

        from ...elementwise.to_tvm import to_tvm

        variant, (_, heads, kv_heads, _, keys, head) = self.variant(problem), problem.args
        shape, orders = _score_shape(problem), dict(zip(OPERANDS, variant.orders, strict=True))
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
        """An output is a mean of V's rows, so it is off by at most the weights' error times V's largest."""
        from .reference import attend

        variant = self.variant(problem)
        q, k, v = (_as_bhsd(inputs[name], x) for name, x in zip("QKV", variant.orders, strict=False))
        output, largest_score = attend(variant, q, k, v, inputs)
        largest_dot = _longest_row(q) * _longest_row(k) * abs(_slope(variant.score))
        in_float32 = 1e-5 + (largest_score + largest_dot) * 2**-22 + self.terms(problem) * 2**-27
        tolerance = (problem.in_dtype.rounding + in_float32) * _longest_row(v[..., None])
        return np.ascontiguousarray(_from_bhsd(output, variant.orders[-1])), tolerance


def in_order(order: str, bhsd: Sequence[T]) -> tuple[T, ...]:
    return tuple(bhsd["BHSD".index(letter)] for letter in order)


def from_order(order: str, values: Sequence[T], missing: T) -> tuple[T, ...]:
    return tuple(values[order.index(letter)] if letter in order else missing for letter in "BHSD")


def _completed(order: str) -> str:
    return "".join(letter for letter in "BHSD" if letter not in order) + order


def _as_bhsd(values: Array, order: str) -> Array:
    return values[(None,) * (4 - len(order))].transpose([_completed(order).index(x) for x in "BHSD"])


def _from_bhsd(values: Array, order: str) -> Array:
    moved = values.transpose(["BHSD".index(x) for x in _completed(order)])
    return moved.reshape(moved.shape[-len(order) :])


def _longest_row(values: Array) -> float:
    squares = np.square(values.astype(np.float32)).sum(axis=-1)
    return math.sqrt(squares.max(where=np.isfinite(squares), initial=0))


def _full_shapes(problem: Problem) -> list[Shape]:
    batch, heads, kv_heads, queries, keys, head = problem.args
    of_queries, of_keys = (batch, heads, queries, head), (batch, kv_heads, keys, head)
    return [of_queries, of_keys, of_keys, of_queries]


def _score_shape(problem: Problem) -> Shape:
    batch, heads, _, queries, keys, _ = problem.args
    return batch, heads, queries, keys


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
    variant, spread, tensors = operator.variant(problem), operator.spread(problem), {}
    lengths = {"queries": ROWS if problem.least_rows else "", "keys": KEYS if problem.least_keys else ""}
    for name, shape, given in zip(
        OPERANDS, operator.shapes(problem), problem.strides or [()] * 4, strict=True
    ):
        length = lengths["keys" if name in ("K", "V") else "queries"]
        x = Tensor(name, shape, problem.in_dtype, spread, extents=("", "", length, "") if length else ())
        if given:  # an axis of extent 1 may have any stride, and TMA would refuse some
            x = replace(
                x, strides=(*(n if size > 1 else shape[-1] for n, size in zip(given, shape, strict=False)), 1)
            )
        elif problem.layout == "BSHD":
            token = shape[1] * shape[3]
            x = replace(
                x, strides=(Size(token, (length,)) if length else token * shape[2], shape[3], token, 1)
            )
        tensors[name] = x
    definition = variant.definition(_score_shape(problem))
    spreads = _other_spreads(variant.score, problem.args[-2]) | dict.fromkeys(
        positive_inputs(definition), POSITIVE
    )
    for name, other in definition.inputs.items():
        extents = tuple(lengths.get(side, "") for side in variant.others[name].shape)
        tensors[name] = Tensor(
            name, other.shape, other.dtype, spreads.get(name, 1), extents=extents if any(extents) else ()
        )
    return tuple(tensors[name] for name in (*(variant.given or ("Q", "K", "V", *variant.others)), "dense"))


def _other_spreads(score: Node, keys: int) -> dict[str, float]:
    """What multiplies a distance, as ALiBi's slopes do, must be small, or else one key would take all."""
    products = (x.args for x in score.walk() if x.op == "mul")
    return {
        name: SCORE_SPREAD / keys
        for factors in products
        if any(x.is_static and x.axes & {2, 3} for x in factors)
        for x in factors
        for name in x.reads
    }


@functools.lru_cache(maxsize=256)
def _slope(score: Node) -> float:
    """Roughly how fast the score grows with a small dot product, where nothing masks it."""
    if score.op == "mul" and score.args[0] == total() and score.args[1].is_constant:
        return float(score.args[1].detail)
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


def _closed_up(strides: Shape, shape: Shape) -> Shape:
    closed, reach = list(strides), shape[-1]
    for place in sorted(range(len(strides)), key=strides.__getitem__):
        closed[place] = reach + GRANULE
        reach = closed[place] * shape[place]
    return tuple(closed)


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
