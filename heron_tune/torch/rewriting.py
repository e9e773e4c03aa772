"""Put our kernels into a graph, as calls of the operator `heron_tune::fused_product`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.constant_folding import replace_node_with_constant
from torch._inductor.freezing_utils import enter_freezing
from torch._inductor.pattern_matcher import stable_topological_sort

from .graph.layouts import dense_order
from .graph.reads import Source
from .graph.sites import Site
from .graph.views import FxNode, aten, fake_like, is_frozen, new_node, shape_of, strides_of, value_of
from .kernels import Kernel
from .launcher import RangeLauncher, has_strides, launcher_of, with_strides


class Rewriter:
    """Sites are given in the graph's order. `finish` removes what they have replaced."""

    def __init__(self, module: Any) -> None:
        self._module, self._graph = module, module.graph
        self._stand_ins: dict[FxNode, FxNode] = {}  # for replaced nodes, in the layouts that we wrote
        self._frozen: dict[tuple[FxNode, tuple[int, ...]], FxNode] = {}
        self._calls: list[FxNode] = []

    def replace(self, site: Site, kernels: Sequence[Kernel]) -> None:
        for call, kernel in zip(site.calls, kernels, strict=True):
            launcher = launcher_of(call, kernel)
            launcher.register()
            inputs = [*map(self._input, call.sources)]
            with self._graph.inserting_before(call.nodes[0]):
                output = self._add(torch.ops.heron_tune.fused_product.default, inputs, launcher.name)
                self._calls.append(output)
                if isinstance(launcher, RangeLauncher):
                    output = self._add(aten.reshape.default, output, call.sizes)
                self._hand_out(output, call.nodes)

    def finish(self) -> None:
        for node in self._calls:  # now, as a site may read what a later one in the list gives
            node.update_arg(0, [self._stand_ins.get(x, x) for x in node.args[0]])
        stable_topological_sort(self._graph)
        constants = {x.target for x in self._graph.find_nodes(op="get_attr")}
        self._graph.eliminate_dead_code()
        for name in constants - {x.target for x in self._graph.find_nodes(op="get_attr")}:
            if name.startswith("_frozen_param"):
                delattr(self._module, name)
        self._graph.lint()
        self._module.recompile()

    def _hand_out(self, output: FxNode, nodes: Sequence[FxNode]) -> None:
        start = 0
        for node in nodes:
            shape, new = shape_of(node), output
            if len(nodes) > 1:
                new = self._add(aten.slice.Tensor, output, -1, start, start := start + shape[-1])
            elif (order := dense_order(shape, strides_of(node))) and order != dense_order(
                shape, strides_of(new)
            ):
                # Other readers see the strides that they did. Inductor copies only for those that care.
                moved = self._add(aten.permute.default, output, order)
                moved = self._add(aten.clone.default, moved, memory_format=torch.contiguous_format)
                new = self._add(aten.permute.default, moved, [*map(order.index, range(len(order)))])
                self._stand_ins[new] = output
            node.replace_all_uses_with(new)
            self._stand_ins[node] = output if len(nodes) == 1 else new

    def _input(self, source: Source) -> FxNode:
        """A frozen weight is laid out once, here."""
        node, key = source.node, (source.node, source.strides)
        if not is_frozen(node) or (node.op == "get_attr" and has_strides(value_of(node), source.strides)):
            return node
        if key not in self._frozen:
            with self._graph.inserting_before(node):
                slot = self._graph.call_function(aten.alias.default, (node,))
            slot.meta["val"] = fake_like(value_of(node), shape_of(node), source.strides)
            with enter_freezing():  # so that Inductor's cache does not hash the values
                replace_node_with_constant(
                    self._module, slot, with_strides(self._constant(node), source.strides)
                )
            self._frozen[key] = node.prev
        return self._frozen[key]

    def _constant(self, node: FxNode) -> Any:
        if node.op == "get_attr":
            return getattr(self._module, node.target).detach()
        return node.target(*torch.fx.map_arg(node.args, self._constant))

    def _add(self, operator: Any, *args: Any, **keywords: Any) -> FxNode:
        return new_node(self._graph, operator, *args, **keywords)
