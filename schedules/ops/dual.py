"""dual_gemm: two products of one input, of which the first gates the second, as in SwiGLU."""

from ..dtypes import BFLOAT16, FLOAT16
from ..elementwise.nodes import Node, total
from .epilogue import ACTIVATIONS, EPILOGUES
from .gemm import Gemm
from .operator import Formula, Placeholders
from .problem import Arrays, Problem, Values

LARGEST_SUM = 6  # in the test data


class DualGemm(Gemm):
    """dense = activation(A @ B1) * (A @ B2)"""

    weight_names = ("B1", "B2")
    in_dtypes = (FLOAT16, BFLOAT16)
    layouts = ("NT", "NN")
    activations = ACTIVATIONS
    is_product = False

    def formulas(self, problem: Problem, inputs: Placeholders) -> list[Formula]:
        return [self.formula(problem, inputs, name) for name in self.weight_names]

    def totals(self, problem: Problem, inputs: Arrays) -> list[Values]:
        return [self.values(problem, inputs, name) for name in self.weight_names]

    def combined(self, problem: Problem) -> Node:
        return EPILOGUES[problem.activation].formula(total(0)) * total(1)

    def flops(self, problem: Problem) -> int:
        return 2 * super().flops(problem)

    def tolerance(self, problem: Problem, expected: Values) -> float:
        """Each sum's error is multiplied by the other sum."""
        return 2 * LARGEST_SUM * super().tolerance(problem, expected)


OPERATORS = {"dual_gemm": DualGemm()}
