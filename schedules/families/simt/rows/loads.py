"""Stage `A.local`: a thread's share of its row, in registers.

before:  each pass reads the inputs where its formula does
after:   the row is loaded once and kept, or each pass loads it again, `unroll` vectors at a time
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tvm import tirx

from .... import ir
from ....aliases import Buffer, Condition, Index, IRExpr
from ....dag.axes import placed
from ....dag.chain import Chain, Read
from ....hardware import LARGEST_INDEX, LINE, MAX_REGISTERS, REGISTER_FILE
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....space import Expr, ceil_div, minimum, where
from .layout import Pieces, RowLayout, Thread

MOST_HELD = 128  # columns in a thread's registers; compile time grows with them
SPARE_REGISTERS = 24  # for addresses, totals and the element at hand


class RowLoads:
    def __init__(self, stage: Stage, output: Stage, chain: Chain, layout: RowLayout) -> None:
        self.chain, self.layout = chain, layout
        self.rereads = stage.knob("reread", (0, 1), "keep the row in registers (0), or load it in each pass")
        self.unroll = stage.knob("unroll", (1, 2, 4, 8), "vectors in flight together, if the row is not kept")
        self.cache = stage.knob("cache", (0, 1, 2), "through L1 (0), past it (1), or to be evicted first (2)")
        stage.require(
            where(self.rereads, self.unroll < layout.steps, self.unroll == 1) == 1,
            "only a row that is read again has a loop",
        )
        self.count = stage.derive("vectors", where(self.rereads, self.unroll, layout.steps))
        self.turns = stage.derive("turns", ceil_div(layout.steps, self.count))
        stage.require(self.count * layout.vector <= MOST_HELD, "the unrolled code stays small")
        last_column = (self.turns * self.count * layout.sharers + 1) * layout.vector - 2  # live or not
        stage.require(last_column <= LARGEST_INDEX, "columns are counted in 32 bits")

        along = [x for x in chain.reads if x.follows(chain.columns)]
        self.early = [x for x in chain.reads_in([x.term for x in chain.reductions]) if x in along]
        self.late = [x for x in along if x not in self.early]
        self.preloads = output.knob(
            "preload", (0, 1) if self.late else (0,), "load what only the output reads along with the row"
        )
        output.require(self.preloads + self.rereads <= 1, "a preload needs the row in registers")
        self.registers = stage.derive("registers", self._registers())
        budget = minimum(REGISTER_FILE // layout.threads, MAX_REGISTERS)
        stage.require(self.registers <= budget, "the loads fit in registers")

    def _registers(self) -> Expr:
        """A kept column takes at least one, as the compiler keeps it in fp32 between passes."""
        early, late = (sum(ir.itemsize(x.tensor.dtype) for x in reads) for reads in (self.early, self.late))
        column = where(self.rereads, early + late, max(early, 4) + self.preloads * late)
        return self.count * self.layout.vector * column // 4 + SPARE_REGISTERS

    def prefetch_weights(self, w: KernelWriter) -> None:
        """Into L2 and no further, since the kernel before this one may still be writing them."""
        chain, threads = self.chain, w.at[self.layout.threads]
        for name in dict.fromkeys(x.name for x in self.late if not x.follows(chain.rows)):
            buffer = w.tensors[name]
            size, line = math.prod(map(int, buffer.shape)), LINE // ir.itemsize(buffer.dtype)
            with w.when(w.block < 1), w.loop("line", -(-size // (line * threads))) as step:
                offset = tirx.min((step * threads + w.thread) * line, size - 1)
                w.call("prefetch_line", ir.flat_pointer(buffer, offset))


@dataclass
class Tile:
    """Some pieces of a row, and the registers of the reads that have been loaded for them."""

    pieces: Pieces
    registers: dict[Read, Buffer] = field(default_factory=dict)


class RowReader:
    """One thread's view of its row. Making it emits the loads that can start at once."""

    def __init__(self, w: KernelWriter, loads: RowLoads, thread: Thread) -> None:
        self._w, self._loads, self._thread = w, loads, thread
        self._chain, self._layout = loads.chain, loads.layout
        self._kept = [Tile(x) for x in self._layout.edges(w, thread)]
        if not w.at[loads.rereads]:
            self._kept.insert(0, Tile(self._layout.body(w, thread, w.at[loads.count])))
        for tile in self._kept:
            self._load(tile, loads.early)
        self._scalars = {}
        for read in (x for x in self._chain.reads if not x.follows(self._chain.columns)):
            self._scalars[read] = w.registers(f"{read.name}_element", 1, str(read.tensor.dtype))
            self._load_piece(read, self._scalars[read].ptr_to([0]), 0, 1, True, cache=0)
        if w.at[loads.preloads]:
            for tile in self._kept:
                self._load(tile, loads.late)
            w.call("pin_loads")

    def sweep(self, formulas: Sequence[IRExpr]) -> Iterator[Tile]:
        """All of the thread's share, with what the `formulas` read. One of the tiles may be inside a loop."""
        w, reads = self._w, [x for x in self._chain.reads_in(formulas) if x not in self._scalars]
        if w.at[self._loads.rereads]:
            with w.loop("turn", w.at[self._loads.turns]) as turn:
                tile = Tile(self._layout.body(w, self._thread, w.at[self._loads.count], turn))
                yield self._load(tile, reads)
        for tile in self._kept:
            yield self._load(tile, reads)

    def of_row(self, formula: IRExpr) -> IRExpr:
        """The value of a formula that does not follow the columns."""
        scalars = ((read.value, x[0]) for read, x in self._scalars.items())
        return placed(ir.substitute(formula, *scalars), self._layout.place(self._thread))

    def at(self, formula: IRExpr, tile: Tile, piece: Index, part: Index) -> IRExpr:
        """Its value at one column of one piece."""
        elements = ((read.value, x[piece * tile.pieces.width + part]) for read, x in tile.registers.items())
        column = self._chain.columns.split(tile.pieces.start(piece) + part)
        return self.of_row(placed(ir.substitute(formula, *elements), column))

    def _load(self, tile: Tile, reads: Sequence[Read]) -> Tile:
        w, pieces = self._w, tile.pieces
        for read in (x for x in reads if x not in tile.registers):
            registers = w.registers(f"{read.name}_part", pieces.count * pieces.width, str(read.tensor.dtype))
            tile.registers[read], width = registers, self._layout.access_width(read.access, pieces.width)
            # What other rows read too, such as a weight, should stay in every cache.
            cache = (
                w.at[self._loads.cache] if read.follows(self._chain.rows) or read in self._loads.early else 0
            )
            with (
                w.unrolled("piece", pieces.count) as piece,
                w.unrolled("part", pieces.width // width) as part,
            ):
                target = registers.ptr_to([piece * pieces.width + part * width])
                column = pieces.start(piece) + part * width
                self._load_piece(read, target, column, width, pieces.is_live(piece), cache)
        return tile

    def _load_piece(
        self, read: Read, target: IRExpr, column: Index, width: int, is_live: Condition, cache: int
    ) -> None:
        buffer = self._w.tensors[read.name]
        if read.access:
            source = self._layout.address(buffer, read.access, self._thread, column)
        else:  # an index can leave the tensor only where the formula does not use the element
            place, sides = (
                self._layout.place(self._thread, column),
                zip(read.index, buffer.shape, strict=True),
            )
            source = buffer.ptr_to([tirx.max(tirx.min(placed(x, place), n - 1), 0) for x, n in sides])
        self._w.call(f"load_piece<{width * ir.itemsize(buffer.dtype)}, {cache}>", target, source, is_live)
