"""Stage `dense.wgmma.accumulator.shared`: the fused epilogue, and the way from registers to the output.

    before:  dense[i, j] = epilogue(accumulator[i, j])
    after:   each lane stores its own entries;
    or:      each warp stages a 16-row subtile in shared memory, and TMA or its own lanes store that

Each warp has its own staging slots, so warps never wait for each other. With swapped operands, though, a warp
holds only 16 columns. A warpgroup then transposes its subtiles into one, whose rows are whole lines.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

from ...aliases import Buffer, Index, IRExpr
from ...dag import Contraction
from ...dtypes import BFLOAT16, accumulator_type
from ...geometry import Store
from ...hardware import LINE, WARP
from ...ir import flat_pointer
from ...lowering.layout import CHUNK, fragment_position, swizzled
from ...plan import Stage
from ...rules.tiled.fragments import (
    FRAGMENT_COLUMNS,
    FRAGMENT_ENTRIES,
    FRAGMENT_ROWS,
    FragmentStore,
    Preloaded,
)
from ...space import Expr, Term, where
from .consumers import Consumers
from .parts import BeginTile, ClusterWriter, TileScheduler, WorkTile
from .preload import Preload
from .scheduler import Grid
from .tensor_maps import Tiled, following_rows
from .wgmma import SWIZZLE_ATOM, WARPGROUP_WARPS, WGMMA_M
from .whole_rows import WholeRows

FIRST_BARRIER = 3  # of those that are named. A folded norm has the two before it.


class StoreEpilogue:
    """The Epilogue of a whole tile: its accumulator holds all of k."""

    def __init__(
        self,
        stage: Stage,
        product: Contraction,
        consumers: Consumers,
        grid: Grid,
        scheduler: TileScheduler,
        grid_split: Expr,
    ) -> None:
        self._product, self._consumers = product, consumers
        self._dtype = dtype = stage.task.problem.out_dtype
        self.direct = FragmentStore(consumers, dtype, scheduler.overhangs)
        self._vector = math.gcd(
            product.contiguous, CHUNK // dtype.size
        )  # elements in the widest store along j
        view = Tiled.of(product.reduction.output, dtype, *product.folds)
        # TMA stops at the end of a tensor, but not at the end of an expert's rows.
        is_usable = self._vector * dtype.size == CHUNK and not product.has_experts
        self._tma = view if view and not view.row_period and is_usable else None

        self._slots = stage.knob(
            "slots",
            (0, 1, 2, 4) if self._tma else (0, 1),
            "staging buffers for a warp; 0 stores from registers",
        )
        staged, width = self._slots > 0, consumers.y_rows * dtype.size
        stage.require(staged.implies(grid_split == 0), "a warp stages rows that it holds whole")
        can_transpose = bool(self._tma) and dtype.size == 2 and not product.quantization
        is_stageable = (
            consumers.swap.implies(consumers.x_rows >= WGMMA_M) if can_transpose else consumers.swap == 0
        )
        stage.require(
            staged.implies(is_stageable), "only a whole warpgroup transposes, and only 16-bit results for TMA"
        )
        self._whole_rows = WholeRows(stage, consumers, self.direct, self._vector)
        whole_rows = self._whole_rows.is_used
        stage.require(whole_rows.implies(self._slots == 1), "whole rows take one slot")
        stage.require(
            staged.implies(whole_rows | (width % 32 == 0)), "a subtile is a multiple of 32 bytes wide"
        )
        self._row_bytes = stage.derive(
            "row_bytes", where(width % 128 == 0, 128, where(width % 64 == 0, 64, 32))
        )
        subtiles = consumers.count * WARPGROUP_WARPS * (self._slots - whole_rows)
        size = stage.derive("bytes", subtiles * FRAGMENT_ROWS * self._row_bytes)
        self._staging = stage.shared_buffer(size, SWIZZLE_ATOM, priority=-1)
        self.is_staged = staged
        self.team = where(consumers.swap, WARPGROUP_WARPS, 1)  # the warps that share a slot
        self._preload = Preload(stage, product, consumers, grid_split | (grid.split > 1) & (self._slots == 0))

        self.geometry: Store[Term] = Store(
            vector=where(staged, self._vector, self.direct.vector),
            row_bytes=where(
                staged,
                where(whole_rows, width, where(consumers.swap, LINE, self._row_bytes)),
                FRAGMENT_COLUMNS * dtype.size,
            ),
            alignment=math.gcd(product.contiguous * dtype.size, LINE),
            preloaded=self._preload.whole_tiles,
        )

    def tensor_maps(self, w: ClusterWriter) -> list[IRExpr]:
        if not (self._tma and w.at[self._slots]) or w.at[self._whole_rows.is_used]:
            return []
        box = FRAGMENT_ROWS, w.at[self._row_bytes] // self._dtype.size
        if w.at[self._consumers.swap]:
            box = box[1], WGMMA_M
        return [w.tensor_map(self._product.name, following_rows(w.task, self._tma.tensor_map(*box)))]

    def init_mbarriers(self, w: ClusterWriter) -> None:
        """It has none."""

    @contextlib.contextmanager
    def open(self, w: ClusterWriter) -> Iterator[BeginTile]:
        if not w.at[self._slots]:
            warp = w.warp % w.at[self._consumers.tile_warps]
            yield lambda work: functools.partial(
                self.direct.store_all, w, work, warp, preloaded=self._preloaded(w, work)
            )
            return
        if w.at[self._whole_rows.is_used]:
            yield lambda work: functools.partial(self._whole_rows.store, w, work, self._preloaded(w, work))
            return
        w.clear(staged := w.registers("staged", 1, "int32"))  # how many subtiles this warp has staged
        yield lambda work: functools.partial(self._store_staged, w, work, self._preloaded(w, work), staged)
        if self._tma:
            w.call("tma_store_wait<0>")

    def _preloaded(self, w: ClusterWriter, work: WorkTile) -> Preloaded:
        warp = w.warp % w.at[self._consumers.tile_warps]

        def position(fragment: IRExpr, entry: IRExpr, width: int) -> tuple[IRExpr, IRExpr]:
            return self.direct.clamped(
                w, work, self._consumers.position(w, work, warp, fragment, entry), width
            )

        return self._preload.emit(w, self.direct.inputs(w, work), work.batch, position)

    def _store_staged(
        self, w: ClusterWriter, work: WorkTile, preloaded: Preloaded, staged: Buffer, accumulator: Buffer
    ) -> None:
        at, inputs = w.at, self.direct.inputs(w, work)
        warp, slots = w.warp % at[self._consumers.tile_warps], at[self._slots]
        fragments = at[self._row_bytes] // (FRAGMENT_COLUMNS * self._dtype.size)  # in a subtile
        team = at[self.team]
        is_leader = w.thread % (team * WARP) < 1 if team > 1 else w.lane < 1
        with w.unrolled("subtile", at[self._consumers.fragments] // fragments) as subtile:
            first = subtile * fragments
            values = w.registers(
                "values", fragments * FRAGMENT_ENTRIES, accumulator_type(self._dtype).storage
            )
            with w.unrolled("entry", fragments * FRAGMENT_ENTRIES) as entry:
                i, j = self.direct.clamped(w, work, self._consumers.position(w, work, warp, first, entry))
                number = first * FRAGMENT_ENTRIES + entry
                w.assign(values, entry, self.direct.value(work, accumulator, number, i, j, inputs, preloaded))

            slot = w.let("staging_slot", w.warp // team * slots + staged[0] % slots)
            w.assign(staged, 0, staged[0] + 1)
            if self._tma:
                with w.when(is_leader):
                    w.call(f"tma_store_wait<{slots - 1}>")
            self._sync_team(w)
            self._stage_subtile(w, slot, values, fragments)
            corner = self._consumers.as_xy(at, self._consumers.corner(w, warp, first))
            top, left = (start + x for start, x in zip(work.origin, corner, strict=True))
            if self._tma:
                w.call("fence_proxy_async")
                self._sync_team(w)
                with w.when(is_leader):
                    source = w.shared(self._staging, slot * (team * FRAGMENT_ROWS * at[self._row_bytes]))
                    place = self._tma.coordinates(work.batch, top, left)
                    w.call("tma_store", source, *self.tensor_maps(w), *place)
            else:
                self._sync_team(w)
                self._store_by_lanes(w, work, slot, top, left)

    def _sync_team(self, w: ClusterWriter) -> None:
        if w.at[self._consumers.swap]:
            w.call(f"named_barrier_sync<{WARPGROUP_WARPS * WARP}>", FIRST_BARRIER + w.warp // WARPGROUP_WARPS)
        else:
            w.call("syncwarp")

    def _stage_subtile(self, w: ClusterWriter, slot: IRExpr, values: Buffer, fragments: int) -> None:
        if w.at[self._consumers.swap]:
            with w.unrolled("square", fragments // 2) as square:
                row = square * 16 + w.lane // 16 * 8 + w.lane % 8
                chunk = swizzled(row, w.warp % WARPGROUP_WARPS * 2 + w.lane // 8 % 2, LINE)
                start = slot * (WARPGROUP_WARPS * FRAGMENT_ROWS * w.at[self._row_bytes])
                target = w.shared(self._staging, start, row * LINE + chunk * CHUNK)
                w.call(f"stmatrix_trans<{self._dtype == BFLOAT16:d}>", target, values.ptr_to([square * 8]))
            return
        if self._dtype.size == 2:
            with w.unrolled("square", fragments // 2) as square:
                row = self._staged(w, slot, w.lane % 16, (square * 16 + w.lane // 16 * 8) * 2)
                w.call(f"stmatrix<{self._dtype == BFLOAT16:d}>", row, values.ptr_to([square * 8]))
            return
        with w.unrolled("pair", fragments * 2) as pair:
            row, column = fragment_position(w.lane, pair * 2)
            w.call(
                self.direct.store_pair,
                self._staged(w, slot, row, column * self._dtype.size),
                values.ptr_to([pair * 2]),
            )

    def _store_by_lanes(
        self, w: ClusterWriter, work: WorkTile, slot: IRExpr, top: IRExpr, left: IRExpr
    ) -> None:
        product, size, row_bytes = self._product, self._dtype.size, w.at[self._row_bytes]
        vector = self._vector * size
        lanes = min(row_bytes // vector, WARP)  # along a row
        with w.unrolled("stretch", row_bytes // (lanes * vector)) as stretch:
            byte = (stretch * lanes + w.lane % lanes) * vector
            j = w.let("j", left + byte // size)
            with w.unrolled("sweep", FRAGMENT_ROWS * lanes // WARP) as sweep:
                row = sweep * (WARP // lanes) + w.lane // lanes
                target = flat_pointer(w.tensors[product.name], product.offset(work.batch, top + row, j))
                inside = self.direct.is_inside(w, work, top + row, j)
                w.call(f"store_staged<{vector}>", target, self._staged(w, slot, row, byte), inside)

    def _staged(self, w: ClusterWriter, slot: IRExpr, row: Index, byte: Index) -> IRExpr:
        """The address of a byte of a staged subtile."""
        row_bytes = w.at[self._row_bytes]
        within = row * row_bytes + swizzled(row, byte // CHUNK, row_bytes) * CHUNK + byte % CHUNK
        return w.shared(self._staging, slot * (FRAGMENT_ROWS * row_bytes), within)
