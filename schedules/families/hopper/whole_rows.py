"""Part of stage `dense.wgmma.accumulator.shared`: a warp stages eight whole rows, and its lanes store them.

TMA stores a subtile of at most 128 bytes a row. That makes many short writes where a tile's width is no
multiple of that, and many half sectors where the output's rows are not aligned.
"""

from tvm import tirx

from ...aliases import Buffer, Index, IRExpr
from ...dtypes import accumulator_type
from ...hardware import WARP
from ...ir import flat_pointer
from ...lowering.layout import CHUNK
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_COLUMNS, FRAGMENT_ENTRIES, FragmentStore, Preloaded
from .consumers import Consumers
from .parts import ClusterWriter, WorkTile
from .wgmma import WARPGROUP_WARPS

ROWS = 8  # half a fragment's, of which each lane holds a pair
MOST_UNROLLED = 16  # sweeps


class WholeRows:
    def __init__(self, stage: Stage, consumers: Consumers, direct: FragmentStore, vector: int) -> None:
        """`vector` is the elements in the widest store along j."""
        self._consumers, self._direct, self._vector = consumers, direct, vector
        self.is_used = stage.knob(
            "whole_rows", (0, 1), "lanes store a tile's whole rows, not TMA its subtiles"
        )
        stage.require(self.is_used.implies(consumers.swap == 0), "a warp holds whole rows")
        self.row_bytes = consumers.y_rows * direct.dtype.size
        # With an odd number of chunks from row to row, eight rows share no bank.
        self._pitch = self.row_bytes // (2 * CHUNK) * (2 * CHUNK) + CHUNK
        self.bytes = consumers.count * WARPGROUP_WARPS * ROWS * self._pitch
        self._staging = stage.shared_buffer(self.is_used * self.bytes, CHUNK, priority=1)

    def store(self, w: ClusterWriter, work: WorkTile, preloaded: Preloaded, accumulator: Buffer) -> None:
        consumers, direct, inputs = self._consumers, self._direct, self._direct.inputs(w, work)
        warp, across = w.warp % w.at[consumers.tile_warps], w.at[consumers.across]
        with w.unrolled("m_tile", w.at[consumers.m_tiles]) as m_tile, w.unrolled("rows_half", 2) as half:
            w.call("syncwarp")
            with w.unrolled("column", across) as column:
                fragment = m_tile * across + column
                pair = w.registers("pair", 2, accumulator_type(direct.dtype).storage)
                with w.unrolled("entry", 2) as entry:
                    i, j = direct.clamped(
                        w, work, consumers.position(w, work, warp, fragment, half * 2 + entry)
                    )
                    number = fragment * FRAGMENT_ENTRIES + half * 2 + entry
                    w.assign(pair, entry, direct.value(work, accumulator, number, i, j, inputs, preloaded))
                target = self._staged(w, w.lane // 4, column * FRAGMENT_COLUMNS + w.lane % 4 * 2)
                w.call(direct.store_pair, target, pair.ptr_to([0]))
            w.call("syncwarp")
            top, _ = consumers.corner(w, warp, m_tile * across)
            self._store_rows(w, work, w.let("top", work.origin[0] + top + half * ROWS))

    def _store_rows(self, w: ClusterWriter, work: WorkTile, top: IRExpr) -> None:
        product, direct = self._consumers.product, self._direct
        in_row = w.at[self._consumers.y_rows] // self._vector
        sweeps = -(-ROWS * in_row // WARP)
        with w.loop("sweep", sweeps, unrolled=sweeps <= MOST_UNROLLED) as sweep:
            # Lanes with nothing left to store repeat the last vector.
            number = w.let("vector", tirx.min(sweep * WARP + w.lane, ROWS * in_row - 1))
            row, column = w.let("row", number // in_row), w.let("column", number % in_row * self._vector)
            i, j = top + row, work.origin[1] + column
            target = flat_pointer(w.tensors[product.name], product.offset(work.batch, i, j))
            name = f"store_staged<{self._vector * direct.dtype.size}>"
            w.call(name, target, self._staged(w, row, column), direct.is_inside(w, work, i, j))

    def _staged(self, w: ClusterWriter, row: IRExpr, column: Index) -> IRExpr:
        start = (w.warp * ROWS + row) * w.at[self._pitch]
        return w.shared(self._staging, start, column * self._direct.dtype.size)
