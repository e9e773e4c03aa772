"""Find the reductions in a DAG, with the elementwise stages before and after them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import tvm_ffi
from tvm import te, tirx

from ..aliases import Buffer, IRExpr, Var
from ..errors import InputError
from ..ir import substitute
from ..ops import operator_of
from ..ops.problem import Problem
from .access import Access
from .axes import Axis, Linear, Place
from .stages import from_buffers, inlined, is_expert_of_row, is_reduction, loads, map_loads, uncast


@dataclass(frozen=True, eq=False)
class Reduction:
    """At each place on the `spatial` axes, every term is summed over the `reduced` ones."""

    inputs: tuple[te.Tensor, ...]
    spatial: tuple[Axis, ...]  # in the order of the output's memory
    reduced: tuple[Axis, ...]
    terms: tuple[IRExpr, ...]  # they still read the stages before the sums
    output: Access
    _result: IRExpr
    _totals: tuple[Var, ...]

    @property
    def name(self) -> str:
        return self.output.name

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.spatial + self.reduced

    def epilogue(
        self, totals: Sequence[IRExpr], place: Place, buffers: Mapping[str, Buffer] | None = None
    ) -> IRExpr:
        """One output element, unrounded. Further inputs are read from `buffers`, if they are given."""
        variables = [*self._totals, *(axis.var for axis in self.output.tensor.op.axis)]
        index = [
            x.at(place)
            if 0 <= x.bounds[0] <= x.bounds[1] < size
            else tirx.max(tirx.min(x.at(place), size - 1), 0)
            for x, size in zip(self.output.index, self.output.shape, strict=True)
        ]
        result = substitute(self._result, *zip(variables, [*totals, *index], strict=True))
        return result if buffers is None else from_buffers(result, buffers)

    def map_epilogue(self, change: Callable[[IRExpr], IRExpr]) -> "Reduction":
        """`change` is given one output element, in terms of the output's own axes."""
        return replace(self, _result=change(self._result))


@functools.lru_cache(maxsize=256)
def reduction_of(problem: Problem) -> Reduction:
    """A folded norm is left out, as a rule scales the sums before the epilogue sees them."""
    operator = operator_of(problem := replace(problem, norm=""))
    if operator.is_chain:
        raise InputError(f"{problem.op} reduces rows and has no product for tensor cores; try --family simt")
    inputs = {
        x.name: te.placeholder(x.shape, x.dtype.storage, x.name) for x in operator.tensors(problem)[:-1]
    }
    return reduction_in(list(inputs.values()), operator.compute(problem, inputs))


class Sums(NamedTuple):
    """The stages that sum, as they were written. The output's `result` reads each of them `at` one place."""

    stages: list[te.Tensor]
    spatial: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    terms: tuple[IRExpr, ...]
    at: list[IRExpr]
    result: IRExpr


def sums_in(output: te.Tensor) -> Sums:
    result = inlined(output(*(axis.var for axis in output.op.axis)))
    uses = [(tensor, index) for tensor, index in loads(result) if is_reduction(tensor)]
    if not uses:
        raise InputError(f"{output.op.name} sums nothing, so there is no contraction to tune")
    first, index = uses[0]
    spatial, reduced = (
        tuple(Axis(x.var, int(x.dom.extent)) for x in axes) for axes in (first.op.axis, first.op.reduce_axis)
    )
    stages: list[te.Tensor] = []
    for stage, at in uses:
        if len(at) != len(index) or not all(map(tvm_ffi.structural_equal, at, index)):
            raise InputError(
                f"the stages after {stage.op.name} must be elementwise: reductions that are read at "
                "different indices cannot be fused"
            )
        if not any(stage == other for other in stages):
            stages.append(stage)
    terms = tuple(_term(stage, spatial, reduced) for stage in stages)
    return Sums(stages, spatial, reduced, terms, index, result)


def reduction_in(inputs: Sequence[te.Tensor], output: te.Tensor) -> Reduction:
    """Raises InputError, saying why, unless `output` is sums with elementwise stages around them."""
    stages, spatial, reduced, terms, index, result = _split_as_read(sums_in(output), output)
    totals = tuple(tirx.Var("total", str(stage.dtype)) for stage in stages)

    def total_of(tensor: te.Tensor, at: list[IRExpr]) -> IRExpr:
        return totals[stages.index(tensor)] if is_reduction(tensor) else tensor(*at)

    written = _written(output, stages[0], index, spatial)
    spatial = tuple(sorted(spatial, key=_memory_order(written, spatial)))
    unrounded = uncast(result) if str(uncast(result).ty) == "float32" else result
    return Reduction(tuple(inputs), spatial, reduced, terms, written, map_loads(unrounded, total_of), totals)


