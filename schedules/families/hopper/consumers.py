"""Stage `dense.wgmma.accumulator`: how a block's tile is shared among its consumer warpgroups.

before:  tile[x, y] += X[x, k] * Y[y, k]
after:   for each warpgroup, for each of its 64-row tiles, for each 32 bytes of k:
           wgmma.m64nN(accumulator, X, Y), where N is all of the tile's y
"""

from ...aliases import Condition, Index, IRExpr
from ...dag import Contraction
from ...instructions import Instruction
from ...lowering.writer import KernelWriter
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_COLUMNS, FRAGMENT_ROWS, Fragments
from ...space import Expr, Term, ceil_div, minimum, pick, where
from .parts import ClusterWriter
from .wgmma import PANEL_ROW, WARPGROUP_WARPS, WGMMA_M

# A consumer thread's registers, with one, two or three consumer warpgroups: as launched, and after
# setmaxnreg has taken all but PRODUCER_REGISTERS from the producer's warpgroup.
LAUNCH_REGISTERS = (255, 168, 128)
CONSUMER_REGISTERS = (255, 232, 152)
PRODUCER_REGISTERS = 40
EPILOGUE_REGISTERS = 28


class Consumers(Fragments):
    def __init__(
        self, stage: Stage, instruction: Instruction, product: Contraction, tile: tuple[Expr, Expr]
    ) -> None:
        self.instruction, self.product = instruction, product
        self.swap = stage.knob("swap", (0, 1), "compute the transpose, so that a small M is not padded to 64")
        if product.quantization:
            stage.require(self.swap == 1, "weights are converted in registers, from which only X can come")
        self.count = stage.knob("consumers", (1, 2, 3), "consumer warpgroups")
        self.ping_pong = stage.knob(
            "ping_pong", (0, 1), "consumers take whole tiles in turn, hiding the epilogue"
        )
        stage.require(self.ping_pong.implies(self.count == 2), "ping-pong takes two consumers")

        groups = stage.derive("groups", where(self.ping_pong, 1, self.count))  # that share one tile
        self.x_rows = x_rows = stage.derive("x_rows", where(self.swap, tile[1], tile[0]))
        self.y_rows = stage.derive("y_rows", where(self.swap, tile[0], tile[1]))
        self.m_tiles = stage.derive(
            "bands", ceil_div(x_rows, WGMMA_M * groups)
        )  # 64-row tiles of a warpgroup
        # A thin tile loads only its own rows. wgmma reads on past them, and those results are dropped.
        thin = (x_rows < WGMMA_M) & (x_rows % FRAGMENT_ROWS == 0) & (self.count == 1)
        whole = self.m_tiles * WGMMA_M * groups == x_rows
        stage.require(thin | whole, "each consumer takes whole 64-row wgmmas")
        self.tile_warps = groups * WARPGROUP_WARPS
        # Those of a tile's warps whose rows lie within it
        self.storing_warps = stage.derive(
            "storing_warps", minimum(self.tile_warps, ceil_div(x_rows, FRAGMENT_ROWS))
        )

        per_panel = PANEL_ROW // instruction.operand.size
        panels = stage.knob("panels", (1, 2, 4, 8), "128-byte steps of k in one pipeline stage")
        self.tile_k = stage.derive("tile_k", panels * per_panel)
        stage.require(self.tile_k < 2 * max(product.depth, per_panel), "a k tile is not mostly padding")

        accumulators = self.m_tiles * self.y_rows // 2 * product.terms  # for a thread
        self.wgmma_n: Expr = self.y_rows
        if not instruction.full_precision:
            # Each step's results are promoted into a second accumulator. Halving N lets both fit.
            self.wgmma_n = stage.derive("n", where(self.y_rows > 128, self.y_rows // 2, self.y_rows))
            if not product.has_block_scales:  # with which they are promoted after each panel
                stage.require(panels <= 2, "fp8 accumulators are promoted to fp32 every 256 terms at least")
            accumulators = accumulators + self.wgmma_n // 2
        stage.require(self.wgmma_n.among([n for _, n in instruction.shapes]), "the instruction has this n")

        self._stage, self._accumulators = stage, accumulators
        self.across = ceil_div(self.y_rows, FRAGMENT_COLUMNS)

    def limit_registers(self, operand_registers: Term) -> None:
        """Once the other stages have said what they keep in registers"""
        stage = self._stage
        self.registers = stage.derive(
            "registers", self._accumulators + operand_registers + 28
        )  # addresses and counters
        stage.require(
            self.registers <= pick(self.count - 1, CONSUMER_REGISTERS), "the accumulators fit in registers"
        )
        # ptxas holds each single instruction to the launch's limit, whatever setmaxnreg will grant.
        at_launch = pick(self.count - 1, LAUNCH_REGISTERS)
        stage.require(self.wgmma_n // 2 + 26 <= at_launch, "one wgmma fits in the launch's registers")
        has_room = self.registers + EPILOGUE_REGISTERS <= at_launch
        self.reallocates_registers = stage.derive("regrow", where(has_room, 0, self.count > 1))
        self.fragments = stage.derive("fragments", self.m_tiles * self.across)

    def stores(self, w: ClusterWriter) -> Condition:
        """Whether this warp holds rows of the tile, as some do not in a thin one."""
        return w.at[self.x_rows] >= WGMMA_M or w.warp < w.at[self.storing_warps]

    def corner(self, w: KernelWriter, warp: IRExpr, fragment: Index) -> tuple[IRExpr, IRExpr]:
        across = w.at[self.across]
        m_tile = warp // WARPGROUP_WARPS * w.at[self.m_tiles] + fragment // across
        return m_tile * WGMMA_M + warp % WARPGROUP_WARPS * FRAGMENT_ROWS, fragment % across * FRAGMENT_COLUMNS
