"""Matrix products: gemm, bmm and gemv."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..aliases import Index, IRExpr
from ..dtypes import Array
from . import folded_norm, scaling
from .operator import Formula, Operator, Placeholders, summed
from .problem import Arrays, Problem, Shape, Tensor, Values
from .quantization import STRIP, PackedLayout, scales_name

LAYOUTS = ("NT", "NN", "TN", "TT")
BLOCK = 2**24  # elements of an operand that the reference holds in float64 at a time


class Gemm(Operator):
    """dense = A @ B. Arguments before M are batch axes."""

    layouts: tuple[str, ...] = LAYOUTS
    weight_names: tuple[str, ...] = ("B",)

    def __init__(self, *batch: str) -> None:
        self.arguments = self.scalable = (*batch, "M", "K", "N")
        if not batch:
            self.row_argument, self.takes_quantized_weights, self.scalings = "M", True, scaling.SCALINGS
            self.folds_norms = True

    def shapes(self, problem: Problem) -> list[Shape]:
        *batch, m, k, n = problem.args
        return [(*batch, *pair) for pair in (*_stored(problem, m, k, n), (m, n))]

    def operands(self, problem: Problem) -> list[Tensor]:
        a, b = super().operands(problem)
        if problem.weight_dtype:
            layout = PackedLayout.of(problem)
            return [a, *(x for name in self.weight_names for x in layout.tensors(name, problem.in_dtype))]
        return [a, *(dataclasses.replace(b, name=name) for name in self.weight_names)]

    def weights(self, problem: Problem) -> tuple[str, ...]:
        return tuple(x.name for x in self.operands(problem)[1:])

    def terms(self, problem: Problem) -> int:
        return problem.numbers[-2]

    def independent_arguments(self, problem: Problem) -> tuple[str, ...]:
        return tuple(name for name in self.arguments if name != "K")

    def period_granule(self, problem: Problem, argument: str) -> int:
        if argument == "N" and problem.scales == "block":
            return scaling.BLOCK
        return STRIP if argument == "N" and problem.weight_dtype else 1

    def spread(self, problem: Problem) -> float:
        """A's normalised rows have unit variance, so the weights alone must be small."""
        return super().spread(problem) ** (2 if problem.norm else 1)

    def structured_inputs(self, problem: Problem, rng: np.random.Generator) -> Arrays:
        inputs: dict[str, Array] = {"A": folded_norm.random_rows(problem, rng)} if problem.norm else {}
        for name in self.weight_names if problem.weight_dtype else ():
            packed = PackedLayout.of(problem).random(problem.in_dtype, self.spread(problem), rng)
            inputs[name], inputs[scales_name(name)] = packed
        return inputs

    def formulas(self, problem: Problem, inputs: Placeholders) -> list[Formula]:
        sums = [self.formula(problem, inputs, name) for name in self.weight_names]
        return folded_norm.scaled_formulas(problem, inputs["A"], sums) if problem.norm else sums

    def totals(self, problem: Problem, inputs: Arrays) -> list[Values]:
        sums = [self.values(problem, inputs, name) for name in self.weight_names]
        return folded_norm.scaled_values(problem, inputs["A"], sums) if problem.norm else sums

    def formula(self, problem: Problem, inputs: Placeholders, weights: str = "B") -> Formula:
        a, b = inputs["A"], inputs[weights]
        if problem.weight_dtype:
            b = PackedLayout.of(problem).stage(b, inputs[scales_name(weights)])

        def factors(index: Sequence[Index], over: Sequence[Index]) -> Sequence[IRExpr]:
            (*batch, i, j), (k,) = index, over
            found = [x(*batch, *at) for x, at in zip((a, b), _stored(problem, i, k, j), strict=True)]
            if problem.scales == "block":
                scale_a, scale_b = (inputs[name] for name in scaling.SCALES)
                found.append(scale_a(i, k // scaling.BLOCK) * scale_b(j // scaling.BLOCK, k // scaling.BLOCK))
            return found

        return summed(problem, self.shapes(problem)[-1], (self.terms(problem),), factors)

    def values(self, problem: Problem, inputs: Arrays, weights: str = "B") -> Values:
        a, b = inputs["A"], inputs[weights]
        if problem.weight_dtype:
            b = PackedLayout.of(problem).dequantize(b, inputs[scales_name(weights)])
        a, b = (x.mT if way == "T" else x for x, way in zip((a, b), problem.layout, strict=True))
        if problem.scales == "block":
            scale_a, scale_b = (inputs[name] for name in scaling.SCALES)
            a = scaling.times_block_scales(a, scale_a, 1)
            b = scaling.times_block_scales(b.T, scale_b, scaling.BLOCK).T
        sums = np.empty(self.shapes(problem)[-1])
        for batch in np.ndindex(sums.shape[:-2]):
            multiply(a[batch], b[batch], sums[batch])
        return sums


class Gemv(Operator):
    """dense = A @ B, where B is a vector."""

    arguments = scalable = ("M", "K")

    def shapes(self, problem: Problem) -> list[Shape]:
        m, k = problem.args
        return [(m, k), (k,), (m,)]

    def terms(self, problem: Problem) -> int:
        return problem.numbers[1]

    def independent_arguments(self, problem: Problem) -> tuple[str, ...]:
        return ("M",)

    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        m, depth = problem.args
        return summed(problem, (m,), (depth,), lambda i, k: (inputs["A"](*i, *k), inputs["B"](*k)))

    def values(self, problem: Problem, inputs: Arrays) -> Values:
        sums = np.empty(problem.args[0])
        multiply(inputs["A"], inputs["B"][:, None], sums[:, None])
        return sums


def _stored(problem: Problem, i: Index, k: Index, j: Index) -> tuple[Index, Index]:
    """The last two indices of A and of B."""
    return (i, k) if problem.layout[0] == "N" else (k, i), (k, j) if problem.layout[1] == "N" else (j, k)


def multiply(a: Array, b: Array, out: Values) -> None:
    step = max(1, BLOCK // len(b))
    for j in range(0, b.shape[1], step):
        columns = b[:, j : j + step].astype(np.float64)
        for i in range(0, len(a), step):
            out[i : i + step, j : j + step] = a[i : i + step].astype(np.float64) @ columns


OPERATORS = {"gemm": Gemm(), "bmm": Gemm("batch"), "gemv": Gemv()}
