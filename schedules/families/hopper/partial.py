"""Stage `dense.partial`: several blocks share a tile's k, and their partial accumulators are added up.

    before:  dense = epilogue(sum over k)
    after:   partial[block] = sum over the block's share of k;  dense = epilogue(sum over blocks)

The blocks are always added in the same order, so results repeat bit for bit.
"""

import contextlib
import functools
from collections.abc import Iterator

from tvm import tirx

from ...aliases import Buffer, IRExpr
from ...dag import Contraction
from ...hardware import LARGEST_INDEX, WARP
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_ENTRIES, count_fragments, each_fragment
from ...rules.tiled.norm import FoldedNorm
from ...space import Expr, ceil_div, maximum, minimum, where
from .consumers import Consumers
from .epilogue import StoreEpilogue
from .inbox import Inbox
from .parts import BeginTile, ClusterWriter, FinishTile, WorkTile
from .scheduler import MAX_CLUSTER, Grid, StaticScheduler
from .slices import SliceReduction


def split_k(stage: Stage) -> Expr:
    return stage.knob("split", range(1, MAX_CLUSTER + 1), "blocks of a cluster that share a tile's k")


class KPartition:
    """How k is cut: into equal slices within a cluster or across the grid (split-K), or by stream-K."""

    def __init__(self, stage: Stage, product: Contraction, consumers: Consumers, grid: Grid) -> None:
        tiles, resident, split = grid.tiles, grid.resident, grid.split
        self.grid_split = stage.knob("grid_split", (0, 1), "cut k into as many slices as fill all the SMs")
        all_steps = ceil_div(product.depth, consumers.tile_k * split)
        most_slices = where(self.grid_split, maximum(resident // tiles, 1), 1)
        self.steps = steps = stage.derive("k_steps", ceil_div(all_steps, most_slices))
        self.slices = stage.derive("slices", ceil_div(all_steps, steps))  # across the grid
        stage.require(self.grid_split.implies(self.slices > 1), "there is room for a second slice")
        is_alone = (split == 1) & (grid.persistent == 0)
        stage.require(self.grid_split.implies(is_alone), "a block of a split grid has one whole slice")
        if grid.rows.vary or stage.task.problem.norm:
            stage.require(self.grid_split == 0, "slices across the grid need fixed rows and no folded norm")
        stage.require((split - 1) * steps * consumers.tile_k < product.depth, "every slice of k has work")

        self.stream_k = stage.knob("stream_k", (0, 1), "share the last wave's k steps out among all SMs")
        is_uneven = grid.persistent & (tiles % resident != 0)
        stage.require(self.stream_k.implies(is_uneven), "stream-K evens out a persistent grid")
        stage.require(self.stream_k.implies(tiles * steps >= resident), "every share of stream-K has work")
        stage.require(self.stream_k.implies(grid.all_resident), "blocks that wait are all resident at once")
        if grid.rows.vary:
            stage.require(self.stream_k == 0, "stream-K needs a fixed number of rows")
        # A whole wave joins the partial one, so that no tile is cut into more than two work tiles.
        self.streamed_tiles = where(self.stream_k, minimum(tiles, tiles % resident + resident), 0)
        self.is_whole = (split == 1) & (self.grid_split + self.stream_k == 0)
        if (largest := self.streamed_tiles * steps * resident).bounds[1] > LARGEST_INDEX:
            stage.require(largest <= LARGEST_INDEX, "stream-K's shares are worked out in 32 bits")


class ReducingEpilogue:
    """An Epilogue that adds a tile's partial accumulators up, and then has `store` store them."""

    def __init__(
        self,
        k_partition: KPartition,
        consumers: Consumers,
        grid: Grid,
        scheduler: StaticScheduler,
        store: StoreEpilogue,
        inbox: Inbox,
        slices: SliceReduction,
        norm: FoldedNorm | None,
    ) -> None:
        self._k, self._consumers, self._grid = k_partition, consumers, grid
        self._scheduler, self._store, self._norm = scheduler, store, norm
        self._inbox, self._slices = inbox, slices

    def tensor_maps(self, w: ClusterWriter) -> list[IRExpr]:
        return self._store.tensor_maps(w)

    def init_mbarriers(self, w: ClusterWriter) -> None:
        if w.at[self._grid.split] > 1:
            self._inbox.init_mbarriers(w)

    @contextlib.contextmanager
    def open(self, w: ClusterWriter) -> Iterator[BeginTile]:
        with self._store.open(w) as begin_store:
            if w.at[self._grid.split] > 1 and w.at[self._store.is_staged]:
                yield lambda work: functools.partial(self._inbox.reduce_rows, w, begin_store(work))
            elif w.at[self._grid.split] > 1:
                yield lambda work: functools.partial(self._inbox.reduce_fragments, w, work)
            elif w.at[self._k.grid_split]:
                yield lambda work: functools.partial(self._slices.store_slice, w, work)
            elif w.at[self._k.stream_k]:
                yield lambda work: functools.partial(self._reduce_streamed, w, work, begin_store(work))
            else:
                yield lambda work: functools.partial(self._store_whole, w, begin_store(work))

    def _store_whole(self, w: ClusterWriter, store_tile: FinishTile, accumulator: Buffer) -> None:
        if norm := self._norm:
            norm.scale_all(w, accumulator, norm.own_squares(w, w.warp % w.at[self._consumers.tile_warps]))
        store_tile(accumulator)

    def _reduce_streamed(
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
