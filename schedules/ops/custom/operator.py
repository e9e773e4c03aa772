"""The Operator of a stored Definition."""

import functools
import math

import ml_dtypes
import numpy as np

from ...aliases import TeTensor
from ...dtypes import BFLOAT16, FLOAT16, FLOAT32, TFLOAT32
from ...elementwise.nodes import Node, kind_of
from ...errors import InputError
from ..operator import Formula, Operator, Placeholders
from ..problem import Arrays, Problem, Shape, Tensor, Values
from .bounds import check_reads
from .independence import independent_arguments
from .spreads import spreads
from .stored import OUTPUT_TYPES, from_text

CUSTOM = "custom"
LOOSEST = 0.1  # of the largest output; a wider tolerance would pass wrong kernels


@functools.lru_cache(maxsize=256)
def custom_operator(text: str) -> "Custom":
    return Custom(text)


class Custom(Operator):
    def __init__(self, text: str) -> None:
        self.definition = from_text(text)
        self.arguments = self.scalable = self.definition.arguments
        self.is_chain = bool(self.definition.combiners)
        self.is_product = [term.op for term in self.definition.terms] == ["mul"] and not self.is_chain
        if self.is_chain:
            self.in_dtypes = (FLOAT16, BFLOAT16, FLOAT32)

    def obstacle(self, problem: Problem) -> str | None:
        definition = self.definition.sized(problem.args)
        if problem.epilogue or kind_of(problem.out_dtype) != definition.kind(definition.result):
            return "the epilogue or the out_dtype contradicts the operator's definition"
        if problem.out_dtype not in OUTPUT_TYPES.values():
            return f"an output cannot be {problem.out_dtype.name}"
        if max(map(math.prod, (definition.spatial, definition.reduced))) >= 2**31:
            return "kernels use 32-bit indices, so there must be under 2^31 sums, each of under 2^31 terms"
        try:
            check_reads(definition)
        except InputError as error:
            return str(error)
        return None

    def shapes(self, problem: Problem) -> list[Shape]:
        return [tensor.shape for tensor in self.tensors(problem)]

    def terms(self, problem: Problem) -> int:
        return math.prod(self.definition.sized(problem.args).reduced)

    def flops(self, problem: Problem) -> int:
        return (
            2 * math.prod(self.definition.sized(problem.args).extents)
            if self.is_chain
            else super().flops(problem)
        )

    def independent_arguments(self, problem: Problem) -> tuple[str, ...]:
        return independent_arguments(self.definition, problem.args)

    def tensors(self, problem: Problem) -> list[Tensor]:
        return list(_tensors(self, problem))

    def skips_masked_terms(self, problem: Problem) -> bool:
        return self.definition.masked

    def weights(self, problem: Problem) -> tuple[str, ...]:
        """What only the factor with B reads: B, any pieces that are joined to it, and any scales."""
        term = self.definition.terms[0]
        factors = [set(x.reads) for x in (term.args if term.op == "mul" else [term])]
        data = {"A"}.union(*(reads for reads in factors if "B" not in reads))
        return tuple(name for name in self.definition.inputs if name in term.reads and name not in data)

    def epilogue(self, problem: Problem) -> Node:
        return self.definition.result

    def formula(self, problem: Problem, inputs: Placeholders) -> Formula:
        from .rebuild import formula_of

        return formula_of(self.definition.sized(problem.args), inputs)

    def compute(self, problem: Problem, inputs: Placeholders) -> TeTensor:
        from tvm import te

        formula, storage = self.formula(problem, inputs), problem.out_dtype.storage
        return te.compute(self.shapes(problem)[-1], lambda *at: formula(*at).astype(storage), name="dense")

    def values(self, problem: Problem, inputs: Arrays) -> Values:
        return self.answer(problem, inputs)[0]

    reference = values  # the definition holds any scales and epilogue

    def answer(self, problem: Problem, inputs: Arrays) -> tuple[Values, float]:
        """Raises InputError if a comparison with it could not tell a right kernel from a wrong one."""
        from .evaluate import evaluate

        expected, error = evaluate(self.definition.sized(problem.args), problem, inputs)
        dtype, sizes = problem.out_dtype, np.abs(expected)
        limits = (np.iinfo if dtype.is_integer else ml_dtypes.finfo)(dtype.numpy)
        if not sizes.max() <= float(limits.max):
            raise InputError(
                f"on random inputs the output is NaN or overflows {dtype.name}, so no kernel could be "
                "checked; keep the arguments of sqrt, log and exp in range, as with tirx.max(x, 1e-6)"
            )
        # A check also allows for an error in proportion to each output, so a few huge ones cost nothing.
        absolute = max(float(np.max(error - sizes * 2**-21)), 0)
        if not absolute <= LOOSEST * sizes.max():
            raise InputError(
                "the output jumps with the last bits of a sum, as after a comparison or a division by "
                "nearly zero, so no kernel could be checked"
            )
        return expected, absolute + (
            0 if dtype.is_integer else float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
        )


@functools.lru_cache(maxsize=256)
def _tensors(operator: Custom, problem: Problem) -> tuple[Tensor, ...]:
    definition = operator.definition.sized(problem.args)
    spread, summed = spreads(definition), {name for term in definition.terms for name in term.reads}
    inputs = []
    for name, x in definition.inputs.items():
        is_cut = name in summed and (x.dtype, problem.in_dtype) == (FLOAT32, TFLOAT32)
        inputs.append(Tensor(name, x.shape, TFLOAT32 if is_cut else x.dtype, spread[name]))
    return *inputs, Tensor("dense", definition.shape, problem.out_dtype)
