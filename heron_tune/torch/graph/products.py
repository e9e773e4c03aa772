"""A product of the graph before any epilogue is fused into it, and the matrix products among them."""

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from heron_tune.schedules.dtypes import BFLOAT16, FLOAT16, TFLOAT32, DType
from heron_tune.schedules.elementwise.nodes import Node, apply, total
from heron_tune.schedules.ops.gemm import LAYOUTS
from heron_tune.schedules.ops.problem import Problem, Shape

from .layouts import Layout, Mode, UnfitError, dense_order, row_major
from .reads import IterationSpace, in_memory, indexed, is_dense_along
from .symbols import is_symbolic
from .views import (
    FxNode,
    added,
    aten,
    is_frozen,
    is_input,
    is_reshape,
    is_view,
    operator_of,
    shape_of,
    strides_of,
    under_views,
    value_of,
)

MATRIX_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
JOINED_WIDTH = 64  # each joined weight has a multiple of this many columns, so that tiles stay within one


class BuiltIn(NamedTuple):
    """A built-in problem that has a product's sum, and reads its factors as they lie."""

    problem: Problem
    output: Sequence[Mode]  # the axes along which its output's dimensions run
    channel: Mode


@dataclass(frozen=True)
class Product:
    nodes: tuple[FxNode, ...]  # whose values it gives; several lie side by side along its last axis
    label: str
    space: IterationSpace
    place: Layout  # of its output in that space
    factors: tuple[Node, ...]  # two; or the built-in problem's own inputs, if it is not definable
    value: Node  # of an output, in terms of the sum
    dtype: DType  # of the factors, as tensor cores read them
    built_in: BuiltIn | None = None
    channels_last: bool = False  # whether tensors of its output's shape are to be kept so
    masked: bool = False  # whether zeros stand in for terms that do not exist
    is_definable: bool = True  # whether a Definition can state it, and so give it any epilogue
    normed: FxNode | None = None  # the result of the norm that is folded into it


def operand_type(first: FxNode, second: FxNode, backend: object) -> DType:
    """float32 goes to tensor cores only where PyTorch's `backend` is allowed tf32 too."""
    dtype = value_of(first).dtype
    if dtype == torch.float32 and getattr(backend, "fp32_precision", None) != "tf32":
        raise UnfitError("it is in float32, and PyTorch's settings do not allow tf32")
    known = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: TFLOAT32}
    if dtype not in known or value_of(second).dtype != dtype:
        raise UnfitError(f"it is in {str(dtype).removeprefix('torch.')}")
    return known[dtype]


def matrix_product(node: FxNode, may_crop: bool) -> Product:
    result = cropped(node) if may_crop else node
    return _matrix_product(node, node.args[-1], result, shape_of(result))


def halves_of(node: FxNode) -> list[tuple[FxNode, int]]:
    """If the product is only split into two groups of columns: each, and its first column."""
    split, *others = (result := cropped(node)).users
    while not others and split.users and is_reshape(split) and shape_of(split)[-1:] == shape_of(result)[-1:]:
        split, *others = split.users
    if (
        others
        or operator_of(node) is not aten.mm
        or operator_of(split) not in (aten.split, aten.split_with_sizes)
    ):
        return []
    parts = sorted(split.users, key=lambda x: x.args[1])
    if (
        len(split.meta["val"]) != 2
        or [x.args[1] for x in parts] != [0, 1]
        or split.args[2:] not in ((len(shape_of(parts[0])) - 1,), (-1,))
    ):
        return []
    return [(parts[0], 0), (parts[1], shape_of(parts[0])[-1])]


def matrix_part(node: FxNode, part: FxNode, first: int) -> Product:
    """Some columns of an `mm`, as a product of their own. This adds a slice that nothing reads yet."""
    if is_symbolic(*shape_of(node.args[1])):
        raise UnfitError("sizes other than its rows are symbolic")
    rows, width = shape_of(cropped(node))
    weight = _unpadded(node.args[1], (shape_of(node.args[1])[0], width))
    columns = added(node, aten.slice.Tensor, weight, 1, first, first + shape_of(part)[-1])
    return _matrix_product(node, columns, part, (rows, shape_of(part)[-1]))


def _matrix_product(node: FxNode, b: FxNode, result: FxNode, shape: Shape) -> Product:
    *bias, a, _ = node.args
    dtype = operand_type(a, b, torch.backends.cuda.matmul)
    space = IterationSpace(shape, shape_of(a)[-1:])
    *batch, i, j, k = range(len(space.modes))
    place = space.place(*batch, i, j)
    has_range = not batch and is_symbolic(shape[0])
    factors = (
        dense_rows(space, a) if has_range else _operand(space, a, space.place(*batch, i, k)),
        _operand(space, b, space.place(*batch, k, j), True),
    )

    alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    if not all(isinstance(x, int | float) and x for x in (alpha, beta)):
        raise UnfitError("its alpha or beta is zero, or is no constant")
    value = _scaled(total(), alpha)
    if bias:
        value += _scaled(space.read(_unpadded(bias[0], place.shape), place), beta)

    op, args = "bmm" if batch else "gemm", (*space.spatial[:-1], *space.reduced, space.spatial[-1])
    built_in = None
    for layout in LAYOUTS:
        stored = (i, k) if layout[0] == "N" else (k, i), (k, j) if layout[1] == "N" else (j, k)
        if all(
            is_dense_along(x, [space.modes[n] for n in (*batch, *dims)])
            for x, dims in zip(factors, stored, strict=True)
        ):
            built_in = BuiltIn(Problem(op, args, layout=layout), space.modes[:-1], space.modes[j])
            break
    place = place.reshaped(shape_of(result))
    return Product((result,), f"{op} {list(args)}", space, place, factors, value, dtype, built_in)


