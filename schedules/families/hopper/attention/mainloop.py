"""Stage `dense.wgmma.accumulator`: a consumer's loop over the keys.

    before:  for each step:  S = Q K;  P = softmax(S);  context += P V
    after:   the same;
    or:      for each step:  issue S = Q K and the last step's context += P V;  softmax(S) while that runs

With ping-pong, the consumers also issue their products in turn, so that one's softmax meets another's wgmma.
"""

from tvm import tirx

from ....aliases import Buffer, IRExpr
from ....hardware import WARP
from ....instructions import Instruction
from ....plan import Stage
from ....rules.attention.output import MERGE_BARRIER
from ....rules.attention.softmax import OnlineSoftmax, RowState
from ....rules.attention.work import QueryTile
from ....rules.tiled.fragments import FRAGMENT_ROWS
from ....space import Binding, Expr, maximum, pick, where
from ..consumers import LAUNCH_REGISTERS
from ..parts import ClusterWriter
from ..wgmma import WARPGROUP_WARPS, WGMMA_M, wgmma_from_registers_source, wgmma_source
from .loads import KeyLoad, QueryLoad

# After setmaxnreg, with one, two or three consumers
CONSUMER_REGISTERS, PRODUCER_REGISTERS = (255, 232, 160), (0, 40, 32)
OTHER_REGISTERS = 32  # the rows' figures, addresses and counters
FIRST_TURN_BARRIER = MERGE_BARRIER + 1  # each consumer has a named barrier


