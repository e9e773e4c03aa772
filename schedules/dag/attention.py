"""Find attention in a DAG: a product, an elementwise change of the scores, a row softmax and another product.

The rows' maximum need not be subtracted, and the division by their sum may come before or after the second
product. Roundings between the stages are dropped, as a kernel keeps its scores in float32.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import te, tirx

from .. import ir
from ..aliases import Buffer, Index, IRExpr, Var
from ..errors import InputError
from ..kernel import KEYS, ROWS, Size
from ..ops import operator_of
from ..ops.attention.layouts import from_order, in_order
from ..ops.attention.variant import ORDERS, Band
from ..ops.problem import Problem, Tensor
from .band import without_band
from .chain import combiner_of
from .stages import are_equal, inlined, is_load, is_reduction, loads, map_loads, stages_of, uncast_fully


@dataclass(frozen=True)
class View:
    """Q, K, V or the output. The elements of one token's head follow each other."""

    name: str
    strides: tuple[int | Size, ...]  # elements from one batch, head and token to the next


@dataclass(frozen=True, eq=False)
class Attention:
    """What the rules need to know. Run-time lengths are the most that they may be."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head: int
    q: View
    k: View
    v: View
    out: View
    scale: float | None  # if the score is only dot * scale, with a positive scale
    band: Band  # the score is masked unless low <= key - query <= high
    _dag: "AttentionDag"
    _tensors: Mapping[str, Tensor]

    def score(
        self,
        dot: IRExpr,
        batch: Index,
        head: Index,
        query: Index,
        key: Index,
        buffers: Mapping[str, Buffer],
        keys: Index | None = None,
        queries: Index | None = None,
    ) -> IRExpr:
        """In float32, and -inf where it is masked, but without the band. Every index must be within bounds.

        `keys` and `queries` are needed only if they are given at run time.
        """
        lengths = {KEYS: keys, ROWS: queries}

        def read(tensor: te.Tensor, index: list[IRExpr]) -> IRExpr:
            x, buffer = self._tensors[tensor.op.name], buffers[tensor.op.name]
            if not x.extents:
                return buffer[tuple(index)]
            offset = index[0]
            for at, most, extent in zip(index[1:], x.shape[1:], x.extents[1:], strict=True):
                assert not extent or lengths[extent] is not None, f"the score reads {x.name} by {extent}"
                offset = offset * (lengths[extent] if extent else most) + at
            return buffer[(*[0] * (len(index) - 1), offset)]

        dag = self._dag
        pairs = zip((dag.dot, *dag.axes), (dot, batch, head, query, key), strict=True)
        return ir.substitute(map_loads(dag.score, read), *pairs)


@dataclass(frozen=True, eq=False)
class AttentionDag:
    """Attention, as a DAG has it."""

    args: tuple[int, ...]  # batch, heads, kv_heads, queries, keys and head
    operands: tuple[te.Tensor, ...]  # Q, K, V and the output
    orders: tuple[str, ...]  # of their axes
    axes: tuple[Var, ...]  # batch, head, query and key
    dot: Var
    score: IRExpr
    band: Band


@functools.lru_cache(maxsize=256)
def attention_of(problem: Problem) -> Attention | None:
    """None for any other computation."""
    operator = operator_of(problem)
    tensors = {x.name: x for x in operator.tensors(problem)}
    inputs = {x.name: te.placeholder(x.shape, x.dtype.storage, x.name) for x in [*tensors.values()][:-1]}
    if not (dag := attention_in(operator.compute(problem, inputs))):
        return None

    def view(tensor: te.Tensor, order: str) -> View:
        x = tensors[tensor.op.name]
        return View(x.name, from_order(order, x.all_strides, x.shape[-1])[:-1])

    batch, heads, kv_heads, queries, keys, head = dag.args
    q, k, v, out = map(view, dag.operands, dag.orders)
    return Attention(
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        head,
        q,
        k,
        v,
        out,
        _scale_of(dag),
        dag.band,
        dag,
        tensors,
    )


def attention_in(output: te.Tensor) -> AttentionDag | None:
    """None unless a sum reads the exponential of a sum. Raises InputError if it is only nearly attention."""
    reductions = [x for x in stages_of(output) if is_reduction(x)]
    if not any(_weighs_values(x) for x in reductions):
        return None
    key = tirx.Var("key", "int32")
    own = [tirx.Var(f"axis_{place}", "int32") for place in range(len(output.shape))]
    outside = _Product.of(_unrounded(inlined(output(*own))))
    _require(
        len(outside.factors) == 1 and _reads_reduction(outside.factors[0]) and outside.constant == 1,
        f"{output.op.name} must be the weighted mean of V's rows, with no epilogue",
    )
    keys, term = _reduced(outside.factors[0], "sum", key)
    inside = _Product.of(term)
    weights = [x for x in inside.factors if ir.is_call(x, "tirx.exp")]
    values = [x for x in inside.factors if _reads_input(x)]
    _require(
        len(weights) == len(values) == len(inside.factors) - 1 == inside.constant == 1,
        "the second product must multiply exp(score) by an element of V alone",
    )
    divisors = inside.divisors + outside.divisors
    _require(
        len(divisors) == 1 and _is_over_keys(divisors[0], "sum", weights[0], key, keys),
        "the weights must be divided once by their own sum over all the keys",
    )
    score = weights[0].args[0]
    if isinstance(score, tirx.Sub) and _is_over_keys(score.b, "max", score.a, key, keys):
        score = score.a
    dots = [x(*index) for x, index in loads(score) if is_reduction(x)]
    _require(
        bool(dots) and all(are_equal(x, dots[0]) for x in dots),
        "a score must be an elementwise function of one dot product, less only its row's maximum",
    )
    depth = tirx.Var("depth", "int32")
    head, term = _reduced(dots[0], "sum", depth)
    first = _Product.of(term)
    _require(
        len(first.factors) == 2 and all(map(_reads_input, first.factors)) and not first.divisors,
        "the first product must multiply an element of Q by one of K, and at most by a constant",
    )
    q, k = sorted(first.factors, key=lambda x: ir.mentions(x, key))
    reads = q, k, values[0], output(*own)
    _require(
        len({x.args[0] for x in reads}) == len(reads),
        "Q, K and V must be three inputs; one may be passed twice",
    )
    _require(
        int(output.shape[-1]) == head,
        f"V's head must be as long as Q's and K's, {head}, and be its last axis",
    )
    found = next(_layouts(reads, key, depth, keys, head), None)
    _require(
        found is not None,
        "Q, K, V and the output must each be [B, H, S, D] or [B, S, H, D] and be read whole, with head h "
        "reading head h // group of K and V",
    )
    assert found
    args, orders, axes = found
    dot = tirx.Var("dot", "float32")
    scaled = dot if first.constant == 1 else dot * first.constant
    score = map_loads(score, lambda x, index: scaled if is_reduction(x) else x(*index))
    _require(not ir.mentions(score, own[-1]), "a score must not depend on the place in V's head")
    _require(
        not any(x in (read.args[0] for read in reads) for x, _ in loads(score)),
        "a score may read Q and K only through their dot product, and may not read V",
    )
    operands = tuple(x.args[0] for x in reads)
    return _with_band(AttentionDag(args, operands, orders, (*axes, key), dot, score, (None, None)))


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise InputError(f"this is nearly attention, but {rule}")


def _weighs_values(stage: te.Tensor) -> bool:
    """Whether it sums an input times the exponential of a sum of products."""
    factors = _factors_in(stage)
    powers = [x for x in factors if ir.is_call(x, "tirx.exp") or ir.is_call(x, "tirx.exp2")]
    earlier = [x for power in powers for x, _ in loads(power) if is_reduction(x)]
    return any(len(_factors_in(x)) > 1 for x in earlier) and any(map(_reads_input, factors))


def _factors_in(stage: te.Tensor) -> list[IRExpr]:
    return _Product.of(inlined(stage.op.body[stage.value_index].source[stage.value_index])).factors


def _unrounded(expr: IRExpr) -> IRExpr:
    """The same arithmetic, all in float32."""

    def visit(node: IRExpr) -> IRExpr:
        if "float" in str(node.ty):
            return node.value if str(node.value.ty) == "float32" else tirx.Cast("float32", node.value)
        return node

    return ir.rewrite(expr, tirx.Cast, visit)


class _Product(NamedTuple):
    factors: list[IRExpr]
    divisors: list[IRExpr]
    constant: float

    @classmethod
    def of(cls, expr: IRExpr) -> "_Product":
        if isinstance(expr, tirx.Cast):
            return cls.of(expr.value)
        if isinstance(expr, tirx.FloatImm) and expr.value:
            return cls([], [], expr.value)
        if not isinstance(expr, tirx.Mul | tirx.Div):
            return cls([expr], [], 1)
        a, b = cls.of(expr.a), cls.of(expr.b)
        if isinstance(expr, tirx.Div):
            b = cls(b.divisors, b.factors, 1 / b.constant)
        return cls(a.factors + b.factors, a.divisors + b.divisors, a.constant * b.constant)


def _reads_reduction(expr: IRExpr) -> bool:
    return is_load(expr) and is_reduction(expr.args[0])


def _reads_input(expr: IRExpr) -> bool:
    return is_load(expr) and not is_reduction(expr.args[0])


def _reduced(read: IRExpr, combiner: str, variable: Var) -> tuple[int, IRExpr]:
    """The extent of the reduction that is read, and its term at `variable`."""
    stage, *index = read.args
    body, (axis, *others) = stage.op.body[stage.value_index], stage.op.reduce_axis
    is_plain = (
        not others
        and not len(body.init)
        and isinstance(body.condition, tirx.IntImm)
        and len(stage.op.body) == 1
    )
    _require(
        is_plain and combiner_of(stage) == combiner and int(axis.dom.min) == 0,
        f"{stage.op.name} must be a plain {combiner} over one whole axis; put any mask in the scores",
    )
    pairs = zip((x.var for x in (*stage.op.axis, axis)), (*index, variable), strict=True)
    return int(axis.dom.extent), _unrounded(inlined(ir.substitute(body.source[0], *pairs)))


def _is_over_keys(read: IRExpr, combiner: str, term: IRExpr, key: Var, keys: int) -> bool:
    read = uncast_fully(read)
    if not _reads_reduction(read) or combiner_of(read.args[0]) != combiner or ir.mentions(read, key):
        return False
    extent, own = _reduced(read, combiner, key)
    return extent == keys and are_equal(uncast_fully(own), uncast_fully(term))


def _layouts(
    reads: Sequence[IRExpr], key: Var, depth: Var, keys: int, head: int
) -> Iterator[tuple[tuple[int, ...], tuple[str, ...], tuple[Var, ...]]]:
    """The arguments, the operands' orders and the output's batch, head and query, wherever they fit."""
    q, k, v, out = reads

    def orders_of(read: IRExpr, place: int) -> list[str]:
        """With one head of K, heads and queries look alike. Then the likeliest order is that of K."""
        fitting = (x for x in ORDERS if len(x) == len(read.args) - 1)
        return sorted(fitting, key=lambda x: x.index("S") - len(x) != place)

    def order_of(read: IRExpr, index: Sequence[IRExpr], shape: Sequence[int]) -> str | None:
        for order in orders_of(read, place):
            sides = zip(read.args[1:], in_order(order, index), in_order(order, shape), strict=True)
            is_whole = tuple(map(int, read.args[0].shape)) == in_order(order, shape)
            if (
                is_whole
                and math.prod(in_order(order, shape)) == math.prod(shape)
                and all(size == 1 or are_equal(x, wanted) for x, wanted, size in sides)
            ):
                return order
        return None

    place = next((n - len(k.args) for n, x in enumerate(k.args) if n and key.same_as(x)), -2)
    for order in orders_of(out, place):
        batch, heads, queries, _ = from_order(order, list(map(int, out.args[0].shape)), 1)
        b, h, i, e = (
            tirx.Var("absent", "int32") if x is None else x for x in from_order(order, out.args[1:], None)
        )
        kv_heads = max(math.prod(map(int, k.args[0].shape)) // (batch * keys * head), 1)
        shared = h if heads <= kv_heads else h // (heads // kv_heads)
        of_keys = batch, kv_heads, keys, head
        found = (
            order_of(q, (b, h, i, depth), (batch, heads, queries, head)),
            order_of(k, (b, shared, key, depth), of_keys),
            order_of(v, (b, shared, key, e), of_keys),
        )
        if all(found) and heads % kv_heads == 0:
            yield (batch, heads, kv_heads, queries, keys, head), (*map(str, found), order), (b, h, i)


def _with_band(dag: AttentionDag) -> AttentionDag:
    (*_, query, key), (*_, queries, keys, _) = dag.axes, dag.args
    score, band = without_band(dag.score, query, key, queries, keys)
    return replace(dag, score=score, band=band)


def _scale_of(dag: AttentionDag) -> float | None:
    product = _Product.of(dag.score)
    is_plain = len(product.factors) == 1 and dag.dot.same_as(product.factors[0]) and not product.divisors
    return float(product.constant) if is_plain and product.constant > 0 else None
