"""Find the matrix product in a reduction, by asking which factor varies along each axis."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ..aliases import Buffer, Index, IRExpr
from ..dtypes import FLOAT8, DType, accumulator_type
from ..errors import InputError
from ..ir import is_call, mentions
from ..ops.problem import Problem
from ..ops.quantization import PackedLayout
from .access import access_in
from .axes import Axis, Fold, Linear, Place
from .concatenation import Concatenation
from .operand import Operand
from .reduction import Reduction, reduction_of
from .stages import are_equal, inlined, is_expert_of_row, is_load, loads, map_loads, uncast


@dataclass(frozen=True, eq=False)
class Contraction:
    """sums[batch, i, j] = the sum over k of a[batch, i, k] * b[batch, j, k]. Each index folds some axes."""

    reduction: Reduction
    a: Operand
    b: Operand
    epilogue_concatenations: tuple[Concatenation, ...] = ()  # that it reads as whole tensors
    more: tuple[Operand, ...] = ()  # in a dual product: what `a` is also multiplied by, into sums of its own
    has_experts: bool = False  # if so, `b`'s batch is the expert, and `a` and the output have none
    quantization: PackedLayout | None = None  # of all operands but `a`
    has_block_scales: bool = False

    @property
    def name(self) -> str:
        return self.reduction.name

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.a, self.b, *self.more

    @property
    def terms(self) -> int:
        return 1 + len(self.more)

    @property
    def inputs(self) -> list[te.Tensor]:
        """The DAG's, and the packed copies and concatenations that stand in for them."""
        copies = (x.access.tensor for x in self.operands if x.source and x.access)
        return [*self.reduction.inputs, *copies, *(x.whole.tensor for x in self.concatenations)]

    @property
    def concatenations(self) -> list[Concatenation]:
        return [*(x.concatenation for x in self.operands if x.concatenation), *self.epilogue_concatenations]

    @property
    def folds(self) -> tuple[Fold, Fold, Fold]:
        """Of the output: batch, i and j."""
        return self.a.batch, self.a.position, self.b.position

    @property
    def batches(self) -> int:
        return self.a.batch.extent

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.position.extent, self.b.position.extent

    @property
    def depth(self) -> int:
        return self.a.k.extent

    @property
    def contiguous(self) -> int:
        """A store along j may take any count of elements that divides this one."""
        return self.reduction.output.contiguous(self.b.position, self.folds[:2])

    @property
    def is_dense(self) -> bool:
        """Whether the output is the sums themselves, row by row."""
        output = self.reduction.output
        in_order = output.offset == Linear.flat([axis for fold in self.folds for axis in fold.axes])
        return in_order and not output.limits and all(fold.run == fold.pitch for fold in self.folds)

    def map_operands(self, change: Callable[[Operand], Operand]) -> "Contraction":
        a, b, *more = map(change, self.operands)
        return dataclasses.replace(self, a=a, b=b, more=tuple(more))

    def with_k(self, k: Fold) -> "Contraction":
        return self.map_operands(lambda x: dataclasses.replace(x, k=k))

    def offset(self, *index: Index) -> Index:
        """Of sums[index] in the output, in elements."""
        offset = self.reduction.output.offset
        return (
            sum(fold.offset(offset, x) for fold, x in zip(self.folds, index, strict=True)) + offset.constant
        )

    def in_output(self, *index: Index) -> list[IRExpr]:
        """The conditions for sums[index] to be part of the output, given that it is within `shape`."""
        unpadded = [test for fold, x in zip(self.folds, index, strict=True) for test in fold.unpadded(x)]
        return unpadded + self.reduction.output.inside(self._place(*index))

    def epilogue(
        self, totals: Sequence[IRExpr], *index: Index, buffers: Mapping[str, Buffer] | None = None
    ) -> IRExpr:
        """The epilogue of sums[index], which are `totals`. Its reads are safe even outside the output."""
        real = (
            x - tirx.max(x % fold.pitch - (fold.run - 1), 0) if fold.run < fold.pitch else x
            for fold, x in zip(self.folds, index, strict=True)
        )
        return self.reduction.epilogue(totals, self._place(*real), buffers)

    def _place(self, *index: Index) -> Place:
        return {
            axis: at for fold, x in zip(self.folds, index, strict=True) for axis, at in fold.split(x).items()
        }


def product_of(problem: Problem, dtype: DType) -> Contraction:
    """With B's packed layout and any block scales, which a DAG spells out only as arithmetic."""
    reduction = reduction_of(problem)
    if problem.scales == "block":  # they are the last factor of the term, and a rule applies them
        reduction = dataclasses.replace(reduction, terms=tuple(x.a for x in reduction.terms))
    product = contraction_in(reduction, dtype)
    if problem.weight_dtype:
        product = product.map_operands(lambda x: dataclasses.replace(x, transposed=False))
    quantization = PackedLayout.of(problem) if problem.weight_dtype else None
    return dataclasses.replace(product, quantization=quantization, has_block_scales=problem.scales == "block")


