"""Convolutions and their gradients as products: in any number of dimensions, with groups, and transposed."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import torch

from heron_tune.schedules.elementwise.nodes import Node, apply, constant, joined, total
from heron_tune.schedules.ops.problem import Problem, Shape

from .layouts import Layout, UnfitError, channels_last_order, dense_order
from .products import BuiltIn, Product, operand_type
from .reads import IterationSpace, indexed
from .symbols import is_symbolic
from .views import FxNode, aten, is_frozen, operator_of, shape_of, strides_of


class Slide(NamedTuple):
    """How the window moves along one dimension: image = pixel * stride + tap * dilation - padding."""

    stride: int
    padding: int
    dilation: int


def is_convolution(node: FxNode) -> bool:
    if node.target is getitem:
        return operator_of(node.args[0]) is aten.convolution_backward and node.args[1] < 2
    return operator_of(node) is aten.convolution


def split_gradients(graph: Any) -> None:
    """Give each gradient a node of its own, so that either can be replaced. cuDNN runs them apart anyway."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        for user in list(node.users):
            mask = [place == user.args[1] for place in range(3)]
            with graph.inserting_before(node):
                own = graph.node_copy(node)
            own.update_arg(len(node.args) - 1, mask)
            own.meta["val"] = tuple(
                x if wanted else None for x, wanted in zip(node.meta["val"], mask, strict=True)
            )
            user.update_arg(0, own)
        graph.erase_node(node)


def convolution_product(node: FxNode, channels_last: bool) -> Product:
    """`node` is a convolution, or the one output of a convolution_backward that has no other."""
    call = node if operator_of(node) is aten.convolution else node.args[0]
    if any(is_symbolic(*shape_of(x)) for x in (node, *call.args[:2])):
        raise UnfitError("its sizes are symbolic; compile with dynamic=False")
    if call is node:
        image, weight, bias, *geometry, transposed, _, groups = node.args
        convolution = _Convolution(node, _slides(geometry, weight), groups, channels_last)
        return (
            convolution.scatter(image, weight, bias)
            if transposed
            else convolution.gather(image, weight, bias)
        )

    gradient, image, weight, _, *geometry, transposed, _, groups, _ = call.args
    convolution = _Convolution(node, _slides(geometry, weight), groups, channels_last)
    if node.args[1] == 0:
        return (convolution.gather if transposed else convolution.scatter)(gradient, weight, None)
    return convolution.weight_gradient(*((gradient, image) if transposed else (image, gradient)))


def _slides(geometry: Sequence[Sequence[int]], weight: FxNode) -> list[Slide]:
    rank = len(shape_of(weight)) - 2
    if not all(type(x) is int for sizes in geometry for x in sizes):
        raise UnfitError("its sizes are symbolic; compile with dynamic=False")
    return [
        Slide(*x)
        for x in zip(*(sizes if len(sizes) == rank else [*sizes] * rank for sizes in geometry), strict=True)
    ]


