"""Stages `Q.shared`, `K.shared` and `V.shared`: TMA copies each into a ring of slots of its own.

before:  X[batch, head, token, feature], read from global memory by its strides
after:   slot[panel][row][128 bytes], swizzled, with zeros past the head's end and past the last token
"""

import math
from abc import ABC, abstractmethod

from .... import ir
from ....aliases import Index, IRExpr
from ....dag.attention import View
from ....kernel import KEYS, ROWS, Size, TensorMap
from ....lowering.layout import CHUNK
from ....plan import Stage
from ....rules.attention.work import QueryTile, Work
from ....space import Expr, Term
from ..parts import ClusterWriter
from ..pipeline import Ring
from ..wgmma import PANEL_ROW, SWIZZLE_ATOM, WARPGROUP_WARPS

ELEMENT = 2  # bytes
PANEL = PANEL_ROW // ELEMENT


class _Load(ABC):
    def __init__(
        self, stage: Stage, view: View, work: Work, rows: Expr, slots: Expr, consumers: Expr
    ) -> None:
        self._view, self._work, self._problem = view, work, stage.task.problem
        self._panels, self._panel_bytes = -(-work.attention.head // PANEL), rows * PANEL_ROW
        self._slot_bytes = self._panel_bytes * self._panels
        self._buffer = stage.shared_buffer(stage.derive("bytes", self._slot_bytes * slots), SWIZZLE_ATOM)
        self.ring = Ring(stage, slots, consumers * WARPGROUP_WARPS)

    def set_up(self, w: ClusterWriter) -> None:
        with w.when(w.lane < 1):
            w.call("prefetch_tensormap", self._tensor_map(w))
        self.ring.init_mbarriers(w)

    def descriptor(self, w: ClusterWriter, slot: IRExpr, row: Index = 0, transposed: bool = False) -> IRExpr:
        """Of a slot, from one of its rows on."""
        start = w.shared(self._buffer, slot * w.at[self._slot_bytes], row * PANEL_ROW)
        leading_bytes = w.at[self._panel_bytes] if transposed else CHUNK
        return w.let(
            f"{self._view.name}_descriptor",
            ir.helper(f"matrix_descriptor<{leading_bytes}>", start, returns="int32"),
        )

    def advance(self, w: ClusterWriter, row: Index, feature: Index) -> Index:
        """What to add to a descriptor, which counts in units of 16 bytes."""
        return (
            feature // PANEL * w.at[self._panel_bytes] + row * PANEL_ROW + feature % PANEL * ELEMENT
        ) // CHUNK

    def _tensor_map(self, w: ClusterWriter) -> IRExpr:
        return w.tensor_map(self._view.name, self._spec(w))

    @abstractmethod
    def _spec(self, w: ClusterWriter) -> TensorMap: ...

    def _copy(self, w: ClusterWriter, number: IRExpr, *where: Index) -> None:
        *rows, _ = self._spec(w).box
        slot, mbarrier = self.ring.producer_acquire(w, number, math.prod(rows) * PANEL_ROW * self._panels)
        with w.unrolled("panel", self._panels) as panel:
            target = w.shared(self._buffer, slot * w.at[self._slot_bytes], panel * w.at[self._panel_bytes])
            w.call("tma_load<0, 0, 4>", target, self._tensor_map(w), mbarrier, 0, panel * PANEL, *where)


class QueryLoad(_Load):
    """A box has a group's heads for each of the tile's queries. Rows that it leaves out are never stored."""

    def __init__(self, stage: Stage, work: Work, consumers: Expr, persistent: Term) -> None:
        slots = stage.knob("stages", (1, 2), "tiles of queries in flight")
        stage.require((slots == 1) | persistent, "only a persistent block has a next tile")
        super().__init__(stage, work.attention.q, work, work.tile_i, slots, consumers)

    def load(self, w: ClusterWriter, tile: QueryTile, turn: IRExpr) -> None:
        self._copy(w, turn, tile.head, tile.query, tile.batch)

    def _spec(self, w: ClusterWriter) -> TensorMap:
        attention, (batch, head, token) = self._work.attention, self._view.strides
        queries = Size(1, (ROWS,)) if self._problem.least_rows else attention.queries
        box = min(w.at[self._work.queries], attention.queries), w.at[self._work.group], PANEL
        shape = attention.head, attention.heads, queries, attention.batch
        return TensorMap(self._view.name, self._problem.in_dtype, shape, (1, head, token, batch), box)


class KeyLoad(_Load):
    """Of K, or of V."""

    def __init__(self, stage: Stage, view: View, work: Work, consumers: Expr) -> None:
        slots = stage.knob("stages", (2, 1, 3, 4), "tiles of keys in flight")
        super().__init__(stage, view, work, work.tile_j, slots, consumers)

    def load(self, w: ClusterWriter, tile: QueryTile, step: IRExpr, number: IRExpr) -> None:
        """`number` counts the steps of all this block's tiles."""
        self._copy(w, number, tile.first_key + step * w.at[self._work.tile_j], tile.kv_head, tile.batch)

    def _spec(self, w: ClusterWriter) -> TensorMap:
        attention, (batch, head, token) = self._work.attention, self._view.strides
        keys = Size(1, (KEYS,)) if self._problem.least_keys else attention.keys
        shape = attention.head, keys, attention.kv_heads, attention.batch
        box = w.at[self._work.tile_j], PANEL
        return TensorMap(self._view.name, self._problem.in_dtype, shape, (1, token, head, batch), box)
