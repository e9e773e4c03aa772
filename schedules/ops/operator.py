"""What an operator provides, and what all get for free: fp8's scales, an epilogue and rounding."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from ..aliases import Index, IRExpr, TeTensor
from ..dtypes import FLOAT8, OUTPUTS, DType, accumulator_type
from ..elementwise.nodes import Node, total
from ..kernel import ROWS
from . import fp16_sums
from .epilogue import expand
from .problem import Arrays, Problem, Shape, Tensor, Values
from .scaling import scale_tensors, scaled

Placeholders: TypeAlias = Mapping[str, TeTensor]  # by tensor name
Formula: TypeAlias = Callable[..., IRExpr]  # an output index -> the TVM expression of its value, unrounded


class Operator(ABC):
    """The inputs are named A and B and the output dense, so stages have the same names everywhere."""

    arguments: tuple[str, ...]
    may_be_zero: tuple[str, ...] = ()
    per_axis: tuple[str, ...] = ()  # the arguments that may have a value for each of the `axes`
    axes = ""  # of an image, a letter each
    takes_groups = False
    is_product = True  # whether it is one sum of the products of two factors
    is_chain = False  # whether it reduces rows in other ways than by sums, or reads the reductions back
    is_norm = False  # whether it takes `epsilon` and `residual`
    scalable: tuple[str, ...]  # the arguments that a check on the CPU may shrink
    in_dtypes: tuple[DType, ...] = tuple(OUTPUTS)
    out_dtypes: Mapping[DType, tuple[DType, ...]] = OUTPUTS  # for each in_dtype
    layouts: tuple[str, ...] = ("NT",)
    channel_axis = -1  # of the output; a bias runs along it
    row_argument = ""  # the one that may be given at run time
    key_argument = ""  # a second one, of which every kernel takes the whole range
    takes_attention_keys = False
    step_cost = 1  # of one step along k in the emulator, against a plain product's
    untiled: tuple[str, ...] = ()  # independent arguments that no tile spans, so that any period will do
    takes_quantized_weights = False
    folds_norms = False
    scalings: tuple[str, ...] = ("tensor",)  # of fp8 operands
    activations: tuple[str, ...] = ()  # that `activation` may name

    @property
    def kernel_kind(self) -> str:
        """Empty for a product. Kernels of different kinds share neither knobs nor an analytic model."""
        return "attention" if self.takes_attention_keys else "chain" if self.is_chain else ""

    @abstractmethod
    def shapes(self, problem: Problem) -> list[Shape]:
        """Of A, of B if there is one, and of the output."""

    @abstractmethod
    def terms(self, problem: Problem) -> int:
        """How many terms one output element sums."""

    @abstractmethod
    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        """Builds the `te.compute` stages over the placeholders in `inputs`."""

    @abstractmethod
    def values(self, problem: Problem, inputs: Arrays) -> Values:
        """The output before any epilogue, worked out without TVM."""

    def formulas(self, problem: Problem, inputs: Placeholders) -> list[Formula]:
        """One for each of its sums."""
        return [self.formula(problem, inputs)]

    def totals(self, problem: Problem, inputs: Arrays) -> list[Values]:
        """The values of each of its sums."""
        return [self.values(problem, inputs)]

    def combined(self, problem: Problem) -> Node:
        """What the named epilogue starts from, in terms of the sums."""
        return scaled(problem, total())

    def obstacle(self, problem: Problem) -> str | None:
        """Why the arguments, each valid alone, make no sense together."""
        return None

    def simpler(self, problem: Problem, share: Fraction) -> Iterator[Problem]:
        """For a check on the CPU: the problem with a `share` of something that is not scalable by itself."""
        yield from ()

    def resized(self, problem: Problem, argument: str, size: int) -> Problem:
        """The problem with one scalable or independent argument changed, and whatever must follow it."""
        args = (size if name == argument else x for name, x in zip(self.arguments, problem.args, strict=True))
        return dataclasses.replace(problem, args=tuple(args))

    def skips_masked_terms(self, problem: Problem) -> bool:
        """Whether a factor's zero padding stands for terms that do not exist, rather than for zeros.

        The two differ where the other factor is infinite or NaN. If so, `rules/repair.py` adds a kernel.
        """
        return False

    def independent_arguments(self, problem: Problem) -> tuple[str, ...]:
        """Those along which the same work is repeated on other data, as it is along a batch.

        Inputs that repeat along one give an output that repeats, which makes a large reference cheap.
        """
        return ()

    def period_granule(self, problem: Problem, argument: str) -> int:
        """Inputs can repeat along an independent argument only with a multiple of this period."""
        return 1

    def structured_inputs(self, problem: Problem, rng: np.random.Generator) -> Arrays:
        """Test data for those inputs whose elements cannot be drawn one by one."""
        return {}

    def weights(self, problem: Problem) -> tuple[str, ...]:
        """The names of the inputs that `freeze` holds constant."""
        return tuple(x.name for x in self.tensors(problem) if x.name == "B")

    def flops(self, problem: Problem) -> int:
        return 2 * math.prod(self.shapes(problem)[-1]) * self.terms(problem)

    def traffic(self, problem: Problem) -> int:
        """The least bytes that a kernel moves."""
        return sum(tensor.bytes for tensor in self.tensors(problem))

    def spread(self, problem: Problem) -> float:
        """Of test inputs that give the outputs unit variance, where activations bend."""
        return float(self.terms(problem) ** (-0.5 / (len(self.shapes(problem)) - 1)))

    def tolerance(self, problem: Problem, expected: Values) -> float:
        """How far a correct kernel may be from `expected`, apart from its last rounding."""
        # Tensor cores truncate at each addition, so errors grow with the number of terms rather
        # than with its root; fp8 units keep only some 14 bits as they add.
        error = 1e-5 + self.terms(problem) * 2**-23
        if problem.in_dtype == FLOAT8:
            error += 2**-8
        return error * _largest_gate(problem)

    def tensors(self, problem: Problem) -> list[Tensor]:
        """The inputs, then the output."""
        if rows := problem.rows:
            most, more = (self.tensors(problem.at_rows(x)) for x in (rows[-1], rows.stop))
            return [
                dataclasses.replace(x, extents=(ROWS, *[""] * (len(x.shape) - 1)))
                if x.shape != y.shape
                else x
                for x, y in zip(most, more, strict=True)
            ]
        return [
            *self.operands(problem),
            *scale_tensors(problem),
            *self._expanded(problem)[1],
            self._output(problem),
        ]

    def operands(self, problem: Problem) -> list[Tensor]:
        """The first of the inputs: all but fp8's scales and the epilogue's."""
        shapes, spread = self.shapes(problem)[:-1], self.spread(problem)
        return [Tensor(name, x, problem.in_dtype, spread) for name, x in zip("AB", shapes, strict=False)]

    def epilogue(self, problem: Problem) -> Node:
        """An unrounded output element, in terms of its sum. Code, reference and cost all read this."""
        return self._expanded(problem)[0]

    def compute(self, problem: Problem, inputs: Placeholders) -> TeTensor:
        """The output, as a `te.compute` DAG over the placeholders in `inputs`."""
        from tvm import te

        from ..elementwise.to_tvm import to_tvm

        formulas, epilogue = self.formulas(problem, inputs), self.epilogue(problem)

        def element(*index: Index) -> IRExpr:
            totals = [formula(*index) for formula in formulas]
            return to_tvm(epilogue, inputs, index, totals).astype(problem.out_dtype.storage)

        return te.compute(self.shapes(problem)[-1], element, name="dense")

    def answer(self, problem: Problem, inputs: Arrays) -> tuple[Values, float]:
        """The reference and its tolerance."""
        expected = self.reference(problem, inputs)
        tolerance = self.tolerance(problem, expected)
        if problem.sums_in_fp16:
            largest = float(np.abs(self.values(problem, inputs) if problem.epilogue else expected).max())
            tolerance += fp16_sums.error_bound(self.terms(problem), 1, largest) * _largest_gate(problem)
        return expected, tolerance

    def reference(self, problem: Problem, inputs: Arrays) -> Values:
        values, *others = map(np.ascontiguousarray, self.totals(problem, inputs))
        if (epilogue := self.epilogue(problem)) != total():
            from ..elementwise.to_numpy import apply_in_place  # which loads SciPy

            apply_in_place(epilogue, [values, *others], inputs)
        return values

    def _output(self, problem: Problem) -> Tensor:
        return Tensor("dense", self.shapes(problem)[-1], problem.out_dtype)

    def _expanded(self, problem: Problem) -> tuple[Node, list[Tensor]]:
        return expand(problem.epilogue, self.combined(problem), self._output(problem), self.channel_axis)


def _largest_gate(problem: Problem) -> int:
    """In the test data. It multiplies a sum's error."""
    return 6 if "gate" in problem.epilogue else 1


def summed(
    problem: Problem,
    shape: Shape,
    over: Shape,
    factors: Callable[[Sequence[Index], Sequence[Index]], Sequence[IRExpr]],
) -> Formula:
    """A stage that sums the product of `factors(index, k)` over every k within `over`."""
    from tvm import te

    wide = accumulator_type(problem.in_dtype).storage
    k = tuple(te.reduce_axis((0, extent), f"k{number}") for number, extent in enumerate(over))

    def element(*index: Index) -> IRExpr:
        first, *rest = (factor.astype(wide) for factor in factors(index, k))
        return te.sum(math.prod(rest, start=first), axis=list(k))

    sums: Formula = te.compute(shape, element, name="sums")
    return sums