@dataclass(frozen=True)
class _Convolution:
    node: FxNode
    slides: list[Slide]
    groups: int
    wants_channels_last: bool

    def gather(self, image: FxNode, weight: FxNode, bias: FxNode | None) -> Product:
        """output[n, group, o, pixel] = sum of image[n, group, c, window] * weight[group, o, c, tap]"""
        (batch, outputs, *result), (_, channels, *taps) = shape_of(self.node), shape_of(weight)
        space = IterationSpace((batch, self.groups, outputs // self.groups, *result), (channels, *taps))
        (n, g, o, *pixel), (c, *tap) = _axes(space)
        window = [_covered(*x) for x in zip(pixel, tap, self.slides, strict=True)]
        factors = (
            self._padded(image, [n], [g, c], window),
            self._read(weight, [g, o], [c], *([x] for x in tap)),
        )
        place = space.place(0, (1, 2), *range(3, len(space.spatial)))

        built_in, rank, is_last = None, len(taps), self._channels_last
        if self.groups == 1 and len(set(self.slides)) == 1 and (rank == 2 or not is_last):
            order = channels_last_order(rank + 2) if is_last else [*range(rank + 2)]
            orders = [dense_order(shape_of(x), strides_of(x)) for x in (image, weight)]
            if is_last or (orders == [order, order] and not any(map(is_frozen, (image, weight)))):
                args = batch, *shape_of(image)[2:], channels, outputs, *taps, *self.slides[0]
                dims = [space.modes[0], *space.modes[2 : rank + 3]]
                problem = Problem("c2d_ohwi" if is_last else f"c{rank}d", args)
                built_in = BuiltIn(problem, [dims[x] for x in order], dims[1])
        return self._product(f"c{rank}d", (image, weight), bias, space, place, factors, built_in)

    def scatter(self, image: FxNode, weight: FxNode, bias: FxNode | None) -> Product:
        """A transposed convolution, as an ordinary one for each phase of the output within the stride.

        out[pixel * stride + phase] = sum of image[pixel + shift] * weight[phase + padding - shift * stride]
        """
        (batch, outputs, *result), (channels, _, *taps) = shape_of(self.node), shape_of(weight)
        sides = list(zip(result, taps, self.slides, strict=True))
        if any(size % x.stride or (x.stride > 1 and x.dilation > 1) for size, _, x in sides):
            raise UnfitError("it is transposed, with a stride that is dilated or does not divide the output")
        shifts = [_shifts(count, x) for _, count, x in sides]
        space = IterationSpace(
            (
                batch,
                self.groups,
                outputs // self.groups,
                *(n for size, _, x in sides for n in (size // x.stride, x.stride)),
            ),
            (channels // self.groups, *map(len, shifts)),
        )
        (n, g, o, *halves), (c, *steps) = _axes(space)
        window, tap = [], []
        for pixel, phase, step, span, x in zip(
            halves[::2], halves[1::2], steps, shifts, self.slides, strict=True
        ):
            window.append(_Index.linear([(pixel, 1), (step, span.step)], span.start))
            first = (x.padding - span.start * x.stride) // x.dilation
            tap.append(_Index.linear([(phase, 1), (step, x.stride)], first))
        factors = self._padded(image, [n], [g, c], window), self._padded(weight, [g, c], [o], tap)
        place = space.place(0, (1, 2), *((x, x + 1) for x in range(3, len(space.spatial), 2)))
        masked = any(not x.is_within(count) for x, count in zip(tap, taps, strict=True))
        return self._product(f"t{len(taps)}d", (image, weight), bias, space, place, factors, masked=masked)

    def weight_gradient(self, image: FxNode, gradient: FxNode) -> Product:
        """weight[group, o, c, tap] = sum of gradient[n, group, o, pixel] * image[n, group, c, window]"""
        (outputs, channels, *taps), (batch, _, *result) = shape_of(self.node), shape_of(gradient)
        space = IterationSpace((self.groups, outputs // self.groups, channels, *taps), (batch, *result))
        (g, o, c, *tap), (n, *pixel) = _axes(space)
        window = [_covered(*x) for x in zip(pixel, tap, self.slides, strict=True)]
        factors = (
            self._read(gradient, [n], [g, o], *([x] for x in pixel)),
            self._padded(image, [n], [g, c], window),
        )
        place = space.place((0, 1), *range(2, len(space.spatial)))
        return self._product(f"c{len(taps)}d weight gradient", (image, gradient), None, space, place, factors)

    @property
    def _channels_last(self) -> bool:
        return self.wants_channels_last and len(self.slides) > 1

    def _read(self, node: FxNode, *dims: Sequence[tuple[Node, int]]) -> Node:
        is_last = self._channels_last or is_frozen(node)  # a frozen weight is laid out once, for nothing
        return indexed(node, dims, channels_last_order(len(dims)) if is_last else None)

    def _padded(
        self, node: FxNode, first: list["_Axis"], second: list["_Axis"], window: Sequence["_Index"]
    ) -> Node:
        """An element of a tensor, as if it were padded with zeros."""
        sides = list(zip(window, shape_of(node)[2:], strict=True))
        element = self._read(node, first, second, *([(x.value, size)] for x, size in sides))
        tests = [apply("ge", x.value, 0) for x, _ in sides if x.least < 0]
        tests += [apply("lt", x.value, size) for x, size in sides if x.most >= size]
        return apply("if", joined("and", tests), element, 0.0) if tests else element

    def _product(
        self,
        kind: str,
        operands: tuple[FxNode, FxNode],
        bias: FxNode | None,
        space: IterationSpace,
        place: Layout,
        factors: tuple[Node, Node],
        built_in: BuiltIn | None = None,
        masked: bool = False,
    ) -> Product:
        dtype = operand_type(*operands, torch.backends.cudnn.conv)
        value = total() + space.read(bias, Layout(place.dims[1:2])) if bias else total()
        label = f"{kind} {list(shape_of(operands[0]))} * {list(shape_of(operands[1]))}"
        return Product(
            (self.node,), label, space, place, factors, value, dtype, built_in, self._channels_last, masked
        )


class _Axis(NamedTuple):
    digit: Node
    extent: int


class _Index(NamedTuple):
    value: Node
    least: int
    most: int

    @classmethod
    def linear(cls, terms: Sequence[tuple[_Axis, int]], offset: int) -> "_Index":
        parts = [x.digit if step == 1 else x.digit * step for x, step in terms if x.extent > 1]
        if offset or not parts:
            parts.append(constant(offset))
        reaches = [(x.extent - 1) * step for x, step in terms]
        least, most = (offset + sum(pick(x, 0) for x in reaches) for pick in (min, max))
        return cls(joined("add", parts), least, most)

    def is_within(self, size: int) -> bool:
        return 0 <= self.least <= self.most < size


def _axes(space: IterationSpace) -> tuple[list[_Axis], list[_Axis]]:
    extents: Shape = space.spatial + space.reduced
    axes = [*map(_Axis, space.digits, extents)]
    return axes[: len(space.spatial)], axes[len(space.spatial) :]


def _covered(pixel: _Axis, tap: _Axis, slide: Slide) -> _Index:
    return _Index.linear([(pixel, slide.stride), (tap, slide.dilation)], -slide.padding)


def _shifts(taps: int, x: Slide) -> range:
    """From a pixel to each input that any of its phases sees, in the order of the taps."""
    first, last = (x.padding + x.stride - 1) // x.stride, -(((taps - 1) * x.dilation - x.padding) // x.stride)
    return range(first, last - 1, -x.dilation)
