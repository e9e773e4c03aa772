"""A row's totals: each thread combines its own terms, and then all of the row's threads combine theirs.

That goes by shuffles within a warp (stage `dense.simt.accumulator.shared`), and from there through shared
memory, which for a cluster is that of every block (stage `dense.partial`). The order is fixed, so results
repeat, and every thread ends with the same bits.
"""

from collections.abc import Sequence

from tvm import tirx

from .... import ir
from ....aliases import Buffer, Index, IRExpr
from ....dag.chain import Chain, RowReduction
from ....elementwise.nodes import IDENTITIES
from ....hardware import WARP
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....space import where
from .layout import RowLayout, Thread
from .loads import RowReader

CELL_BYTES, MBARRIER_BYTES = 4, 8
CODES = {name: code for code, name in enumerate(IDENTITIES)}  # as in rows.cuh


class RowTotals:
    def __init__(self, staging: Stage, partial: Stage, chain: Chain, layout: RowLayout) -> None:
        self._chain, self._layout = chain, layout
        # Each reduction has its own cells, so that a pass needs one barrier and not two.
        self._bytes_each = layout.threads // WARP * layout.split * CELL_BYTES
        size = where(layout.sharers > WARP, self._bytes_each * len(chain.reductions), 0)
        self._cells = staging.shared_buffer(staging.derive("bytes", size), CELL_BYTES)
        size = where(layout.split > 1, MBARRIER_BYTES * len(chain.passes), 0)
        self._mbarriers = partial.shared_buffer(size, MBARRIER_BYTES)

    def set_up(self, w: KernelWriter) -> None:
        if w.at[self._layout.split] == 1:
            return
        with w.when(w.warp < 1):
            for number, reductions in enumerate(self._chain.passes):
                w.call("expect_partials", self._mbarrier(w, number), w.at[self._bytes_each] * len(reductions))
        w.call("cluster_arrive")

    def reduce(self, w: KernelWriter, thread: Thread, reader: RowReader) -> IRExpr:
        """Emits every pass, and returns the chain's result with the totals in their places."""
        known: list[tuple[IRExpr, IRExpr]] = []
        for number, reductions in enumerate(self._chain.passes):
            terms = [ir.substitute(x.term, *known) for x in reductions]
            totals = _accumulate(w, reader, [x.combiner for x in reductions], terms)
            self._share(w, thread, number, reductions, totals)
            known += [(x.total, totals[entry]) for entry, x in enumerate(reductions)]
        return ir.substitute(self._chain.result, *known)

    def _share(
        self, w: KernelWriter, thread: Thread, number: int, reductions: Sequence[RowReduction], totals: Buffer
    ) -> None:
        lanes, split = w.at[self._layout.lanes], w.at[self._layout.split]
        entries = [(x, totals.ptr_to([entry])) for entry, x in enumerate(reductions)]
        for x, total in entries if lanes > 1 else ():
            w.call(f"combine_lanes<{CODES[x.combiner]}, {min(lanes, WARP)}>", total)
        if (warps := lanes * split // WARP) <= 1:
            return

        def cell(x: RowReduction, warp: Index) -> IRExpr:
            first = self._chain.reductions.index(x) * w.at[self._bytes_each]
            return w.shared(self._cells, first, (thread.row_in_block * warps + warp) * CELL_BYTES)

        if split == 1:
            with w.when(w.lane < 1):
                for x, total in entries:
                    w.call("store_partial", cell(x, thread.sharer // WARP), total)
            w.call("syncthreads")
        else:
            if number == 0:  # until every block has started, and has set its mbarriers up
                w.call("cluster_wait")
            with w.when(w.lane < split):
                for x, total in entries:
                    w.call(
                        "send_partial",
                        cell(x, thread.sharer // WARP),
                        total,
                        self._mbarrier(w, number),
                        w.lane,
                    )
            w.call("wait_for_partials", self._mbarrier(w, number))
        for x, total in entries:
            w.call(f"combine_partials<{CODES[x.combiner]}, {warps}>", total, cell(x, 0))

    def _mbarrier(self, w: KernelWriter, number: int) -> IRExpr:
        return w.shared(self._mbarriers, number * MBARRIER_BYTES)


def _accumulate(
    w: KernelWriter, reader: RowReader, combiners: Sequence[str], terms: Sequence[IRExpr]
) -> Buffer:
    """A piece has its own subtotal, which shortens the chain of additions and is masked only once."""
    totals = w.registers("accumulator", len(terms), "float32")
    identities = [tirx.const(IDENTITIES[x], "float32") for x in combiners]

    def combine(registers: Buffer, entry: int, value: IRExpr) -> None:
        name = f"combine<{CODES[combiners[entry]]}>"
        w.assign(registers, entry, ir.helper(name, registers[entry], value, returns="float32"))

    for entry, identity in enumerate(identities):
        w.assign(totals, entry, identity)
    for tile in reader.sweep(terms):
        for entry, (term, identity) in enumerate(zip(terms, identities, strict=True)):
            with w.unrolled("piece", tile.pieces.count) as piece:
                w.assign(subtotals := w.registers("subtotal", len(terms), "float32"), entry, identity)
                with w.unrolled("part", tile.pieces.width) as part:
                    combine(subtotals, entry, reader.at(term, tile, piece, part))
                is_live, subtotal = tile.pieces.is_live(piece), subtotals[entry]
                combine(
                    totals, entry, subtotal if is_live is True else tirx.Select(is_live, subtotal, identity)
                )
    return totals
