"""Turns a device function's IR into Python closures that run one warp.

A value is a scalar if all lanes share it. Otherwise it is an array with a row for each lane and a
column for each element of a vector.
"""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import tvm
from scipy.special import erf, expit
from tvm import tirx

from .. import ir
from ..aliases import Buffer, IRExpr, IRNode, Var
from ..hardware import WARP
from .memory import Fault, Pointer, Registers
from .state import Wait, Warp

Value: TypeAlias = Callable[[Warp], Any]
Action: TypeAlias = Callable[[Warp], Iterator[Wait]]


def _divide(a: Any, b: Any) -> Any:
    quotient = np.divide(a, b)
    return quotient if np.asarray(a).dtype.kind == "f" else np.trunc(quotient).astype(np.int64)


# As on a GPU, Min and Max drop a NaN.
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide, "Mod": np.fmod,
    "FloorDiv": operator.floordiv, "FloorMod": operator.mod, "Min": np.fmin, "Max": np.fmax,
    "EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le, "GT": operator.gt,
    "GE": operator.ge, "And": np.logical_and, "Or": np.logical_or, "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_, "BitwiseXor": operator.xor, "LShift": operator.lshift,
    "RShift": operator.rshift,
}  # fmt: skip
_FUNCTIONS = {
    "tirx.exp": np.exp, "tirx.log": np.log, "tirx.sin": np.sin, "tirx.cos": np.cos, "tirx.erf": erf,
    "tirx.exp2": np.exp2,
    "tirx.sqrt": np.sqrt, "tirx.rsqrt": lambda x: 1 / np.sqrt(x), "tirx.fabs": np.abs, "tirx.sigmoid": expit,
    "tirx.isnan": np.isnan,
}  # fmt: skip


def _numpy_type(tvm_type: object) -> np.dtype[Any]:
    name = re.sub(r"x\d+$", "", str(tvm_type))
    return np.dtype(getattr(ml_dtypes, name, name))


@contextlib.contextmanager
def _only(warp: Warp, condition: Any) -> Iterator[bool]:
    """Narrow the active lanes, and say whether any are left."""
    before = warp.active
    warp.active = condition if before is None else condition & before
    try:
        yield bool(warp.active.any())
    finally:
        warp.active = before


def uniform(value: Any, warp: Warp) -> int:
    values = np.broadcast_to(value, (WARP, 1))[... if warp.active is None else warp.active]
    if values.min() != values.max():
        raise Fault("the lanes of a warp disagree on a loop's extent or a pipeline's step")
    return int(values.max())


def _place(buffer: Buffer, indices: list[IRExpr]) -> tuple[Value, int]:
    """The pointer to a flat buffer's element or dense vector, and the vector's length."""
    (index,) = indices
    dense = isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm) and int(index.stride) == 1
    first, itemsize = expression(index.base if dense else index), _numpy_type(buffer.dtype).itemsize
    return lambda warp: warp.variables[buffer] + first(warp) * itemsize, int(index.lanes) if dense else 1


def _is_one_access(vector: IRExpr) -> bool:
    """TVM prints a vector load element by element unless it can prove it aligned. A store is always whole."""
    known, lanes = tvm.sym.Analyzer().modular_set(vector.base), int(vector.lanes)
    return bool(known.coeff % lanes == 0 and known.base % lanes == 0)


def expression(node: IRNode) -> Value:
    kind = type(node).__name__
    if kind in _BINARY:
        compute, a, b = _BINARY[kind], expression(node.a), expression(node.b)
        return lambda warp: compute(a(warp), b(warp))
    match kind:
        case "IntImm" | "StringImm" | "FloatImm":
            constant = _numpy_type(node.ty).type(node.value) if kind == "FloatImm" else node.value
            return lambda _: constant
        case "Var":
            return lambda warp: warp.variables[node]
        case "Not":
            inner = expression(node.a)
            return lambda warp: np.logical_not(inner(warp))
        case "Broadcast":
            return expression(node.value)
        case "Ramp":
            base, stride, steps = (expression(node.base), expression(node.stride), np.arange(int(node.lanes)))
            return lambda warp: base(warp) + stride(warp) * steps[None]
        case "Cast":
            inner, dtype = expression(node.value), _numpy_type(node.ty)
            return lambda warp: np.asarray(inner(warp)).astype(dtype)
        case "Select":
            return _choice(node.condition, node.true_value, node.false_value)
        case "TensorLoad":
            (pointer, count), dtype = _place(node.source, node.indices), _numpy_type(node.ty)
            aligned = count == 1 or _is_one_access(node.indices[0])
            return lambda warp: pointer(warp).read(dtype, count, warp.active, aligned)
        case "Call":
            return _call(node)
    raise NotImplementedError(f"the emulator has no rule for {kind}")


