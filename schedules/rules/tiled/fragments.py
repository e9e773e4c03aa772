"""How a block's tile lies in its warps' accumulators, and the way from there to the output.

before:  dense[i, j] = epilogue(accumulator[i, j])
after:   each lane stores its own entries, two at a time where they are neighbours along j
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tvm import tirx

from ...aliases import Buffer, Condition, Index, IRExpr, TeTensor
from ...dag import Contraction
from ...dag.stages import map_loads
from ...dtypes import BFLOAT16, DType, accumulator_type
from ...ir import flat_pointer
from ...lowering.layout import fragment_position
from ...lowering.pieces import ChosenPiece
from ...lowering.writer import KernelWriter
from ...space import Binding, Expr, Term, where
from .rows import OutputTile

T = TypeVar("T")

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8  # along X and along Y
FRAGMENT_ENTRIES = 4  # that each lane holds

# Emits the unpacking of an accumulator entry's elements, and gives each by the name of its tensor.
Preloaded: TypeAlias = Callable[[IRExpr], Mapping[str, IRExpr]]


def count_fragments(sums: Sequence[Buffer]) -> int:
    return sum(int(x.shape[0]) for x in sums) // FRAGMENT_ENTRIES


def each_fragment(w: KernelWriter, sums: Sequence[Buffer]) -> Iterator[tuple[IRExpr, Buffer, IRExpr]]:
    """Unrolled loops, which give a fragment's number among all, its buffer, and its first entry there."""
    for place, buffer in enumerate(sums):
        with w.unrolled("fragment", count_fragments([buffer])) as fragment:
            yield count_fragments(sums[:place]) + fragment, buffer, fragment * FRAGMENT_ENTRIES


class Fragments(ABC):
    """A warp holds `m_tiles` rows of fragments for each of the product's terms, one term after another."""

    product: Contraction
    swap: Expr
    x_rows: Expr  # of the tile
    y_rows: Expr
    m_tiles: Expr
    across: Expr  # fragments in a row
    fragments: Expr  # for one term

    @abstractmethod
    def corner(self, w: KernelWriter, warp: IRExpr, fragment: Index) -> tuple[IRExpr, IRExpr]:
        """Of a warp's fragment, along X and Y within the tile."""

    def as_xy(self, at: Binding, operands: Sequence[T]) -> Sequence[T]:
        """Reorder things that belong to A and B, so that they belong to X and Y, or the other way."""
        return operands[::-1] if at[self.swap] else operands

    def new_accumulator(self, w: KernelWriter) -> Buffer:
        entries = self.product.terms * w.at[self.fragments] * FRAGMENT_ENTRIES
        return w.registers("accumulator", entries, accumulator_type(self.product.a.dtype).storage)

    def position(
        self, w: KernelWriter, tile: OutputTile, warp: IRExpr, fragment: Index, entry: Index
    ) -> tuple[IRExpr, IRExpr]:
        """Of one of this lane's entries, along i and j in the output."""
        i, j = self.within_tile(w, warp, fragment, entry)
        return tile.origin[0] + i, tile.origin[1] + j

    def within_tile(self, w: KernelWriter, warp: IRExpr, fragment: Index, entry: Index) -> Sequence[IRExpr]:
        (top, left), (down, right) = self.corner(w, warp, fragment), fragment_position(w.lane, entry)
        if self.product.quantization:  # whose packed layout interleaves the two halves of a fragment
            down = w.lane // 4 * 2 + entry // 2 % 2
        return self.as_xy(w.at, (top + down, left + right))


