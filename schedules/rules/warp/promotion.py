"""With `accumulate: fp16`, tensor cores add to fp16 fragments, which are promoted to the fp32 accumulator.

before:  for k0: accumulator += A * B
         store accumulator
after:   for k0: unpromoted += A * B
                 every few steps: accumulator += unpromoted; unpromoted = 0
         store accumulator + unpromoted

The stages that follow see only the fp32 accumulator. If no step promotes, the compiler knows that it is zero
until each fragment is stored, so it takes no registers in the mainloop.
"""

import itertools

import tvm
from tvm import tirx

from ... import ir
from ...aliases import Buffer, IRExpr, IRNode, Stmt, Var
from ...ops.fp16_sums import MOST_TERMS
from ...plan import Stage
from ...space import Expr, where
from .intrinsics import PROMOTE
from .loop_nest import LoopNest
from .pipeline import mainloop

NEVER = 0
INTERVALS = (NEVER, 1, 2, 4, 8, 16, 32, 64)


class Promotion:
    """Part of the accumulator stage's rule."""

    def __init__(self, stage: Stage, k_steps: Expr, tile_k: Expr) -> None:
        self.interval = stage.knob("promote", INTERVALS, "k steps between promotions to fp32; 0 for none")
        stage.require(self.interval < k_steps, "a promotion comes before the last k step")
        terms = stage.derive("fp16_terms", where(self.interval == NEVER, k_steps, self.interval) * tile_k)
        stage.require(terms <= MOST_TERMS, "fp16 sums stay within the error bound")
        self.fragment_registers = 4 + 8 * (self.interval != NEVER)

    def rewrite(self, nest: LoopNest, body: Stmt, k0: Var) -> Stmt:
        """`body` is one thread's, once it has been pipelined. `k0` is the step along k."""
        f, counter = nest.intrinsics, mainloop(body).loop_var
        buffers = (x.buffer for x in ir.find(body, tirx.AllocBuffer))
        (accumulator,) = (x for x in buffers if x.scope() == f.scope("accumulator") and x.dtype == "float32")
        unpromoted = tirx.decl_buffer(
            accumulator.shape, "float16", "unpromoted", scope=accumulator.scope(), layout=None
        )
        rows, columns = map(int, accumulator.shape[-2:])
        corners = list(itertools.product(range(0, rows, f.m), range(0, columns, f.n)))

        def visit_loop(loop: Stmt) -> Stmt:
            if not loop.loop_var.same_as(counter):
                return loop
            step = [_moved(loop.body, accumulator, unpromoted)]
            if interval := nest.at[self.interval]:
                promotions = (ir.helper_statement(PROMOTE, *f.fragment_at(accumulator, *x)) for x in corners)
                is_due = tirx.EQ(k0 % interval, tirx.const(interval - 1))
                step.append(tirx.IfThenElse(is_due, ir.sequence(promotions), None))
            return ir.with_body(loop, ir.sequence(step))

        def visit_call(call: IRExpr) -> IRExpr:
            if not (ir.is_call(call, "tirx.call_extern") and call.args[0].value.startswith(PROMOTE)):
                return call
            name, *args = call.args
            place = itertools.dropwhile(lambda x: not ir.mentions(x, accumulator), args)
            return ir.helper(name.value, *args, *(_moved(x, accumulator, unpromoted) for x in place))

        body = ir.rewrite(ir.rewrite(body, tirx.For, visit_loop), tvm.ir.Call, visit_call)
        clearing = (tirx.Evaluate(f.clear_fp16(*f.fragment_at(unpromoted, *x))) for x in corners)
        return ir.sequence([tirx.AllocBuffer(unpromoted), *clearing, body])


def _moved(root: IRNode, old: Buffer, new: Buffer) -> IRNode:
    """Loads are rebuilt first, because each holds the type of its buffer."""
    root = ir.rewrite(
        root, tvm.ir.TensorLoad, lambda x: new[tuple(x.indices)] if x.source.same_as(old) else x
    )
    return ir.substitute(root, (old, new))
