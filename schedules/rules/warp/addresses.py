"""Split each address in the mainloop into a register and an offset that is known when compiling.

Given one sum, the compiler works every unrolled address out afresh. That takes so many registers
that it then gives up loading fragments ahead.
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


def split_addresses(body: Stmt) -> Stmt:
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
        varying = fixed = tirx.const(0)
        for term in _terms(indices[0], 1):
            if unrolled.issuperset(ir.find(term, tirx.Var)):
                fixed = fixed + term
            else:
                varying = varying + term
        return [buffer.ptr_to([varying]), fixed * itemsize]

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
