"""Stages `dense.partial` and `dense`: each row is divided by its sum, once all splits of its keys are in.

    before:  dense = context / sum
    after:   partial[s] = (context, max, sum) of split s
             the last to arrive:  weight[s] = exp2((max[s] - max) * rate)
                                  dense = sum(weight * context) / sum(weight * sum)

The splits are always added in the same order, so results repeat bit for bit.
"""

from tvm import tirx

from ... import ir
from ...aliases import Buffer, Index, IRExpr
from ...lowering.writer import KernelWriter
from ...plan import Stage
from ...space import Term, minimum, where
from ..common import MAX_PARTIALS
from ..tiled.fragments import FRAGMENT_COLUMNS
from .softmax import MINUS_INFINITY, OnlineSoftmax, RowState, column_number, entry_of, finite, row_number
from .work import Row, offset_in

FLOAT = 4  # bytes
MERGED = 4  # columns that a thread merges at a time
BATCH = 16  # parts whose loads it has in flight
MERGE_BARRIER = 1  # a named barrier


class Output:
    def __init__(self, stage: Stage, softmax: OnlineSoftmax, slices: Term, threads: Term) -> None:
        """A block's warps take `slices` of each step's keys. Its first `threads` hold results."""
        self._softmax, self._work, self._slices, self._threads = softmax, softmax.work, slices, threads
        work, attention = self._work, softmax.work.attention
        self._parts = stage.derive("parts", work.split * slices)  # of each row
        self._rows = minimum(work.queries, attention.queries) * work.group  # of a tile, that can be real
        self._pitch = attention.head + MERGED  # a row's max and sum follow its context
        fits = work.tiles * self._rows <= MAX_PARTIALS // self._pitch // self._parts
        stage.require((self._parts == 1) | fits, "the workspace fits in 256 MiB")
        self._flag = stage.shared_buffer(where(work.split > 1, 16, 0), 16)

    def emit(self, w: KernelWriter, state: RowState, k_slice: Index = 0) -> None:
        for row in range(len(state.rows)):
            w.assign(state.sum, row, ir.helper("quad_sum", state.sum[row], returns="float32"))
        if w.at[self._parts] == 1:
            for row in range(len(state.rows)):
                self._store_row(w, state, row)
            return
        shape = w.at[self._work.tiles], w.at[self._rows], w.at[self._parts], self._pitch
        partials, threads = w.workspace("partial", shape, "float32"), w.at[self._threads]
        for row in range(len(state.rows)):
            self._store_part(w, state, row, partials, state.tile.split * w.at[self._slices] + k_slice)
        w.call(f"named_barrier_sync<{threads}>", MERGE_BARRIER)
        with w.when(self._is_last(w, state)):
            chunks = self._work.attention.head // MERGED
            with w.loop("turn", -(-w.at[self._rows] * chunks // threads)) as turn:
                item = w.let("item", turn * threads + w.thread)
                row_of_item = self._work.row(w, state.tile, item // chunks)
                with w.when(item < w.at[self._rows] * chunks), w.when(row_of_item.real):
                    self._merge(w, state, row_of_item, partials, item // chunks, item % chunks * MERGED)

    def _address(self, w: KernelWriter, state: RowState, row: Row, column: Index) -> IRExpr:
        out = self._work.attention.out
        return ir.flat_pointer(
            w.tensors[out.name], offset_in(w, out, state.tile.batch, row.head, row.query) + column
        )

    def _store_row(self, w: KernelWriter, state: RowState, number: int) -> None:
        row, fragments, bfloat = (
            state.rows[number],
            self._work.attention.head // FRAGMENT_COLUMNS,
            self._softmax.is_bfloat,
        )
        inverse, values = w.let("inverse", _inverse(state.sum[number])), w.registers("values", 4, "float32")

        def normalise(fragment: Index, count: int) -> None:
            for x in range(2 * count):
                w.assign(
                    values,
                    x,
                    state.context[entry_of(number, 2 * fragment + x, self._softmax.columns)] * inverse,
                )

        if fragments > 1:
            with w.unrolled("pair", fragments // 2) as pair:
                normalise(2 * pair, 2)
                target = self._address(w, state, row, pair * (2 * FRAGMENT_COLUMNS))
                w.call(f"store_fragments<{bfloat:d}>", target, values.ptr_to([0]), row.real)
        if fragments % 2:
            normalise(fragments - 1, 1)
            with w.when(row.real):
                target = self._address(w, state, row, column_number(w, 2 * (fragments - 1)))
                w.call(f"store_pair<2, {bfloat:d}>", target, values.ptr_to([0]))

    def _store_part(
        self, w: KernelWriter, state: RowState, number: int, partials: Buffer, part: IRExpr
    ) -> None:
        head, place = (
            self._work.attention.head,
            (state.tile.number, row_number(w, state.first_row, number), part),
        )
        with w.when(state.rows[number].real):
            with w.unrolled("fragment", head // FRAGMENT_COLUMNS) as fragment:
                source = state.context.ptr_to([entry_of(number, 2 * fragment, self._softmax.columns)])
                w.call(
                    f"store_vector<{2 * FLOAT}>",
                    partials.ptr_to([*place, column_number(w, 2 * fragment)]),
                    source,
                    True,
                )
            with w.when(w.lane % 4 < 1):
                w.assign(partials, (*place, head), state.max[number])
                w.assign(partials, (*place, head + 1), state.sum[number])

    def _is_last(self, w: KernelWriter, state: RowState) -> IRExpr | bool:
        if (split := w.at[self._work.split]) == 1:
            return True
        counter = w.workspace("arrivals", (w.at[self._work.tiles],), "int32").ptr_to([state.tile.number])
        with w.when(w.thread < 1):
            w.call(
                "store_word",
                w.shared(self._flag),
                ir.helper(f"count_arrival<{split}>", counter, returns="int32"),
            )
        w.call(f"named_barrier_sync<{w.at[self._threads]}>", MERGE_BARRIER)
        return ir.helper("load_word", w.shared(self._flag), returns="int32") >= split - 1

    def _merge(
        self, w: KernelWriter, state: RowState, row: Row, partials: Buffer, number: IRExpr, column: IRExpr
    ) -> None:
        """Parts are taken a few at a time, so that their loads are in flight together."""
        parts, head, rate = w.at[self._parts], self._work.attention.head, self._softmax.rate
        batch = max(x for x in range(1, BATCH + 1) if parts % x == 0)
        w.clear(totals := w.registers("merged", MERGED + 1, "float32"))  # the row's sum comes last
        w.assign(largest := w.registers("largest", 1, "float32"), 0, MINUS_INFINITY)
        with w.loop("batch", parts // batch) as turn:
            loaded, figures = (
                w.registers("loaded", batch * MERGED, "float32"),
                w.registers("figures", batch * 2, "float32"),
            )
            before = w.let("old_max", largest[0])
            with w.unrolled("part", batch) as part:
                place = state.tile.number, number, turn * batch + part
                w.call(
                    f"load_coherent<{MERGED * FLOAT}>",
                    loaded.ptr_to([part * MERGED]),
                    partials.ptr_to([*place, column]),
                )
                w.call(
                    f"load_coherent<{2 * FLOAT}>", figures.ptr_to([part * 2]), partials.ptr_to([*place, head])
                )
                w.assign(largest, 0, tirx.max(largest[0], figures[part * 2]))
            shift = w.let("new_max", finite(largest[0]))
            with w.unrolled("entry", MERGED + 1) as entry:
                w.assign(totals, entry, totals[entry] * tirx.exp2((before - shift) * rate))
            with w.unrolled("part", batch) as part:
                weight = w.let("weight", tirx.exp2((figures[part * 2] - shift) * rate))
                for x, value in enumerate(
                    [*(loaded[part * MERGED + n] for n in range(MERGED)), figures[part * 2 + 1]]
                ):
                    w.assign(totals, x, totals[x] + weight * value)
        inverse = w.let("inverse", _inverse(totals[MERGED]))
        for x in range(MERGED):
            w.assign(totals, x, totals[x] * inverse)
        for x in range(0, MERGED, 2):
            target = self._address(w, state, row, column + x)
            w.call(f"store_pair<2, {self._softmax.is_bfloat:d}>", target, totals.ptr_to([x]))


def _inverse(total: IRExpr) -> IRExpr:
    """A row whose keys are all masked gives zeros, as in PyTorch. A NaN stays one."""
    return tirx.Select(tirx.EQ(total, tirx.const(0, "float32")), 0.0, 1.0 / total)
