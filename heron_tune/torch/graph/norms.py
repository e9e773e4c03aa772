"""Softmax and the norms, which reach us as PyTorch's decompositions of them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

from heron_tune.schedules.ops.problem import Problem

from .built_ins import rows_of
from .calls import Call, checked_call
from .layouts import UnfitError, row_major
from .products import Product, dense_rows
from .reads import whole
from .symbols import is_symbolic
from .views import (
    CAST,
    DTYPES,
    FxNode,
    added,
    arguments_of,
    aten,
    is_frozen,
    is_reshape,
    is_row_major,
    is_widening,
    operator_of,
    shape_of,
    under_views,
    value_of,
)

# A folded norm costs a product a share of its time, and saves a launch and a pass over the rows. These
# are the products' FLOPs, in all and for each element of the rows, that we estimate the two to be worth.
FLOPS_FOR_A_LAUNCH, FLOPS_FOR_AN_ELEMENT = 15e9, 10e3


@dataclass(frozen=True)
class Norm:
    """Or a softmax. It runs along the last dimension."""

    op: str
    x: FxNode
    steps: tuple[FxNode, ...]  # the graph reads only the last
    parameters: tuple[FxNode, ...]  # the weight and then the bias, as far as it has them
    epsilon: float = Problem.epsilon
    residual: FxNode | None = None

    @property
    def end(self) -> FxNode:
        return self.steps[-1]

    @property
    def rows(self) -> list[FxNode]:
        """The tensors whose sum it reads."""
        return [self.x, self.residual] if self.residual else [self.x]

    @property
    def is_of_a_sum(self) -> bool:
        if self.op == "softmax" or self.x.target is not aten.add.Tensor or self.x.kwargs:
            return False
        with contextlib.suppress(UnfitError):  # a term may be a symbolic number
            kinds = {(shape_of(x), value_of(x).dtype) for x in (self.x, *self.x.all_input_nodes)}
            return len(self.x.all_input_nodes) == 2 and len(kinds) == 1
        return False


def norms_in(nodes: Iterable[FxNode]) -> list[Norm]:
    """Those whose reductions nothing else reads, as a backward graph would."""
    norms = []
    for node in nodes:
        with contextlib.suppress(UnfitError):
            if read := _READERS.get(node.target):
                norms.append(read(node))
    return norms


def with_residuals(norms: Sequence[Norm]) -> list[Norm]:
    """Norms of a sum add the two themselves, unless the sums are a residual stream, which products write.

    The stream's last norm could, but it then would not share the others' kernel.
    """
    sums = [x for x in norms if x.is_of_a_sum]
    if not all(set(x.x.users) <= set(x.steps) for x in sums):
        return list(norms)
    return [
        dataclasses.replace(x, x=x.x.args[0], residual=x.x.args[1], steps=(x.x, *x.steps)) if x in sums else x
        for x in norms
    ]


def norm_call(norm: Norm, max_rows: int | None) -> Call:
    shape, dtype = shape_of(norm.x), value_of(norm.x).dtype
    if len(norm.parameters) < {"softmax": 0, "rms_norm": 1, "layer_norm": 2}[norm.op]:
        raise UnfitError("it lacks a weight or a bias")
    if dtype not in DTYPES or any(value_of(x).dtype != dtype for x in norm.parameters):
        raise UnfitError("its tensors are not all in float16, all in bfloat16 or all in float32")
    if not all(map(is_row_major, norm.rows)):
        raise UnfitError("its rows are not contiguous")
    if is_symbolic(shape[-1]):
        raise UnfitError("sizes other than its rows are symbolic")
    problem = Problem(
        norm.op,
        (math.prod(shape[:-1]), shape[-1]),
        DTYPES[dtype],
        DTYPES[value_of(norm.end).dtype],
        epsilon=norm.epsilon,
        residual=bool(norm.residual),
    )
    if is_symbolic(*shape):
        covered = rows_of(norm.x, max_rows)
        problem = problem.with_rows(covered[0], covered[-1])
    sources = [whole(x).detail for x in (norm.x, *norm.parameters, *norm.rows[1:])]
    return checked_call(problem, sources, norm.end, row_major(shape))


def pays_to_fold(norm: Norm, columns: int, max_rows: int | None) -> bool:
    """Into products that have so many columns between them."""
    *rows, depth = shape_of(norm.x)
    elements = depth * (rows_of(norm.x, max_rows)[-1] if is_symbolic(*rows) else math.prod(rows))
    return 2 * elements * columns <= FLOPS_FOR_A_LAUNCH + FLOPS_FOR_AN_ELEMENT * elements


def with_folded(norm: Norm, product: Product) -> Product:
    """A product of an RMSNorm's result, as one of the norm's input by weights that hold the norm's."""
    (left, right), built_in = product.factors, product.built_in
    base, views = under_views(left.detail.node)
    if not built_in or (built_in.problem.op, built_in.problem.layout) != ("gemm", "NT"):
        raise UnfitError("it is no plain matrix product")
    rows, depth, _ = built_in.problem.args
    is_whole = (rows * depth, depth) == (math.prod(shape_of(norm.x)), shape_of(norm.x)[-1])
    is_in_order = all(map(is_reshape, views)) and is_row_major(left.detail.node, left.detail.strides)
    if base is not norm.end or not is_whole or not is_in_order:
        raise UnfitError("it does not read the norm's rows as they are")
    weights, dtype = right.detail.node, value_of(norm.x).dtype
    if not all(map(is_frozen, (weights, *norm.parameters))) or value_of(weights).dtype != dtype:
        raise UnfitError("its weights are not frozen, or not of its input's type")
    for factor in norm.parameters:
        column = added(product.nodes[0], aten.unsqueeze.default, factor, 1)
        scaled = added(product.nodes[0], aten.mul.Tensor, weights, column)
        weights = added(product.nodes[0], CAST.default, scaled, dtype)
    problem = dataclasses.replace(built_in.problem, norm="rms", epsilon=norm.epsilon)
    right = dataclasses.replace(right, detail=dataclasses.replace(right.detail, node=weights))
    return dataclasses.replace(
        product,
        factors=(dense_rows(product.space, norm.x), right),
        built_in=built_in._replace(problem=problem),
        is_definable=False,
        normed=norm.end,
    )


