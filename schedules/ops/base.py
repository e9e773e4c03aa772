"""What an operator provides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..dtypes import FLOAT16, DType

Arrays: TypeAlias = Mapping[str, NDArray[Any]]  # by tensor name


@dataclass(frozen=True)
class Problem:
    """A computation, apart from the hardware that runs it."""

    op: str
    args: tuple[int, ...]
    in_dtype: DType = FLOAT16
    out_dtype: DType = FLOAT16
    layout: str = "NT"  # for A, then B: N as in A[M, K] @ B[K, N], T if stored transposed
    epilogue: tuple[str, ...] = ()
    dependent_launch: bool = False  # whether a kernel may start before the one before it ends

    def __str__(self) -> str:
        types = dict.fromkeys([self.in_dtype.name, self.out_dtype.name])
        words = [self.op, str(list(self.args)), "->".join(types)]
        words += [self.layout] * (self.layout != "NT") + [f"+{step}" for step in self.epilogue]
        return " ".join(words)


@dataclass(frozen=True)
class Tensor:
    """A row-major, densely packed argument of a kernel."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    spread: float = 1.0  # standard deviation of the test data

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class Operator(Protocol):
    arguments: tuple[str, ...]

    def tensors(self, problem: Problem) -> list[Tensor]:
        """The inputs, then the output."""

    def flops(self, problem: Problem) -> int: ...

    def terms(self, problem: Problem) -> int:
        """How many products one output element sums."""

    def compute(self, problem: Problem, inputs: Mapping[str, Any]) -> Any:
        """The output, as a `te.compute` DAG over the placeholders in `inputs`."""

    def reference(self, problem: Problem, inputs: Arrays) -> NDArray[np.float64]:
        """The output in float64, worked out without TVM."""

    def resized(self, problem: Problem, i: int, j: int, k: int) -> Problem:
        """The same problem with these extents for its matrix product."""
