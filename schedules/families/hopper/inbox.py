"""Split-K within a cluster: blocks send their partial accumulators through distributed shared memory.

    before:  dense[tile] = epilogue(sum over the cluster's blocks)
    after:   the tile's parts are dealt to the blocks in turn;
             each block's inbox receives the others' sums for its own parts, which it adds up and stores

A part is a fragment, so that even a small tile keeps every block busy. If the output is staged, it is all
the rows of the warps that stage together, which then store them as they would with no split.
"""

import functools

from tvm import tirx

from ...aliases import Buffer, Index, IRExpr
from ...hardware import WARP
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_ENTRIES, count_fragments, each_fragment
from ...rules.tiled.norm import FoldedNorm
from ...shared_memory import Arena
from ...space import Term, ceil_div, where
from .consumers import Consumers
from .epilogue import StoreEpilogue
from .parts import MBARRIER, ClusterWriter, FinishTile, WorkTile
from .scheduler import Grid, K

LANE_BYTES = 4 * FRAGMENT_ENTRIES  # of one fragment
FRAGMENT_BYTES = WARP * LANE_BYTES


class Inbox:
    def __init__(
        self,
        stage: Stage,
        consumers: Consumers,
        grid: Grid,
        store: StoreEpilogue,
        norm: FoldedNorm | None,
        slots_bytes: Term,
    ) -> None:
        """Shared memory starts with `slots_bytes` of the pipeline's slots."""
        self._consumers, self._grid, self._store, self._norm = consumers, grid, store, norm
        split, self._terms = grid.split, consumers.product.terms
        self._cell_bytes = self._terms * FRAGMENT_BYTES  # a fragment of each term
        self._part = where(store.is_staged, store.team * consumers.fragments, 1)  # in fragments
        self._parts = consumers.storing_warps * consumers.fragments // self._part
        stage.require(store.is_staged.implies(split <= self._parts), "every block has rows to stage")
        senders = split - store.is_staged  # staged sums stay in their owner's registers
        size = self._cells_bytes = ceil_div(self._parts, split) * self._part * senders * self._cell_bytes
        self._table_bytes = norm.table_bytes if norm else 0  # every block gets the squares of every slice
        if norm:
            stage.require(store.is_staged.implies(split == 1), "a split norm scales fragment by fragment")
            size = size + split * self._table_bytes

        self.in_slots = stage.knob(
            "reuse_slots", (0, 1), "receive partial accumulators in the pipeline's slots, once all are idle"
        )
        stage.require(self.in_slots.implies(grid.split > 1), "only split-K receives partial accumulators")
        stage.require(self.in_slots.implies(size <= slots_bytes), "the slots have room for them")
        self._slots = stage.shared_buffer(self.in_slots * size, LANE_BYTES, Arena.AFTER_MAINLOOP)
        # Its own memory has the inbox, or else the mbarrier that says when the slots are idle.
        self._mbarrier_offset = where(self.in_slots, MBARRIER, size)
        own = stage.derive("bytes", where(grid.split > 1, self._mbarrier_offset + MBARRIER, 0))
        self._own = stage.shared_buffer(own, LANE_BYTES)

    def init_mbarriers(self, w: ClusterWriter) -> None:
        split = w.at[self._grid.split]
        owned = (w.at[self._parts] + split - 1 - self._grid.coordinate(w, K)) // split
        expected = (
            owned * (w.at[self._part] * (split - 1) * self._cell_bytes) + split * w.at[self._table_bytes]
        )
        with w.when(w.lane < 1):
            w.call("mbarrier_init", self._received(w), 1)
            w.call("mbarrier_arrive_expect_tx", self._received(w), expected)
            if w.at[self.in_slots]:
                w.call("mbarrier_init", w.shared(self._own), split * w.at[self._consumers.storing_warps])

    def reduce_fragments(self, w: ClusterWriter, work: WorkTile, accumulator: Buffer) -> None:
        own_slice, split = self._grid.coordinate(w, K), w.at[self._grid.split]
        fragments = w.at[self._consumers.fragments]

        def cell(fragment: IRExpr, k_slice: Index, term: Index) -> IRExpr:
            number = (w.warp * fragments + fragment) // split * split + k_slice
            return self._address(w, number * self._cell_bytes, term * FRAGMENT_BYTES, w.lane * LANE_BYTES)

        self._wait_for_peers(w)
        with w.unrolled("fragment", fragments) as fragment, w.unrolled("term", self._terms) as term:
            source = accumulator.ptr_to([(term * fragments + fragment) * FRAGMENT_ENTRIES])
            owner = w.let("owner", (w.warp * fragments + fragment) % split)
            with w.when(tirx.EQ(owner, own_slice)):  # this lane reads it back, so it needs no barrier
                w.call("store_partials", cell(fragment, own_slice, term), source)
            with w.otherwise():
                self._send(w, source, owner, cell(fragment, own_slice, term))
        if self._norm:
            self._send_squares(w, self._norm)
        w.call("mbarrier_wait_cluster", self._received(w))
        first = w.let("first_owned", (own_slice + w.warp * (-fragments % split)) % split)
        with w.unrolled("turn", -(-fragments // split)) as turn:
            fragment = w.let("owned", first + turn * split)
            with w.when(fragments % split == 0 or fragment < fragments):
                w.clear(total := w.registers("total", self._terms * FRAGMENT_ENTRIES, str(accumulator.dtype)))
                with w.unrolled("peer", split) as peer, w.unrolled("term", self._terms) as term:
                    w.call(
                        "add_partials", total.ptr_to([term * FRAGMENT_ENTRIES]), cell(fragment, peer, term)
                    )
                if self._norm:
                    tables = [functools.partial(self._received_table, w, x) for x in range(split)]
                    self._norm.scale_fragment(w, total, w.warp, fragment, tables)
                self._store.direct.store(w, work, total, 0, w.warp, fragment)

    def reduce_rows(self, w: ClusterWriter, store_rows: FinishTile, accumulator: Buffer) -> None:
        own_slice, split = self._grid.coordinate(w, K), w.at[self._grid.split]
        team, fragments = w.at[self._store.team], count_fragments([accumulator])
        owner = w.let("owner", w.warp // team % split)
        place = w.warp // (team * split) * team + w.warp % team  # among its owner's warps

        def cell(fragment: IRExpr, k_slice: Index) -> IRExpr:
            sender = place * (split - 1) + (k_slice + split - 1 - owner) % split
            return self._address(w, (sender * fragments + fragment) * FRAGMENT_BYTES, w.lane * LANE_BYTES)

        self._wait_for_peers(w)
        with w.when(tirx.NE(owner, own_slice)):
            for fragment, _, first in each_fragment(w, [accumulator]):
                self._send(w, accumulator.ptr_to([first]), owner, cell(fragment, own_slice))
        with w.otherwise():
            w.call("mbarrier_wait_cluster", self._received(w))
            for fragment, _, first in each_fragment(w, [accumulator]):
                # Overlapping tiles may give a row to different blocks, so all must add in one order.
                w.clear(total := w.registers("total", FRAGMENT_ENTRIES, str(accumulator.dtype)))
                with w.unrolled("peer", split) as peer:
                    with w.when(tirx.NE(peer, own_slice)):
                        w.call("add_partials", total.ptr_to([0]), cell(fragment, peer))
                    with w.otherwise(), w.unrolled("entry", FRAGMENT_ENTRIES) as entry:
                        w.assign(total, entry, total[entry] + accumulator[first + entry])
                with w.unrolled("entry", FRAGMENT_ENTRIES) as entry:
                    w.assign(accumulator, first + entry, total[entry])
            store_rows(accumulator)

    def _wait_for_peers(self, w: ClusterWriter) -> None:
        if w.at[self._grid.multicast_blocks] == 1:  # this is then the first time that a peer is touched
            w.call("cluster_wait")
        if w.at[self.in_slots]:
            with w.when(w.lane < w.at[self._grid.split]):
                w.call("mbarrier_arrive_cluster", w.shared(self._own), self._rank(w, w.lane))
            w.call("mbarrier_wait", w.shared(self._own), 0)

    def _send(self, w: ClusterWriter, source: IRExpr, k_slice: IRExpr, target: IRExpr) -> None:
        w.call("st_async_partials", target, source, self._received(w), self._rank(w, k_slice))

    def _send_squares(self, w: ClusterWriter, norm: FoldedNorm) -> None:
        """The warps take the peers in turn. A table goes as if it were a few fragments."""
        split, warps = w.at[self._grid.split], w.at[self._consumers.storing_warps]
        with w.unrolled("part", w.at[norm.table_bytes] // FRAGMENT_BYTES) as part:
            offset = part * FRAGMENT_BYTES + w.lane * LANE_BYTES
            w.clear(held := w.registers("table_part", FRAGMENT_ENTRIES, "float32"))
            w.call("add_partials", held.ptr_to([0]), norm.table(w, offset))
            target = self._received_table(w, self._grid.coordinate(w, K), offset)
            with (
                w.unrolled("turn", -(-split // warps)) as turn,
                w.when((peer := turn * warps + w.warp) < split),
            ):
                self._send(w, held.ptr_to([0]), peer, target)

    def _rank(self, w: ClusterWriter, k_slice: IRExpr) -> IRExpr:
        """Of the block that has this slice of the same tile."""
        multicast_blocks = w.at[self._grid.multicast_blocks]
        return k_slice * multicast_blocks + w.rank % multicast_blocks

    def _received_table(self, w: ClusterWriter, k_slice: Index, offset: IRExpr) -> IRExpr:
        return self._address(w, w.at[self._cells_bytes], k_slice * w.at[self._table_bytes], offset)

    def _address(self, w: ClusterWriter, *offsets: Index) -> IRExpr:
        return w.shared(self._slots if w.at[self.in_slots] else self._own, *offsets)

    def _received(self, w: ClusterWriter) -> IRExpr:
        """The mbarrier on which the peers' stores complete."""
        return w.shared(self._own, w.at[self._mbarrier_offset])
