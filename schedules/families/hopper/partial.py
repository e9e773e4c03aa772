"""Stage `dense.partial`: several blocks share a tile's k, and their partial accumulators are added up.

    before:  dense = epilogue(sum over k)
    after:   partial[block] = sum over the block's share of k;  dense = epilogue(sum over blocks)

The blocks are always added in the same order, so results repeat bit for bit.
"""

import contextlib
import functools
from collections.abc import Iterator

from tvm import tirx

from ...aliases import Buffer, Index, IRExpr
from ...dag import Contraction
from ...hardware import LARGEST_INDEX, WARP
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_ENTRIES, count_fragments, each_fragment
from ...rules.tiled.norm import FoldedNorm
from ...space import Expr, ceil_div, minimum, where
from .consumers import Consumers
from .epilogue import StoreEpilogue
from .parts import MBARRIER, BeginTile, ClusterWriter, FinishTile, WorkTile
from .scheduler import MAX_CLUSTER, Grid, K, StaticScheduler

LANE_BYTES = 4 * FRAGMENT_ENTRIES  # of one fragment
FRAGMENT_BYTES = WARP * LANE_BYTES


def split_k(stage: Stage) -> Expr:
    return stage.knob("split", range(1, MAX_CLUSTER + 1), "blocks of a cluster that share a tile's k")


class KPartition:
    """How k is cut: into equal slices within a cluster (split-K), or shares across the grid (stream-K)."""

    def __init__(self, stage: Stage, product: Contraction, consumers: Consumers, grid: Grid) -> None:
        tiles, resident, split = grid.tiles, grid.resident, grid.split
        self.steps = steps = stage.derive("k_steps", ceil_div(product.depth, consumers.tile_k * split))
        stage.require((split - 1) * steps * consumers.tile_k < product.depth, "every slice of k has work")

        self.stream_k = stage.knob("stream_k", (0, 1), "share the last wave's k steps out among all SMs")
        is_uneven = grid.persistent & (tiles % resident != 0)
        stage.require(self.stream_k.implies(is_uneven), "stream-K evens out a persistent grid")
        stage.require(self.stream_k.implies(tiles * steps >= resident), "every share of stream-K has work")
        if grid.rows.vary:
            stage.require(self.stream_k == 0, "stream-K needs a fixed number of rows")
        # A whole wave joins the partial one, so that no tile is cut into more than two work tiles.
        self.streamed_tiles = where(self.stream_k, minimum(tiles, tiles % resident + resident), 0)
        if (largest := self.streamed_tiles * steps * resident).bounds[1] > LARGEST_INDEX:
            stage.require(largest <= LARGEST_INDEX, "stream-K's shares are worked out in 32 bits")