@dataclass(frozen=True)
class FragmentStore:
    """Applies the epilogue to accumulators, and stores them straight from registers."""

    layout: Fragments
    dtype: DType  # of the output
    overhangs: Callable[[Binding, int], bool]  # whether a tile can reach past its rows (0) or the columns (1)

    @property
    def vector(self) -> Term:
        product = self.layout.product
        pair = 2 - product.contiguous % 2
        return pair if product.quantization else where(self.layout.swap, 1, pair)

    @property
    def store_pair(self) -> str:
        return f"store_pair<{self.dtype.size}, {self.dtype == BFLOAT16:d}>"

    def store_all(
        self,
        w: KernelWriter,
        tile: OutputTile,
        warp: IRExpr,
        accumulator: Buffer,
        preloaded: Preloaded = lambda _: {},
    ) -> None:
        with w.unrolled("fragment", w.at[self.layout.fragments]) as fragment:
            self.store(w, tile, accumulator, fragment * FRAGMENT_ENTRIES, warp, fragment, preloaded)

    def store(
        self,
        w: KernelWriter,
        tile: OutputTile,
        source: Buffer,
        first: Index,
        warp: IRExpr,
        fragment: IRExpr,
        preloaded: Preloaded = lambda _: {},
    ) -> None:
        """Store one fragment of one of the tile's warps, which this warp holds from source[first] on."""
        product, width, inputs = self.layout.product, w.at[self.vector], self.inputs(w, tile)
        output = w.tensors[product.name]
        # Among a lane's entries: from one store to the next, and from one element of a store to the next
        pitch, step = (1, 2) if product.quantization else (width, 1)
        with w.unrolled("part", FRAGMENT_ENTRIES // width) as part:
            i, j = self.layout.position(w, tile, warp, fragment, part * pitch)
            i, j = w.let("i", i), w.let("j", j)
            with w.when(self.is_inside(w, tile, i, j)):
                values = w.registers("values", width, accumulator_type(self.dtype).storage)
                with w.unrolled("entry", width) as entry:
                    number = first + part * pitch + entry * step
                    w.assign(values, entry, self.value(tile, source, number, i, j + entry, inputs, preloaded))
                offset = product.offset(tile.batch, i, j)
                if width == 2:
                    w.call(self.store_pair, flat_pointer(output, offset), values.ptr_to([0]))
                else:
                    index = (*[0] * (len(output.shape) - 1), offset)
                    w.assign(output, index, values[0].astype(self.dtype.storage))

    def value(
        self,
        tile: OutputTile,
        source: Buffer,
        number: IRExpr,
        i: IRExpr,
        j: IRExpr,
        inputs: Mapping[str, Buffer],
        preloaded: Preloaded,
    ) -> IRExpr:
        """The output at (i, j), unrounded. Its sums are entry `number` of each term's part of `source`."""
        product, at_hand = self.layout.product, preloaded(number)
        totals = [source[number + x * (int(source.shape[0]) // product.terms)] for x in range(product.terms)]

        def element(tensor: TeTensor, index: list[IRExpr]) -> IRExpr:
            name = tensor.op.name
            return at_hand[name] if name in at_hand else inputs[name][tuple(index)]

        return map_loads(product.epilogue(totals, tile.batch, i, j), element)

    def inputs(self, w: KernelWriter, tile: OutputTile) -> dict[str, Buffer]:
        """What the epilogue reads. The tile's piece of a concatenation stands for the whole."""
        inputs = dict(w.tensors)
        for x in self.layout.product.epilogue_concatenations:
            inputs[x.whole.name] = piece = ChosenPiece(x, tile.origin[x.axis], w.tensors)
            w.declare(piece.declaration)
        return inputs

    def is_inside(self, w: KernelWriter, tile: OutputTile, i: IRExpr, j: IRExpr) -> Condition:
        product = self.layout.product
        ends = tile.row_end, product.shape[1]
        tests = [x < ends[axis] for axis, x in enumerate((i, j)) if self.overhangs(w.at, axis)]
        tests += product.in_output(tile.batch, i, j)
        return tirx.all(*tests) if tests else True

    def clamped(
        self, w: KernelWriter, tile: OutputTile, position: tuple[IRExpr, IRExpr], width: int = 1
    ) -> tuple[IRExpr, IRExpr]:
        """What lies outside the output is dropped later, but the epilogue's own reads must stay inside."""
        last = tile.row_end - 1, self.layout.product.shape[1] - width
        i, j = (
            tirx.min(x, last[axis]) if self.overhangs(w.at, axis) else x for axis, x in enumerate(position)
        )
        return i, j
