"""Follow a product's value through views and pointwise steps, to find what its kernel can take over."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator, Set
from dataclasses import dataclass

import torch

from heron_tune.schedules.elementwise.nodes import Node

from .layouts import Layout, UnfitError, channels_last_order, row_major
from .pointwise import is_translatable, translated
from .products import Product
from .views import (
    CAST,
    DTYPES,
    FxNode,
    aten,
    is_input,
    is_view,
    is_widening,
    operator_of,
    shape_of,
    under_views,
    value_of,
    viewed,
)

MOST_STEPS = 64  # nodes that are followed from one product
LARGEST = 600  # operations in an expression, which shares nothing


@dataclass(frozen=True)
class Epilogue:
    end: FxNode  # the node whose value the kernel stores
    value: Node
    place: Layout  # of that node in the product's iteration space
    steps: frozenset[FxNode] = frozenset()  # from the product to the end, both included


def bare(product: Product) -> Epilogue:
    return Epilogue(product.nodes[0], product.value, product.place, frozenset(product.nodes))


def epilogues_of(product: Product, taken: Set[FxNode]) -> list[Epilogue]:
    """Each chain of steps that leaves no value behind for others to read, the longest first.

    `taken` are the nodes that other kernels compute.
    """
    start = bare(product)
    reached, waiting = (
        {start.end: start},
        sorted(start.end.users),
    )  # nodes compare by their order in the graph
    while waiting and len(reached) < MOST_STEPS:
        node = heapq.heappop(waiting)
        if node not in reached and node not in taken:
            with contextlib.suppress(UnfitError):
                reached[node] = _step(product, node, reached)
                for user in node.users:
                    heapq.heappush(waiting, user)
    return [x for x in reversed(reached.values()) if x is start or _can_end(x)]


def is_free_for_inductor(epilogue: Epilogue, taken: Set[FxNode]) -> bool:
    """Whether only kernels that Inductor generates read the result, so that they can apply the steps too.

    A residual before a norm is such a step. In a product's epilogue its load would only add latency.
    """

    def readers(node: FxNode) -> Iterator[FxNode]:
        for user in node.users:
            yield from readers(user) if is_view(user) and user not in taken else [user]

    return all(is_generated(x) and x not in taken for x in readers(epilogue.end))


def is_only_read_in(node: FxNode, epilogue: Epilogue) -> bool:
    return all(
        x in epilogue.steps or ((is_view(x) or is_widening(x)) and is_only_read_in(x, epilogue))
        for x in node.users
    )


def is_generated(node: FxNode) -> bool:
    """Whether Inductor writes the step's code itself, and so can fuse it with its neighbours."""
    tags = getattr(node.target, "tags", ())
    return operator_of(node) is CAST or torch.Tag.pointwise in tags or torch.Tag.reduction in tags


def _step(product: Product, node: FxNode, reached: dict[FxNode, Epilogue]) -> Epilogue:
    first, *others = before = [reached[x] for x in node.all_input_nodes if x in reached]
    steps = frozenset([node]).union(*(x.steps for x in before))
    if is_view(node) and (operator_of(node) is not aten.expand or shape_of(node) == first.place.shape):
        return Epilogue(node, first.value, viewed(node, first.place), steps)
    if shape_of(node) != first.place.shape or any(x.place != first.place for x in others):
        raise UnfitError("the step mixes different outputs of the product")
    value = translated(
        node, lambda x: reached[x].value if x in reached else _side_input(product, x, [], first.place)
    )
    if next(itertools.islice(value.walk(), LARGEST, None), None):
        raise UnfitError("the epilogue is too long")
    return Epilogue(node, value, first.place, steps)


def _can_end(x: Epilogue) -> bool:
    """Views and widening casts cost their readers nothing, so they are left to them."""
    if is_view(x.end) or is_widening(x.end) or value_of(x.end).dtype not in DTYPES:
        return False
    return all(user in x.steps for node in x.steps - {x.end} for user in node.users)


def _side_input(product: Product, node: FxNode, views: list[FxNode], place: Layout) -> Node:
    """The element of some `views` of `node`.

    Arithmetic on the graph's inputs alone, as on a batch norm's statistics, joins the epilogue too. It
    would otherwise take a launch of its own.
    """
    base, inner = under_views(node)
    views = inner + views
    if not is_input(base) and _is_made_of_inputs(base):
        with contextlib.suppress(UnfitError):
            return translated(base, lambda x: _side_input(product, x, views, place))

    if value_of(base).device != value_of(product.nodes[0]).device:
        raise UnfitError("it reads a tensor on another device")
    strides, shape = None, shape_of(base)
    if product.channels_last and shape == product.place.shape:
        strides = row_major(shape, channels_last_order(len(shape)))
    return product.space.read_through(base, views, place, strides)


def _is_made_of_inputs(node: FxNode, depth: int = 12) -> bool:
    if is_input(node):
        return True
    is_simple = depth > 0 and (is_view(node) or is_translatable(node))
    return is_simple and all(_is_made_of_inputs(x, depth - 1) for x in node.all_input_nodes)
