"""Part of stage `dense.wgmma.accumulator.shared`: the epilogue's inputs are loaded before the mainloop.

    before:  mainloop;  for each entry: epilogue(accumulator, bias[j], residual[i, j])
    after:   registers = bias[j], residual[i, j];  mainloop;  for each entry: epilogue(accumulator, registers)

A warp would otherwise wait for device memory after its last wgmma, with nothing to hide the wait behind.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import tvm
from tvm import tirx

from ...aliases import Buffer, IRExpr
from ...dag import Contraction
from ...dag.access import Access, accesses_in
from ...dag.stages import loads
from ...dtypes import accumulator_type
from ...ir import find, is_call
from ...plan import Stage
from ...rules.tiled.fragments import FRAGMENT_COLUMNS, FRAGMENT_ENTRIES, Preloaded
from ...space import Binding, Term, pick, where
from .consumers import CONSUMER_REGISTERS, EPILOGUE_REGISTERS, LAUNCH_REGISTERS, Consumers
from .parts import ClusterWriter

WORD = 4  # bytes in a register


class Position(Protocol):
    def __call__(self, fragment: IRExpr, entry: IRExpr, width: int) -> tuple[IRExpr, IRExpr]:
        """Of an entry in the output, moved inside it far enough to read `width` elements along j."""


@dataclass(frozen=True)
class _Input:
    """A tensor that the epilogue reads at one index."""

    access: Access
    along: tuple[bool, bool]  # whether it varies along i, and along j
    has_pairs: bool  # whether a lane's two neighbouring entries along j are one aligned load

    def width(self, swap: Term) -> Term:
        return where(swap, 1, 2) if self.has_pairs else 1

    def counts(self, consumers: Consumers) -> tuple[Term, Term]:
        """A lane's distinct loads along X and along Y. It has two rows of a fragment, and two columns."""
        i, j = map(int, self.along)
        along_x, along_y = where(consumers.swap, j, i), where(consumers.swap, i, j)
        columns = consumers.y_rows // FRAGMENT_COLUMNS * 2 // self.width(consumers.swap)
        return where(along_x, 2 * consumers.m_tiles, 1), where(along_y, columns, 1)

    def words(self, swap: Term) -> Term:
        """For one load."""
        return (self.width(swap) * self.access.itemsize + WORD - 1) // WORD


class Preload:
    """Vectors such as a bias are preloaded first, and whole tiles if there are still registers for them."""

    def __init__(
        self, stage: Stage, product: Contraction, consumers: Consumers, deals_fragments: Term
    ) -> None:
        self._product, self._consumers = product, consumers
        self._inputs: list[tuple[_Input, Term]] = []  # and whether each is preloaded
        limit = where(
            consumers.reallocates_registers,
            pick(consumers.count - 1, CONSUMER_REGISTERS),
            pick(consumers.count - 1, LAUNCH_REGISTERS),
        )
        used: Term = consumers.registers + EPILOGUE_REGISTERS
        for x in sorted(_inputs_of(product), key=lambda x: all(x.along)):
            rows, columns = x.counts(consumers)
            used = used + rows * columns * x.words(consumers.swap)
            # Where split-K deals fragments out, which of them a warp stores is not known at compile time.
            fits = stage.derive(f"preloads_{x.access.name}", where(deals_fragments, 0, used <= limit))
            self._inputs.append((x, fits))
        self.whole_tiles: Term = sum(fits for x, fits in self._inputs if all(x.along))

    def emit(
        self, w: ClusterWriter, tensors: Mapping[str, Buffer], batch: IRExpr, position: Position
    ) -> Preloaded:
        chosen = [x for x, fits in self._inputs if w.at[fits]]
        registers = [(x, self._load(w, x, tensors[x.access.name], batch, position)) for x in chosen]
        return lambda entry: {x.access.name: self._unpack(w, x, words, entry) for x, words in registers}

    def _load(self, w: ClusterWriter, x: _Input, source: Buffer, batch: IRExpr, position: Position) -> Buffer:
        (rows, columns), width, words = self._sizes(w.at, x)
        across = w.at[self._consumers.y_rows] // FRAGMENT_COLUMNS
        registers = w.registers(f"{x.access.name}_words", rows * columns * words, "int32")
        with (
            w.when(self._consumers.stores(w)),
            w.unrolled("row", rows) as row,
            w.unrolled("column", columns) as column,
        ):
            fragment = row // 2 * across + column * width // 2
            i, j = position(fragment, row % 2 * 2 + column * width % 2, width)
            reads = loads(self._product.epilogue(_any_totals(self._product), batch, i, j))
            index = next(index for tensor, index in reads if tensor.op.name == x.access.name)
            target = registers.ptr_to([(row * columns + column) * words])
            w.call(f"preload<{width * x.access.itemsize}>", target, source.ptr_to(index))
        return registers

    def _unpack(self, w: ClusterWriter, x: _Input, registers: Buffer, entry: IRExpr) -> IRExpr:
        (rows, columns), width, words = self._sizes(w.at, x)
        across, fragment = w.at[self._consumers.y_rows] // FRAGMENT_COLUMNS, entry // FRAGMENT_ENTRIES
        row = (fragment // across * 2 + entry // 2 % 2) % rows
        column = (fragment % across * 2 + entry % 2) // width % columns
        elements = w.registers(f"{x.access.name}_elements", width, str(x.access.tensor.dtype))
        source = registers.ptr_to([(row * columns + column) * words])
        w.call(f"unpack<{width * x.access.itemsize}>", elements.ptr_to([0]), source)
        return elements[entry % width]

    def _sizes(self, at: Binding, x: _Input) -> tuple[tuple[int, int], int, int]:
        rows, columns = x.counts(self._consumers)
        return (at[rows], at[columns]), at[x.width(self._consumers.swap)], at[x.words(self._consumers.swap)]


def _inputs_of(product: Contraction) -> list[_Input]:
    """An epilogue with a guard has none, as a read may be safe only under it."""
    reduction, (batch, i, j) = product.reduction, product.folds
    value = reduction.epilogue(_any_totals(product), {x: x.var for x in reduction.spatial})
    accesses, found = accesses_in(value, reduction.spatial), []
    if any(is_call(x, "prim.if_then_else") for x in find(value, tvm.ir.Call)):
        return []
    for access in accesses:
        if len({str(index) for tensor, index in loads(value) if tensor.op.name == access.name}) == 1:
            along = bool(access.offset.along(i.axes).steps), bool(access.offset.along(j.axes).steps)
            is_even = j.run == j.pitch and j.run % 2 == 0 and access.contiguous(j, (batch, i)) % 2 == 0
            found.append(_Input(access, along, along[1] and is_even))
    return found


def _any_totals(product: Contraction) -> list[IRExpr]:
    return [tirx.Var("total", accumulator_type(product.a.dtype).storage)] * product.terms
