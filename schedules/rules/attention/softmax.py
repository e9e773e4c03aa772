"""Stages `scores` and `probabilities`: a row softmax that is worked out a tile of keys at a time.

    before:  p = exp(s - max(s));  dense = p @ V / sum(p)
    after:   for each tile of keys:  m' = max(m, s);  p = exp2((s - m') * rate);  c = exp2((m - m') * rate)
                                     sum = c * sum + p;  context = c * context + p @ V

Exponentials are in base 2, so a constant scale costs nothing: it is part of the rate.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from ... import ir
from ...aliases import Buffer, Index, IRExpr
from ...dtypes import BFLOAT16
from ...lowering.layout import fragment_position
from ...lowering.writer import KernelWriter
from ...plan import Stage
from ...space import Expr, Term
from ..tiled.fragments import FRAGMENT_COLUMNS, FRAGMENT_ENTRIES, FRAGMENT_ROWS
from .work import QueryTile, Row, Work

MINUS_INFINITY = tirx.const(-math.inf, "float32")
# Up to here, rounding max * rate moves an exponent by at most 1. Beyond it, one step of a score is worth
# more than that anyway, so the rate is rounded down to a power of two, whose products are exact.
LARGEST_ROUNDED_SHIFT = 2.0**24


@dataclass(frozen=True)
class RowState:
    """A warp's part of a tile. A lane has two rows of each 16, and its own share of their sums."""

    tile: QueryTile
    first_row: IRExpr  # of the warp, within the tile
    rows: list[Row]
    max: Buffer
    sum: Buffer
    correction: Buffer  # what the last step's new max did to all that came before
    context: Buffer  # the second product's accumulator


