"""Part of stage `dense`: which block computes which tile.

    before:  for blockIdx in tiles: fill the pipeline; mainloop; store
    after:   for blockIdx in SMs, for each of its tiles: mainloop; store

A persistent block fills its pipeline once. The last steps of one tile copy the first steps of the next.
"""

from dataclasses import dataclass, field

from tvm import tirx

from ... import ir
from ...aliases import Index, IRExpr, Stmt, Var
from ...glossary import WAVE
from ...hardware import REGISTER_FILE, RESERVED_SHARED
from ...lowering.layout import batch_and_tile, rasterized
from ...plan import Stage
from ...space import Binding, Expr, Term, where
from ..common import raster_group
from .output import BlockTiling


class TileScheduler:
    def __init__(
        self, stage: Stage, tiling: BlockTiling, split: Term, rasterizes: bool, persists: bool
    ) -> None:
        self._stage, self._tiling = stage, tiling
        self.tiles = tiling.counts[0] * tiling.counts[1] * tiling.product.batches
        self.raster: Term = raster_group(stage, tiling.counts[0]) if rasterizes else 1
        self.persistent: Term = 0
        self.blocks = self.tiles * split
        if not persists:
            return
        self.persistent = each = stage.knob(
            "persistent", (0, 1, 2), "blocks for each SM, looping over tiles; 0 for a block a tile"
        )
        resident = each * stage.task.hardware.sms
        stage.require(self.tiles > resident, "a persistent block has more than one tile")
        stage.require((each == 0) | (split == 1), "a persistent block takes all of k")
        if tiling.product.concatenations:
            stage.require(each == 0, "a block reads one piece")
        self.blocks = stage.derive("blocks", where(each > 0, resident, self.blocks))

    def require_residence(self, stages: Expr, shared_bytes: Expr, registers: Expr, threads: Expr) -> None:
        if not isinstance(each := self.persistent, Expr):
            return
        stage = self._stage
        stage.require((each == 0) | (stages > 1), "a persistent block keeps a pipeline turning")
        hardware = stage.task.hardware
        fits = (shared_bytes + RESERVED_SHARED <= hardware.shared_per_sm // 2) & (
            registers * threads <= REGISTER_FILE // 2
        )
        stage.require((each < 2) | fits, "persistent blocks are all resident at once")

    def walk(self, at: Binding) -> "TileWalk":
        return TileWalk(
            at[self.tiles],
            at[self.blocks] if at[self.persistent] else at[self.tiles],
            (at[self._tiling.counts[0]], at[self._tiling.counts[1]]),
            at[self.raster],
        )


@dataclass(frozen=True)
class TileWalk:
    """The order of one point's tiles. Until `deal_out`, a kernel's blockIdx.x is its tile's plain index."""

    tiles: int
    blocks: int
    counts: tuple[int, int]
    raster: int
    wave: Var = field(default_factory=lambda: tirx.Var(WAVE, "int32"))  # the tiles that a block has done
    _block: Var = field(default_factory=lambda: tirx.Var("block", "int32"))

    @property
    def is_persistent(self) -> bool:
        return self.blocks < self.tiles

    def has_tile(self, wave: IRExpr) -> IRExpr:
        return wave * self.blocks + self._block < self.tiles

    def tile_in(self, wave: IRExpr) -> IRExpr:
        """Past a block's last wave, it is some other valid tile."""
        return self._plain_index(tirx.min(wave * self.blocks + self._block, self.tiles - 1))

    def deal_out(self, kernel: Stmt) -> Stmt:
        axis = block_axis(kernel)
        block, tile = axis.var, tirx.Var("tile", "int32")

        def with_tile(body: Stmt) -> Stmt:
            own = self.tile_in(self.wave) if self.is_persistent else self._plain_index(block)
            body = ir.sequence([tirx.Bind(tile, own), ir.substitute(body, (block, tile))])
            if not self.is_persistent:
                return body
            waves = (self.tiles - 1 - self._block) // self.blocks + 1
            loop = tirx.For(self.wave, 0, waves, tirx.ForKind.SERIAL, body, None, {"disable_unroll": 1})
            drain = ir.helper_statement("cp_async_wait<0>")
            return ir.substitute(ir.sequence([loop, drain]), (self._block, block))

        def resized(node: Stmt) -> Stmt:
            if node.attr_key != "thread_extent" or not node.node.same_as(axis):
                return node
            grid = tirx.IterVar((0, self.blocks), block, axis.iter_type, axis.thread_tag)
            return tirx.AttrStmt(grid, node.attr_key, self.blocks, node.body)

        return ir.rewrite(ir.inside_threads(kernel, with_tile), tirx.AttrStmt, resized)

    def _plain_index(self, number: Index) -> Index:
        if self.raster == 1:
            return number
        rows, columns = self.counts
        batch, within = batch_and_tile(number, self.tiles // (rows * columns), rows * columns)
        row, column = rasterized(within, rows, columns, self.raster)
        return (batch * rows + row) * columns + column


def block_axis(kernel: Stmt) -> tirx.IterVar:
    attributes = [x for x in ir.find(kernel, tirx.AttrStmt) if x.attr_key == "thread_extent"]
    (axis,) = (x.node for x in attributes if x.node.thread_tag == "blockIdx.x")
    return axis
