"""dual_gemm: two products of one input, of which the first gates the second, as in SwiGLU."""

from ..dtypes import BFLOAT16, FLOAT16
from ..elementwise.nodes import Node, total
from .epilogue import ACTIVATIONS, EPILOGUES
from .gemm import Gemm
from .problem import Problem, Values

LARGEST_SUM = 6  # in the test data


class DualGemm(Gemm):
    """dense = activation(A @ B1) * (A @ B2)"""

    weight_names = ("B1", "B2")
    in_dtypes = (FLOAT16, BFLOAT16)
    layouts = ("NT", "NN")
    activations = ACTIVATIONS
    is_product = False

    def combined(self, problem: Problem) -> Node:
        return EPILOGUES[problem.activation].formula(total(0)) * total(1)

    def flops(self, problem: Problem) -> int:
        return 2 * super().flops(problem)

    def tolerance(self, problem: Problem, expected: Values) -> float:
        """Each sum's error is multiplied by the other sum."""
        return 2 * LARGEST_SUM * super().tolerance(problem, expected)


OPERATORS = {"dual_gemm": DualGemm()}
