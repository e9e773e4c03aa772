"""Products that only a built-in problem can state: of experts, of scaled fp8, and of quantised weights."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch.nn.functional import ScalingType

from heron_tune.schedules.dtypes import FLOAT8, DType
from heron_tune.schedules.elementwise.nodes import Node, total
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.ops.quantization import STRIP
from heron_tune.schedules.ops.scaling import BLOCK

from .layouts import Layout, UnfitError, row_major
from .products import BuiltIn, Product, dense_rows, matrix_product, operand_type
from .reads import IterationSpace, whole
from .symbols import is_symbolic, range_of
from .views import FxNode, added, arguments_of, aten, is_frozen, operator_of, shape_of, strides_of, value_of

QUANTIZED_LINEAR = "heron_tune.quantized_linear"
# The arguments that grow with the columns, and along which axis
_COLUMN_AXES = {
    "aten.mm": {"mat2": 1},
    "aten.addmm": {"self": -1, "mat2": 1},
    QUANTIZED_LINEAR: {"words": 0, "scales": 0, "bias": 0},
}
_RECIPES = {
    (ScalingType.TensorWise.value, ScalingType.TensorWise.value): "tensor",
    (ScalingType.RowWise.value, ScalingType.RowWise.value): "row",
    (ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value): "block",
}


def grouped_product(node: FxNode) -> Product:
    a, b, offsets, bias, *_ = arguments_of(node).values()
    if (len(shape_of(a)), len(shape_of(b))) != (2, 3) or bias:
        raise UnfitError("it is not rows by a stack of matrices, with no bias")
    (rows, depth), (experts, _, columns) = shape_of(a), (shape := shape_of(b))
    lies = Layout.strided(shape, strides_of(b))
    for layout, order in {"NT": (0, 2, 1), "NN": (0, 1, 2)}.items():
        if lies == Layout.strided(shape, row_major(shape, order)):
            problem = Problem("grouped_gemm", (experts, rows, depth, columns), layout=layout)
            dtype = operand_type(a, b, torch.backends.cuda.matmul)
            return _product(node, problem, dtype, [whole(a), whole(b, order), whole(offsets)])
    raise UnfitError("its weights have gaps, so they would be copied on every call")


def scaled_product(node: FxNode) -> Product:
    given = arguments_of(node)
    a, b, scale_a, scale_b = (given[x] for x in ("self", "mat2", "scale_a", "scale_b"))
    if {value_of(x).dtype for x in (a, b)} != {torch.float8_e4m3fn}:
        raise UnfitError("its operands are not both in float8_e4m3fn")
    if given.get("scale_result") or given.get("contraction_dim"):
        raise UnfitError("it scales its result, or names the dimensions that it sums")
    (rows, depth), (_, columns) = shape_of(a), shape_of(b)
    steps, blocks = (-(-x // BLOCK) for x in (depth, columns))
    if "recipe_a" in given:
        kind = _RECIPES.get((*given["recipe_a"], *given["recipe_b"]))
        scale_a, scale_b = scale_a[0], scale_b[0]
        if kind == "block" and shape_of(scale_b)[0] > steps:  # cuBLAS has it padded
            scale_b = added(node, aten.slice.Tensor, scale_b, 0, 0, steps)
    elif all(math.prod(shape_of(x)) == 1 for x in (scale_a, scale_b)):
        kind = "tensor"
    else:
        kind = "row" if (shape_of(scale_a), shape_of(scale_b)) == ((rows, 1), (1, columns)) else "block"

    is_known = kind != "block" or (shape_of(scale_a), shape_of(scale_b)) == ((rows, steps), (steps, blocks))
    if not kind or not is_known or {value_of(x).dtype for x in (scale_a, scale_b)} != {torch.float32}:
        raise UnfitError(
            "its scales are not float32 for tensors, for rows, or for 1 x 128 by 128 x 128 blocks"
        )
    if kind == "block" and is_symbolic(rows) and steps % 4:
        raise UnfitError("its rows are symbolic, and its block scales are padded")
    scales = whole(scale_a), whole(scale_b, (1, 0) if kind == "block" else None)
    problem = Problem("gemm", (rows, depth, columns), scales=kind)
    return _product(node, problem, FLOAT8, [whole(a), whole(b, (1, 0)), *scales], given["bias"])


def quantized_product(node: FxNode) -> Product:
    x, words, scales, bias, columns, weight_dtype, group_size, zero_points = arguments_of(node).values()
    if not all(type(size) is int for size in (columns, group_size)):
        raise UnfitError("sizes other than its rows are symbolic")
    *rows, depth = shape_of(x)
    problem = Problem(
        "gemm",
        (math.prod(rows), depth, columns),
        weight_dtype=weight_dtype,
        group_size=group_size,
        zero_points=zero_points,
    )
    inputs = dense_rows(_space(problem), x), whole(words), whole(scales)
    return _product(node, problem, operand_type(x, scales, None), inputs, bias)


_PRODUCTS: dict[str, Callable[[FxNode], Product]] = {
    "aten._grouped_mm": grouped_product,
    "aten._scaled_mm": scaled_product,
    "aten._scaled_mm_v2": scaled_product,
    QUANTIZED_LINEAR: quantized_product,
}


def reader_of(node: FxNode) -> Callable[[FxNode], Product] | None:
    """The function that states the node, if it is one of these products."""
    return _PRODUCTS.get(str(operator_of(node)))


def with_range(product: Product, max_rows: int | None) -> Product:
    """If its rows are symbolic, the product over a range of them."""
    space, built_in = product.space, product.built_in
    if not is_symbolic(*space.spatial, *space.reduced):
        return product
    if not built_in or len(space.spatial) != 2 or is_symbolic(space.spatial[1], *space.reduced):
        raise UnfitError("sizes other than its rows are symbolic")
    rows = rows_of(product.nodes[0], max_rows)
    built_in = built_in._replace(problem=built_in.problem.with_rows(rows[0], rows[-1]))
    return dataclasses.replace(product, built_in=built_in, is_definable=False)


def rows_of(node: FxNode, max_rows: int | None) -> range:
    """Those that kernels should take, where all its dimensions but the last are rows."""
    if not (rows := range_of(math.prod(value_of(node).shape[:-1]), max_rows)):
        raise UnfitError("it always has more rows than max_rows")
    return rows


def concatenation_key(product: Product) -> Hashable:
    """Equal for products of one input whose frozen weights can be joined, and None for any other."""
    (node,) = product.nodes
    axes = _COLUMN_AXES.get(str(operator_of(node)))
    if not axes or not product.built_in or node.kwargs or product.space.spatial[1] % STRIP:
        return None
    weights = {name: x for name, x in arguments_of(node).items() if name in axes and x}
    if not all(map(is_frozen, weights.values())):
        return None
    if "self" in weights and shape_of(weights["self"]) != product.space.spatial[1:]:
        return None
    problem = product.built_in.problem
    problem = dataclasses.replace(problem, args=problem.args[:-1])
    return node.target, problem, product.factors[0].detail, product.normed, shape_of(node)[:-1], *weights


def concatenated(products: Sequence[Product]) -> Product:
    """Products with one `concatenation_key` as one, which reads a joined copy of their weights."""
    first, *_ = nodes = tuple(x.nodes[0] for x in products)
    arguments = arguments_of(first)
    for name, axis in _COLUMN_AXES[str(operator_of(first))].items():
        if arguments[name]:
            arguments[name] = added(first, aten.cat.default, [arguments_of(x)[name] for x in nodes], axis)
    if "n" in arguments:
        arguments["n"] = sum(x.space.spatial[1] for x in products)
    node = added(first, first.target, *(x for name, x in arguments.items() if name not in ("alpha", "beta")))
    try:
        product = quantized_product(node) if reader_of(node) else matrix_product(node, False)
    finally:
        first.graph.erase_node(node)
    return dataclasses.replace(product, nodes=nodes)


def _space(problem: Problem) -> IterationSpace:
    rows, depth, columns = problem.args[-3:]
    return IterationSpace((rows, columns), (depth,))


def _product(
    node: FxNode, problem: Problem, dtype: DType, inputs: Sequence[Node], bias: FxNode | None = None
) -> Product:
    space = _space(problem)
    if any(value_of(x.detail.node).device != value_of(node).device for x in inputs):
        raise UnfitError("it reads a tensor on another device")
    place = space.place(0, 1).reshaped(shape_of(node))
    value = total() + space.read(bias, place) if bias else total()
    built_in = BuiltIn(problem, space.modes[:2], space.modes[1])
    return Product(
        (node,), problem.op, space, place, tuple(inputs), value, dtype, built_in, is_definable=False
    )