def contraction_in(reduction: Reduction, dtype: DType) -> Contraction:
    """Raises InputError, saying why, if tensor cores have nothing to multiply."""
    factors, experts = _by_expert(_factors(reduction, dtype))
    varies = [[x for x in reduction.spatial if mentions(inlined(factor), x.var)] for factor in factors]
    batch = [axis for axis in reduction.spatial if axis in varies[0] and axis in varies[1]]
    # An axis along which neither varies only repeats sums, and can go with either.
    second = [axis for axis in varies[1] if axis not in batch]
    sides = [[axis for axis in reduction.spatial if axis not in batch + second], second]
    if len(factors) == 2 and _owns_columns(reduction, sides[0], second):
        factors, sides = factors[::-1], sides[::-1]

    operands: list[Operand] = []
    for number, factor in enumerate(factors):
        name, axis = _name(factor), min(number, 1)
        while any(x.name == name for x in operands):
            name += "_2"
        operands.append(Operand(
            name, axis, dtype, Fold.of(experts if axis and experts else batch), Fold.of(sides[axis]),
            Fold.of(reduction.reduced), factor, access_in(factor, [*reduction.axes, *experts]),
            _is_transposed(factor, sides[axis]), term=number - axis,
        ))  # fmt: skip
    a, b, *more = operands
    if more and (varies[2] != varies[1] or dtype == FLOAT8 or any(map(_slides, operands))):
        raise InputError(
            f"the two sums of {reduction.name} can share tensor cores only if they are alike, "
            "have no sliding window, and are not in fp8"
        )
    product = Contraction(reduction, a, b, more=tuple(more), has_experts=bool(experts))
    return product.with_k(Fold.of(_in_memory_order(reduction, a, b)))


def _factors(reduction: Reduction, dtype: DType) -> list[IRExpr]:
    """Of one term. Or of two terms that share one, which then comes first."""
    first, *others = (_factors_of(term, reduction.name, dtype) for term in reduction.terms[:2])
    if len(reduction.terms) == 1:
        return first
    for (shared, own), (same, other) in itertools.product(*((x, x[::-1]) for x in (first, *others))):
        if len(reduction.terms) == 2 and are_equal(shared, same):
            return [shared, own, other]
    raise InputError(
        f"{reduction.name} needs {len(reduction.terms)} accumulators, and tensor-core kernels have one, "
        "or two whose products share a factor"
    )


def _factors_of(term: IRExpr, name: str, dtype: DType) -> list[IRExpr]:
    factors = [term.a, term.b] if isinstance(term, tirx.Mul) else [term, tirx.const(1, dtype.storage)]
    wide = accumulator_type(dtype).storage
    factors = [_narrowed(x) if str(x.ty) == wide != dtype.storage else x for x in factors]
    if str(term.ty) != wide or any(str(x.ty) != dtype.storage for x in factors):
        raise InputError(
            f"tensor cores sum products of two {dtype.storage} factors in {wide}, "
            f"and the terms of {name} are not such products"
        )
    return factors


def _by_expert(factors: list[IRExpr]) -> tuple[list[IRExpr], list[Axis]]:
    """A tile's rows all have one expert, so the expert is a batch axis of the weights alone."""
    stage = next((x for x, _ in loads(factors[-1]) if is_expert_of_row(x)), None)
    if stage is None:
        return factors, []
    expert = Axis(tirx.Var("expert", "int32"), int(stage.op.reduce_axis[0].dom.extent))
    weights = map_loads(factors[-1], lambda x, index: expert.var if is_expert_of_row(x) else x(*index))
    return [*factors[:-1], weights], [expert]


def _slides(x: Operand) -> bool:
    """Whether one of its indices moves with both its position and k."""
    reads = (at for _, index in loads(inlined(x.factor)) for at in index)
    moves = (
        all(any(mentions(at, axis.var) for axis in fold.axes) for fold in (x.position, x.k)) for at in reads
    )
    return any(moves) and (x.access is None or any(index.repeats for index in x.access.index))


def _narrowed(factor: IRExpr) -> IRExpr:
    """Without the cast that widens it, which may also lie in both branches of a select."""
    if is_call(factor, "prim.if_then_else"):
        then, otherwise = map(_narrowed, factor.args[1:])
        if str(then.ty) == str(otherwise.ty):
            return tirx.if_then_else(factor.args[0], then, otherwise)
    return uncast(factor)


def _owns_columns(reduction: Reduction, side: list[Axis], other: list[Axis]) -> bool:
    """Stores run along j, so j goes to the factor with the longer run at the output's end."""
    free = [axis for axis in reduction.spatial if axis in side + other]
    if reduction.output.limits or any(len(x.along(free).steps) > 1 for x in reduction.output.index[-1:]):
        free = [axis for axis in free if axis.extent == max(x.extent for x in free[-2:])] or free
    return bool(free) and free[-1] in side


def _name(factor: IRExpr) -> str:
    if read := loads(inlined(factor)):
        return str(read[0][0].op.name)
    return str(factor.args[0].op.name) if is_load(factor) else "ones"


def _is_transposed(factor: IRExpr, side: list[Axis]) -> bool:
    last = [index[-1] for _, index in loads(inlined(factor))[:1]]
    return any(mentions(x, axis.var) for x in last for axis in side)


def _in_memory_order(reduction: Reduction, *operands: Operand) -> list[Axis]:
    """The axes of k, as they lie in an operand that is read along k."""
    for x in sorted(operands, key=lambda x: x.transposed):
        if x.access:
            strides = x.access.offset
            return sorted(reduction.reduced, key=lambda axis: -abs(strides.step(axis)))
    return list(reduction.reduced)
