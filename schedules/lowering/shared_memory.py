"""Lay a scheduled kernel's shared buffers out in one allocation: rings, swizzles and overlays."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from . import ir
from .layout import CHUNK, swizzled


@dataclass(frozen=True)
class SharedLayout:
    """How one tile is stored. Its row pitch comes from the schedule's `storage_align`."""

    slots: int = 1  # copies, used in turn by the iterations of the main loop
    swizzle: bool = False
    overlays: bool = False  # whether it reuses the memory of the others, once they are dead
    live_rows: tuple[int, int] | None = None  # (a, b): only the first a of every b rows are used

    def row(self, row: Any) -> Any:
        if self.live_rows is None:
            return row
        used, period = self.live_rows
        return row // period * used + row % period


@dataclass(frozen=True)
class _Placed:
    """A tile that has been given its part of the allocation."""

    tile: ir.Buffer
    layout: SharedLayout
    start: int  # bytes

    @property
    def itemsize(self) -> int:
        return int(tvm.DataType(str(self.tile.dtype)).itemsize)

    @property
    def pitch(self) -> int:
        return int(self.tile.strides[-2])

    @property
    def slot_size(self) -> int:
        return int(self.layout.row(int(self.tile.shape[-2]) - 1) + 1) * self.pitch

    @property
    def end(self) -> int:
        return self.start + self.layout.slots * self.slot_size * self.itemsize

    def offset(self, indices: Any, iteration: ir.IRExpr) -> ir.IRExpr:
        row, column = self.layout.row(indices[-2]), indices[-1]
        if self.layout.swizzle:
            chunk = CHUNK // self.itemsize
            column = swizzled(row, column // chunk, self.pitch * self.itemsize) * chunk + column % chunk
        slot = iteration % self.layout.slots
        return self.start // self.itemsize + slot * self.slot_size + row * self.pitch + column


def place_shared(body: ir.Stmt, layouts: dict[str, SharedLayout], iteration: ir.IRExpr) -> ir.Stmt:
    """Replace the buffers named in `layouts` with flat views of one allocation."""
    placed: dict[str, _Placed] = {}
    end = 0
    for tile in (allocation.buffer for allocation in ir.find(body, tirx.AllocBuffer)):
        if layout := layouts.get(tile.name):
            placed[tile.name] = _Placed(tile, layout, 0 if layout.overlays else end)
            end = end if layout.overlays else placed[tile.name].end
    size = max(tile.end for tile in placed.values())
    pool = tirx.decl_buffer((size,), "uint8", "shared", scope=ir.SHARED, data_alignment=128, layout=None)
    views = {
        name: tirx.decl_buffer(
            (size // x.itemsize,), x.tile.dtype, name, pool.data, scope=ir.SHARED, layout=None
        )
        for name, x in placed.items()
    }

    def load(node: Any) -> Any:
        if (name := node.source.name) not in placed:
            return node
        return views[name][placed[name].offset(node.indices, iteration)]

    def store(node: Any) -> Any:
        if (name := node.buffer.name) not in placed:
            return node
        return tirx.BufferStore(views[name], node.value, [placed[name].offset(node.indices, iteration)])

    def drop_allocations(node: Any) -> Any:
        gone = [isinstance(x, tirx.AllocBuffer) and x.buffer.name in placed for x in node.seq]
        return ir.sequence(x for x, drop in zip(node.seq, gone, strict=True) if not drop)

    body = ir.rewrite(body, tvm.ir.TensorLoad, load)
    body = ir.rewrite(body, tirx.BufferStore, store)
    body = ir.rewrite(body, tirx.SeqStmt, drop_allocations)
    declarations = [tirx.DeclBuffer(view, data=pool.data) for view in views.values()]
    return ir.sequence([tirx.AllocBuffer(pool), *declarations, body])
