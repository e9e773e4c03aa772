"""How TMA can see a matrix: as boxes of a tensor (tiled mode), or as an image's windows (im2col mode)."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tvm import tirx

from ...aliases import Index
from ...dag import Axis, Dimension, Fold, Linear, Operand
from ...dag.access import Access
from ...dag.axes import row_major
from ...dtypes import DType
from ...kernel import ROWS, Size, TensorMap, Window
from ...lowering.layout import CHUNK
from ...task import Task
from .wgmma import PANEL_ROW

MAX_RANK = 5
MAX_STEP = 8  # between an image's windows
WINDOW_BITS = {1: 16, 2: 8, 3: 5}  # that hold a corner or a tap, by the image's dimensions


@dataclass(frozen=True)
class Tiled:
    """A box's columns lie along the first dimension, and its rows along the second."""

    name: str
    dtype: DType
    dimensions: tuple[tuple[int, Dimension], ...]  # each follows the batch (0), the row (1) or the column (2)
    first_row: int = 0  # where the matrix starts in its tensor

    @classmethod
    def of_later_rows(
        cls, access: Access, dtype: DType, batch: Fold, rows: Fold, columns: Fold
    ) -> Self | None:
        """For a matrix that starts some rows down, as the second half of a joined gate and up weight does."""
        first_row = access.index[0].constant
        if (
            len(access.index) != 2
            or first_row <= 0
            or access.limits
            or not access.index[0].along(rows.axes).steps
        ):
            return None
        view = cls.of(
            replace(access, index=(access.index[0] + -first_row, access.index[1])),
            dtype,
            batch,
            rows,
            columns,
        )
        if not view or view.rank != 2 or view.dimensions[1][1].stride != access.shape[1]:
            return None
        across, (_, down) = view.dimensions
        return replace(
            view, dimensions=(across, (1, replace(down, extent=down.extent + first_row))), first_row=first_row
        )

    @classmethod
    def of(cls, access: Access, dtype: DType, batch: Fold, rows: Fold, columns: Fold) -> Self | None:
        chunk, size = CHUNK // dtype.size, math.prod(access.shape)
        (*left, column), (*above, row) = (
            _down_to_one(fold, access.offset, unused)
            for fold, unused in ((columns, 1), (rows, size + -size % chunk))
        )
        outer = (
            [(2, x) for x in left]
            + [(1, x) for x in above]
            + [(0, x) for x in batch.dimensions(access.offset)]
        )
        dimensions = (2, column), (1, row), *outer
        fits = len(dimensions) <= MAX_RANK and not access.limits and access.offset.constant == 0
        aligned = all(x.stride > 0 and x.stride % chunk == 0 for _, x in dimensions[1:])
        whole_panels = (column.period or 0) * dtype.size % PANEL_ROW == 0
        return (
            cls(access.name, dtype, dimensions)
            if fits and aligned and whole_panels and column.stride == 1
            else None
        )

    @property
    def rank(self) -> int:
        return len(self.dimensions)

    @property
    def row_stride(self) -> int:
        return self.dimensions[1][1].stride

    @property
    def row_period(self) -> int | None:
        """No box may reach across a multiple of this."""
        return self.dimensions[1][1].period

    def tensor_map(self, rows: int, columns: int) -> TensorMap:
        shape, strides = zip(*((x.extent, x.stride) for _, x in self.dimensions), strict=True)
        return TensorMap(self.name, self.dtype, shape, strides, (rows, columns))

    def coordinates(self, *index: Index) -> list[Index]:
        """Of the box that starts at (batch, row, column)."""
        column, row, *outer = (x.coordinate(index[which]) for which, x in self.dimensions)
        return [column, row + self.first_row, *outer]


def _down_to_one(fold: Fold, offset: Linear, unused_stride: int) -> list[Dimension]:
    """A fold's dimensions. The last moves with every step of the index, even if it has one element."""
    found = fold.dimensions(offset)
    if found and found[-1].divisor == 1:
        return found
    return [*found, Dimension(1, unused_stride, 1, found[-1].divisor if found else None)]


