"""An RMSNorm folded into the product that follows it.

A row's scale does not vary along k, so it can wait until the row's sums are complete. The norm's weight does
vary, and is no input: a caller multiplies the product's weights by it once.
"""

import numpy as np

from ..aliases import TeTensor
from ..dtypes import BFLOAT16, FLOAT16, Array
from ..errors import InputError, unknown
from .operator import Formula, Operator
from .problem import Problem, Values

NORMS = ("rms",)
SPREADS = (-9, 3)  # of the test data's rows, as powers of two: from those where epsilon counts


def check(problem: Problem, operator: Operator) -> None:
    if problem.norm not in NORMS:
        raise unknown("norm", problem.norm, NORMS)
    if not operator.folds_norms:
        raise InputError(f"{problem.op} takes no norm; on a GPU, gemm and dual_gemm do")
    if problem.in_dtype not in (FLOAT16, BFLOAT16):
        raise InputError(f"a folded norm needs in_dtype float16 or bfloat16, not {problem.in_dtype.name}")
    if problem.layout[0] == "T":
        raise InputError(
            f"a folded norm needs A stored as [M, K], and layout {problem.layout} has it as [K, M]"
        )


def scaled_formulas(problem: Problem, a: TeTensor, sums: list[Formula]) -> list[Formula]:
    from tvm import te, tirx

    rows, depth, _ = problem.args
    k = te.reduce_axis((0, depth), "k")
    squares = te.compute(
        (rows,), lambda i: te.sum(a(i, k).astype("float32") * a(i, k).astype("float32"), axis=k), "squares"
    )
    scale = te.compute((rows,), lambda i: tirx.rsqrt(squares(i) * (1 / depth) + problem.epsilon), "row_scale")

    def scaled(total: Formula) -> Formula:
        return lambda i, j: total(i, j) * scale(i)

    return list(map(scaled, sums))


def scaled_values(problem: Problem, a: Array, sums: list[Values]) -> list[Values]:
    mean_squares = np.square(a.astype(np.float64)).mean(axis=1, keepdims=True)
    return [x / np.sqrt(mean_squares + problem.epsilon) for x in sums]


def random_rows(problem: Problem, rng: np.random.Generator) -> Array:
    """Each has its own spread, so that another row's scale would not pass."""
    rows, depth, _ = problem.args
    spreads = np.exp2(rng.uniform(*SPREADS, (rows, 1)), dtype=np.float32)
    return (rng.standard_normal((rows, depth), np.float32) * spreads).astype(problem.in_dtype.numpy)