def _choice(*nodes: IRExpr) -> Value:
    test, then, otherwise = map(expression, nodes)

    def choose(warp: Warp) -> Any:
        condition = test(warp)
        if not isinstance(condition, np.ndarray):
            return then(warp) if condition else otherwise(warp)
        with _only(warp, condition):  # a load in the branch not taken may be out of bounds
            chosen = then(warp)
        with _only(warp, ~condition):
            return np.where(condition, chosen, otherwise(warp))

    return choose


def _call(node: IRNode) -> Value:
    name, args = node.op.name, list(node.args)
    if name == "prim.if_then_else":
        return _choice(*args)
    if name in ("tirx.address_of", "tirx.buffer_data"):
        (target,) = args
        is_load = isinstance(target, tvm.ir.TensorLoad)
        return _place(target.source, target.indices)[0] if is_load else expression(target)
    if name in _FUNCTIONS:
        function, inner = _FUNCTIONS[name], expression(args[0])
        return lambda warp: function(inner(warp))
    name = args.pop(0).value if name == "tirx.call_extern" else name.removeprefix("tirx.")
    name, *template = re.findall(r"\w+", name)
    constants, values = [int(x) for x in template], [expression(x) for x in args]
    return lambda warp: warp.block.helpers[name](warp, *constants, *(value(warp) for value in values))


def statement(node: IRNode) -> Action:
    """A generator that runs `node`, and yields a condition wherever the warp must wait for one."""
    match type(node).__name__:
        case "SeqStmt":
            parts = [statement(part) for part in node.seq]
            return lambda warp: (wait for part in parts for wait in part(warp))
        case "For":
            return _loop(node.loop_var, expression(node.extent), statement(node.body))
        case "IfThenElse":
            otherwise = node.else_case and statement(node.else_case)
            return _branch(expression(node.condition), statement(node.then_case), otherwise)
        case "AttrStmt" if node.attr_key == "thread_extent":
            return _after(_bind_thread(node.node), statement(node.body))
        case "AttrStmt":
            return statement(node.body)
    effect = _effect(node)
    return lambda warp: iter([wait] if callable(wait := effect(warp)) else [])


def _after(effect: Value, body: Action) -> Action:
    def run(warp: Warp) -> Iterator[Wait]:
        effect(warp)
        return body(warp)

    return run


def _assign(variable: Var, value: Value) -> Value:
    return lambda warp: warp.variables.update({variable: value(warp)})


def _bind_thread(axis: tirx.IterVar) -> Value:
    scope, which = axis.thread_tag.startswith("blockIdx"), "xy".index(axis.thread_tag[-1])
    return _assign(axis.var, lambda warp: (warp.block.index if scope else warp.threads)[which])


def _effect(node: IRNode) -> Value:
    """A statement with none inside it."""
    match type(node).__name__:
        case "Evaluate":
            return expression(node.value)
        case "Bind":
            return _assign(node.var, expression(node.value))
        case "DeclBuffer":
            return _assign(node.buffer, expression(node.data))
        case "AllocBuffer" if node.buffer.scope() == ir.SHARED:
            return _assign(node.buffer, lambda warp: Pointer(warp.block.shared, 0))
        case "AllocBuffer":
            name, size = (
                node.buffer.name,
                int(node.buffer.shape[0]) * _numpy_type(node.buffer.dtype).itemsize,
            )
            return _assign(node.buffer, lambda _: Registers.allocate(name, size))
        case "BufferStore":
            (pointer, count), value = _place(node.buffer, node.indices), expression(node.value)
            dtype = _numpy_type(node.buffer.dtype)
            return lambda warp: pointer(warp).write(np.asarray(value(warp)).astype(dtype), count, warp.active)
    raise NotImplementedError(f"the emulator has no rule for {type(node).__name__}")


def _loop(variable: Var, extent: Value, body: Action) -> Action:
    def run(warp: Warp) -> Iterator[Wait]:
        count = extent(warp)
        for index in range(count if isinstance(count, int) else uniform(count, warp)):
            warp.variables[variable] = index
            yield from body(warp)

    return run


def _branch(test: Value, then: Action, otherwise: Action | None) -> Action:
    def run(warp: Warp) -> Iterator[Wait]:
        condition = test(warp)
        if not isinstance(condition, np.ndarray):
            side = then if condition else otherwise
            yield from side(warp) if side else ()
            return
        for side, taken in ((then, condition), (otherwise, ~condition)):
            with _only(warp, taken) as any_lane:
                if side and any_lane:
                    yield from side(warp)

    return run