class _Chain:
    """Follows a decomposition from its first reduction. Raises UnfitError where the graph differs from it."""

    def __init__(self, reduction: FxNode, x: FxNode) -> None:
        self.x, self._steps, self._parameters = _unwidened(x), {reduction}, list[FxNode]()
        self.reduced(reduction)
        self._note_casts(x)

    def reduced(self, node: FxNode) -> FxNode:
        given = arguments_of(node)
        last = ([-1], [len(shape_of(self.x)) - 1])
        _require(shape_of(self.x) and given["keepdim"] and list(given["dim"] or ()) in last)
        return node

    def note(self, node: FxNode) -> FxNode:
        self._steps.add(node)
        return node

    def then(self, node: FxNode, operator: Any, fits: Callable[..., object] = lambda *_: True) -> FxNode:
        """The reader of `node` that applies the operator. `fits` is given its arguments, without casts."""
        for user in _past_casts(node):
            if _applies(user, operator) and fits(*map(_uncast, user.args)):
                for x in user.all_input_nodes:
                    self._note_casts(x)
                return self.note(user)
        raise UnfitError("it is another computation")

    def is_x(self, node: Any) -> bool:
        return node is _uncast(self.x)

    def scale(self, mean_square: FxNode) -> tuple[FxNode, float]:
        """rsqrt(mean_square + epsilon), and epsilon."""
        total = self.then(mean_square, aten.add, lambda _, y: isinstance(y, float))
        return self.then(total, aten.rsqrt), total.args[1]

    def affine(self, node: FxNode, *operators: Any) -> FxNode:
        """As many of these steps as follow, each with a parameter for every column."""
        for operator in operators:
            user, *others = *_past_casts(node), None
            if others != [None] or not _applies(user, operator):
                break
            found = [_unwidened(x) for x in user.all_input_nodes if _uncast(x) is not node]
            if len(found) != 1 or shape_of(found[0]) != shape_of(self.x)[-1:]:
                break
            self._parameters += found
            node = self.then(node, operator)
        return node

    def norm(self, op: str, end: FxNode, epsilon: float = Problem.epsilon) -> Norm:
        while len(end.users) == 1 and value_of(end).dtype != value_of(self.x).dtype:
            if not _is_cast(user := next(iter(end.users))):
                break
            end = self.note(user)
        inputs = {self.x, *self._parameters}
        # A widened input may have other readers, for which it then stays in the graph.
        steps = {x for x in self._steps if _unwidened(x) not in inputs or set(x.users) <= self._steps}
        inner = [x for x in steps if x is not end]
        _require(all(user in steps for x in inner for user in x.users) and value_of(end).dtype in DTYPES)
        _require(shape_of(end) == shape_of(self.x))
        return Norm(op, self.x, (*sorted(inner), end), tuple(self._parameters), epsilon)

    def _note_casts(self, node: FxNode) -> None:
        while _is_cast(node) and node is not self.x and node not in self._parameters:
            node = self.note(node).args[0]


