"""Split-K across the grid, for a product with too few tiles to fill the SMs even with a cluster for each.

    before:  dense[tile] = epilogue(sum over k)
    after:   partial[tile, slice] = sum over the slice of k;
             a second kernel:  dense[tile] = epilogue(sum over the slices)

The second kernel is a dependent launch, so it is already resident when the first ends. Blocks that met at a
barrier instead would gain nothing, and would all have to be resident at once.
"""

import math

from ...aliases import Buffer, Index, IRExpr
from ...hardware import WARP
from ...lowering.program import Program
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_ENTRIES, FragmentStore, each_fragment
from ...shared_memory import SharedBuffer, SharedMemoryPlanner
from ...space import Binding, Expr
from .consumers import Consumers
from .inbox import FRAGMENT_BYTES, LANE_BYTES
from .parts import ClusterWriter, WorkTile
from .scheduler import Grid, StaticScheduler

MOST_WARPS = 8  # in a block of the second kernel
LOADS_IN_FLIGHT = 16  # for a lane. Where there are more slices, several warps share a fragment.


class SliceReduction:
    def __init__(
        self,
        stage: Stage,
        slices: Expr,
        consumers: Consumers,
        grid: Grid,
        scheduler: StaticScheduler,
        store: FragmentStore,
    ) -> None:
        self._stage, self._slices, self._consumers = stage, slices, consumers
        self._grid, self._scheduler, self._store = grid, scheduler, store
        self._terms = consumers.product.terms

    def store_slice(self, w: ClusterWriter, work: WorkTile, accumulator: Buffer) -> None:
        fragments, k_slice = w.at[self._consumers.fragments], w.cluster % w.at[self._slices]
        for number, _, first in each_fragment(w, [accumulator]):
            place = w.warp * fragments + number % fragments
            cell = self._cell(w, work.tile, place, number // fragments, k_slice, str(accumulator.dtype))
            w.call("store_partials", cell, accumulator.ptr_to([first]))

    def emit_after(self, at: Binding, product: Program) -> Program:
        return product.then(self._emit(at)) if at[self._slices] > 1 else product

    def _emit(self, at: Binding) -> Program:
        """Each tile's fragments are cut into parts, and a block takes one."""
        consumers, grid, task = self._consumers, self._grid, self._stage.task
        fragments, in_tile = at[consumers.fragments], at[consumers.storing_warps * consumers.fragments]
        sharing = min(-(-at[self._slices] // LOADS_IN_FLIGHT), MOST_WARPS)  # the warps of one fragment
        in_part = math.gcd(in_tile, MOST_WARPS // sharing)
        parts, warps = in_tile // in_part, in_part * sharing
        sums = SharedBuffer(
            self._stage.name, (sharing > 1) * warps * self._terms * FRAGMENT_BYTES, LANE_BYTES
        )
        blocks = grid.tiles * parts * grid.cluster_size
        w = ClusterWriter(task, at, blocks, warps * WARP, SharedMemoryPlanner([sums]), grid.cluster_size)
        w.row_tiles = grid.rows.count(w)
        number, place = w.cluster // parts, w.let("place", w.cluster % parts * in_part + w.warp // sharing)
        tile = self._scheduler.tile_at(w, w.let("tile", number))
        w.call("griddep_wait")
        if task.problem.dependent_launch:
            w.call("griddep_launch_dependents")
        total = self._sum_of_share(w, number, place, sharing)
        if sharing > 1:
            self._gather(w, total, sums, sharing)
        with w.when(sharing == 1 or w.warp % sharing < 1):
            self._store.store(w, tile, total, 0, place // fragments, place % fragments)
        return w.finish(name="reduce", dependent=True)

    def _sum_of_share(self, w: ClusterWriter, tile: IRExpr, place: IRExpr, sharing: int) -> Buffer:
        """All the loads come before the first addition, so that L2's latency is paid once."""
        slices, dtype = w.at[self._slices], self._consumers.instruction.accumulator.storage
        turns, entries = -(-slices // sharing), self._terms * FRAGMENT_ENTRIES
        w.clear(loaded := w.registers("loaded", turns * entries, dtype))
        with w.unrolled("turn", turns) as turn, w.unrolled("term", self._terms) as term:
            k_slice = turn * sharing + w.warp % sharing
            with w.when(slices % sharing == 0 or k_slice < slices):
                target = loaded.ptr_to([turn * entries + term * FRAGMENT_ENTRIES])
                w.call(
                    f"load_coherent<{LANE_BYTES}>", target, self._cell(w, tile, place, term, k_slice, dtype)
                )
        w.clear(total := w.registers("total", entries, dtype))
        with w.unrolled("turn", turns) as turn, w.unrolled("entry", entries) as entry:
            w.assign(total, entry, total[entry] + loaded[turn * entries + entry])
        return total

    def _gather(self, w: ClusterWriter, total: Buffer, sums: SharedBuffer, sharing: int) -> None:
        """The first of a fragment's warps adds the others' totals to its own."""

        def cell(warp: IRExpr, term: IRExpr) -> IRExpr:
            return w.shared(sums, (warp * self._terms + term) * FRAGMENT_BYTES, w.lane * LANE_BYTES)

        for term, _, first in each_fragment(w, [total]):
            w.call("store_partials", cell(w.warp, term), total.ptr_to([first]))
        w.call("syncthreads")
        with w.when(w.warp % sharing < 1), w.unrolled("other", sharing - 1) as other:
            for term, _, first in each_fragment(w, [total]):
                w.call("add_partials", total.ptr_to([first]), cell(w.warp + other + 1, term))

    def _cell(
        self, w: ClusterWriter, tile: IRExpr, place: IRExpr, term: Index, k_slice: IRExpr, dtype: str
    ) -> IRExpr:
        """This lane's part of the workspace, for the fragment at a `place` in its block's tile."""
        grid, consumers = self._grid, self._consumers
        extents = grid.tiles, grid.cluster_size, consumers.storing_warps * consumers.fragments, self._slices
        shape = *(w.at[x] for x in extents), self._terms, WARP, FRAGMENT_ENTRIES
        return w.workspace("partial", shape, dtype).ptr_to([tile, w.rank, place, k_slice, term, w.lane, 0])
