"""Stage `dense`: how attention is cut into work tiles, and which keys each of them visits.

    before:  for each batch, head, query and key: ...
    after:   for each tile of queries, the last first, for each split of the key tiles that it can see: ...

With packing, the query heads that share a KV head share a tile too: its row r is query r // group.
"""

from dataclasses import dataclass

from tvm import tirx

from ...aliases import Condition, Index, IRExpr
from ...dag.attention import Attention, View
from ...kernel import RowTiles
from ...lowering.layout import rasterized
from ...lowering.writer import KernelWriter
from ...plan import Stage
from ...space import Binding, Expr, Term, ceil_div, maximum, minimum, where

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
SECTIONS = (1, 2, 4, 16, 64, 256)


@dataclass(frozen=True)
class QueryTile:
    number: IRExpr  # among all tiles, whatever their split
    split: IRExpr
    batch: IRExpr
    head: IRExpr  # the first of its query heads
    kv_head: IRExpr
    query: IRExpr  # the first
    first_key: IRExpr
    key_end: IRExpr  # keys from this one on are not its own
    steps: IRExpr  # at least one, though all its keys may then be masked


@dataclass(frozen=True)
class Row:
    """One row of a tile. Its indices are within their tensors even if it is not `real`."""

    head: IRExpr
    query: IRExpr
    real: Condition


class Work:
    def __init__(
        self, stage: Stage, partial: Stage, attention: Attention, tile_i: Expr, tile_j: Expr
    ) -> None:
        """A tile has `tile_i` rows, and a step takes `tile_j` keys."""
        self.attention, self.tile_i, self.tile_j = attention, tile_i, tile_j
        self._problem, sharing = stage.task.problem, attention.heads // attention.kv_heads
        packs = stage.knob("pack_heads", (0, 1) if sharing > 1 else (0,), "heads of one KV head share a tile")
        self.group = stage.derive("group", where(packs, sharing, 1))
        stage.require(self.group <= tile_i, "a tile holds a whole group of heads")
        self.queries = stage.derive("queries", maximum(tile_i // self.group, 1))  # in a tile
        self._units = attention.batch * (attention.heads // self.group)
        self._down = stage.derive("tiles_i", ceil_div(attention.queries, self.queries))
        self.tiles = stage.derive("tiles", self._down * self._units)
        self.section = stage.knob("raster", SECTIONS, "heads whose tiles are interleaved, the longest first")
        useful = (self.section < 4 * self._units) & (self._down > 1)
        stage.require((self.section == 1) | useful, "a section is not mostly outside the grid")

        self.split = partial.knob("split", SPLITS, "blocks that share the keys of one tile")
        key_tiles = ceil_div(attention.keys, tile_j)
        partial.require(self.split <= key_tiles, "every split of the keys has work")
        self.items = self.tiles * self.split
        seen: Term = attention.keys
        if attention.band != (None, None):
            seen = minimum(seen, _average_keys(attention) + self.queries // 2 + tile_j // 2)
        self.typical_steps = partial.derive("k_steps", ceil_div(seen, tile_j * self.split))

    def lengths(self, w: KernelWriter) -> tuple[Index, Index]:
        """This call's queries and keys."""
        problem, attention = self._problem, self.attention
        return (
            w.rows if problem.least_rows else attention.queries,
            w.keys if problem.least_keys else attention.keys,
        )

    def count(self, w: KernelWriter) -> Index:
        """This call's work tiles."""
        return self._tiles_down(w) * w.at[self._units * self.split]

    def row_tiles(self, at: Binding) -> RowTiles | None:
        return RowTiles(at[self.queries], at[self._units * self.split]) if self._problem.least_rows else None

    def locate(self, w: KernelWriter, item: IRExpr) -> QueryTile:
        at, attention, down = w.at, self.attention, self._tiles_down(w)
        number, split = w.let("tile", item // at[self.split]), w.let("split", item % at[self.split])
        unit, place = rasterized(number, at[self._units], down, at[self.section])
        per_batch = attention.heads // at[self.group]
        batch, head = w.let("batch", unit // per_batch), w.let("head", unit % per_batch * at[self.group])
        query = w.let("query", (down - 1 - place) * at[self.queries])

        (queries, keys), (lowest, highest), width = self.lengths(w), attention.band, at[self.tile_j]
        start = 0 if lowest is None else tirx.max(query + lowest, 0) // width
        end = (
            keys if highest is None else tirx.min(tirx.min(query + at[self.queries], queries) + highest, keys)
        )
        tiles = w.let("key_tiles", tirx.max((end + width - 1) // width - start, 0))
        first, last = (w.let("key_tile", start + tiles * (split + x) // at[self.split]) for x in (0, 1))
        return QueryTile(
            number, split, batch, head,
            kv_head=w.let("kv_head", head // (attention.heads // attention.kv_heads)),
            query=query,
            first_key=w.let("first_key", first * width),
            key_end=w.let("key_end", tirx.min(last * width, keys)),
            steps=w.let("steps", tirx.max(last - first, 1)),
        )  # fmt: skip

    def row(self, w: KernelWriter, tile: QueryTile, number: IRExpr) -> Row:
        group, queries = w.at[self.group], self.lengths(w)[0]
        query = tile.query + number // group
        tests = [number < w.at[self.queries] * group] if w.at[self.tile_i] % group else []
        if self._problem.least_rows or queries % w.at[self.queries]:
            tests.append(query < queries)
        if not tests:
            return Row(tile.head + number % group, query, True)
        return Row(tile.head + number % group, tirx.min(query, queries - 1), tirx.all(*tests))

    def _tiles_down(self, w: KernelWriter) -> Index:
        return (self.lengths(w)[0] + w.at[self.queries] - 1) // w.at[self.queries]


def offset_in(w: KernelWriter, view: View, *index: Index) -> Index:
    """Of the row at (batch, head, token), in elements."""
    return sum(x * w.size(stride) for x, stride in zip(index, view.strides, strict=True))


def _average_keys(attention: Attention) -> int:
    lowest, highest = attention.band
    seen = 0
    for query in (samples := range(0, attention.queries, -(-attention.queries // 64))):
        start = 0 if lowest is None else max(query + lowest, 0)
        seen += max(
            (attention.keys if highest is None else min(query + highest + 1, attention.keys)) - start, 0
        )
    return max(seen // len(samples), 1)
