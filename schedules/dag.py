"""Find the matrix product in a `te.compute` DAG, and inline the elementwise stages around it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import te, tirx

from .dtypes import DType
from .errors import InputError
from .lowering.ir import is_call, mentions, rewrite, substitute
from .ops import OPERATORS
from .ops.base import Problem


@dataclass(frozen=True, eq=False)
class Operand:
    """One factor of the product: a matrix over k and one axis of the output."""

    name: str
    axis: int  # 0 for the output's rows (i), 1 for its columns (j)
    extents: tuple[int, int]  # along that axis, and along k
    transposed: bool  # whether that axis, not k, is contiguous in memory
    in_memory: bool  # whether it is an input as it stands, with no producer inlined into it
    dtype: DType
    _element: Any
    _indices: tuple[Any, Any]

    def stored(self, along_axis: Any, along_k: Any) -> tuple[Any, Any]:
        """Put a pair of values in memory order, the contiguous one last."""
        return (along_k, along_axis) if self.transposed else (along_axis, along_k)

    @property
    def contiguous(self) -> int:
        return int(self.stored(*self.extents)[1])

    def element(self, position: Any, k: Any) -> Any:
        return substitute(self._element, *zip(self._indices, (position, k), strict=True))


@dataclass(frozen=True, eq=False)
class Contraction:
    """output[i, j] = finish(sum over k of a[i, k] * b[j, k], i, j), rounded to the output type."""

    name: str
    inputs: tuple[te.Tensor, ...]
    a: Operand
    b: Operand
    _result: Any
    _arguments: tuple[Any, Any, Any]

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.a, self.b

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.extents[0], self.b.extents[0]

    @property
    def depth(self) -> int:
        return self.a.extents[1]

    def finish(self, total: Any, i: Any, j: Any, buffers: Mapping[str, Any] | None = None) -> Any:
        """One output element, reading further inputs from `buffers` if they are given."""
        result = substitute(self._result, *zip(self._arguments, (total, i, j), strict=True))
        if buffers is None:
            return result
        return _map_loads(result, lambda tensor, index: buffers[tensor.op.name][tuple(index)])


@functools.lru_cache(maxsize=64)
def contraction_of(problem: Problem) -> Contraction:
    operator = OPERATORS[problem.op]
    inputs = {
        tensor.name: te.placeholder(tensor.shape, tensor.dtype.storage, tensor.name)
        for tensor in operator.tensors(problem)[:-1]
    }
    return match(list(inputs.values()), operator.compute(problem, inputs), problem.in_dtype)


def match(inputs: Sequence[te.Tensor], output: te.Tensor, dtype: DType) -> Contraction:
    """Raise InputError, saying why, if `output` is not a product with elementwise stages."""
    if len(output.shape) != 2:
        raise InputError(f"{output.op.name} must have two axes")
    i, j = (axis.var for axis in output.op.axis)
    result = _inline(output(i, j))
    uses = [(tensor, index) for tensor, index in _loads(result) if _is_reduction(tensor)]
    if not uses or any(not tensor.same_as(uses[0][0]) for tensor, _ in uses):
        raise InputError(f"{output.op.name} must depend on exactly one reduction")
    sums = uses[0][0]
    if any(not _same(index, (i, j)) for _, index in uses):
        raise InputError(f"the stages after {sums.op.name} must be elementwise")

    (reduction,) = sums.op.body
    product = reduction.source[0]
    is_sum = isinstance(reduction.combiner.result[0], tirx.Add)
    if not (is_sum and isinstance(product, tirx.Mul) and len(reduction.axis) == 1):
        raise InputError(f"{sums.op.name} must be a sum of products over one axis")
    factors = [_inline(_uncast(factor)) for factor in (product.a, product.b)]
    a, b = (_operand(factors, sums, axis, dtype) for axis in (0, 1))

    total = tirx.Var("total", str(sums.dtype))
    result = _map_loads(_uncast(result), lambda x, index: total if x.same_as(sums) else x(*index))
    return Contraction(output.op.name, tuple(inputs), a, b, result, (total, i, j))


def _operand(factors: list[Any], sums: te.Tensor, axis: int, dtype: DType) -> Operand:
    """The factor that does not vary along the output's other axis."""
    own, other = sums.op.axis[axis].var, sums.op.axis[1 - axis].var
    (k,) = sums.op.reduce_axis
    candidates = [factor for factor in factors if not mentions(factor, other) and _loads(factor)]
    if len(candidates) != 1 or str(candidates[0].ty) != dtype.storage:
        raise InputError(f"{sums.op.name} must multiply a {dtype.name} row by a {dtype.name} column")
    (element,) = candidates
    tensor, index = _loads(element)[0]
    transposed = mentions(index[-1], own)
    in_memory = _is_load(element) and _same(index, (k.var, own) if transposed else (own, k.var))
    extents = int(sums.shape[axis]), int(k.dom.extent)
    return Operand(tensor.op.name, axis, extents, transposed, in_memory, dtype, element, (own, k.var))


def _uncast(expr: Any) -> Any:
    return expr.value if isinstance(expr, tirx.Cast) else expr


def _is_load(expr: Any) -> bool:
    return is_call(expr, "te.tensor_load")


def _is_reduction(tensor: te.Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and len(tensor.op.reduce_axis) > 0


def _map_loads(expr: Any, replace: Any) -> Any:
    def visit(call: Any) -> Any:
        return replace(call.args[0], list(call.args[1:])) if _is_load(call) else call

    return rewrite(expr, tvm.ir.Call, visit)


def _loads(expr: Any) -> list[tuple[te.Tensor, list[Any]]]:
    found = []

    def note(tensor: te.Tensor, index: list[Any]) -> Any:
        found.append((tensor, index))
        return tensor(*index)

    _map_loads(expr, note)
    return found


def _inline(expr: Any) -> Any:
    """Replace each read of an elementwise stage with that stage's formula."""

    def expand(tensor: te.Tensor, index: list[Any]) -> Any:
        if not isinstance(tensor.op, te.ComputeOp) or _is_reduction(tensor):
            return tensor(*index)
        axes = [axis.var for axis in tensor.op.axis]
        return _inline(substitute(tensor.op.body[0], *zip(axes, index, strict=True)))

    return _map_loads(expr, expand)


def _same(index: Sequence[Any], variables: Sequence[Any]) -> bool:
    return len(index) == len(variables) and all(map(tirx.Var.same_as, variables, index))
