"""grouped_gemm: the product of a mixture of experts, in which each run of A's rows has its own weights."""

import math
from collections.abc import Sequence

import numpy as np

from ..aliases import Index, IRExpr
from ..dtypes import INT32
from .gemm import multiply
from .operator import Formula, Operator, Placeholders, summed
from .problem import Arrays, Problem, Shape, Tensor, Values

OFFSETS = "offsets"
EXPERT_OF_ROW = "expert_of_row"  # tags a stage that is never computed: a tile scheduler stands in for it
MOST_EXPERTS = 4096  # each has two words of shared memory
EVENNESS = 2  # of the test data's routing: the concentration of a Dirichlet distribution


class GroupedGemm(Operator):
    """dense[start:end] = A[start:end] @ B[e], where `offsets[e]` is the end of expert e's rows.

    The offsets are read on the device. Rows past the last one belong to no expert, and are not written.
    """

    arguments = scalable = ("experts", "rows", "K", "N")
    layouts = ("NT", "NN")
    row_argument = "rows"

    def shapes(self, problem: Problem) -> list[Shape]:
        experts, rows, k, n = problem.args
        return [(rows, k), (experts, n, k) if problem.layout == "NT" else (experts, k, n), (rows, n)]

    def operands(self, problem: Problem) -> list[Tensor]:
        return [*super().operands(problem), Tensor(OFFSETS, problem.args[:1], INT32, 0)]

    def terms(self, problem: Problem) -> int:
        return problem.numbers[2]

    def obstacle(self, problem: Problem) -> str | None:
        if "bias" in problem.epilogue:
            return "grouped_gemm takes no bias, as each expert would need its own"
        if problem.args[0] > MOST_EXPERTS:
            return f"grouped_gemm takes up to {MOST_EXPERTS} experts, not {problem.args[0]}"
        return None

    def independent_arguments(self, problem: Problem) -> tuple[str, ...]:
        return ("N",)

    def traffic(self, problem: Problem) -> int:
        """The weights of an expert with no rows are never read."""
        experts, _, k, n = problem.numbers
        idle = experts - np.count_nonzero(typical_counts(*problem.args[:2]))
        return super().traffic(problem) - int(idle) * k * n * problem.in_dtype.size

    def structured_inputs(self, problem: Problem, rng: np.random.Generator) -> Arrays:
        return {OFFSETS: typical_counts(*problem.args[:2]).cumsum().astype(np.int32)}

    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        from tvm import te

        experts, rows, depth, n = problem.args
        e = te.reduce_axis((0, experts), "e")
        expert = te.compute(
            (rows,),
            lambda i: te.sum((inputs[OFFSETS](e) <= i).astype("int32"), axis=e),
            name="expert",
            tag=EXPERT_OF_ROW,
        )

        def factors(index: Sequence[Index], k: Sequence[Index]) -> Sequence[IRExpr]:
            i, j = index
            return inputs["A"](i, *k), inputs["B"](
                expert(i), *((j, *k) if problem.layout == "NT" else (*k, j))
            )

        return summed(problem, (rows, n), (depth,), factors)

    def values(self, problem: Problem, inputs: Arrays) -> Values:
        """A row that is not written is NaN, as an output is before a check."""
        sums, ends = np.full(self.shapes(problem)[-1], math.nan), inputs[OFFSETS]
        for weights, start, end in zip(inputs["B"], [0, *ends], ends, strict=False):
            multiply(
                inputs["A"][start:end], weights.T if problem.layout == "NT" else weights, sums[start:end]
            )
        return sums


def typical_counts(experts: int, rows: int) -> np.ndarray:
    """The routing for which kernels are timed and estimated: random, somewhat uneven, and always the same."""
    rng = np.random.default_rng(0)
    return rng.multinomial(rows, rng.dirichlet(np.full(experts, EVENNESS)))


OPERATORS = {"grouped_gemm": GroupedGemm()}
