"""Stage `dense.mma.accumulator`: how a block's tile is shared among its warps, and how k is stepped through.

before:  tile[x, y] += X[x, k] * Y[y, k]
after:   for each warp, for each 32 bytes of k, for each of its 16 x 8 fragments:  mma.sync
"""

from ....aliases import Index, IRExpr
from ....dag import Contraction
from ....hardware import WARP
from ....instructions import Instruction
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....rules.tiled.fragments import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Fragments
from ....space import Expr, ceil_div, where

MOST_WARPS = 16
STEP_BYTES = (64, 128, 256, 512, 1024, 2048)


class Warps(Fragments):
    def __init__(self, stage: Stage, product: Contraction, tile: tuple[Expr, Expr]) -> None:
        self.product = product
        self.swap = stage.knob("swap", (0, 1), "compute the transpose, so that a small M is padded only to 8")
        if product.quantization:
            stage.require(self.swap == 1, "weights are packed as fragments of X")
        self._down = stage.knob("warps_x", (1, 2, 4, 8), "warps along the instruction's first operand")
        right = stage.knob("warps_y", (1, 2, 4), "warps along its second")
        self.along_k = stage.knob("warps_k", (1, 2, 4, 8), "warps that share each slot's k, to fill an SM")
        self.per_slice = self._down * right  # the warps that together cover the tile
        stage.require(self.per_slice * self.along_k <= MOST_WARPS, "a block has at most 16 warps")
        self.threads = stage.derive("threads", self.per_slice * self.along_k * WARP)

        self.x_rows = stage.derive("x_rows", where(self.swap, tile[1], tile[0]))
        self.y_rows = stage.derive("y_rows", where(self.swap, tile[0], tile[1]))
        self.m_tiles = stage.derive("m_tiles", ceil_div(self.x_rows, FRAGMENT_ROWS * self._down))
        self.across = stage.derive("n_tiles", ceil_div(self.y_rows, FRAGMENT_COLUMNS * right))
        whole_x, whole_y = (
            self.x_rows % (FRAGMENT_ROWS * self._down) == 0,
            self.y_rows % (FRAGMENT_COLUMNS * right) == 0,
        )
        stage.require(whole_x & whole_y, "each warp takes whole fragments")
        stage.require((self.across == 1) | (self.across % 2 == 0), "ldmatrix takes Y's fragments in pairs")
        self.fragments = stage.derive("fragments", self.m_tiles * self.across)

    def corner(self, w: KernelWriter, warp: IRExpr, fragment: Index) -> tuple[IRExpr, IRExpr]:
        down, across, warp = w.at[self._down], w.at[self.across], warp % w.at[self.per_slice]
        m_tile, n_tile = (
            warp % down * w.at[self.m_tiles] + fragment // across,
            warp // down * across + fragment % across,
        )
        return m_tile * FRAGMENT_ROWS, n_tile * FRAGMENT_COLUMNS


class Pipeline:
    def __init__(self, stage: Stage, instruction: Instruction, product: Contraction) -> None:
        self.instruction = instruction
        depths = [x // instruction.operand.size for x in STEP_BYTES]
        self.tile_k = stage.knob("tile_k", depths, "the k of one pipeline stage")
        stage.require(self.tile_k < 2 * max(product.depth, depths[1]), "a k tile is not mostly padding")
        self.stages = stage.knob("stages", (2, 3, 4, 5, 6, 8), "operand tiles in flight")
