"""Stage `dense`: the grid of clusters, and the tile scheduler that deals the output's tiles out to it.

before:  for each tile (i, j): ...
after:   for each cluster, for each of its work tiles in raster order: ...
"""

import contextlib
from collections.abc import Iterator

from tvm import tirx

from ...aliases import Index, IRExpr
from ...dag import Contraction
from ...hardware import WARP
from ...kernel import RowTiles
from ...plan import Stage
from ...rules.common import AXES, raster_group
from ...rules.tiled.rows import OutputTile, rows_of
from ...space import Binding, Expr, Knob, ceil_div, maximum, where
from .consumers import Consumers
from .parts import ClusterWriter, WorkTile
from .wgmma import WARPGROUP_WARPS

MAX_CLUSTER = 8  # the largest that every Hopper GPU can schedule
I, J, K = range(3)  # noqa: E741 (the axes of a cluster)


class Grid:
    """A cluster's blocks are ranked along i first, then j, then k."""

    def __init__(
        self,
        stage: Stage,
        product: Contraction,
        tile: tuple[Knob, Knob],
        consumers: Consumers,
        cluster: tuple[Expr, Expr],
        split: Expr,
    ) -> None:
        self.product, self.tile, self.cluster, self.split = product, tile, cluster, split
        # setmaxnreg works on whole warpgroups. Without it, one warp is enough for the producer.
        producer_warps = where(consumers.reallocates_registers, WARPGROUP_WARPS, 1)
        self.threads = stage.derive("threads", (consumers.count * WARPGROUP_WARPS + producer_warps) * WARP)

        self.multicast_blocks = cluster[I] * cluster[J]  # that work on the same slice of k
        self.cluster_size = stage.derive("cluster", self.multicast_blocks * split)
        stage.require(self.cluster_size <= MAX_CLUSTER, "a cluster has at most 8 blocks")
        self.rows = rows_of(stage, product, tile[I], cluster[I])
        most = self.rows.most_tiles, ceil_div(product.shape[J], tile[J] * cluster[J])
        self.counts = [stage.derive(f"clusters_{AXES[axis]}", most[axis]) for axis in (I, J)]
        self.tiles = stage.derive("cluster_tiles", self.counts[I] * self.counts[J] * product.batches)
        self.raster = raster_group(stage, self.counts[I])

        self.persistent = stage.knob("persistent", (0, 1), "one block for each SM, looping over tiles")
        stage.require(self.persistent.implies(split == 1), "an inbox serves one tile")
        stage.require(consumers.ping_pong.implies(self.persistent), "ping-pong needs a loop over tiles")
        # SMs come in pairs, but larger clusters leave some of a GPC's idle.
        hardware, self.all_resident = stage.task.hardware, self.cluster_size <= 2
        usable = where(self.all_resident, max(hardware.sms // 2, 1) * 2, hardware.clustered_sms)
        self.resident = stage.derive("resident", maximum(usable // self.cluster_size, 1))  # clusters

    def coordinate(self, w: ClusterWriter, axis: int) -> IRExpr:
        """This block's place in its cluster."""
        down, across = (w.at[x] for x in self.cluster)
        return (w.rank % down, w.rank // down % across, w.rank // (down * across))[axis]


class StaticScheduler:
    """A TileScheduler for one tile a block, persistent blocks and stream-K. Blocks never ask for work.

    With stream-K, the k steps of the first `streamed` tiles are laid end to end and cut into an equal
    share for each cluster. The other tiles make whole waves, and are dealt out in turn.
    """

    def __init__(
        self, stage: Stage, grid: Grid, k_steps: Expr, slices: Expr, streamed: Expr, stream_k: Expr
    ) -> None:
        """So many neighbouring clusters each take one of a tile's `slices` of `k_steps`."""
        self._grid, self._k_steps, self._slices, self._streamed = grid, k_steps, slices, streamed
        has_several = (grid.tiles > grid.resident) | stream_k
        stage.require(grid.persistent.implies(has_several), "a persistent block has more than one tile")
        # The fewest clusters that take no more waves: the other SMs would only contend for L2 and power.
        enough = ceil_div(grid.tiles, ceil_div(grid.tiles, grid.resident))
        if grid.rows.vary:
            enough = where(grid.rows.is_steady, enough, grid.resident)
        self._clusters = where(stream_k, grid.resident, where(grid.persistent, enough, grid.tiles * slices))
        self.blocks: Expr = stage.derive("blocks", self._clusters * grid.cluster_size)

    @contextlib.contextmanager
    def work_tiles(self, w: ClusterWriter, first: Index = 0, stride: int = 1) -> Iterator[WorkTile]:
        at, grid = w.at, self._grid
        k_steps, streamed = at[self._k_steps], at[self._streamed]
        start, stop, partial_tiles = 0, 0, 0  # of this cluster's share of the streamed steps
        if streamed:
            start = w.let("share_start", self._share_start(at, w.cluster))
            stop = w.let("share_stop", self._share_start(at, w.cluster + 1))
            partial_tiles = w.let("streamed_tiles", (stop - 1) // k_steps - start // k_steps + 1)
        with w.loop("turn", (partial_tiles + self._whole_tiles(w) + (stride - 1 - first)) // stride) as turn:
            number = w.let("work", turn * stride + first)
            tile = streamed + (number - partial_tiles) * at[self._clusters] + w.cluster
            begin, steps, before = 0, k_steps, stop - start + (number - partial_tiles) * k_steps
            if streamed:
                is_streamed, base = number < partial_tiles, (start // k_steps + number) * k_steps
                tile = tirx.Select(is_streamed, start // k_steps + number, tile)
                begin = w.let("first_step", tirx.max(start - base, 0))
                if k_steps > 1:
                    steps = tirx.Select(is_streamed, tirx.min(stop - base, k_steps) - begin, k_steps)
                before = tirx.Select(is_streamed, tirx.max(base - start, 0), before)
            if (slices := at[self._slices]) > 1:
                tile, begin = w.cluster // slices, w.cluster % slices * k_steps
            tile = w.let("tile", tile)
            yield WorkTile(
                **vars(self.tile_at(w, tile)),
                number=number,
                tile=tile,
                first_step=begin + grid.coordinate(w, K) * k_steps,
                steps=w.let("steps", steps),
                steps_before=w.let("steps_before", before),
            )

    def tile_at(self, w: ClusterWriter, tile: IRExpr) -> OutputTile:
        """This block's part of one of the grid's cluster tiles."""
        at, grid = w.at, self._grid
        batch, top, column, row_end = grid.rows.locate(
            w, tile, w.row_tiles, at[grid.counts[J]], at[grid.raster]
        )
        batch = w.let("batch", batch)
        return OutputTile(batch, self._origin(w, top, column * at[grid.cluster[J] * grid.tile[J]]), row_end)

    def total_steps(self, w: ClusterWriter) -> IRExpr:
        share = self._share_start(w.at, w.cluster + 1) - self._share_start(w.at, w.cluster)
        return share + self._whole_tiles(w) * w.at[self._k_steps]

    def overhangs(self, at: Binding, axis: int) -> bool:
        """Where they can be, edge tiles are shifted back inside, as TMA is slow to fill rows beyond a tensor.

        Two blocks then store the same bits to the overlap. With stream-K they would round differently, so
        it does not shift them. Nor can a tile start part-way through packed weights or a block of scales.
        """
        grid, product = self._grid, self._grid.product
        if axis == I and grid.rows.vary:
            return True
        is_small = product.shape[axis] < at[grid.tile[axis]]
        is_pinned = axis == J and bool(product.quantization or product.has_block_scales)
        return self._is_ragged(at, axis) and (at[self._streamed] > 0 or is_small or is_pinned)

    def row_tiles(self, at: Binding) -> RowTiles | None:
        grid = self._grid
        return grid.rows.grid(at, grid.counts[J] * grid.cluster_size)

    def cluster_with_step(self, at: Binding, step: IRExpr) -> IRExpr:
        """The cluster whose stream-K share holds one of the streamed steps."""
        return ((step + 1) * at[self._clusters] - 1) // at[self._streamed * self._k_steps]

    def _share_start(self, at: Binding, cluster: IRExpr) -> IRExpr:
        return cluster * at[self._streamed * self._k_steps] // at[self._clusters]

    def _whole_tiles(self, w: ClusterWriter) -> Index:
        grid, clusters = self._grid, w.at[self._clusters]
        in_a_row = w.at[grid.counts[J] * self._slices] * grid.product.batches
        tiles = w.row_tiles * in_a_row - w.at[self._streamed]
        is_even = isinstance(tiles, int) and tiles % clusters == 0
        return tiles // clusters if is_even else (tiles + clusters - 1 - w.cluster) // clusters

    def _is_ragged(self, at: Binding, axis: int) -> bool:
        grid = self._grid
        return grid.product.shape[axis] % at[grid.tile[axis] * grid.cluster[axis]] != 0

    def _origin(self, w: ClusterWriter, *of_cluster: IRExpr) -> tuple[IRExpr, IRExpr]:
        at, grid, starts = w.at, self._grid, []
        for axis, first in enumerate(of_cluster):
            start = first + grid.coordinate(w, axis) * at[grid.tile[axis]]
            if self._is_ragged(at, axis) and not self.overhangs(at, axis):
                start = tirx.min(start, grid.product.shape[axis] - at[grid.tile[axis]])
            elif axis == I and w.task.problem.rows and not grid.product.has_experts:
                start = tirx.max(tirx.min(start, w.rows - at[grid.tile[I]]), 0)
            starts.append(w.let(f"{AXES[axis]}0", start))
        return starts[I], starts[J]
