"""Part of stage `dense`: how the output's rows are cut into tiles, when their number may not be known yet.

before:  for each tile of M rows: ...
after:   for each tile of the rows that this call has, or that each expert has: ...
"""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ... import ir
from ...aliases import Index, IRExpr
from ...dag import Contraction
from ...hardware import WARP
from ...kernel import RowTiles
from ...lowering.layout import batch_and_tile, rasterized
from ...lowering.writer import KernelWriter
from ...ops.grouped import OFFSETS, typical_counts
from ...plan import Stage
from ...space import Binding, Expr, Knob, Term, ceil_div, lookup

WORD = 4  # bytes


@dataclass(frozen=True)
class OutputTile:
    batch: IRExpr  # or the expert
    origin: tuple[IRExpr, IRExpr]  # its first row and column in the output
    row_end: Index  # rows from this one on are not its own


class Rows:
    """Rows whose number is compiled in, or is an argument of the kernel.

    A tile is `height` rows: those of one block, or of the blocks of a cluster that lie one below another.
    """

    reads_memory = False

    def __init__(self, stage: Stage, product: Contraction, height: Expr) -> None:
        self._product, self._height, self._range = product, height, stage.task.problem.rows
        self.vary = self._range is not None
        self.most_tiles: Term = ceil_div(product.shape[0], height)
        self.typical_tiles: Term = self.most_tiles
        # Whether every call has as many tiles
        self.is_steady: Term = ceil_div(self._range[0], height) == self.most_tiles if self._range else 1

    def count(self, w: KernelWriter) -> Index:
        """This call's tiles along i. The whole block runs it, once."""
        if w.at[self.is_steady]:
            return w.at[self.most_tiles]
        return w.let("row_tiles", (w.rows + w.at[self._height] - 1) // w.at[self._height])

    def locate(
        self, w: KernelWriter, tile: IRExpr, count: Index, columns: int, raster: int
    ) -> tuple[IRExpr, IRExpr, IRExpr, Index]:
        """The batch, the first row, the place along j and the end of the rows, given `count` from above."""
        batch, within = batch_and_tile(tile, self._product.batches, count * columns)
        row, column = rasterized(within, count, columns, raster)
        return batch, row * w.at[self._height], column, self._end(w)

    def grid(self, at: Binding, blocks: Term) -> RowTiles | None:
        """How many blocks a call needs, if each tile along i has so many `blocks`."""
        return RowTiles(at[self._height], at[blocks]) if self._range else None

    def _end(self, w: KernelWriter) -> Index:
        return w.rows if self._range else self._product.shape[0]


class ExpertRows(Rows):
    """Each expert's rows start a new tile. Every block works out from the offsets where they all lie.

    The table has an entry for each expert, and one after the last: the tiles before it, and its first row.
    Offsets are clamped, so that wrong ones cannot make a kernel leave its tensors.
    """

    reads_memory = True

    def __init__(self, stage: Stage, product: Contraction, tile: Knob, blocks: Term) -> None:
        height = tile * blocks
        super().__init__(stage, product, height)
        self._experts, rows = product.b.batch.extent, product.shape[0]
        self.vary, self.is_steady = True, 0
        # At worst, each expert's last tile has a single row.
        occupied = min(self._experts, rows)
        self.most_tiles = (rows - occupied) // height + occupied
        counts = typical_counts(self._experts, rows)
        heights = sorted({x * n for x in tile.values for n in getattr(blocks, "values", [blocks])})
        self.typical_tiles = lookup(height, {x: int(np.ceil(counts / x).sum()) for x in heights})
        size = 2 * WORD * (self._experts + 1)
        self._table = stage.shared_buffer(size + -size % 16, 2 * WORD)

    def count(self, w: KernelWriter) -> Index:
        with w.when(w.warp < 1):
            self._fill_table(w)
        w.call("syncthreads")
        total = tirx.min(self._entry(w, self._experts, 0), w.at[self.most_tiles])
        return w.let("row_tiles", ir.helper("from_lane<0>", total, returns="int32"))

    def locate(
        self, w: KernelWriter, tile: IRExpr, count: Index, columns: int, raster: int
    ) -> tuple[IRExpr, IRExpr, IRExpr, Index]:
        row_tile, expert = w.let("row_tile", tile // columns), tirx.const(0)
        for bit in reversed(range((self._experts - 1).bit_length())):  # a binary search
            later = tirx.min(expert + 2**bit, self._experts - 1)
            expert = w.let("expert", tirx.Select(self._entry(w, later, 0) <= row_tile, later, expert))
        before = w.let("tiles_before", self._entry(w, expert, 0))
        own = w.let("own_tiles", self._entry(w, expert + 1, 0) - before)
        row, column = rasterized(w.let("within", tile - before * columns), own, columns, raster)
        end = w.let("row_end", self._entry(w, expert + 1, 1))
        return expert, self._entry(w, expert, 1) + row * w.at[self._height], column, end

    def grid(self, at: Binding, blocks: Term) -> None:
        """The host does not know the offsets, so it launches enough for the worst of them."""

    def _fill_table(self, w: KernelWriter) -> None:
        height, offsets = w.at[self._height], w.tensors[OFFSETS]

        def start_of(expert: IRExpr) -> IRExpr:
            offset = offsets[tirx.max(tirx.min(expert, self._experts) - 1, 0)]
            return tirx.Select(expert > 0, tirx.max(tirx.min(offset, self._end(w)), 0), 0)

        w.clear(so_far := w.registers("tiles_so_far", 1, "int32"))
        turns = self._experts // WARP + 1
        with w.loop("turn", turns, unrolled=turns <= 9) as turn:
            expert = w.let("expert", turn * WARP + w.lane)
            start = w.let("start", start_of(expert))
            tiles = w.let("tiles", (tirx.max(start_of(expert + 1) - start, 0) + height - 1) // height)
            through = w.let("through", so_far[0] + ir.helper("warp_inclusive_sum", tiles, returns="int32"))
            w.assign(so_far, 0, ir.helper(f"from_lane<{WARP - 1}>", through, returns="int32"))
            with w.when(expert <= self._experts):
                w.call("store_word", self._address(w, expert, 0), through - tiles)
                w.call("store_word", self._address(w, expert, 1), start)

    def _entry(self, w: KernelWriter, expert: Index, field: int) -> IRExpr:
        return ir.helper("load_word", self._address(w, expert, field), returns="int32")

    def _address(self, w: KernelWriter, expert: Index, field: int) -> IRExpr:
        return w.shared(self._table, (2 * expert + field) * WORD)


def rows_of(stage: Stage, product: Contraction, tile: Knob, blocks: Term = 1) -> Rows:
    """So many `blocks`, each of `tile` rows, go together."""
    return (
        ExpertRows(stage, product, tile, blocks)
        if product.has_experts
        else Rows(stage, product, tile * blocks)
    )
