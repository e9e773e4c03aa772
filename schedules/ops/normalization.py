"""softmax, rms_norm and layer_norm: each element is rescaled by reductions of its own row."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..aliases import Index, IRExpr
from ..dtypes import BFLOAT16, FLOAT16, FLOAT32, OUTPUTS
from .operator import Formula, Operator, Placeholders
from .problem import Arrays, Problem, Shape, Tensor, Values


class RowOperator(Operator):
    arguments = scalable = ("rows", "columns")
    row_argument = "rows"
    in_dtypes = (FLOAT16, BFLOAT16, FLOAT32)
    out_dtypes = OUTPUTS | {FLOAT32: (FLOAT32,)}
    is_product = False
    is_chain = True

    def shapes(self, problem: Problem) -> list[Shape]:
        return [problem.args, problem.args]

    def terms(self, problem: Problem) -> int:
        return problem.numbers[1]

    def flops(self, problem: Problem) -> int:
        return 2 * math.prod(problem.numbers)

    def independent_arguments(self, problem: Problem) -> tuple[str, ...]:
        return ("rows",)

    def spread(self, problem: Problem) -> float:
        return 1

    def structured_inputs(self, problem: Problem, rng: np.random.Generator) -> Arrays:
        """Each row has its own mean and spread, so that another row's reductions would not pass."""
        values, rows = rng.standard_normal(problem.args, np.float32), problem.numbers[0]
        values *= rng.uniform(0.5, 2, (rows, 1))
        values += rng.uniform(-1, 1, (rows, 1))
        return {"A": values.astype(problem.in_dtype.numpy)}

    def tolerance(self, problem: Problem, expected: Values) -> float:
        largest = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        return 2**-16 * float(largest) + float(ml_dtypes.finfo(problem.out_dtype.numpy).smallest_subnormal)


class Softmax(RowOperator):
    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        from tvm import te, tirx

        def x(i: Index, j: Index) -> IRExpr:
            return inputs["A"][i, j].astype("float32")

        largest = _over_row(problem, te.max, x, "largest")
        total = _over_row(problem, te.sum, lambda i, k: tirx.exp(x(i, k) - largest(i)), "total")
        return lambda i, j: tirx.exp(x(i, j) - largest(i)) * (1.0 / total(i))

    def values(self, problem: Problem, inputs: Arrays) -> Values:
        x = inputs["A"].astype(np.float64)
        with np.errstate(invalid="ignore"):  # a row of -inf is NaN
            powers = np.exp(x - x.max(axis=1, keepdims=True))
        shares: Values = powers / powers.sum(axis=1, keepdims=True)
        return shares


class RmsNorm(RowOperator):
    """dense = x / sqrt(mean(x^2) + epsilon) * weight, where x is A, or A + residual unrounded."""

    parameters: tuple[str, ...] = ("weight",)
    is_norm = True

    def operands(self, problem: Problem) -> list[Tensor]:
        shapes = {"A": problem.args} | dict.fromkeys(self.parameters, problem.args[1:])
        if problem.residual:
            shapes["residual"] = problem.args
        return [Tensor(name, shape, problem.in_dtype) for name, shape in shapes.items()]

    def weights(self, problem: Problem) -> tuple[str, ...]:
        return self.parameters

    def obstacle(self, problem: Problem) -> str | None:
        if taken := [x.name for x in self.operands(problem) if x.name in problem.epilogue]:
            return f"this {problem.op} has an input named {taken[0]}, so its epilogue cannot add another"
        return None

    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        from tvm import te, tirx

        x = self._element(problem, inputs)
        squares = _over_row(problem, te.sum, lambda i, k: x(i, k) * x(i, k), "squares")

        def normalised(i: Index, j: Index) -> IRExpr:
            scale = tirx.rsqrt(squares(i) * (1 / self.terms(problem)) + problem.epsilon)
            return x(i, j) * scale * inputs["weight"][j].astype("float32")

        return normalised

    def values(self, problem: Problem, inputs: Arrays) -> Values:
        with np.errstate(invalid="ignore"):  # a row with an infinity gives NaN
            x = self._elements(problem, inputs)
            normalised: Values = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + problem.epsilon)
            return normalised * inputs["weight"].astype(np.float64)

    def _element(self, problem: Problem, inputs: Placeholders) -> Formula:
        return lambda i, j: _added(problem, lambda name: inputs[name][i, j].astype("float32"))

    def _elements(self, problem: Problem, inputs: Arrays) -> Values:
        x: Values = _added(problem, lambda name: inputs[name].astype(np.float64))
        return x


class LayerNorm(RmsNorm):
    """The same of x - mean(x), plus a bias."""

    parameters = ("weight", "bias")

    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        scaled = super().formula(problem, inputs)
        return lambda i, j: scaled(i, j) + inputs["bias"][j].astype("float32")

    def values(self, problem: Problem, inputs: Arrays) -> Values:
        return super().values(problem, inputs) + inputs["bias"].astype(np.float64)

    def tolerance(self, problem: Problem, expected: Values) -> float:
        """A few elements may be nearly equal by chance, which magnifies the rounding of A + residual."""
        return super().tolerance(problem, expected) * max(256 / self.terms(problem) ** 2, 1)

    def _element(self, problem: Problem, inputs: Placeholders) -> Formula:
        from tvm import te

        def shifted(i: Index, j: Index) -> IRExpr:
            # Measured from the row's first element, a large mean costs no bits and a constant row is zero.
            return _added(
                problem, lambda x: inputs[x][i, j].astype("float32") - inputs[x][i, 0].astype("float32")
            )

        total = _over_row(problem, te.sum, shifted, "total")
        return lambda i, j: shifted(i, j) - total(i) * (1 / self.terms(problem))

    def _elements(self, problem: Problem, inputs: Arrays) -> Values:
        x = super()._elements(problem, inputs)
        centred: Values = x - x.mean(axis=1, keepdims=True)
        return centred


def _added(problem: Problem, part: Callable[[str], Any]) -> Any:
    return part("A") + part("residual") if problem.residual else part("A")


def _over_row(problem: Problem, reduce: Callable[..., IRExpr], term: Formula, name: str) -> Formula:
    from tvm import te

    rows, columns = problem.args
    k = te.reduce_axis((0, columns), "k")
    stage: Formula = te.compute((rows,), lambda i: reduce(term(i, k.var), axis=k), name=name)
    return stage


OPERATORS = {"softmax": Softmax(), "rms_norm": RmsNorm(), "layer_norm": LayerNorm()}
