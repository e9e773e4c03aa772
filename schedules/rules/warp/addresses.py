"""Split each address in the mainloop into a register and an offset that is known when compiling.

Given one sum, the compiler works every unrolled address out afresh. That takes so many registers
that it then gives up loading fragments ahead.

With `uniform_slots`, the slot's offset in shared memory is a third part. It is the same in every thread,
so ldmatrix can add it from a uniform register, and a thread's own part never changes.
"""

import math
from collections.abc import Iterator

import tvm
from tvm import tirx

from ... import ir
from ...aliases import IRExpr, Stmt
from ...hardware import LARGEST_INDEX

_HELPERS = ("cp_async<", "ldmatrix<")  # they take an offset after each of these pointers
_SPLIT_SCOPES = ("global", ir.SHARED)


def split_addresses(body: Stmt, uniform_slots: bool) -> Stmt:
    axes = [x.node for x in ir.find(body, tirx.AttrStmt) if x.attr_key == "thread_extent"]
    threads = {axis.var for axis in axes if axis.thread_tag.startswith("threadIdx")}
    unrolled = {
        loop.loop_var
        for loop in ir.find(body, tirx.For)
        if loop.kind == tirx.ForKind.UNROLLED or "pragma_unroll" in loop.annotations
    }

    def split(argument: IRExpr) -> list[IRExpr]:
        if not ir.is_call(argument, "tirx.address_of"):
            return [argument]
        buffer, indices = argument.args[0].source, argument.args[0].indices
        if buffer.scope() not in _SPLIT_SCOPES:
            return [argument]
        itemsize = ir.itemsize(buffer.dtype)
        # An offset counts bytes, in an int. If it is negative, the rest of the index lies past the tensor.
        if math.prod(map(int, buffer.shape)) * max(itemsize, 2) > LARGEST_INDEX:
            return [argument, tirx.const(0)]
        varying = slot = fixed = tirx.const(0)
        for term in _terms(indices[0], 1):
            variables = ir.find(term, tirx.Var)
            if unrolled.issuperset(variables):
                fixed = fixed + term
            elif uniform_slots and buffer.scope() == ir.SHARED and threads.isdisjoint(variables):
                slot = slot + term
            else:
                varying = varying + term
        offset = fixed * itemsize
        if ir.find(slot, tirx.Var):
            offset = ir.helper("opaque", slot * itemsize, returns="int32") + offset
        return [buffer.ptr_to([varying]), offset]

    def visit(call: IRExpr) -> IRExpr:
        if not (ir.is_call(call, "tirx.call_extern") and call.args[0].value.startswith(_HELPERS)):
            return call
        return ir.helper(call.args[0].value, *(part for x in call.args[1:] for part in split(x)))

    return ir.rewrite(body, tvm.ir.Call, visit)


def _terms(expr: IRExpr, factor: int) -> Iterator[IRExpr]:
    """`expr * factor` as a sum, with constant factors multiplied in."""
    if isinstance(expr, tirx.Add):
        yield from _terms(expr.a, factor)
        yield from _terms(expr.b, factor)
    elif isinstance(expr, tirx.Sub):
        yield from _terms(expr.a, factor)
        yield from _terms(expr.b, -factor)
    elif isinstance(expr, tirx.Mul) and isinstance(expr.b, tirx.IntImm):
        yield from _terms(expr.a, factor * int(expr.b))
    else:
        yield expr * factor
