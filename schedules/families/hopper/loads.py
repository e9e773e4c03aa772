"""Stages `A.shared` and `B.shared`: TMA copies an operand's tiles into the pipeline's slots.

before:  X[x, k], read from global memory
after:   slot[panel][row][128 bytes], swizzled, and filled by one TMA box for each panel
"""

import math
from dataclasses import dataclass, replace

from tvm import tirx

from ... import ir
from ...aliases import Index, IRExpr
from ...dag import Operand
from ...geometry import Load
from ...hardware import LINE
from ...lowering.layout import CHUNK
from ...lowering.pieces import of_piece_at
from ...lowering.writer import KernelWriter
from ...plan import Stage
from ...rules.common import keep_within_pieces
from ...shared_memory import SharedBuffer
from ...space import Binding, Expr, Term, maximum
from .consumers import Consumers
from .parts import ClusterWriter, KStep, OperandAt
from .pipeline import Pipeline
from .scheduler import Grid
from .tensor_maps import following_rows, tma_view_of
from .wgmma import PANEL_ROW, SWIZZLE_ATOM, SWIZZLE_ROWS

LARGEST_BOX = 256


def multicast(stage: Stage, other: Operand, tile: tuple[Expr, Expr]) -> Expr:
    """Blocks that lie side by side along the `other` operand's axis need the same tile of this one."""
    blocks = stage.knob("multicast", (1, 2, 4), "blocks that each load a part of the tile for all")
    stage.require(
        (blocks - 1) * tile[other.axis] < other.position.extent, "the blocks of a cluster have work"
    )
    return blocks