class ReducingEpilogue:
    """An Epilogue that adds a tile's partial accumulators up, and then has `store` store them."""

    def __init__(
        self,
        stage: Stage,
        k_partition: KPartition,
        consumers: Consumers,
        grid: Grid,
        scheduler: StaticScheduler,
        store: StoreEpilogue,
        norm: FoldedNorm | None,
    ) -> None:
        self._k, self._consumers, self._grid = k_partition, consumers, grid
        self._scheduler, self._store, self._norm = scheduler, store, norm
        self._tile_fragments = consumers.storing_warps * consumers.fragments
        self._owned = ceil_div(self._tile_fragments, grid.split)  # the most that one block adds up
        # Peers write their fragments here, and complete them on the mbarrier that follows.
        self._terms = consumers.product.terms
        self._cell_bytes = self._terms * FRAGMENT_BYTES  # a fragment of each term
        self._inbox_bytes = self._cells_bytes = self._owned * grid.split * self._cell_bytes
        self._table_bytes = norm.table_bytes if norm else 0
        if norm:  # every block gets the squares of every slice
            self._inbox_bytes = self._cells_bytes + grid.split * self._table_bytes
        size = stage.derive("bytes", where(grid.split > 1, self._inbox_bytes + MBARRIER, 0))
        self._inbox = stage.shared_buffer(size, LANE_BYTES)

    def tensor_maps(self, w: ClusterWriter) -> list[IRExpr]:
        return self._store.tensor_maps(w)

    def init_mbarriers(self, w: ClusterWriter) -> None:
        if (split := w.at[self._grid.split]) > 1:
            owned = (w.at[self._tile_fragments] + split - 1 - self._grid.coordinate(w, K)) // split
            expected = owned * (split * self._cell_bytes) + split * w.at[self._table_bytes]
            with w.when(w.lane < 1):
                w.call("mbarrier_init", self._mbarrier(w), 1)
                w.call("mbarrier_arrive_expect_tx", self._mbarrier(w), expected)

    @contextlib.contextmanager
    def open(self, w: ClusterWriter) -> Iterator[BeginTile]:
        with self._store.open(w) as begin_store:
            if w.at[self._grid.split] > 1:
                yield lambda work: functools.partial(self._reduce_in_cluster, w, work)
            elif w.at[self._k.stream_k]:
                yield lambda work: functools.partial(self._reduce_in_workspace, w, work, begin_store(work))
            else:
                yield lambda work: functools.partial(self._store_whole, w, begin_store(work))

    def _store_whole(self, w: ClusterWriter, store_tile: FinishTile, accumulator: Buffer) -> None:
        if norm := self._norm:
            norm.scale_all(w, accumulator, norm.own_squares(w, w.warp % w.at[self._consumers.tile_warps]))
        store_tile(accumulator)

    def _reduce_in_cluster(self, w: ClusterWriter, work: WorkTile, accumulator: Buffer) -> None:
        """Split-K: fragments are dealt to the blocks in turn, through distributed shared memory."""
        at, own_slice = w.at, self._grid.coordinate(w, K)
        split, multicast_blocks = at[self._grid.split], at[self._grid.multicast_blocks]
        warps, fragments = at[self._consumers.storing_warps], at[self._consumers.fragments]

        def cell(number: Index, term: Index) -> IRExpr:
            return w.shared(
                self._inbox, number * self._cell_bytes, term * FRAGMENT_BYTES, w.lane * LANE_BYTES
            )

        if multicast_blocks == 1:  # without multicast, this is the first time that a peer is touched
            w.call("cluster_wait")
        with w.unrolled("fragment", fragments) as fragment, w.unrolled("term", self._terms) as term:
            index = w.let("index", w.warp * fragments + fragment)
            source = accumulator.ptr_to([(term * fragments + fragment) * FRAGMENT_ENTRIES])
            owner = index % split * multicast_blocks + w.rank % multicast_blocks
            w.call(
                "st_async_partials",
                cell(index // split * split + own_slice, term),
                source,
                self._mbarrier(w),
                owner,
            )
        if self._norm:
            self._send_squares(w, self._norm)
        w.call("mbarrier_wait_cluster", self._mbarrier(w))
        with w.unrolled("turn", -(-at[self._owned] // warps)) as turn:
            first = w.let("cell", (turn * warps + w.warp) * split)
            with w.when((index := first + own_slice) < at[self._tile_fragments]):
                w.clear(total := w.registers("total", self._terms * FRAGMENT_ENTRIES, str(accumulator.dtype)))
                with w.unrolled("peer", split) as peer, w.unrolled("term", self._terms) as term:
                    w.call("add_partials", total.ptr_to([term * FRAGMENT_ENTRIES]), cell(first + peer, term))
                if self._norm:
                    tables = [functools.partial(self._received_table, w, x) for x in range(split)]
                    self._norm.scale_fragment(w, total, index // fragments, index % fragments, tables)
                self._store.direct.store(w, work, total, 0, index // fragments, index % fragments)

    def _send_squares(self, w: ClusterWriter, norm: FoldedNorm) -> None:
        """The warps take the peers in turn. A table goes as if it were a few fragments."""
        split, multicast_blocks = w.at[self._grid.split], w.at[self._grid.multicast_blocks]
        warps = w.at[self._consumers.storing_warps]
        with w.unrolled("part", w.at[norm.table_bytes] // FRAGMENT_BYTES) as part:
            offset = part * FRAGMENT_BYTES + w.lane * LANE_BYTES
            w.clear(held := w.registers("table_part", FRAGMENT_ENTRIES, "float32"))
            w.call("add_partials", held.ptr_to([0]), norm.table(w, offset))
            target = self._received_table(w, self._grid.coordinate(w, K), offset)
            with (
                w.unrolled("turn", -(-split // warps)) as turn,
                w.when((peer := turn * warps + w.warp) < split),
            ):
                rank = peer * multicast_blocks + w.rank % multicast_blocks
                w.call("st_async_partials", target, held.ptr_to([0]), self._mbarrier(w), rank)

    def _received_table(self, w: ClusterWriter, k_slice: Index, offset: IRExpr) -> IRExpr:
        return w.shared(self._inbox, w.at[self._cells_bytes], k_slice * w.at[self._table_bytes], offset)

    def _reduce_in_workspace(
        self, w: ClusterWriter, work: WorkTile, store_tile: FinishTile, accumulator: Buffer
    ) -> None:
        """Stream-K: a tile belongs to the block with its first step. Later blocks send it their partials.

        They do so from their own first work tile, which waits for nothing, so no waits form a cycle.
        """
        at, consumers, k_steps = w.at, self._consumers, w.at[self._k.steps]
        blocks, warps = at[self._scheduler.blocks], at[consumers.storing_warps]
        warp, norm = w.warp % at[consumers.tile_warps], self._norm
        sums = [accumulator, norm.own_squares(w, warp)] if norm else [accumulator]
        shape = blocks, warps, count_fragments(sums), WARP, FRAGMENT_ENTRIES
        partials = w.workspace("partial", shape, str(accumulator.dtype))
        flags = w.workspace("flags", (blocks, warps), "int32")

        with w.when(work.first_step > 0):
            for number, source, first in each_fragment(w, sums):
                w.call(
                    "store_partials",
                    partials.ptr_to([w.block, warp, number, w.lane, 0]),
                    source.ptr_to([first]),
                )
            w.call("flag_release", flags.ptr_to([w.block, warp]))
        with w.otherwise():
            last = self._scheduler.cluster_with_step(at, (work.tile + 1) * k_steps - 1)
            with w.loop("later", tirx.Select(work.steps < k_steps, last - w.cluster, 0)) as later:
                peer = w.let("peer", w.block + (later + 1) * at[self._grid.cluster_size])
                w.call("flag_acquire", flags.ptr_to([peer, warp]))
                for number, source, first in each_fragment(w, sums):
                    w.call(
                        "add_partials",
                        source.ptr_to([first]),
                        partials.ptr_to([peer, warp, number, w.lane, 0]),
                    )
            if norm:
                norm.scale_all(w, *sums)
            store_tile(accumulator)

    def _mbarrier(self, w: ClusterWriter) -> IRExpr:
        return w.shared(self._inbox, w.at[self._inbox_bytes])
