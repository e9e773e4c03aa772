"""Layouts, as in CuTe: each dimension is a few modes, so that a reshape of any view is still a layout."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

from heron_tune.schedules.ops.problem import Shape


class UnfitError(Exception):
    """A part of a graph cannot be stated as a problem. The message says why, for the report."""


class Mode(NamedTuple):
    extent: int
    stride: int


Modes: TypeAlias = tuple[Mode, ...]  # the outermost first, and none of extent 1


@dataclass(frozen=True)
class Layout:
    """Maps a tensor's indices to offsets: in memory, or in the iteration space of a product."""

    dims: tuple[Modes, ...]

    @classmethod
    def strided(cls, shape: Sequence[int], strides: Sequence[int]) -> Self:
        return cls(tuple(coalesced([Mode(*x)]) for x in zip(shape, strides, strict=True)))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(x.extent for x in modes) for modes in self.dims)

    @property
    def modes(self) -> Modes:
        """Those of the flattened tensor."""
        return coalesced([x for modes in self.dims for x in modes])

    def reshaped(self, shape: Sequence[int]) -> Self:
        if math.prod(shape) != math.prod(self.shape):
            raise UnfitError("a reshape holds only for some values of its symbolic sizes")
        return type(self)(tuple(split(self.modes, shape)))

    def permuted(self, order: Sequence[int]) -> Self:
        return type(self)(tuple(self.dims[x] for x in order))

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        """A dimension that is longer than in `shape` is cut short."""

        def resized(modes: Modes, size: int) -> Modes:
            if len(modes) <= 1:
                return coalesced([Mode(size, modes[0].stride if modes else 0)])
            if math.prod(x.extent for x in modes) != size:
                raise UnfitError("a slice cuts across its axes")
            return modes

        dims: list[Modes] = [()] * (len(shape) - len(self.dims))
        return type(self)(tuple(map(resized, [*dims, *self.dims], shape)))


def row_major(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """The strides of a dense tensor whose dimensions lie in `order`, the outermost first."""
    order = range(len(shape)) if order is None else order
    return tuple(math.prod(shape[x] for x in order[order.index(dim) + 1 :]) for dim in range(len(shape)))


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The inverse of `row_major`, or None if the tensor has gaps or overlaps."""
    moving = iter(sorted((x for x, size in enumerate(shape) if size > 1), key=lambda x: -strides[x]))
    order = [next(moving) if size > 1 else x for x, size in enumerate(shape)]
    return order if Layout.strided(shape, row_major(shape, order)) == Layout.strided(shape, strides) else None


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def coalesced(modes: Sequence[Mode]) -> Modes:
    merged: list[Mode] = []
    for x in (x for x in modes if x.extent > 1):
        if merged and merged[-1].stride == x.extent * x.stride:
            merged[-1] = Mode(merged[-1].extent * x.extent, x.stride)
        else:
            merged.append(x)
    return tuple(merged)


def split(modes: Modes, extents: Sequence[int]) -> Iterator[Modes]:
    """Deal the modes out to dimensions of the given extents, cutting any that span two."""
    left = list(modes)
    for wanted in extents:
        taken = []
        while wanted > 1:
            extent, stride = left.pop(0)
            if extent > wanted:
                _require_multiple(extent, wanted)
                left.insert(0, Mode(extent // wanted, stride))
                extent, stride = wanted, stride * (extent // wanted)
            _require_multiple(wanted, extent)
            taken.append(Mode(extent, stride))
            wanted //= extent
        yield tuple(taken)


def paired(first: Modes, second: Modes) -> Iterator[tuple[Mode, Mode]]:
    """Two layouts of one dimension, cut into modes of equal extents."""
    for outer, inners in zip(first, split(second, [x.extent for x in first]), strict=True):
        for (part,), inner in zip(split((outer,), [x.extent for x in inners]), inners, strict=True):
            yield part, inner


def _require_multiple(size: int, factor: int) -> None:
    if size % factor:
        raise UnfitError("a reshape cuts across its axes")