@dataclass(frozen=True)
class Im2col:
    """Each row of a box is a pixel's channels. TMA walks from window to window, at one tap of each."""

    x: Operand
    access: Access
    images: int  # in each batch, such as a group of a convolution
    image: Linear
    corners: tuple[Linear, ...]  # of the window, in each dimension
    taps: tuple[Linear, ...]  # from that corner; never negative
    row_period = None

    @classmethod
    def of(cls, x: Operand, access: Access) -> Self | None:
        *pixel, channel = access.index
        if x.transposed or access.shape[-1] * x.dtype.size % CHUNK:
            return None
        if x.batch.extent > 1:  # it joins the images' dimension, which takes a copy laid out for that
            if not x.source or x.k.run == 1 or pixel[:1] != [Linear.flat(x.batch.axes)]:
                return None
            pixel.pop(0)
        if channel != Linear.flat(x.k.inner) or (x.k.outer and x.k.pitch * x.dtype.size % PANEL_ROW):
            return None
        axes = [axis for axis in x.position.axes if axis.extent > 1]
        has_images = len(pixel) > 1 and pixel[0] in (Linear(), Linear.flat(axes[:1]))
        images, image = (access.shape[-1 - len(pixel)], pixel.pop(0)) if has_images else (1, Linear())
        moves = [form.along(x.k.outer) for form in pixel]
        taps = tuple(move + -move.bounds[0] for move in moves)
        corners = tuple(form + tap * -1 for form, tap in zip(pixel, taps, strict=True))
        in_order = [axis for form in (image, *corners) for axis in form.steps] == axes
        if not in_order or len(pixel) not in WINDOW_BITS or any(len(form.steps) > 1 for form in corners):
            return None
        found = cls(x, access, images, image, corners, taps)
        window, reach = found._window, 2 ** (WINDOW_BITS[len(pixel)] - 1)
        fits = all(-reach <= n < reach for n in window.lower + window.upper)
        fits &= all(tap.bounds[1] < 2 * reach for tap in taps)
        fits &= all(0 < n <= MAX_STEP for n in window.steps)
        return found if fits and (x.source or x.k.run == access.shape[-1]) else None

    @property
    def rank(self) -> int:
        return len(self.corners) + 2

    @property
    def row_stride(self) -> int:
        return self.access.shape[-1]

    @property
    def _shape(self) -> tuple[int, ...]:
        """Channels first, and the images last."""
        return (*self.access.shape[::-1][: self.rank - 1], self.x.batch.extent * self.images)

    @property
    def _window(self) -> Window:
        corners = self.corners[::-1]
        return Window(
            lower=tuple(x.constant for x in corners),
            upper=tuple(x.bounds[1] + 1 - size for x, size in zip(corners, self._shape[1:], strict=False)),
            steps=tuple(sum(x.steps.values()) or 1 for x in corners),
        )

    def tensor_map(self, rows: int, columns: int) -> TensorMap:
        strides = tuple(row_major(self._shape[::-1])[::-1])
        return TensorMap(self.access.name, self.x.dtype, self._shape, strides, (rows, columns), self._window)

    def coordinates(self, batch: Index, position: Index, k: Index) -> list[Index]:
        """Those of the first window, then the tap."""
        x = self.x
        images = Axis(None, 2)  # so that a position past the last is in no image, even if there is one
        outermost = [] if self.image.steps else [images]
        place = Fold.of([*outermost, *x.position.axes]).split(position)
        place |= x.k.split(tirx.min(k, x.k.extent - 1))
        channel = k
        if any(tap.steps for tap in self.taps):  # past the last tap, it is the channel that reads zeros
            channel = tirx.Select(k < x.k.extent, k % x.k.pitch, x.k.pitch)
        image = self.image.at(place) if self.image.steps else place[images]
        if x.batch.extent > 1:  # past a batch's last position lie the next one's, whose results are dropped
            image += batch * self.images
        return [
            channel,
            *(f.at(place) for f in self.corners[::-1]),
            image,
            *(f.at(place) for f in self.taps[::-1]),
        ]


@dataclass(frozen=True)
class Wrapping:
    """A matrix whose rows lie in several runs. In im2col mode, a box goes on from one run to the next."""

    tiled: Tiled
    rank = 3
    row_period = None

    @classmethod
    def of(cls, tiled: Tiled) -> Self | None:
        return cls(tiled) if [follows for follows, _ in tiled.dimensions] == [2, 1, 1] else None

    @property
    def row_stride(self) -> int:
        return self.tiled.row_stride

    def tensor_map(self, rows: int, columns: int) -> TensorMap:
        return replace(self.tiled.tensor_map(rows, columns), window=Window((0,), (0,), (1,)))

    def coordinates(self, *index: Index) -> list[Index]:
        """Those of the first row, then the only tap."""
        return [*self.tiled.coordinates(*index), 0]


def following_rows(task: Task, matrix: TensorMap) -> TensorMap:
    """Of A or of the output, whose rows may be given at run time."""
    return (
        replace(matrix, shape=(matrix.shape[0], Size(1, (ROWS,)), *matrix.shape[2:]))
        if task.problem.rows
        else matrix
    )


def tma_view_of(x: Operand) -> Tiled | Im2col | Wrapping | None:
    """How TMA can read `x` as it is, if at all."""
    if not x.in_memory:
        return None
    matrix = x.in_memory, x.dtype, x.batch, *x.stored(x.position, x.k)
    tiled = Tiled.of(*matrix) or (Tiled.of_later_rows(*matrix) if x.term and not x.transposed else None)
    # A tile of positions may start anywhere, but one of k starts where a panel does.
    period = tiled.row_period if tiled else None
    rows_fit = not period or (x.transposed and period * x.dtype.size % PANEL_ROW == 0)
    if tiled and rows_fit and (x.source or x.contiguous * x.dtype.size % CHUNK == 0):
        return tiled
    return Im2col.of(x, x.in_memory) or (Wrapping.of(tiled) if tiled and x.source else None)