class Mainloop:
    def __init__(
        self,
        stage: Stage,
        probabilities: Stage,
        instruction: Instruction,
        softmax: OnlineSoftmax,
        consumers: Expr,
        loads: tuple[QueryLoad, KeyLoad, KeyLoad],
    ) -> None:
        self._instruction, self._softmax, self._consumers = instruction, softmax, consumers
        self._q, self._k, self._v = loads
        self.overlap = probabilities.knob(
            "overlap", (0, 1), "exponentiate while the last step's product runs"
        )
        self.ping_pong = stage.knob("ping_pong", (0, 1), "consumers issue their products in turn")
        has_turns = self.overlap & (consumers > 1)
        stage.require(
            self.ping_pong.implies(has_turns), "a turn is both products, of one of several consumers"
        )

        scores, context = softmax.score_entries, softmax.context_entries
        self.registers = stage.derive(
            "registers", context + scores + self.overlap * (scores // 2) + OTHER_REGISTERS
        )
        stage.require(
            self.registers <= pick(consumers - 1, CONSUMER_REGISTERS), "the accumulators fit in registers"
        )
        at_launch = pick(consumers - 1, LAUNCH_REGISTERS)
        stage.require(maximum(scores, context) + 30 <= at_launch, "one wgmma fits in the launch's registers")
        self.reallocates = stage.derive("regrow", where(self.registers + 16 <= at_launch, 0, consumers > 1))
        self.producer_warps = where(self.reallocates, WARPGROUP_WARPS, 1)

    def wgmma_source(self, at: Binding) -> str:
        first = wgmma_source(self._instruction, at[self._softmax.keys], (False, False))
        return first + wgmma_from_registers_source(self._instruction, self._softmax.columns, (False, True))

    def reallocate_registers(self, w: ClusterWriter, is_producer: bool) -> None:
        if w.at[self.reallocates]:
            name, counts = ("dec", PRODUCER_REGISTERS) if is_producer else ("inc", CONSUMER_REGISTERS)
            w.call(f"setmaxnreg_{name}<{counts[w.at[self._consumers] - 1]}>")

    def open(self, w: ClusterWriter) -> None:
        """The last consumer gives the first its first turn."""
        if w.at[self.ping_pong]:
            with w.when(w.warp // WARPGROUP_WARPS >= w.at[self._consumers] - 1):
                self._pass_turn(w)

    def emit(self, w: ClusterWriter, tile: QueryTile, turn: IRExpr, steps_before: IRExpr) -> RowState:
        softmax = self._softmax
        state = softmax.begin(w, tile, w.warp * FRAGMENT_ROWS)
        scores, probabilities = softmax.new_scores(w), softmax.new_probabilities(w)
        q = self._q.descriptor(w, self._q.ring.consumer_wait(w, turn), w.warp // WARPGROUP_WARPS * WGMMA_M)
        before = w.let("first_step", steps_before)

        def exponentiate(step: IRExpr, pending: int) -> None:
            w.call(f"wgmma_wait<{pending}>")
            w.call(f"fence_operands<{scores.shape[0]}>", scores.ptr_to([0]))
            self._k.ring.consumer_release(w, before + step)
            with w.when(step >= tile.steps - 1):
                self._q.ring.consumer_release(w, turn)
            softmax.exponentiate(w, state, scores, tile.first_key + step * w.at[softmax.keys])

        def finish_context(step: IRExpr) -> None:
            w.call("wgmma_wait<0>")
            w.call(f"fence_operands<{state.context.shape[0]}>", state.context.ptr_to([0]))
            self._v.ring.consumer_release(w, before + step)

        if not w.at[self.overlap]:
            with w.loop("step", tile.steps) as step:
                self._issue_scores(w, scores, q, before + step)
                exponentiate(step, 0)
                softmax.round(w, scores, probabilities)
                self._issue_context(w, state, probabilities, before + step)
                finish_context(step)
            return state

        self._issue_scores(w, scores, q, before)
        exponentiate(tirx.const(0), 0)
        softmax.round(w, scores, probabilities)
        with w.loop("step", tile.steps - 1) as last:
            self._issue_scores(w, scores, q, before + last + 1, in_turn=True)
            self._issue_context(w, state, probabilities, before + last)
            self._pass_turn(w)
            exponentiate(last + 1, 1)
            # ptxas would hoist the next wait above the exponentials. This one, already over, stops it.
            w.call(f"fence_operands<{scores.shape[0]}>", scores.ptr_to([0]))
            self._v.ring.consumer_wait(w, before + last)
            finish_context(last)
            softmax.round(w, scores, probabilities)
        self._issue_context(w, state, probabilities, before + tile.steps - 1)
        finish_context(tile.steps - 1)
        return state

    def _issue_scores(
        self, w: ClusterWriter, scores: Buffer, q: IRExpr, step: IRExpr, in_turn: bool = False
    ) -> None:
        k, depth = self._k.descriptor(w, self._k.ring.consumer_wait(w, step)), self._instruction.k
        if in_turn:
            self._use_barrier(w, "sync", w.warp // WARPGROUP_WARPS)
        w.call("wgmma_fence")
        with w.unrolled("k", -(-self._softmax.columns // depth)) as number:
            x, y = q + self._q.advance(w, 0, number * depth), k + self._k.advance(w, 0, number * depth)
            w.call(f"wgmma<{w.at[self._softmax.keys]}, 0, 0>", scores.ptr_to([0]), x, y, number > 0)
        w.call("wgmma_commit")

    def _issue_context(self, w: ClusterWriter, state: RowState, probabilities: Buffer, step: IRExpr) -> None:
        self._softmax.rescale(w, state)
        v, depth = (
            self._v.descriptor(w, self._v.ring.consumer_wait(w, step), transposed=True),
            self._instruction.k,
        )
        for registers in state.context, probabilities:  # or the compiler might finish them after the fence
            w.call(f"fence_operands<{registers.shape[0]}>", registers.ptr_to([0]))
        w.call("wgmma_fence")
        with w.unrolled("k", w.at[self._softmax.keys] // depth) as number:
            x, y = probabilities.ptr_to([number * 4]), v + self._v.advance(w, number * depth, 0)
            w.call(f"wgmma<{self._softmax.columns}, 0, 1>", state.context.ptr_to([0]), x, y, True)
        w.call("wgmma_commit")

    def _pass_turn(self, w: ClusterWriter) -> None:
        self._use_barrier(w, "arrive", (w.warp // WARPGROUP_WARPS + 1) % w.at[self._consumers])

    def _use_barrier(self, w: ClusterWriter, how: str, consumer: IRExpr) -> None:
        if w.at[self.ping_pong]:
            w.call(f"named_barrier_{how}<{2 * WARPGROUP_WARPS * WARP}>", FIRST_TURN_BARRIER + consumer)