def _split_as_read(sums: Sums, output: te.Tensor) -> Sums:
    """Where the output cuts an axis of the sums into several, as into heads, the sums take those instead."""
    axes = [Axis(x.var, int(x.dom.extent)) for x in output.op.axis]
    spatial, index, terms = [], [], sums.terms
    for axis, x in zip(sums.spatial, sums.at, strict=True):
        form = Linear.of(x, axes) or Linear()
        parts = sorted(form.steps, key=form.step, reverse=True)
        if len(parts) > 1 and form == Linear.flat(parts):
            own = [Axis(tirx.Var(part.var.name, "int32"), part.extent) for part in parts]
            whole = Linear.flat(own).at({part: part.var for part in own})
            terms = tuple(substitute(term, (axis.var, whole.astype(str(axis.var.ty)))) for term in terms)
            spatial += own
            index += [part.var for part in parts]
        else:
            spatial.append(axis)
            index.append(x)
    return sums._replace(spatial=tuple(spatial), at=index, terms=terms)


def _term(stage: te.Tensor, spatial: Sequence[Axis], reduced: Sequence[Axis]) -> IRExpr:
    """What `stage` adds up, in terms of the given axes."""
    name, body, own = stage.op.name, stage.op.body[stage.value_index], [*stage.op.axis, *stage.op.reduce_axis]
    if not _adds(body.combiner, stage.value_index):
        raise InputError(f"{name} must be a sum, and it reduces in some other way")
    if len(body.init):
        raise InputError(f"{name} must start from zero; add its `init` in a later stage")
    if [int(x.dom.extent) for x in own] != [axis.extent for axis in (*spatial, *reduced)]:
        raise InputError(
            f"reductions with different index shapes cannot be fused, and {name} has other axes than the rest"
        )
    term = body.source[stage.value_index]
    if earlier := [x for x, _ in loads(inlined(term)) if is_reduction(x) and not is_expert_of_row(x)]:
        raise InputError(f"{name} sums over the sums of {earlier[0].op.name}; tune each as its own kernel")
    if not isinstance(body.condition, tirx.IntImm):
        term = tirx.if_then_else(body.condition, term, tirx.const(0, str(term.ty)))
    pairs = zip(own, (*spatial, *reduced), strict=True)
    return substitute(term, *((x.var, axis.var + x.dom.min) for x, axis in pairs))


def _adds(combiner: tirx.CommReducer, which: int) -> bool:
    result, start = combiner.result[which], combiner.identity_element[which]
    if not isinstance(result, tirx.Add) or getattr(start, "value", None) != 0:
        return False
    sides = combiner.lhs[which], combiner.rhs[which]
    return all(side.same_as(result.a) or side.same_as(result.b) for side in sides)


def _written(output: te.Tensor, sums: te.Tensor, index: Sequence[IRExpr], spatial: Sequence[Axis]) -> Access:
    """Where each sum goes: the inverse of the way in which the output reads them.

    An index of the output may pick along one axis of the sums, or by its quotient and remainder along two.
    """
    axes = [Axis(x.var, int(x.dom.extent)) for x in output.op.axis]
    parts: dict[Axis, list[tuple[str, int, int, Axis]]] = {axis: [] for axis in axes}
    refusal = InputError(
        f"the stages after {sums.op.name} must be elementwise: {output.op.name} must read each sum once"
    )
    for x, target in zip(index, spatial, strict=True):
        divides = isinstance(x, tirx.FloorDiv | tirx.FloorMod) and isinstance(x.b, tirx.IntImm)
        form = Linear.of(x.a if divides else x, axes)
        if form is not None and list(form.steps.values()) == [1]:
            kind = type(x).__name__ if divides else "whole"
            parts[next(iter(form.steps))].append((kind, int(x.b) if divides else 1, form.constant, target))
        elif form is not None and not form.steps:  # an axis of extent 1, which takes any sum that is picked
            picked = (
                divmod(form.constant, int(x.b))[isinstance(x, tirx.FloorMod)] if divides else form.constant
            )
            if target.extent > 1:
                spare = next((axis for axis in axes if axis.extent == 1 and not parts[axis]), None)
                if spare is None:
                    raise refusal
                parts[spare].append(("whole", 1, picked, target))
        else:
            raise refusal

    inverse = []
    for axis, found in parts.items():
        kinds = sorted(kind for kind, *_ in found)
        fits = kinds in (["whole"], ["FloorDiv", "FloorMod"]) or (not kinds and axis.extent == 1)
        if not fits or len({part[1:3] for part in found}) > 1:
            raise refusal
        form = Linear({}, -found[0][2] if found else 0)
        for kind, divisor, _, target in found:
            if kind == "FloorMod" and target.extent != divisor:
                raise refusal
            form += Linear.flat([target]) * (divisor if kind == "FloorDiv" else 1)
        inverse.append(form)
    return Access(output, tuple(inverse))


def _memory_order(written: Access, spatial: Sequence[Axis]) -> Callable[[Axis], float]:
    """A key for sorting. An axis of extent 1 has no stride, and stays behind the axis before it."""
    strides, stride = {}, float("inf")
    for axis in spatial:
        strides[axis] = stride = written.offset.step(axis) or stride
    return lambda axis: -strides[axis]
