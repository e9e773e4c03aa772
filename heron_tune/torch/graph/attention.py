"""PyTorch's fused attention operators as our problem, which reads Q, K and V where they lie."""

import math
from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

import torch

from heron_tune.schedules.ops.attention.layouts import GRANULE
from heron_tune.schedules.ops.problem import Problem, Shape

from .calls import Call, checked_call
from .layouts import Layout, UnfitError, dense_order, row_major
from .products import operand_type
from .reads import Source
from .symbols import is_symbolic, range_of
from .views import (
    FxNode,
    arguments_of,
    aten,
    is_reshape,
    operator_of,
    shape_of,
    strides_in_memory,
    strides_of,
    value_of,
)

ATTENTIONS = {
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,  # which `workload` meets
}
_ORDERS = {"BHSD": (0, 1, 2, 3), "BSHD": (0, 2, 1, 3)}


def attention_call(node: FxNode, known: Mapping[FxNode, Shape], max_rows: int | None) -> Call:
    """`known` is as for `strides_in_memory`."""
    given, output = arguments_of(node), _only_output(node)
    query, key, value = (
        _before_a_copy(x, known) for x in (given["query"], *_unrepeated(given["key"], given["value"]))
    )
    (batch, heads, queries, head), (_, kv_heads, keys, _) = shape_of(query), shape_of(key)
    if given["dropout_p"]:
        raise UnfitError("it has dropout")
    if value_of(query).dtype == torch.float32:
        raise UnfitError("it is in float32")
    # K and V may have a symbol each for their length. A call then compares the two.
    values = shape_of(value)[2] if is_symbolic(min(keys, shape_of(value)[2])) else keys
    if [shape_of(key), shape_of(value)] != [(batch, kv_heads, x, head) for x in (keys, values)]:
        raise UnfitError("its values are not of the shape of its keys")
    if is_symbolic(batch, heads, kv_heads, head) or not isinstance(
        scale := given["scale"], int | float | None
    ):
        raise UnfitError("its scale, or sizes other than its lengths, are symbolic")
    if (
        given["is_causal"]
        and queries != keys
        and operator_of(node) is aten._scaled_dot_product_flash_attention
    ):
        raise UnfitError("its causal mask is aligned with the last key")

    sources = [Source(x, strides_in_memory(x, known), shape_of(x)) for x in (query, key, value)]
    end, strides = _as_it_is_read(output)
    options = _layout([*sources, Source(output, strides, shape_of(query))])
    if mask := given.get("attn_bias") or given.get("attn_mask"):
        source, described = _mask(mask, query, keys)
        sources, options = [*sources, source], options | described
    if scale is not None and not math.isclose(scale, head**-0.5):
        options["scale"] = float(scale)
    dtype, args = operand_type(query, key, None), (batch, heads, kv_heads, queries, keys, head)
    problem = Problem("attention", args, dtype, dtype, causal=bool(given["is_causal"]), **options)
    if is_symbolic(queries):
        problem = problem.with_rows(*_bounds(query, max_rows))
    if is_symbolic(keys):
        problem = problem.with_keys(*_bounds(key, max_rows if keys == queries else None))
    return checked_call(problem, sources, end, strides_of(end))


def _only_output(node: FxNode) -> FxNode:
    read = [x for x in node.users if x.users]
    if [(x.target, x.args[1]) for x in read] != [(getitem, 0)]:
        raise UnfitError("more than its output is needed, as for a gradient")
    return read[0]