def dense_rows(space: IterationSpace, node: FxNode) -> Node:
    """A left operand as a dense matrix of rows, which takes a copy if it lies otherwise."""
    place = space.place(0, 2).reshaped(shape_of(node))
    element = _operand(space, node, place)
    if is_dense_along(element, space.modes[::2]):
        return element
    return space.read(node, place, row_major(shape_of(node)))


def join_key(product: Product) -> Hashable:
    """Equal for products that can be one launch, and None for one that cannot join any."""
    (node,) = product.nodes
    if operator_of(node) not in (aten.mm, aten.addmm) or node.kwargs:
        return None
    *bias, _, weight = node.args
    (rows, columns), left = product.space.spatial, product.factors[0]
    order = dense_order(shape_of(weight), strides_of(weight))
    if columns % JOINED_WIDTH or not order or any(shape_of(x) != (columns,) for x in bias):
        return None
    if not all(is_input(under_views(x)[0]) for x in (*bias, weight)):
        return None  # it might depend on one of the other products
    is_by_rows = left.args[-1] == product.space.digits[-1]
    return left.detail, rows, product.space.reduced, is_by_rows, tuple(order), len(bias)


def joined(products: Sequence[Product]) -> Product:
    """Matrix products of one left operand as one, which reads each weight and bias where it lies."""
    nodes = tuple(x.nodes[0] for x in products)
    widths = [x.space.spatial[1] for x in products]
    (rows, _), (depth,) = products[0].space.spatial, products[0].space.reduced
    space = IterationSpace((rows, sum(widths)), (depth,))
    _, j, k = space.digits
    starts = [0, *itertools.accumulate(widths)][:-1]
    columns = [[(j - start if start else j, width)] for start, width in zip(starts, widths, strict=True)]

    def side_by_side(pieces: Sequence[Node]) -> Node:
        whole = pieces[-1]
        for end, piece in reversed([*zip(starts[1:], pieces, strict=False)]):
            whole = apply("if", apply("lt", j, end), piece, whole)
        return whole

    pieces = list(zip(nodes, columns, strict=True))
    weights = side_by_side([indexed(x.args[-1], [[(k, depth)], at], None) for x, at in pieces])
    value = total()
    if len(nodes[0].args) == 3:
        value += side_by_side([indexed(x.args[0], [at], None) for x, at in pieces])
    factors = _operand(space, nodes[0].args[-2], space.place(0, 2)), weights
    label = f"gemm [{rows}, {depth}, {' + '.join(map(str, widths))}]"
    return Product(nodes, label, space, space.place(0, 1), factors, value, products[0].dtype)


def _scaled(value: Node, factor: float) -> Node:
    return value if factor == 1 else value * float(factor)


def cropped(node: FxNode) -> FxNode:
    """Inductor pads odd sizes for cuBLAS, and crops the result. Our kernels need neither."""
    if is_symbolic(*shape_of(node)[-1:]):
        return node
    while len(node.users) == 1 and operator_of(user := next(iter(node.users))) is aten.slice:
        if user.args[2:3] not in ((), (0,)) or user.args[4:] not in ((), (1,)):  # its start and its step
            break
        if is_symbolic(*shape_of(node)[:-1]) and shape_of(user)[:-1] != shape_of(node)[:-1]:
            break
        node = user
    return node


def _unpadded(node: FxNode, shape: Shape) -> FxNode:
    """The tensor that holds the corner of `node` with that shape, broadcasting aside."""
    while True:
        if operator_of(node) is aten.cat:
            inner = node.args[0][0]
        elif operator_of(node) is aten.constant_pad_nd and not any(node.args[1][::2]):
            inner = node.args[0]
        else:
            return node
        sides = zip(shape_of(inner)[::-1], shape_of(node)[::-1], shape[::-1], strict=False)
        if value_of(inner).dtype != value_of(node).dtype or any(x < min(y, z) for x, y, z in sides):
            return node
        node = inner


def _operand(space: IterationSpace, node: FxNode, place: Layout, is_weight: bool = False) -> Node:
    node = _unpadded(node, place.shape)
    if is_weight and is_frozen(node):  # it is laid out once, with k contiguous
        *batch, k, j = range(len(place.dims))
        return space.read(node, place, row_major(shape_of(node), [*batch, j, k]))

    base, views = node, list[FxNode]()
    while is_view(base):
        views.insert(0, base)
        base = base.args[0]
    with contextlib.suppress(UnfitError):
        # Past a copy, the matrix may be one that only a further copy would make readable.
        matrix = in_memory(base, strides_of(base), views).dims[-2:]
        if all(len(x) <= 1 for x in matrix) and any(x and x[0].stride == 1 for x in matrix):
            return space.read_through(base, views, place)
    return space.read(node, place)
