"""One factor of a matrix product, seen as a matrix whatever it is gathered from."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TypeVar

from tvm import tirx

from ..aliases import Index, IRExpr
from ..dtypes import DType
from .access import Access
from .axes import Axis, Fold, Linear, placed
from .concatenation import Concatenation
from .stages import inlined, is_elementwise, loads

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Operand:
    name: str
    axis: int  # 0 if its positions are the output's rows (i), 1 if they are its columns (j)
    dtype: DType
    batch: Fold
    position: Fold
    k: Fold
    factor: IRExpr  # in terms of those folds' axes
    access: Access | None  # if the factor only picks elements or zeros from one stage
    transposed: bool  # whether its tiles have positions, not k, along their rows
    source: "Operand | None" = None  # if this is a packed copy: what each of its rows is made from
    concatenation: Concatenation | None = None  # if its access is to the whole of one
    term: int = 0  # which of a dual product's sums it is a factor of, if of one alone

    @property
    def extents(self) -> tuple[int, int]:
        return self.position.extent, self.k.extent

    @property
    def in_memory(self) -> Access | None:
        """The access, if it is to a stored tensor."""
        return self.access if self.access and not is_elementwise(self.access.tensor) else None

    @property
    def is_in_strips(self) -> bool:
        """Whether it is a packed copy in which one run of k spans several of the source's rows."""
        return bool(self.source and self.source.k.run < self.k.run)

    @property
    def pieces(self) -> list["Operand"]:
        """Each piece of a concatenation as a matrix of its own. Any other operand is one piece."""
        if not (joined := self.concatenation):
            return [self]
        found = []
        for tensor, width in zip(joined.pieces, joined.widths, strict=True):
            axis, index = Axis(tirx.Var("position", "int32"), width), list(joined.whole.index)
            index[joined.dimension] = Linear.flat([axis])
            access = Access(tensor, tuple(index))
            found.append(replace(self, position=Fold.of([axis]), access=access, concatenation=None))
        return found

    @functools.cached_property
    def contiguous(self) -> int:
        """A load along a tile's row may take any count of elements that divides this one."""
        across, along = self.stored(self.position, self.k)
        if self.source:  # its rows are padded with zeros
            assert self.access
            return math.gcd(self.access.shape[-1], along.pitch)
        if self.concatenation:
            return math.gcd(*(x.contiguous for x in self.pieces))
        if self.in_memory:
            return self.in_memory.contiguous(along, (across, self.batch))
        return int(along.pitch)  # computed one by one, so only the write is a vector

    @property
    def value(self) -> IRExpr:
        """One element, in terms of the folds' axes."""
        if not self.access:
            return self.factor
        place = {axis: axis.var for fold in (self.batch, self.position, self.k) for axis in fold.axes}
        element, inside = self.access.tensor(*self.access.at(place)), self.access.inside(place)
        zero = tirx.const(0, self.dtype.storage)
        return tirx.if_then_else(tirx.all(*inside), element, zero) if inside else element

    def is_made_from(self, inputs: Collection[str]) -> bool:
        """Whether it reads some of these inputs, and no others."""
        names = {str(tensor.op.name) for tensor, _ in loads(inlined(self.factor))}
        return bool(names) and names.issubset(inputs)

    def stored(self, along_axis: T, along_k: T) -> tuple[T, T]:
        """Put a pair of values in a tile's order: down its rows, then along one."""
        return (along_k, along_axis) if self.transposed else (along_axis, along_k)

    def read(self, batch: Index, position: Index, k: Index) -> tuple[IRExpr, IRExpr]:
        """A condition, and the element where it holds. Elsewhere the element is zero."""
        place = self.batch.split(batch) | self.position.split(position) | self.k.split(k)
        inside = [position < self.position.extent, k < self.k.extent]
        inside += self.position.unpadded(position) + self.k.unpadded(k)
        if self.access:
            inside += self.access.inside(place)
            return tirx.all(*inside), inlined(self.access.tensor(*self.access.at(place)))
        return tirx.all(*inside), placed(inlined(self.factor), place)

    def element(self, batch: Index, position: Index, k: Index) -> IRExpr:
        return tirx.if_then_else(*self.read(batch, position, k), tirx.const(0, self.dtype.storage))
