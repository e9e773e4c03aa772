"""What an ATen graph's nodes hold, and the nodes that only rearrange another's elements."""

import contextlib
from collections.abc import Mapping
from operator import getitem
from typing import Any, TypeAlias

import torch

from heron_tune.schedules.dtypes import BFLOAT16, FLOAT16, FLOAT32
from heron_tune.schedules.ops.problem import Shape

from .layouts import Layout, UnfitError, row_major
from .symbols import stand_in

FxNode: TypeAlias = Any  # a torch.fx.Node

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type
DTYPES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32}
_ADDED = "added_by_heron_tune"
_RESHAPES = {aten.view, aten.reshape, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.clone}


def operator_of(node: FxNode) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def value_of(node: FxNode) -> Any:
    """A fake tensor like the one that the node gives."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        raise UnfitError("it reads something other than a dense tensor")
    if not all(map(stand_in, value.shape)):
        raise UnfitError("it has an empty tensor")
    return value


def shape_of(node: FxNode) -> Shape:
    """With stand-ins for symbolic sizes."""
    return tuple(map(stand_in, value_of(node).shape))


def strides_of(node: FxNode) -> Shape:
    return tuple(map(stand_in, value_of(node).stride()))


def input_shapes(node: FxNode) -> str:
    values = (x.meta.get("val") for x in node.all_input_nodes)
    return " ".join(str(list(x.shape)) for x in values if hasattr(x, "shape"))


def arguments_of(node: FxNode) -> dict[str, Any]:
    """By name, in the order of the operator's schema, with its defaults."""
    schema = node.target._schema.arguments
    given = dict(zip((x.name for x in schema), node.args, strict=False)) | node.kwargs
    return {x.name: given.get(x.name, x.default_value) for x in schema}


def is_reshape(node: FxNode) -> bool:
    """A copy counts too, as the graph never writes to a tensor."""
    return operator_of(node) in _RESHAPES and node.target is not aten.view.dtype


def is_view(node: FxNode) -> bool:
    return is_reshape(node) or operator_of(node) in (aten.permute, aten.expand)


def is_widening(node: FxNode) -> bool:
    """Whether it is a cast that changes no value."""
    if operator_of(node) is not CAST:
        return False
    before, after = value_of(node.args[0]).dtype, value_of(node).dtype
    return before in DTYPES and after in (before, torch.float32)


def viewed(view: FxNode, layout: Layout) -> Layout:
    """The layout of a view, given that of its input."""
    if operator_of(view) is aten.permute:
        return layout.permuted(view.args[1])
    if operator_of(view) is aten.expand:
        return layout.broadcast_to(shape_of(view))
    return layout.reshaped(shape_of(view))


def under_views(node: FxNode) -> tuple[FxNode, list[FxNode]]:
    """The tensor that `node` is a view of, and the views that lead from it to `node`."""
    views: list[FxNode] = []
    while is_view(node) or is_widening(node):
        views.insert(0, node)
        node = node.args[0]
    return node, views


def readers_of(node: FxNode, *past: Any) -> list[FxNode]:
    """Through any views, and any steps with those operators."""
    return [
        x
        for user in node.users
        for x in (readers_of(user, *past) if is_view(user) or operator_of(user) in past else [user])
    ]


def strides_in_memory(node: FxNode, known: Mapping[FxNode, Shape]) -> Shape:
    """Worked out from the tensor that it views, as a view's own are stale once products have been joined.

    `known` has the strides of the nodes that our kernels will lay out in another way.
    """
    operator, shape = operator_of(node), shape_of(node)
    if node in known:
        return known[node]
    if operator is getitem and operator_of(node.args[0]) in (aten.split, aten.split_with_sizes):
        return strides_in_memory(node.args[0].args[0], known)
    if operator is aten.slice and node.args[4:] in ((), (1,)):
        return strides_in_memory(node.args[0], known)
    if operator is aten.select:
        strides = list(strides_in_memory(node.args[0], known))
        del strides[node.args[1]]
        return tuple(strides)
    if not is_view(node) or operator is aten.clone:
        return strides_of(node)
    with contextlib.suppress(UnfitError):
        inner = node.args[0]
        dims = viewed(node, Layout.strided(shape_of(inner), strides_in_memory(inner, known))).dims
        if all(len(x) <= 1 for x in dims):
            return tuple(x[0].stride if x else y for x, y in zip(dims, row_major(shape), strict=True))
    return row_major(shape)  # of a copy


def is_row_major(node: FxNode, strides: Shape | None = None) -> bool:
    shape = shape_of(node)
    found = Layout.strided(shape, strides or strides_in_memory(node, {}))
    return found == Layout.strided(shape, row_major(shape))


def is_input(node: FxNode) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_frozen(node: FxNode) -> bool:
    """Whether it is a constant weight, a slice of one, or what we have made of several."""
    is_derived = operator_of(node) in (aten.slice, aten.cat) or node.meta.get(_ADDED, False)
    return node.op == "get_attr" or (is_derived and all(map(is_frozen, node.all_input_nodes)))


def new_node(graph: Any, operator: Any, *args: Any, **keywords: Any) -> FxNode:
    node = graph.call_function(operator, args, keywords)
    with value_of(node.all_input_nodes[0]).fake_mode:
        node.meta["val"] = operator(*torch.fx.map_arg(args, lambda x: x.meta["val"]), **keywords)
    return node


def added(before: FxNode, operator: Any, *args: Any) -> FxNode:
    """A node that only a kernel of ours would read. It comes before `before`, if its inputs do."""
    with before.graph.inserting_before(before):
        node = new_node(before.graph, operator, *args)
    if (last := max(node.all_input_nodes)) > node:
        last.append(node)
    node.meta[_ADDED] = True
    return node


def origins_of(node: FxNode) -> list[FxNode]:
    """The graph's own nodes that an added one is made of, or else the node itself."""
    return [y for x in node.all_input_nodes for y in origins_of(x)] if node.meta.get(_ADDED) else [node]


def fake_like(value: Any, shape: Shape, strides: Shape) -> Any:
    with value.fake_mode:
        return value.new_empty_strided(shape, strides)
