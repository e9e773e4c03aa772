"""How threads share rows: so many lanes of so many blocks take turns at the vectors of each."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ....aliases import Buffer, Condition, Index, IRExpr
from ....dag import Linear
from ....dag.access import Access
from ....dag.axes import Place
from ....dag.chain import Chain
from ....dag.footprint import WIDEST_VECTOR
from ....hardware import LARGEST_INDEX, MAX_THREADS, WARP
from ....ir import flat_pointer
from ....kernel import RowTiles
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....rules.common import sizes_up_to
from ....space import Binding, ceil_div

FIRST_CLUSTERS = 90  # compute capability
# Above a warp, counts that are no power of two divide widths such as 768 and 5,120.
LANES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
LONGEST_CHAIN = 512  # additions to one fp32 total, unless a whole block shares the row


@dataclass(frozen=True)
class Thread:
    """Where one thread stands."""

    row: IRExpr  # never past the last
    has_row: Condition  # false in a block's idle threads, which still take part in its barriers
    row_in_block: IRExpr
    sharer: IRExpr  # its number among all the threads of its row


@dataclass(frozen=True)
class Pieces:
    """What a thread takes of its row at once: `count` pieces, each of `width` columns."""

    count: int
    width: int
    start: Callable[[Index], IRExpr]  # the first column of a piece
    end: int | None  # of the row; None if no piece can lie beyond it

    def is_live(self, piece: Index) -> Condition:
        return True if self.end is None else self.start(piece) <= self.end - self.width


class RowLayout:
    def __init__(
        self, output: Stage, partial: Stage, staging: Stage, accumulator: Stage, chain: Chain
    ) -> None:
        self._chain, self._is_range = chain, bool(output.task.problem.rows)
        rows, columns = chain.rows.extent, chain.columns.extent
        narrowest = min(x.dtype.size for x in output.task.tensors)
        widths = [n for n in (1, 2, 4, 8) if n <= columns and n * narrowest <= WIDEST_VECTOR]
        self.vector = accumulator.knob(
            "vectorize", widths, "neighbouring columns that a thread takes together"
        )
        self.lanes = staging.knob("lanes", sizes_up_to(columns, LANES), "a block's threads that share a row")
        has_clusters = output.task.hardware.capability >= FIRST_CLUSTERS
        self.split = partial.knob(
            "split", (1, 2, 4, 8) if has_clusters else (1,), "blocks of a cluster that share a row"
        )
        partial.require((self.split > 1).implies(self.lanes >= WARP), "whole warps send partial totals")
        self.rows = output.knob("rows", sizes_up_to(rows, [2**n for n in range(9)], WARP), "in a block")

        self.threads = output.derive("threads", self.rows * self.lanes)
        output.require((self.threads % WARP == 0) & (self.threads <= MAX_THREADS), "a block is whole warps")
        output.require((self.threads == WARP) | (self.rows < 2 * rows), "a block is not mostly idle")
        self.row_tiles = output.derive("row_tiles", ceil_div(rows, self.rows))
        self.blocks = self.row_tiles * self.split
        output.require(self.blocks <= LARGEST_INDEX, "the grid is not too long")

        self.sharers = self.lanes * self.split
        vectors = accumulator.derive("pieces", columns // self.vector)
        staging.require(self.sharers < 2 * vectors, "most of a row's threads have work")
        self.steps = accumulator.derive("steps", ceil_div(vectors, self.sharers))
        accumulator.require(
            (self.steps <= LONGEST_CHAIN) | (self.lanes == MAX_THREADS), "a thread's sum keeps its precision"
        )

    def locate(self, w: KernelWriter) -> Thread:
        lanes, split, height = w.at[self.lanes], w.at[self.split], w.at[self.rows]
        row_in_block = w.let("row_in_block", w.thread // lanes if height > 1 else 0)
        row = w.let("row", w.block // split * height + row_in_block)
        sharer = w.let("sharer", w.block % split * lanes + (w.thread % lanes if height > 1 else w.thread))
        rows = w.rows if self._is_range else self._chain.rows.extent
        if height == 1 or (not self._is_range and rows % height == 0):
            return Thread(row, True, row_in_block, sharer)
        return Thread(w.let("clamped", tirx.min(row, rows - 1)), row < rows, row_in_block, sharer)

    def grid(self, at: Binding) -> RowTiles | None:
        return RowTiles(at[self.rows], at[self.split]) if self._is_range else None

    def body(self, w: KernelWriter, thread: Thread, count: int, turn: Index = 0) -> Pieces:
        """The thread's aligned vectors, `count` at a turn."""
        width, sharers, columns = w.at[self.vector], w.at[self.sharers], self._chain.columns.extent
        first = w.let("first", self._head(w, thread) + (turn * count * sharers + thread.sharer) * width)
        is_exact = columns % (count * sharers * width) == 0
        return Pieces(count, width, lambda x: first + x * (sharers * width), None if is_exact else columns)

    def edges(self, w: KernelWriter, thread: Thread) -> list[Pieces]:
        """Where the vector does not divide a row: the single columns before its vectors, and after them."""
        width, sharers, columns = w.at[self.vector], w.at[self.sharers], self._chain.columns.extent
        if columns % width == 0:
            return []
        head = w.let("head", self._head(w, thread))
        body = w.let("body", (columns - head) // width * width)

        def start(piece: Index) -> IRExpr:
            column = piece * sharers + thread.sharer
            return tirx.Select(column < head, column, column + body)

        return [Pieces(-(-2 * (width - 1) // sharers), 1, start, columns)]

    def _head(self, w: KernelWriter, thread: Thread) -> Index:
        """How far into its row a dense tensor's first aligned vector lies."""
        width = w.at[self.vector]
        return thread.row % width * (-self._chain.columns.extent % width) % width

    def place(self, thread: Thread, column: Index = 0) -> Place:
        return self._chain.rows.split(thread.row) | self._chain.columns.split(column)

    def address(self, buffer: Buffer, access: Access, thread: Thread, column: Index = 0) -> IRExpr:
        chain, offset = self._chain, access.offset
        within = chain.rows.offset(offset, thread.row) + chain.columns.offset(offset, column)
        return flat_pointer(buffer, within + offset.constant)

    def access_width(self, access: Access | None, width: int) -> int:
        """The elements that one instruction moves, of a piece that has `width`."""
        rows, columns = self._chain.rows, self._chain.columns
        if access is None:
            return 1
        if columns.extent % width:  # then pieces start where a dense tensor is aligned
            is_aligned = access.offset == Linear.flat(rows.axes + columns.axes)
        else:
            is_aligned = access.contiguous(columns, [rows]) % width == 0
        return min(width, WIDEST_VECTOR // access.itemsize) if is_aligned else 1
