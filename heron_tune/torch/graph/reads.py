"""How a product reads the graph's tensors where they lie.

A product's iteration space is numbered in row-major order: its output's axes, and then the summed ones.
An index is made of digits of that number, so it does not depend on how views later split the axes. Reads
are expressions whose `detail` is a Source, and whose arguments are digits.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from heron_tune.schedules.elementwise.nodes import Node, constant
from heron_tune.schedules.ops.problem import Shape

from .layouts import Layout, Mode, UnfitError, coalesced, dense_order, paired, row_major, split
from .views import DTYPES, FxNode, is_view, shape_of, strides_of, value_of, viewed


@dataclass(frozen=True)
class Source:
    """A tensor that a kernel is given. Kernels take dense tensors, so a view with gaps is a box of one."""

    node: FxNode
    strides: Shape  # that the node's tensor must have; it is copied if it has others
    shape: Shape  # of the dense tensor that starts at the same address

    @property
    def order(self) -> list[int] | None:
        """Of the node's dimensions in memory, if it has no gaps."""
        return dense_order(shape_of(self.node), self.strides)


def digit(mode: Mode) -> Node:
    """The number of a point of the iteration space, divided by the stride, modulo the extent."""
    return Node("digit", (), mode) if mode.extent > 1 else constant(0)


@dataclass(frozen=True)
class IterationSpace:
    spatial: Shape
    reduced: Shape

    @functools.cached_property
    def modes(self) -> list[Mode]:
        extents = self.spatial + self.reduced
        return [Mode(*x) for x in zip(extents, row_major(extents), strict=True)]

    @property
    def digits(self) -> list[Node]:
        return [*map(digit, self.modes)]

    def place(self, *dims: int | Sequence[int]) -> Layout:
        """Of a tensor each of whose dimensions runs along one axis, or along a few."""
        groups = ([x] if isinstance(x, int) else x for x in dims)
        return Layout(tuple(coalesced([self.modes[x] for x in group]) for group in groups))

    def read(self, node: FxNode, place: Layout, strides: Shape | None = None) -> Node:
        """The element of `node`, broadcast to `place`. With `strides`, from a copy that has them."""
        return self.read_through(node, [], place, strides)

    def read_through(
        self, base: FxNode, views: Sequence[FxNode], place: Layout, strides: Shape | None = None
    ) -> Node:
        """As `read`, for the last of some views of `base`."""
        if value_of(base).dtype not in DTYPES:
            raise UnfitError(f"it reads a tensor of {str(value_of(base).dtype).removeprefix('torch.')}")
        with contextlib.suppress(UnfitError):
            return self._read(base, strides or strides_of(base), views, place)
        node = views[-1] if views else base
        return self._read(node, row_major(shape_of(node)), [], place)

    def _read(self, base: FxNode, strides: Shape, views: Sequence[FxNode], place: Layout) -> Node:
        memory = in_memory(base, strides, views).broadcast_to(place.shape)
        moves = self.moves(place, memory)
        if not moves or moves[-1][1].stride > 1:
            moves.append((Mode(1, 0), Mode(1, 1)))
        shape = [moves[0][1].extent]
        for (_, outer), (_, inner) in itertools.pairwise(moves):
            if outer.stride % inner.stride or outer.stride < inner.extent * inner.stride:
                raise UnfitError("a view is no box of a dense tensor")
            shape.append(outer.stride // inner.stride)
        return Node("read", tuple(digit(x) for x, _ in moves), Source(base, tuple(strides), tuple(shape)))

    def moves(self, place: Layout, memory: Layout) -> list[tuple[Mode, Mode]]:
        """Each digit along which a tensor varies, and how it moves in memory, the longest stride first.

        Modes that views have split for nothing are merged, so that equal reads are equal expressions.
        """
        pairs = (pair for dims in zip(place.dims, memory.dims, strict=True) for pair in paired(*dims))
        merged: list[tuple[Mode, Mode]] = []
        for pair in sorted((x for x in pairs if x[1].stride), key=lambda x: -x[1].stride):
            both = [coalesced(x) for x in zip(merged[-1], pair, strict=True)] if merged else []
            if [len(x) for x in both] == [1, 1]:
                merged[-1] = both[0][0], both[1][0]
            else:
                merged.append(pair)
        return [x for step, move in merged for x in paired(self._cut(step), (move,))]

    def _cut(self, mode: Mode) -> tuple[Mode, ...]:
        """At the borders between axes."""
        top = mode.extent * mode.stride
        borders = [top, *(x.stride for x in self.modes if mode.stride < x.stride < top), mode.stride]
        if any(outer % inner for outer, inner in itertools.pairwise(borders)):
            raise UnfitError("a reshape cuts across its axes")
        extents = [outer // inner for outer, inner in itertools.pairwise(borders)]
        return tuple(x for modes in split((mode,), extents) for x in modes)


def in_memory(base: FxNode, strides: Shape, views: Sequence[FxNode]) -> Layout:
    layout = Layout.strided(shape_of(base), strides)
    for view in filter(is_view, views):
        layout = viewed(view, layout.broadcast_to(shape_of(view.args[0])))
    return layout


def is_dense_along(element: Node, modes: Sequence[Mode]) -> bool:
    """Whether it is a read of a whole tensor whose dimensions run along these modes."""
    modes = [x for x in modes if x.extent > 1] or [Mode(1, 0)]
    is_indexed = element.op == "read" and element.args == tuple(map(digit, modes))
    return is_indexed and element.detail.shape == tuple(x.extent for x in modes)


def whole(node: FxNode, order: Sequence[int] | None = None) -> Node:
    """A dense tensor, its dimensions in `order`, that a built-in problem indexes in a way of its own."""
    return Node("read", (), Source(node, row_major(shape := shape_of(node), order), shape))


def indexed(node: FxNode, index: Sequence[Sequence[tuple[Node, int]]], order: Sequence[int] | None) -> Node:
    """A read of a dense tensor, whose dimensions lie in `order`, or else as they do now.

    Each dimension is given as one or more parts, and each part as an index and its extent.
    """
    shape = shape_of(node)
    order = order or dense_order(shape, strides_of(node)) or range(len(shape))
    parts = [x for dim in order for x in index[dim] if x[1] > 1] or [(constant(0), 1)]
    source = Source(node, row_major(shape, order), tuple(extent for _, extent in parts))
    return Node("read", tuple(x for x, _ in parts), source)