class OnlineSoftmax:
    def __init__(self, stage: Stage, work: Work, m_tiles: Term, keys: Expr, columns: int) -> None:
        """In a step, a warp takes `keys` for each of its `m_tiles`. The context is `columns` wide."""
        self.work, self.m_tiles, self.keys, self.columns = work, m_tiles, keys, columns
        self.score_entries = stage.derive("entries", m_tiles * keys // 2)  # for a lane
        self.context_entries = m_tiles * (columns // 2)
        self.is_bfloat = stage.task.problem.in_dtype == BFLOAT16
        self.rate = (work.attention.scale or 1) * math.log2(math.e)

    def begin(self, w: KernelWriter, tile: QueryTile, first_row: IRExpr) -> RowState:
        count = 2 * w.at[self.m_tiles]
        rows = [self.work.row(w, tile, row_number(w, first_row, x)) for x in range(count)]
        largest, total, correction = (
            w.registers(x, count, "float32") for x in ("row_max", "row_sum", "correction")
        )
        for x in range(count):
            w.assign(largest, x, MINUS_INFINITY)
        w.clear(total)
        w.clear(context := w.registers("context", w.at[self.context_entries], "float32"))
        return RowState(tile, first_row, rows, largest, total, correction, context)

    def new_scores(self, w: KernelWriter) -> Buffer:
        return w.registers("scores", w.at[self.score_entries], "float32")

    def new_probabilities(self, w: KernelWriter) -> Buffer:
        return w.registers("probabilities", w.at[self.score_entries] // 2, "int32")

    def exponentiate(self, w: KernelWriter, state: RowState, scores: Buffer, first_key: IRExpr) -> None:
        """`scores` has the products with the keys from `first_key` on, and gets their exponentials."""
        if self.work.attention.scale is None:
            self._change(w, state, scores, first_key)
        self._mask_edges(w, state, scores, first_key)
        for row in range(len(state.rows)):
            self._exponentiate_row(w, state, scores, row)

    def round(self, w: KernelWriter, scores: Buffer, probabilities: Buffer) -> None:
        with w.unrolled("fragment", w.at[self.score_entries] // 8) as x:
            w.call(
                f"pack_fragment<{self.is_bfloat:d}>", probabilities.ptr_to([x * 4]), scores.ptr_to([x * 8])
            )

    def rescale(self, w: KernelWriter, state: RowState) -> None:
        with w.unrolled("entry", w.at[self.context_entries]) as entry:
            row = entry // (self.columns // 2) * 2 + entry // 2 % 2
            w.assign(state.context, entry, state.context[entry] * state.correction[row])

    def _entries(self, w: KernelWriter, row: int, column: IRExpr) -> IRExpr:
        """Where a row's scores are. A lane's columns count two to a fragment."""
        return entry_of(row, column, w.at[self.keys])

    def _change(self, w: KernelWriter, state: RowState, scores: Buffer, first_key: IRExpr) -> None:
        queries, keys = self.work.lengths(w)
        with w.unrolled("column", w.at[self.keys] // 4) as column:
            key = first_key + column_number(w, column)
            key = w.let("key", key if self._keys_are_whole(w) else tirx.min(key, keys - 1))
            for number, row in enumerate(state.rows):
                entry, index = self._entries(w, number, column), (state.tile.batch, row.head, row.query, key)
                w.assign(
                    scores, entry, self.work.attention.score(scores[entry], *index, w.tensors, keys, queries)
                )

    def _keys_are_whole(self, w: KernelWriter) -> bool:
        """Whether every step lies within the keys, as far as their number goes."""
        keys = self.work.lengths(w)[1]
        return (
            isinstance(keys, int)
            and keys % w.at[self.work.tile_j] == 0
            and self.work.attention.band == (None, None)
        )

    def _mask_edges(self, w: KernelWriter, state: RowState, scores: Buffer, first_key: IRExpr) -> None:
        """Only a tile that crosses the band's edge, or the end of the keys, pays for a mask."""
        if self._keys_are_whole(w):
            return
        tile, (lowest, highest), width = state.tile, self.work.attention.band, w.at[self.keys]
        crosses = [first_key + width > tile.key_end]
        if highest is not None:
            crosses.append(first_key + width - 1 > tile.query + highest)
        if lowest is not None:
            crosses.append(first_key < tile.query + w.at[self.work.queries] - 1 + lowest)
        with w.when(tirx.any(*crosses)):
            own = first_key + column_number(w, 0)  # from which this lane's columns count
            for number, row in enumerate(state.rows):
                end = tile.key_end if highest is None else tirx.min(tile.key_end, row.query + highest + 1)
                end = w.let("visible_end", end - own)
                start = None if lowest is None else w.let("visible_start", row.query + lowest - own)
                with w.unrolled("column", width // 4) as column:
                    entry, place = (
                        self._entries(w, number, column),
                        column // 2 * FRAGMENT_COLUMNS + column % 2,
                    )
                    is_visible = place < end if start is None else tirx.all(place < end, place >= start)
                    w.assign(scores, entry, tirx.Select(is_visible, scores[entry], MINUS_INFINITY))

    def _exponentiate_row(self, w: KernelWriter, state: RowState, scores: Buffer, row: int) -> None:
        fragments, before = w.at[self.keys] // FRAGMENT_COLUMNS, w.let("old_max", state.max[row])
        with w.unrolled("fragment", fragments) as fragment:  # by pairs, which halves the chain of dependences
            pair = (scores[self._entries(w, row, 2 * fragment + x)] for x in range(2))
            w.assign(state.max, row, tirx.max(state.max[row], tirx.max(*pair)))
        w.assign(state.max, row, ir.helper("quad_max", state.max[row], returns="float32"))

        largest = w.let("largest", finite(state.max[row]))
        is_huge = tirx.abs(largest) > LARGEST_ROUNDED_SHIFT / self.rate
        rate = w.let("rate", tirx.Select(is_huge, 2.0 ** math.floor(math.log2(self.rate)), self.rate))
        shift = w.let("shift", largest * rate)
        w.assign(state.correction, row, tirx.exp2((before - largest) * self.rate))
        w.assign(state.sum, row, state.sum[row] * state.correction[row])
        with w.unrolled("fragment", fragments) as fragment:
            left, right = (self._entries(w, row, 2 * fragment + x) for x in range(2))
            for entry in left, right:
                w.assign(scores, entry, tirx.exp2(scores[entry] * rate - shift))
            w.assign(state.sum, row, state.sum[row] + (scores[left] + scores[right]))


def finite(largest: IRExpr) -> IRExpr:
    """What is taken from a row's scores. If all are masked, it must not be their max."""
    return tirx.Select(largest > MINUS_INFINITY, largest, 0.0)


def row_number(w: KernelWriter, first_row: IRExpr, row: int) -> IRExpr:
    """Within the tile, of one of this lane's rows."""
    return first_row + row // 2 * FRAGMENT_ROWS + fragment_position(w.lane, row % 2 * 2)[0]


def column_number(w: KernelWriter, column: Index) -> IRExpr:
    return fragment_position(w.lane, column // 2 * FRAGMENT_ENTRIES + column % 2)[1]


def entry_of(row: int, column: Index, width: int) -> Index:
    """Of a lane's row and column, in an accumulator that is `width` wide."""
    return row // 2 * (width // 2) + column // 2 * FRAGMENT_ENTRIES + row % 2 * 2 + column % 2