class TmaLoad:
    """An OperandLoad. With multicast, each block loads an equal share of every panel's rows.

    Each piece of a concatenation has its own tensor map, and a tile's origin chooses among them.
    """

    def __init__(
        self, stage: Stage, x: Operand, consumers: Consumers, grid: Grid, pipeline: Pipeline
    ) -> None:
        self._views = [view for piece in x.pieces if (view := tma_view_of(piece))]
        assert len(self._views) == len(x.pieces), "`readable_by_tma` has seen to it"
        self._starts = x.concatenation.starts if x.concatenation else [0]
        self._view = view = self._views[0]  # the others differ only in their extents and strides
        self.operand, self._grid, self._tile_k = x, grid, consumers.tile_k
        self._multicast = blocks = grid.cluster[1 - x.axis]
        self._evict_first = stage.knob(
            "evict_first", (0, 1), "hint to L2 that the tile will not be read again"
        )

        self._rows, columns = x.stored(grid.tile[x.axis], consumers.tile_k)
        rows, row_bytes = self._rows, columns * x.dtype.size
        if x.transposed:
            stage.require(row_bytes % PANEL_ROW == 0, "a transposed tile is whole panels wide")
            stage.require(rows <= LARGEST_BOX * blocks, "a box has at most 256 rows")
        if view.row_period:
            stage.require(maximum(rows // blocks, 1).divides(view.row_period), "a box stays within one tap")
        stage.require(rows % (SWIZZLE_ROWS * blocks) == 0, "each block loads whole 8-row swizzle atoms")
        if x.axis == 0 and (least := stage.task.problem.least_rows):
            stage.require((blocks == 1) | (rows <= least), "a box that may be clipped is not multicast")
        keep_within_pieces(stage, x, grid.tile[x.axis])
        if x.concatenation:
            last = x.concatenation.widths[-1]
            stage.require(
                grid.tile[x.axis] <= last, "an edge tile that is shifted back stays in the last piece"
            )

        elements = stage.derive("elements", rows * columns)
        self.slot_bytes, self.panel_bytes = elements * x.dtype.size, rows * PANEL_ROW
        self._panels = row_bytes // PANEL_ROW
        # X comes first, so that what wgmma reads past a thin tile is Y.
        is_x = consumers.swap == x.axis
        size = stage.derive("bytes", self.slot_bytes * pipeline.stages)
        self.buffer = stage.shared_buffer(size, SWIZZLE_ATOM, priority=is_x)

        self.can_prefetch = view.rank == 2
        self.geometry: Load[Term] = Load(
            elements,
            row_bytes,
            PANEL_ROW,
            CHUNK // x.dtype.size,
            swizzled=1,
            multicast=blocks,
            evict_first=self._evict_first,
            alignment=math.gcd(LINE, view.row_stride * x.dtype.size),
        )

    def tensor_maps(self, w: ClusterWriter, depth: int) -> list[IRExpr]:
        x, (rows, _) = self.operand, self._boxes(w.at, depth)
        maps = [view.tensor_map(rows, PANEL_ROW // x.dtype.size) for view in self._views]
        if x.axis == 0:
            maps = [
                replace(following_rows(w.task, each), clips_box=self._clips_box(w, rows)) for each in maps
            ]
        name = x.name if rows == self._boxes(w.at, w.at[self._tile_k])[0] else f"{x.name}_last_step"
        return [w.tensor_map(f"{name}_piece_{n}" if n else name, each) for n, each in enumerate(maps)]

    def transaction_bytes(self, w: ClusterWriter, depth: int) -> Index:
        rows, panels = self._boxes(w.at, depth)
        present = tirx.min(w.rows, rows) if self._clips_box(w, rows) else rows
        return present * (panels * w.at[self._multicast] * PANEL_ROW)

    def load(self, w: ClusterWriter, step: KStep, slot: IRExpr, mbarrier: IRExpr, alone: bool) -> None:
        at, blocks, (rows, panels) = w.at, w.at[self._multicast], self._boxes(w.at, step.depth)
        name = f"tma_load<{blocks > 1 and not alone:d}, {at[self._evict_first]}, {self._view.rank}>"
        peers = 0 if alone else self._multicast_mask(w)
        with w.unrolled("panel", panels) as panel, w.unrolled("share", blocks if alone else 1) as share:
            row = (share if alone else self._share(w)) * rows
            within = panel * at[self.panel_bytes] + row * PANEL_ROW
            target, box = (
                w.shared(self.buffer, slot * at[self.slot_bytes], within),
                self._box(w, step, panel, row),
            )
            w.call(name, target, self._tensor_map(w, step), mbarrier, peers, *box)

    def prefetch(self, w: ClusterWriter, step: KStep) -> None:
        rows, panels = self._boxes(w.at, step.depth)
        with w.unrolled("panel", panels) as panel:
            w.call(
                "tma_prefetch", self._tensor_map(w, step), *self._box(w, step, panel, self._share(w) * rows)
            )

    def row_address(self, w: KernelWriter, slot: IRExpr, row: IRExpr, byte: IRExpr) -> IRExpr:
        within = byte // PANEL_ROW * w.at[self.panel_bytes] + row * PANEL_ROW + byte % PANEL_ROW
        return w.shared(self.buffer, slot * w.at[self.slot_bytes], within)

    def _tensor_map(self, w: ClusterWriter, step: KStep) -> IRExpr:
        return of_piece_at(step.work.origin[self.operand.axis], self._starts, self.tensor_maps(w, step.depth))

    def _boxes(self, at: Binding, depth: int) -> tuple[int, int]:
        """A box's rows, and the panels. They stop short where they can, as TMA is slow to fill in zeros."""
        x, blocks, panels = self.operand, at[self._multicast], at[self._panels]
        rows = at[self._rows] // blocks
        if not x.transposed:
            return min(rows, x.position.extent) if blocks == 1 else rows, -(
                -depth * x.dtype.size // PANEL_ROW
            )
        return rows if self._view.row_period else -(-depth // (blocks * SWIZZLE_ROWS)) * SWIZZLE_ROWS, panels

    def _clips_box(self, w: ClusterWriter, rows: int) -> bool:
        """As `_boxes` does for a fixed M, where a run-time one may be less than a box."""
        return self.operand.axis == 0 and 0 < w.task.problem.least_rows < rows

    def _share(self, w: ClusterWriter) -> IRExpr:
        """Which part of each panel this block loads."""
        return self._grid.coordinate(w, 1 - self.operand.axis)

    def _multicast_mask(self, w: ClusterWriter) -> Index:
        """The blocks that need this tile differ only in their place along the other operand's axis."""
        if (blocks := w.at[self._multicast]) == 1:
            return 0
        stride = 1 if self.operand.axis else w.at[self._grid.cluster[0]]
        pattern = sum(1 << block * stride for block in range(blocks))
        return tirx.const(pattern) << (w.rank - self._share(w) * stride)

    def _box(self, w: ClusterWriter, step: KStep, panel: IRExpr, row: IRExpr) -> list[IRExpr]:
        """The coordinates of the one that starts at this row of a panel."""
        x, origin = self.operand, step.work.origin[self.operand.axis]
        position = origin - of_piece_at(origin, self._starts, self._starts)
        top, left = x.stored(position, step.in_tile * w.at[self._tile_k])
        return self._view.coordinates(step.work.batch, top + row, left + panel * (PANEL_ROW // x.dtype.size))


@dataclass(frozen=True)
class MatrixDescriptors:
    """The OperandTransform that changes nothing: wgmma reads the slot in place, through a descriptor."""

    load: TmaLoad

    @property
    def transposed(self) -> bool:
        return self.load.operand.transposed

    @property
    def source(self) -> SharedBuffer:
        return self.load.buffer

    def open(self, w: ClusterWriter, first_position: Index) -> OperandAt:
        x, slot_bytes, panel_bytes = (
            self.load.operand,
            w.at[self.load.slot_bytes],
            w.at[self.load.panel_bytes],
        )

        def offset(position: Index, k: Index) -> Index:
            row, column = x.stored(position, k)
            byte = column * x.dtype.size
            return byte // PANEL_ROW * panel_bytes + row * PANEL_ROW + byte % PANEL_ROW

        leading_bytes = panel_bytes if x.transposed else CHUNK  # wgmma ignores it when k is contiguous
        start = w.shared(self.source, offset(first_position, 0))
        first = w.let(
            f"{x.name}_descriptor", ir.helper(f"matrix_descriptor<{leading_bytes}>", start, returns="int32")
        )
        # A descriptor holds its address in its low bits, in units of 16 bytes.
        return lambda slot, position, k: first + slot * (slot_bytes // CHUNK) + offset(position, k) // CHUNK
