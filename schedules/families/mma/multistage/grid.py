"""Stages `dense` and `dense.partial`: a block for each slice of k of each tile.

    before:  dense[i, j] = epilogue(sum over k)
    after:   partial[s] = sum over slice s of k;  the last warp to arrive:  dense = epilogue(sum over s)

The slices are always added in the same order, so results repeat bit for bit.
"""

import contextlib
from collections.abc import Iterator, Sequence

from .... import ir
from ....aliases import Buffer, IRExpr
from ....hardware import WARP
from ....kernel import RowTiles
from ....lowering.layout import CHUNK
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....rules.common import MAX_PARTIALS, raster_group
from ....rules.tiled.fragments import FRAGMENT_ENTRIES, count_fragments, each_fragment
from ....rules.tiled.norm import FoldedNorm
from ....rules.tiled.rows import OutputTile, rows_of
from ....shared_memory import Arena
from ....space import Binding, Expr, Knob, ceil_div
from .warps import Pipeline, Warps

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
FRAGMENT_BYTES = WARP * CHUNK  # a lane's entries are one chunk


class Grid:
    def __init__(self, stage: Stage, warps: Warps, tile: tuple[Knob, Knob], split: Expr) -> None:
        self._product, self._tile, self._split = warps.product, tile, split
        self._rows = rows_of(stage, warps.product, tile[0])
        down = stage.derive("tiles_i", self._rows.most_tiles)
        self._columns = stage.derive("tiles_j", ceil_div(warps.product.shape[1], tile[1]))
        self.tiles = down * self._columns * warps.product.batches
        self.typical_tiles = self._rows.typical_tiles * self._columns * warps.product.batches
        self.blocks = stage.derive("blocks", self.tiles * split)
        self.raster = raster_group(stage, down)

    @contextlib.contextmanager
    def own_tile(self, w: KernelWriter) -> Iterator[tuple[IRExpr, OutputTile, IRExpr]]:
        """Its number, the tile, and the block's slice of k. A block that this call does not need has none."""
        at, count = w.at, self._rows.count(w)
        number, k_slice = (
            w.let("tile", w.block // at[self._split]),
            w.let("k_slice", w.block % at[self._split]),
        )
        columns = at[self._columns]
        with w.when(isinstance(count, int) or number < count * columns):
            batch, top, column, row_end = self._rows.locate(w, number, count, columns, at[self.raster])
            origin = w.let("i0", top), w.let("j0", column * at[self._tile[1]])
            yield number, OutputTile(w.let("batch", batch), origin, row_end), k_slice

    def overhangs(self, at: Binding, axis: int) -> bool:
        return (axis == 0 and self._rows.vary) or self._product.shape[axis] % at[self._tile[axis]] != 0

    def row_tiles(self, at: Binding) -> RowTiles | None:
        return self._rows.grid(at, self._columns * self._split)


class WarpReduction:
    """Stage `dense.mma.accumulator.shared`: the warps along k hand their sums to the first."""

    def __init__(self, stage: Stage, warps: Warps) -> None:
        self._warps = warps
        fragments = (warps.along_k - 1) * warps.per_slice * warps.fragments * warps.product.terms
        size = stage.derive("bytes", fragments * FRAGMENT_BYTES)
        self._buffer = stage.shared_buffer(size, CHUNK, Arena.AFTER_MAINLOOP)

    @contextlib.contextmanager
    def reduced(self, w: KernelWriter, sums: Buffer) -> Iterator[None]:
        """The code inside runs in the first warps along k, where `sums` then holds all of the block's."""
        if (slices := w.at[self._warps.along_k]) == 1:
            yield
            return
        per_slice, fragments = w.at[self._warps.per_slice], int(sums.shape[0]) // FRAGMENT_ENTRIES

        def pointers(sender: IRExpr, fragment: IRExpr) -> tuple[IRExpr, IRExpr]:
            cell = (sender - per_slice) * fragments + fragment
            return sums.ptr_to([fragment * FRAGMENT_ENTRIES]), w.shared(
                self._buffer, cell * FRAGMENT_BYTES, w.lane * CHUNK
            )

        w.call("syncthreads")
        with w.when(w.warp >= per_slice), w.unrolled("fragment", fragments) as fragment:
            w.call("store_partials", *reversed(pointers(w.warp, fragment)))
        w.call("syncthreads")
        with w.when(w.warp < per_slice):
            with w.unrolled("other", slices - 1) as other, w.unrolled("fragment", fragments) as fragment:
                w.call("add_partials", *pointers(w.warp + (other + 1) * per_slice, fragment))
            yield


class SplitK:
    def __init__(self, stage: Stage, warps: Warps, pipeline: Pipeline) -> None:
        self._stage, self._warps, depth = stage, warps, warps.product.depth
        self.count = stage.knob("split", SPLITS, "blocks that share one tile's k")
        self.steps = stage.derive("k_steps", ceil_div(depth, pipeline.tile_k * self.count))
        stage.require((self.count - 1) * self.steps * pipeline.tile_k < depth, "every slice of k has work")
        useful = (pipeline.stages == 2) | (pipeline.stages <= self.steps)
        stage.require(useful, "a pipeline is no deeper than its loop is long")

    def limit_workspace(self, tiles: Expr, norm: FoldedNorm | None) -> None:
        outputs = tiles * self._warps.x_rows * self._warps.y_rows * self._warps.product.terms
        if norm:
            outputs = outputs + tiles * self._warps.per_slice * norm.fragments * (WARP * FRAGMENT_ENTRIES)
        fits = outputs <= MAX_PARTIALS // self.count
        self._stage.require((self.count == 1) | fits, "the workspace fits in 256 MiB")

    @contextlib.contextmanager
    def reduced(
        self, w: KernelWriter, sums: Sequence[Buffer], tile: IRExpr, k_slice: IRExpr, tiles: int
    ) -> Iterator[None]:
        """The code inside runs in one warp of each place in a tile, where `sums` then holds all of k."""
        if (split := w.at[self.count]) == 1:
            yield
            return
        warps, fragments, dtype = w.at[self._warps.per_slice], count_fragments(sums), str(sums[0].dtype)
        partials = w.workspace("partial", (tiles, warps, split, fragments, WARP, FRAGMENT_ENTRIES), dtype)
        arrivals = w.workspace("arrivals", (tiles, warps), "int32").ptr_to([tile, w.warp])
        for fragment, buffer, first in each_fragment(w, sums):
            own = buffer.ptr_to([first])
            w.call("store_partials", partials.ptr_to([tile, w.warp, k_slice, fragment, w.lane, 0]), own)
        with w.when(ir.helper(f"warp_is_last_to_arrive<{split}>", arrivals, returns="bool")):
            for buffer in sums:
                w.clear(buffer)
            # A small tile has few loads to a slice, so it needs those of several in flight.
            with w.loop("source", split, unrolled=count_fragments(sums[:1]) <= 4) as source:
                for fragment, buffer, first in each_fragment(w, sums):
                    loaded = w.registers("loaded", FRAGMENT_ENTRIES, dtype)
                    stored = partials.ptr_to([tile, w.warp, source, fragment, w.lane, 0])
                    w.call(f"load_coherent<{4 * FRAGMENT_ENTRIES}>", loaded.ptr_to([0]), stored)
                    with w.unrolled("entry", FRAGMENT_ENTRIES) as entry:
                        w.assign(buffer, first + entry, buffer[first + entry] + loaded[entry])
            yield
