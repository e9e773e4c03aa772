"""Packed copies of operands, with k contiguous. Unlike those of `strips.py`, they hold each element once."""

import dataclasses
import math

from tvm import te, tirx

from ..errors import InputError, TooLargeError
from ..ir import mentions
from ..task import MAX_ELEMENTS
from .access import Access, linear_access
from .axes import Axis, Fold, Linear
from .contraction import Contraction
from .operand import Operand
from .stages import inlined, loads


def taps_of(product: Contraction) -> list[Axis]:
    """The axes of k that slide a window over an operand."""
    images = [
        x.access for x in product.operands if x.access and any(index.repeats for index in x.access.index)
    ]
    # A group and a channel within it also share an index, and make no window.
    batch = set(product.a.batch.axes)
    windows = [x for image in images for x in image.index if x.repeats or len(x.steps.keys() - batch) > 1]
    return [axis for axis in product.a.k.axes if any(axis in index.steps for index in windows)]


def by_taps(product: Contraction, granule: int) -> Contraction:
    """Order k as tap, then channel. Each tap's channels are padded to a multiple of `granule`."""
    taps = taps_of(product)
    channels = [axis for axis in product.a.k.axes if axis not in taps]
    return product.with_k(Fold.of(channels, taps, granule))


def packed(x: Operand, granule: int) -> Operand:
    """`x`, read from a copy whose rows are its channels, padded to a multiple of `granule`."""
    element: Access | None
    if x.access and any(index.repeats for index in x.access.index):
        rows, index, element = _image(x, x.access)
    else:
        rows, element = [*x.batch.axes, *x.position.axes, *x.k.outer], x.access
        index = [Linear.flat([axis]) for axis in rows]
        _require_no_window(x)
    channels = Fold.of(x.k.inner, granule=granule)
    shape = (*(axis.extent for axis in rows), channels.pitch)
    if math.prod(shape) > MAX_ELEMENTS:
        raise TooLargeError(f"a packed copy of {x.name} would have over 2^31 elements")

    source = Operand(x.name, 0, x.dtype, Fold.of(()), Fold.of(rows), channels, x.factor, element, True)
    copy = Access(
        te.placeholder(shape, x.dtype.storage, f"{x.name}_packed"), (*index, Linear.flat(x.k.inner))
    )
    return dataclasses.replace(x, access=copy, transposed=False, source=source)


def _image(x: Operand, access: Access) -> tuple[list[Axis], list[Linear], Access]:
    """The stage's dimensions other than channels, how `x` indexes them, and one element of the stage."""
    rows, index, element = [], [], []
    for form, size in zip(access.index, access.shape, strict=True):
        if form.steps.keys() <= set(x.k.inner):
            element.append(form)
        elif form.steps.keys().isdisjoint(x.k.inner):
            rows.append(Axis(tirx.Var("row", "int32"), size))
            index.append(form)
            element.append(Linear.flat(rows[-1:]))
        elif form.steps.keys() <= {*x.batch.axes, *x.k.inner}:  # a group's channels
            groups = [axis for axis in x.batch.axes if axis in form.steps]
            # Groups come first, so that one group's images follow each other.
            rows[:0], index[:0] = groups, [Linear.flat([axis]) for axis in groups]
            element.append(form)
        else:
            raise InputError(f"{x.name} mixes channels and positions in one index, so it cannot be packed")
    return rows, index, Access(access.tensor, tuple(element))


def _require_no_window(x: Operand) -> None:
    axes = [*x.batch.axes, *x.position.axes, *x.k.axes]
    for tensor, index in [] if x.access else loads(inlined(x.factor)):
        for at in index:
            read = linear_access(tensor, [at], axes)
            if read.index[0].repeats if read else sum(mentions(at, axis.var) for axis in axes) > 1:
                raise InputError(f"a packed copy of {x.name} would repeat elements of {tensor.op.name}")