def _softmax(largest: FxNode) -> Norm:
    chain = _Chain(largest, largest.args[0])
    shifted = chain.then(largest, aten.sub, lambda x, y: chain.is_x(x) and y is largest)
    powers = chain.then(shifted, aten.exp)
    total = chain.reduced(chain.then(powers, aten.sum, lambda *given: len(given) == 3))
    return chain.norm("softmax", chain.then(total, aten.div, lambda x, y: x is powers and y is total))


def _rms_norm(mean: FxNode) -> Norm:
    squares = _unwidened(mean.args[0])
    x, *rest = squares.args or [None]
    _require((operator_of(squares), rest) in ((aten.pow, [2]), (aten.mul, [x])))
    chain = _Chain(mean, x)
    chain.note(squares)
    chain.then(squares, aten.mean)
    scale, epsilon = chain.scale(mean)
    scaled = chain.then(scale, aten.mul, lambda x, y: chain.is_x(x) or chain.is_x(y))
    return chain.norm("rms_norm", chain.affine(scaled, aten.mul), epsilon)


def _layer_norm(moments: FxNode) -> Norm:
    _require(arguments_of(moments)["correction"] == 0)
    chain = _Chain(moments, moments.args[0])
    variance, mean = (chain.then(moments, getitem, lambda _, at, n=n: at == n) for n in range(2))
    scale, epsilon = chain.scale(variance)
    centred = chain.then(mean, aten.sub, lambda x, y: chain.is_x(x) and y is mean)
    scaled = chain.then(scale, aten.mul, lambda *given: centred in given)
    return chain.norm("layer_norm", chain.affine(scaled, aten.mul, aten.add), epsilon)


_READERS = {aten.amax.default: _softmax, aten.mean.dim: _rms_norm, aten.var_mean.correction: _layer_norm}


def _require(condition: object) -> None:
    if not condition:
        raise UnfitError("it is another computation")


def _applies(node: FxNode, operator: Any) -> bool:
    """With no `alpha`, rounding mode or type of its own."""
    most = 3 if operator in (aten.sum, aten.mean) else 2
    return operator_of(node) is operator and not node.kwargs and len(node.args) <= most


def _is_cast(node: Any) -> bool:
    """Between types of floats. As in Inductor's own kernels, values stay in float32 between steps."""
    if getattr(node, "target", None) is not CAST.default:
        return False
    return value_of(node).dtype in DTYPES and value_of(node.args[0]).dtype in DTYPES


def _uncast(node: Any) -> Any:
    return _uncast(node.args[0]) if _is_cast(node) else node


def _unwidened(node: FxNode) -> FxNode:
    return _unwidened(node.args[0]) if is_widening(node) else node


def _past_casts(node: FxNode) -> Iterator[FxNode]:
    for user in node.users:
        yield from _past_casts(user) if _is_cast(user) else [user]
