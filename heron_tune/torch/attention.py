"""Attention of one token, simplified in Dynamo's graph, before PyTorch has chosen a kernel for it."""

import operator
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .graph.symbols import stand_in
from .graph.views import FxNode

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_REPEATING = (operator.getitem, "unsqueeze", "expand", "reshape", "flatten")


def simplify_attention(module: Any) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        if not _can_fold(node, given):
            continue
        repeated = given["query"], given["key"].args[0], given["value"].args[0]
        with graph.inserting_before(node):
            folded = graph.call_function(_folded, (*repeated, given.get("attn_mask"), given.get("scale")))
        node.replace_all_uses_with(folded, propagate_meta=True)
        graph.erase_node(node)
        module.recompile()


def _folded(query: Any, keys: Any, values: Any, mask: Any, scale: float | None) -> Any:
    """With a mask, transformers repeats its whole KV cache in every layer of every step.

    The query heads that share a KV head can instead be that head's queries, which gives the same sums.
    The keys and values are [batch, KV head, repeat, position, feature].
    """
    queries = query[:, :, 0].unflatten(1, keys.shape[1:3])
    context = scaled_dot_product_attention(queries, keys[:, :, 0], values[:, :, 0], mask, scale=scale)
    return context.flatten(1, 2).unsqueeze(2)


def _can_fold(node: FxNode, given: dict[str, Any]) -> bool:
    query, mask = _shape(given["query"]), given.get("attn_mask")
    if len(query) != 4 or query[2] != 1 or given.get("dropout_p") or given.get("is_causal"):
        return False
    if mask and _shape(mask)[-3:-2] not in ((), (1,)):  # it differs by head
        return False
    repeats = {_repeats(given[name], node) for name in ("key", "value")}
    return len(repeats) == 1 and None not in repeats and _shape(given["key"])[1] == query[1]


def _repeats(node: FxNode, reader: FxNode) -> int | None:
    """How often each head is repeated, if the node copies an expanded tensor just before the `reader`."""
    is_reshape = node.op == "call_method" and node.target in ("reshape", "flatten")
    if not is_reshape or len(expanded := _shape(node.args[0])) != 5:
        return None
    batch, heads, repeats, *rest = expanded
    if stand_in(_example(node.args[0]).stride(2)) or _shape(node) != (
        batch,
        heads * repeats,
        *rest,
    ):
        return None
    while (node := node.next) is not reader:
        if node.target not in _REPEATING and isinstance(node.meta.get("example_value"), torch.Tensor | None):
            return None  # it might write to the cache, or to the copy
    return repeats


def _shape(node: FxNode) -> tuple[int, ...]:
    return tuple(map(stand_in, _example(node).shape))


def _example(node: FxNode) -> Any:
    return node.meta["example_value"]
