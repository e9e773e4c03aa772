"""A convolution of few channels, with its image packed so that each window is one contiguous run.

    before:  sum over (y, x, c) of A[n, i * stride + y, j * stride + x, c] * B[o, y, x, c]
    after:   A_packed[n, i, w, (y, c)] = A[n, i * stride + y, w, c];  B_packed[o, x, (y, c)] = B[o, y, x, c]
             sum over k of A_packed[n, i][j * stride * pitch + k] * B_packed[o][k]

A strip holds the image's rows that one row of the output sees, column by column, with their padding. Its
windows overlap, so the copy is as many times smaller than im2col as the filter is wider than its stride.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

from tvm import te, tirx

from ..errors import InputError
from ..task import MAX_ELEMENTS
from .access import Access
from .axes import Axis, Fold, Linear
from .contraction import Contraction
from .operand import Operand
from .packing import packed, taps_of

TALLEST_COLUMN = 128  # elements; it bounds how often the copy repeats the image
WIDTH_GRANULE = 4  # columns, so that a thread can pack several of them


def in_strips(product: Contraction, granule: int) -> Contraction | None:
    """None unless a pixel has fewer channels than `granule`, and the taps of a filter's row are adjacent."""
    taps, k = taps_of(product), product.a.k
    if product.batches > 1 or math.prod(x.extent for x in k.axes if x not in taps) >= granule:
        return None
    for image, weights in (product.a, product.b), (product.b, product.a):
        if not (tap := _last_tap(image, taps)):
            continue
        columns = Fold.of([x for x in k.axes if x is not tap], [tap], granule)
        depth = Axis(tirx.Var("k", "int32"), columns.extent)
        with contextlib.suppress(InputError):  # weights that cannot be packed, or a copy that is too large
            if columns.pitch <= TALLEST_COLUMN and not _repeats(weights):
                copies = _strips(image, columns, depth), _filters(weights, columns, depth, granule)
                a, b = sorted(copies, key=lambda x: x.axis)
                return dataclasses.replace(product, a=a, b=b)
    return None


def _last_tap(x: Operand, taps: Sequence[Axis]) -> Axis | None:
    """If one index of `x` is its last pixel times a stride, plus this tap, and no other has either."""
    pixels = [axis for axis in x.position.axes if axis.extent > 1]
    if not (x.access and pixels):
        return None
    for tap in taps:
        match [form for form in x.access.index if form.step(tap) or form.step(pixels[-1])]:
            case [form] if len(form.steps) == 2 and form.step(tap) == 1 and form.step(pixels[-1]) > 0:
                return tap
    return None


def _repeats(x: Operand) -> bool:
    return bool(x.access and any(form.repeats for form in x.access.index))


def _strips(x: Operand, columns: Fold, depth: Axis) -> Operand:
    assert x.access
    *rows, pixel = (axis for axis in x.position.axes if axis.extent > 1)
    (window,) = (form for form in x.access.index if form.step(pixel))
    reach = window.bounds[1] + 1 - window.constant
    column = Axis(tirx.Var("column", "int32"), reach + -reach % WIDTH_GRANULE)
    index = (Linear({column: 1}, form.constant) if form is window else form for form in x.access.index)
    inner = dataclasses.replace(columns, outer=())
    element = Access(x.access.tensor, tuple(index))
    source = Operand(
        x.name, 0, x.dtype, Fold.of(()), Fold.of([*rows, column]), inner, x.factor, element, True
    )
    start = Linear.flat([pixel]) * (window.step(pixel) * columns.pitch)
    return _read_from(x, source, rows, start, depth)


def _filters(x: Operand, columns: Fold, depth: Axis, granule: int) -> Operand:
    source = packed(dataclasses.replace(x, k=columns), granule).source
    assert source
    return _read_from(x, source, x.position.axes, Linear(), depth)


def _read_from(x: Operand, source: Operand, rows: Sequence[Axis], start: Linear, depth: Axis) -> Operand:
    """`x` as runs of `depth` elements in the copy of `source`, which has one line for each of the `rows`."""
    size, shape = math.prod(source.extents), [axis.extent for axis in rows]
    if size > MAX_ELEMENTS:
        raise InputError(f"a packed copy of {x.name} would have over 2^31 elements")
    copy = te.placeholder((*shape, size // math.prod(shape)), x.dtype.storage, f"{x.name}_packed")
    access = Access(copy, (*(Linear.flat([axis]) for axis in rows), start + Linear.flat([depth])))
    return dataclasses.replace(x, k=Fold.of([depth]), access=access, transposed=False, source=source)
