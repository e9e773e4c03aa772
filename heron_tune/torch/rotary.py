"""Cheaper sines and cosines for rotary embeddings, among the steps that are left to Inductor.

Their angles are an outer product, for which it would call cuBLAS. It would then work out each sine again in
every head of every layer, which takes longer than moving Q and K.
"""

import contextlib
import math
from typing import Any

from torch._inductor.inductor_prims import force_stride_order

from .graph.epilogues import is_generated
from .graph.layouts import UnfitError
from .graph.symbols import is_symbolic
from .graph.views import FxNode, aten, is_row_major, new_node, operator_of, readers_of, shape_of, strides_of

FEWEST_REPEATS = 2**20  # of a sine or a cosine, that take about as long as a further launch


def simplify_rotary(module: Any) -> None:
    for node in list(module.graph.nodes):
        with contextlib.suppress(UnfitError):
            if node.target in (aten.mm.default, aten.bmm.default) and shape_of(node.args[0])[-1] == 1:
                _multiply_elementwise(node)
            elif operator_of(node) in (aten.sin, aten.cos) and _is_repeated(table := _scaled_and_cast(node)):
                _store(table)
    module.recompile()


def _multiply_elementwise(product: FxNode) -> None:
    with (graph := product.graph).inserting_before(product):
        elementwise = new_node(graph, aten.mul.Tensor, *product.args)
    if is_row_major(elementwise, strides_of(elementwise)):  # as the product's readers expect
        product.replace_all_uses_with(elementwise)
    graph.erase_node(elementwise if product.users else product)


def _scaled_and_cast(node: FxNode) -> FxNode:
    """The last of the steps after `node` that read nothing else."""
    match list(node.users):
        case [step] if is_generated(step) and step.all_input_nodes == [node]:
            return _scaled_and_cast(step) if shape_of(step) == shape_of(node) else node
    return node


def _is_repeated(table: FxNode) -> bool:
    readers = readers_of(table)
    if not all(map(is_generated, readers)) or not is_row_major(table, strides_of(table)):
        return False
    size, uses = math.prod(shape_of(table)), sum(math.prod(shape_of(x)) for x in readers)
    return uses >= max(FEWEST_REPEATS, 4 * size) and sum(map(is_symbolic, shape_of(table))) <= 1


def _store(table: FxNode) -> None:
    """Only what is in memory has strides. A flat tensor's are known even if its size is symbolic."""
    graph, shape = table.graph, [-1 if is_symbolic(x) else x for x in shape_of(table)]
    with graph.inserting_before(table.next):
        flat = new_node(graph, aten.reshape.default, table, [-1])
        stored = new_node(graph, aten.reshape.default, new_node(graph, force_stride_order, flat, [1]), shape)
    table.replace_all_uses_with(stored, lambda user: user is not flat)
