"""Find a chain of row reductions in a DAG: sums, maxima and minima that later stages may read back."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import te, tirx

from ..aliases import IRExpr, Var
from ..elementwise.nodes import IDENTITIES
from ..errors import InputError
from ..ir import mentions, substitute
from ..ops import operator_of
from ..ops.problem import Problem
from .access import Access, linear_access
from .axes import Axis, Fold, Linear
from .reduction import Sums
from .stages import inlined, is_reduction, loads, map_loads, stages_of

_COMBINERS = {tirx.Add: "sum", tirx.Max: "max", tirx.Min: "min"}


@dataclass(frozen=True, eq=False)
class Read:
    """One way in which a chain reads an input. Its formulas have `value` in place of the element."""

    tensor: te.Tensor
    index: tuple[IRExpr, ...]
    access: Access | None  # None unless the index is linear and stays inside the tensor
    value: Var

    @property
    def name(self) -> str:
        return str(self.tensor.op.name)

    def follows(self, fold: Fold) -> bool:
        return any(mentions(x, axis.var) for x in self.index for axis in fold.axes)


@dataclass(frozen=True, eq=False)
class RowReduction:
    combiner: str
    term: IRExpr
    total: Var  # stands for its result in later formulas


@dataclass(frozen=True, eq=False)
class Chain:
    rows: Fold
    columns: Fold
    reads: tuple[Read, ...]
    passes: tuple[tuple[RowReduction, ...], ...]  # those of one pass read only the totals of earlier ones
    result: IRExpr  # one element of the output
    output: Access

    @property
    def reductions(self) -> list[RowReduction]:
        return [x for each in self.passes for x in each]

    @property
    def keeps_columns(self) -> bool:
        """Otherwise the output has one element for each row."""
        return self.columns.extent == 1 or bool(self.output.offset.along(self.columns.axes).steps)

    def reads_in(self, formulas: Sequence[IRExpr]) -> list[Read]:
        return [read for read in self.reads if any(mentions(x, read.value) for x in formulas)]


def is_chain(output: te.Tensor) -> bool:
    """Whether the DAG is more than sums, each of which the output reads once."""
    stages = [x for x in stages_of(output) if is_reduction(x)]
    if any(combiner_of(x) != "sum" or any(map(is_reduction, stages_of(x)[1:])) for x in stages):
        return True
    return bool(stages) and all(
        math.prod(map(int, x.shape)) < math.prod(map(int, output.shape)) for x in stages
    )


def combiner_of(stage: te.Tensor) -> str:
    combiner, which = stage.op.body[stage.value_index].combiner, stage.value_index
    result, start = combiner.result[which], getattr(combiner.identity_element[which], "value", None)
    name, dtype = _COMBINERS.get(type(result)), str(stage.dtype)
    sides = combiner.lhs[which], combiner.rhs[which]
    if name and all(side.same_as(result.a) or side.same_as(result.b) for side in sides):
        # TVM starts a max from the least finite value, where a row of -inf needs -inf itself.
        bound = {"max": tirx.min_value, "min": tirx.max_value}.get(name)
        if start == IDENTITIES[name] or (bound and start == bound(dtype).value):
            return name
    raise InputError(f"{stage.op.name} must be a sum, a max or a min, and it reduces in some other way")


@functools.lru_cache(maxsize=256)
def chain_of(problem: Problem) -> Chain:
    operator = operator_of(problem)
    inputs = {
        x.name: te.placeholder(x.shape, x.dtype.storage, x.name) for x in operator.tensors(problem)[:-1]
    }
    output = operator.compute(problem, inputs)
    found = reductions_in(output)
    places = _places(output, found)
    axes = [*found.spatial, *found.reduced]
    totals = {stage: tirx.Var("total", "float32") for stage in found.stages}
    reads: list[Read] = []

    def named(tensor: te.Tensor, index: list[IRExpr]) -> IRExpr:
        if is_reduction(tensor):
            return totals[tensor]
        for read in reads:
            if read.tensor == tensor and all(map(tvm_ffi.structural_equal, read.index, index)):
                return read.value
        access, value = linear_access(tensor, index, axes), tirx.Var("element", str(tensor.dtype))
        reads.append(Read(tensor, tuple(index), access if access and not access.limits else None, value))
        return value

    waiting = [
        RowReduction(combiner_of(stage), map_loads(term, named), totals[stage])
        for stage, term in zip(found.stages, found.terms, strict=True)
    ]
    passes = []
    while waiting:
        passes.append(tuple(x for x in waiting if not any(mentions(x.term, y.total) for y in waiting)))
        waiting = [x for x in waiting if x not in passes[-1]]
    pairs = zip(output.op.axis, places, strict=True)
    result = map_loads(substitute(found.result, *((x.var, to.var if to else 0) for x, to in pairs)), named)
    written = Access(output, tuple(Linear.flat([axis] if axis else []) for axis in places))
    # Columns run in the order of the output's memory, if it has them.
    columns = [x for x in places if x in found.reduced] or found.reduced
    return Chain(Fold.of(found.spatial), Fold.of(columns), tuple(reads), tuple(passes), result, written)


def reductions_in(output: te.Tensor) -> Sums:
    """The stages of a chain, each after those that it reads. Raises InputError if they do not share rows."""
    result = inlined(output(*(axis.var for axis in output.op.axis)))
    stages = list(dict.fromkeys(_in_order(result)))
    spatial, reduced = _axes(stages[0].op.axis), _axes(stages[0].op.reduce_axis)
    terms = tuple(_term(stage, spatial, reduced) for stage in stages)
    for stage, term in zip(stages, terms, strict=True):
        _require_own_row(stage, term, [*spatial, *reduced], _long(spatial))

    stage, index = next(x for x in loads(result) if is_reduction(x[0]))
    axes = _axes(output.op.axis)
    rows = [next((axis for axis in axes if axis.var.same_as(x)), None) for x in _row_index(stage, index)]
    own = [axis for axis in dict.fromkeys(rows) if axis]
    if _extents(own) != _extents(_long(spatial)):
        raise InputError(
            f"{output.op.name} must have an axis for each of {stage.op.name}'s, and read it there"
        )
    _require_own_row(output, result, axes, own)
    at = [own[_long(spatial).index(x)].var if x.extent > 1 else tirx.const(0) for x in spatial]
    found = Sums(stages, spatial, reduced, terms, at, result)
    _places(output, found)
    return found


def _in_order(formula: IRExpr) -> Iterator[te.Tensor]:
    for stage in dict.fromkeys(x for x, _ in loads(formula) if is_reduction(x)):
        yield from _in_order(inlined(_element(stage)))
        yield stage


def _element(stage: te.Tensor) -> IRExpr:
    """What `stage` combines. Where its condition fails, that is the combiner's identity."""
    body, name = stage.op.body[stage.value_index], stage.op.name
    if len(body.init):
        raise InputError(f"{name} must start from nothing; bring its `init` in at a later stage")
    if "float" not in str(stage.dtype):
        raise InputError(f"{name} is {stage.dtype}, and a chain of reductions takes only floating point")
    term = body.source[stage.value_index]
    if isinstance(body.condition, tirx.IntImm):
        return term
    return tirx.if_then_else(body.condition, term, tirx.const(IDENTITIES[combiner_of(stage)], str(term.ty)))


