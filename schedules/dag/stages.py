"""Walk through the stages of a `te.compute` DAG."""

from collections.abc import Callable, Mapping

import tvm
import tvm_ffi
from tvm import te, tirx

from ..aliases import Buffer, Index, IRExpr
from ..ir import helper, is_call, rewrite, substitute
from ..ops.grouped import EXPERT_OF_ROW


def is_load(expr: IRExpr) -> bool:
    return is_call(expr, "te.tensor_load")


def is_reduction(tensor: te.Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and len(tensor.op.reduce_axis) > 0


def is_expert_of_row(tensor: te.Tensor) -> bool:
    return is_reduction(tensor) and tensor.op.tag == EXPERT_OF_ROW


def is_elementwise(tensor: te.Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and not is_reduction(tensor)


def uncast(expr: IRExpr) -> IRExpr:
    return expr.value if isinstance(expr, tirx.Cast) else expr


def uncast_fully(expr: IRExpr) -> IRExpr:
    return uncast_fully(expr.value) if isinstance(expr, tirx.Cast) else expr


def map_loads(expr: IRExpr, replace: Callable[[te.Tensor, list[IRExpr]], IRExpr]) -> IRExpr:
    def visit(call: IRExpr) -> IRExpr:
        return replace(call.args[0], list(call.args[1:])) if is_load(call) else call

    return rewrite(expr, tvm.ir.Call, visit)


def loads(expr: IRExpr) -> list[tuple[te.Tensor, list[IRExpr]]]:
    found = []

    def note(tensor: te.Tensor, index: list[IRExpr]) -> IRExpr:
        found.append((tensor, index))
        return tensor(*index)

    map_loads(expr, note)
    return found


def stages_of(output: te.Tensor) -> list[te.Tensor]:
    """`output`, and every tensor that it is made from."""
    found = {output: None}
    waiting = [output]
    while waiting:
        new = [x for x in waiting.pop().op.input_tensors if x not in found]
        found |= dict.fromkeys(new)
        waiting += new
    return list(found)


def from_buffers(expr: IRExpr, buffers: Mapping[str, Buffer]) -> IRExpr:
    """Read the buffers of the same names, in place of placeholders."""
    return map_loads(expr, lambda tensor, index: buffers[tensor.op.name][tuple(index)])


def formula_at(stage: te.Tensor, index: list[Index]) -> IRExpr:
    axes = [axis.var for axis in stage.op.axis]
    return substitute(stage.op.body[stage.value_index], *zip(axes, index, strict=True))


def inlined(expr: IRExpr) -> IRExpr:
    """Replace each read of an elementwise stage with that stage's formula."""
    return map_loads(expr, lambda x, index: inlined(formula_at(x, index)) if is_elementwise(x) else x(*index))


def are_equal(a: IRExpr, b: IRExpr) -> bool:
    """TVM's own test raises an error on two tensors of one shape, so each is replaced by a name."""
    numbers: dict[te.Tensor, int] = {}

    def named(tensor: te.Tensor, index: list[IRExpr]) -> IRExpr:
        return helper(f"tensor_{numbers.setdefault(tensor, len(numbers))}", *index, returns=str(tensor.dtype))

    return bool(tvm_ffi.structural_equal(*(map_loads(inlined(x), named) for x in (a, b))))
