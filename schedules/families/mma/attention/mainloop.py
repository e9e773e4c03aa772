"""Stage `dense.mma.accumulator`: a warp's loop over the keys.

before:  dense = softmax(Q K) V
after:   for each step:  wait for its slot;  cp.async a later step;  S = Q K;  P = softmax(S);  context += P V
"""

from collections.abc import Callable

from ....aliases import Buffer, Condition, Index, IRExpr
from ....hardware import MAX_REGISTERS
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....rules.attention.softmax import OnlineSoftmax, RowState
from ....rules.attention.work import QueryTile
from ....rules.tiled.fragments import FRAGMENT_COLUMNS, FRAGMENT_ENTRIES
from ....space import Expr, where
from ..multistage.mainloop import pipelined_steps
from .loads import RowCopy

SQUARE = 16  # rows and columns that one ldmatrix takes, which is also the instruction's k
SQUARE_REGISTERS = 4
OTHER_REGISTERS = 48  # fragments of K and V, the rows' figures, and addresses

# (m_tile, square along k) -> the address of that fragment's registers
FirstOperand = Callable[[IRExpr, IRExpr], IRExpr]


class Mainloop:
    def __init__(
        self,
        stage: Stage,
        q_shared: Stage,
        softmax: OnlineSoftmax,
        stages: Expr,
        copies: tuple[RowCopy, RowCopy, RowCopy],
    ) -> None:
        self._softmax, self._stages, (self._q, self._k, self._v) = softmax, stages, copies
        self._keeps_q = q_shared.knob("in_registers", (1, 0), "load Q's fragments once, not in every step")
        q = where(self._keeps_q, softmax.context_entries // 2, 0)
        self.registers = stage.derive(
            "registers", softmax.context_entries + softmax.score_entries + q + OTHER_REGISTERS
        )
        stage.require(self.registers <= MAX_REGISTERS, "the accumulators fit in registers")

    def emit(self, w: KernelWriter, tile: QueryTile, first_row: IRExpr, first_key: IRExpr) -> RowState:
        """This warp's rows start at `first_row` of the tile, and its keys at `first_key` of each step."""
        softmax, work = self._softmax, self._softmax.work
        m_tiles, squares, width = w.at[softmax.m_tiles], softmax.columns // SQUARE, w.at[work.tile_j]

        def query_of(number: IRExpr) -> tuple[list[IRExpr], Condition]:
            row = work.row(w, tile, number)
            return [tile.batch, row.head, row.query], row.real

        def start_copies(step: Index, slot: Index) -> None:
            def key_of(row: IRExpr) -> tuple[list[IRExpr], Condition]:
                key = tile.first_key + step * width + row
                return [tile.batch, tile.kv_head, key], key < tile.key_end

            self._k.start(w, slot, key_of)
            self._v.start(w, slot, key_of)

        self._q.start(w, 0, query_of)  # it joins the first step's group of copies
        state, q = (
            softmax.begin(w, tile, first_row),
            w.registers("Q_fragments", m_tiles * squares * SQUARE_REGISTERS, "int32"),
        )

        def q_at(m_tile: IRExpr, square: IRExpr) -> IRExpr:
            return q.ptr_to([(m_tile * squares + square) * SQUARE_REGISTERS])

        def load_q(square: IRExpr) -> None:
            with w.unrolled("m_tile", m_tiles) as m_tile:
                row, feature = first_row + m_tile * SQUARE + w.lane % 16, square * SQUARE + w.lane // 16 * 8
                w.call("ldmatrix<0>", q_at(m_tile, square), self._q.address(w, 0, row, feature), 0)

        with pipelined_steps(w, w.at[self._stages], tile.steps, start_copies) as (step, slot):
            if w.at[self._keeps_q]:
                with w.when(step < 1), w.unrolled("square", squares) as square:
                    load_q(square)
            w.clear(scores := softmax.new_scores(w))
            with w.unrolled("k", squares) as k:
                if not w.at[self._keeps_q]:
                    load_q(k)
                self._multiply(w, scores, q_at, k, self._k, slot, first_key)
            softmax.exponentiate(w, state, scores, tile.first_key + step * width + first_key)
            softmax.round(w, scores, p := softmax.new_probabilities(w))
            softmax.rescale(w, state)
            depth = w.at[softmax.keys] // SQUARE
            with w.unrolled("k", depth) as k:
                p_at: FirstOperand = lambda m_tile, k: p.ptr_to([(m_tile * depth + k) * SQUARE_REGISTERS])  # noqa: E731
                self._multiply(w, state.context, p_at, k, self._v, slot, first_key)
        return state

    def _multiply(
        self,
        w: KernelWriter,
        sums: Buffer,
        x_at: FirstOperand,
        k: IRExpr,
        y: RowCopy,
        slot: IRExpr,
        first_key: IRExpr,
    ) -> None:
        """One instruction's k of a product. K's rows are its columns, and V's rows lie along its k."""
        m_tiles, is_v = w.at[self._softmax.m_tiles], y is self._v
        across = int(sums.shape[0]) // (m_tiles * FRAGMENT_ENTRIES)
        with w.unrolled("square", across * FRAGMENT_COLUMNS // SQUARE) as square:
            column, depth = square * SQUARE + w.lane // 16 * 8, k * SQUARE + w.lane // 8 % 2 * 8
            key, feature = (depth, column) if is_v else (column, depth)
            fragments = w.registers(f"{y.name}_fragments", SQUARE_REGISTERS, "int32")
            w.call(
                f"ldmatrix<{is_v:d}>",
                fragments.ptr_to([0]),
                y.address(w, slot, first_key + key + w.lane % 8, feature),
                0,
            )
            with w.unrolled("m_tile", m_tiles) as m_tile, w.unrolled("half", 2) as half:
                own = sums.ptr_to([(m_tile * across + square * 2 + half) * FRAGMENT_ENTRIES])
                w.call("mma_sync", own, x_at(m_tile, k), fragments.ptr_to([half * 2]))
