"""Split-K within a cluster: blocks send their partial accumulators through distributed shared memory.

before:  dense[fragment] = epilogue(sum over the cluster's blocks)
after:   a tile's fragments are dealt to the blocks in turn;
         each block's inbox receives its own from all of them, and it adds those up and stores them
"""

import functools

from ...aliases import Buffer, Index, IRExpr
from ...hardware import WARP
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_ENTRIES, FragmentStore
from ...rules.tiled.norm import FoldedNorm
from ...shared_memory import Arena
from ...space import Term, ceil_div, where
from .consumers import Consumers
from .parts import MBARRIER, ClusterWriter, WorkTile
from .scheduler import Grid, K

LANE_BYTES = 4 * FRAGMENT_ENTRIES  # of one fragment
FRAGMENT_BYTES = WARP * LANE_BYTES


class Inbox:
    def __init__(
        self,
        stage: Stage,
        consumers: Consumers,
        grid: Grid,
        store: FragmentStore,
        norm: FoldedNorm | None,
        slots_bytes: Term,
    ) -> None:
        """Shared memory starts with `slots_bytes` of the pipeline's slots."""
        self._consumers, self._grid, self._store, self._norm = consumers, grid, store, norm
        self._tile_fragments = consumers.storing_warps * consumers.fragments
        self._owned = ceil_div(self._tile_fragments, grid.split)  # the most that one block adds up
        self._terms = consumers.product.terms
        self._cell_bytes = self._terms * FRAGMENT_BYTES  # a fragment of each term
        self._cells_bytes = self._owned * grid.split * self._cell_bytes
        self._table_bytes = norm.table_bytes if norm else 0  # every block gets the squares of every slice
        size = self._cells_bytes + grid.split * self._table_bytes if norm else self._cells_bytes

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
        owned = (w.at[self._tile_fragments] + split - 1 - self._grid.coordinate(w, K)) // split
        expected = owned * (split * self._cell_bytes) + split * w.at[self._table_bytes]
        with w.when(w.lane < 1):
            w.call("mbarrier_init", self._received(w), 1)
            w.call("mbarrier_arrive_expect_tx", self._received(w), expected)
            if w.at[self.in_slots]:
                w.call("mbarrier_init", w.shared(self._own), split * w.at[self._consumers.storing_warps])

    def reduce(self, w: ClusterWriter, work: WorkTile, accumulator: Buffer) -> None:
        at, own_slice, split = w.at, self._grid.coordinate(w, K), w.at[self._grid.split]
        warps, fragments = at[self._consumers.storing_warps], at[self._consumers.fragments]

        def cell(number: Index, term: Index) -> IRExpr:
            return self._address(w, number * self._cell_bytes, term * FRAGMENT_BYTES, w.lane * LANE_BYTES)

        self._wait_for_peers(w)
        with w.unrolled("fragment", fragments) as fragment, w.unrolled("term", self._terms) as term:
            index = w.let("index", w.warp * fragments + fragment)
            source = accumulator.ptr_to([(term * fragments + fragment) * FRAGMENT_ENTRIES])
            self._send(w, source, index % split, cell(index // split * split + own_slice, term))
        if self._norm:
            self._send_squares(w, self._norm)
        w.call("mbarrier_wait_cluster", self._received(w))
        with w.unrolled("turn", -(-at[self._owned] // warps)) as turn:
            first = w.let("cell", (turn * warps + w.warp) * split)
            with w.when((index := first + own_slice) < at[self._tile_fragments]):
                w.clear(total := w.registers("total", self._terms * FRAGMENT_ENTRIES, str(accumulator.dtype)))
                with w.unrolled("peer", split) as peer, w.unrolled("term", self._terms) as term:
                    w.call("add_partials", total.ptr_to([term * FRAGMENT_ENTRIES]), cell(first + peer, term))
                if self._norm:
                    tables = [functools.partial(self._received_table, w, x) for x in range(split)]
                    self._norm.scale_fragment(w, total, index // fragments, index % fragments, tables)
                self._store.store(w, work, total, 0, index // fragments, index % fragments)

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