def _unrepeated(*nodes: FxNode) -> Sequence[FxNode]:
    """K and V, from before each of their heads was copied for every query head that shares it."""

    def original(node: FxNode) -> FxNode | None:
        batch, heads, *rest = shape_of(inner := node)
        while is_reshape(inner):
            inner = inner.args[0]
        if (
            operator_of(inner) is not aten.expand
            or operator_of(column := inner.args[0]) is not aten.unsqueeze
        ):
            return None
        found, shape = column.args[0], shape_of(column.args[0])
        if len(shape) != 4 or column.args[1] not in (2, -3):
            return None
        is_repeated = shape_of(inner) == (batch, shape[1], heads // shape[1], *rest)
        return found if is_repeated and (shape[0], *shape[2:]) == (batch, *rest) else None

    found = [*map(original, nodes)]
    return found if all(found) and len({*map(shape_of, found)}) == 1 else nodes


def _before_a_copy(node: FxNode, known: Mapping[FxNode, Shape]) -> FxNode:
    """Models make heads contiguous for kernels that need it."""
    if operator_of(node) is not aten.clone:
        return node
    *outer, last = strides_in_memory(inner := node.args[0], known)
    moving = [x for x, size in zip(outer, shape_of(inner), strict=False) if size > 1]
    is_readable = last == 1 and all(x and not x % GRANULE and not is_symbolic(x) for x in moving)
    return inner if is_readable else node


def _as_it_is_read(output: FxNode) -> tuple[FxNode, Shape]:
    """The node that the kernel gives, and the output's strides in it. It saves a copy into another order."""
    end = output
    for operator in (aten.permute, aten.clone):
        if [*map(operator_of, end.users)] != [operator]:
            return output, strides_of(output)
        (end,) = end.users
    order = [x % 4 for x in end.args[0].args[1]]
    if order[-1] != 3 or dense_order(shape_of(end), strides_of(end)) != [0, 1, 2, 3]:
        return output, strides_of(output)
    return end, tuple(strides_of(end)[order.index(x)] for x in range(4))


def _layout(tensors: Sequence[Source]) -> dict[str, Any]:
    """The dense layout that fits best, and the strides of the tensors that lie otherwise."""

    def strides(order: Sequence[int]) -> list[Shape]:
        return [
            tuple(
                stride if size > 1 else x.shape[-1]
                for size, stride in zip(x.shape[:3], x.strides, strict=False)
            )
            if Layout.strided(x.shape, x.strides) != Layout.strided(x.shape, row_major(x.shape, order))
            else ()
            for x in tensors
        ]

    options = {name: strides(order) for name, order in _ORDERS.items()}
    fixed = [name for name, x in options.items() if not is_symbolic(*sum(x, ()))]
    if not fixed or any(x.strides[-1] != 1 for x in tensors):
        raise UnfitError("its tensors have gaps of symbolic sizes, or gaps within a head")
    layout = max(fixed, key=lambda x: options[x].count(()))
    return {"layout": layout, "strides": options[layout]}


def _mask(node: FxNode, query: FxNode, keys: int) -> tuple[Source, dict[str, Any]]:
    """As the model gave it: PyTorch has made it additive, aligned its rows and broadcast it."""
    node, kind = _unexpanded(node), "additive"
    if operator_of(node) is aten.slice and operator_of(padded := node.args[0]) is aten.constant_pad_nd:
        is_corner = node.args[2:3] == (0,) and node.args[4:] in ((), (1,)) and not any(padded.args[1][::2])
        if is_corner and shape_of(padded.args[0]) == shape_of(node):
            node = _unexpanded(padded.args[0])
    if operator_of(node) is aten.where and [*map(_constant, node.args[1:])] == [0, -math.inf]:
        node, kind = _unexpanded(node.args[0]), "boolean"
    elif value_of(node).dtype != value_of(query).dtype:
        raise UnfitError("its mask is not of the type of its queries")
    *sizes, last = (1,) * (4 - len(shape := shape_of(node))) + shape
    if last != keys or any(x not in (1, y) for x, y in zip(sizes, shape_of(query), strict=False)):
        raise UnfitError("its mask is the same for every key, or has symbolic sizes of its own")
    axes = [name if size > 1 else "1" for name, size in zip(Problem.mask_shape, sizes, strict=False)]
    return Source(node, row_major(shape), shape), {"mask": kind, "mask_shape": (*axes, "keys")}


def _unexpanded(node: FxNode) -> FxNode:
    is_expanded = operator_of(node) is aten.expand and shape_of(node.args[0])[-1:] == shape_of(node)[-1:]
    return _unexpanded(node.args[0]) if is_expanded else node


def _constant(node: FxNode) -> Any:
    """Its value, if it is a tensor of one number, or else None."""
    if operator_of(node) in (aten.full, aten.scalar_tensor):
        return node.args[-1]
    if node.op == "get_attr" and not shape_of(node):
        return getattr(node.graph.owning_module, node.target).item()
    return None


def _bounds(node: FxNode, most: int | None) -> tuple[int, int]:
    if not (lengths := range_of(value_of(node).shape[2], most)):
        raise UnfitError("it always has more queries than max_rows")
    return lengths[0], lengths[-1]