def _term(stage: te.Tensor, spatial: Sequence[Axis], reduced: Sequence[Axis]) -> IRExpr:
    """In terms of the given axes. Axes of extent 1, such as `keepdims` leaves, do not count."""
    pairs = []
    for own, shared in (stage.op.axis, _long(spatial)), (stage.op.reduce_axis, _long(reduced)):
        if _extents(_long(_axes(own))) != _extents(shared):
            raise InputError(
                f"reductions with different index shapes cannot be fused, and {stage.op.name} has other "
                "axes than the rest"
            )
        rest = iter(shared)
        pairs += [(x.var, next(rest).var + x.dom.min if int(x.dom.extent) > 1 else x.dom.min) for x in own]
    return inlined(substitute(_element(stage), *pairs))


def _require_own_row(reader: te.Tensor, formula: IRExpr, axes: Sequence[Axis], row: Sequence[Axis]) -> None:
    for stage, index in (x for x in loads(formula) if is_reduction(x[0])):
        if [Linear.of(x, axes) for x in _row_index(stage, index)] != [Linear.flat([x]) for x in row]:
            raise InputError(
                f"{reader.op.name} must read {stage.op.name} at its own row; tune each as its own kernel"
            )


def _row_index(stage: te.Tensor, index: Sequence[IRExpr]) -> list[IRExpr]:
    return [x for x, size in zip(index, stage.shape, strict=True) if int(size) > 1]


def _places(output: te.Tensor, found: Sums) -> list[Axis | None]:
    """For each of the output's axes, the chain's axis that it stands for. One of extent 1 has none."""
    rows: Mapping[Var, Axis] = dict(zip(found.at, found.spatial, strict=True))
    axes, columns = _axes(output.op.axis), _long(found.reduced)
    others = [x for x in _long(axes) if x.var not in rows]
    if others and sorted(_extents(others)) != sorted(_extents(columns)):
        raise InputError(
            f"beside the rows of {found.stages[0].op.name}, {output.op.name} must have the reduced axes "
            f"{_extents(columns)} or none, and it has {_extents(others)}"
        )
    pairs = zip(*(sorted(each, key=lambda x: x.extent) for each in (others, columns)), strict=False)
    matched = dict(pairs)
    return [rows.get(x.var) or matched.get(x) for x in axes]


def _axes(variables: Sequence[tirx.IterVar]) -> tuple[Axis, ...]:
    return tuple(Axis(x.var, int(x.dom.extent)) for x in variables)


def _long(axes: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.extent > 1]


def _extents(axes: Sequence[Axis]) -> list[int]:
    return [axis.extent for axis in axes]
