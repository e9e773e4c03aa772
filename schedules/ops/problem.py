"""A problem, and the tensors that it reads and writes."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..dtypes import FLOAT16, FLOAT32, Array, DType

Arguments: TypeAlias = tuple[Any, ...]  # whole numbers, or a Shape for one that differs by axis
Arrays: TypeAlias = Mapping[str, Array]  # by tensor name
Shape: TypeAlias = tuple[int, ...]
Values: TypeAlias = NDArray[np.float64]

ROWS_PLACE = -3  # among the arguments of an operator that takes M at run time: K and N follow it
ROW_OPERATORS = ("softmax", "rms_norm", "layer_norm")  # whose arguments are rows and columns


def rows_place(op: str) -> int:
    return 0 if op in ROW_OPERATORS else ROWS_PLACE


@dataclass(frozen=True)
class Problem:
    """A computation, apart from the hardware that runs it."""

    op: str
    args: Arguments
    in_dtype: DType = FLOAT16
    out_dtype: DType = FLOAT16
    layout: str = "NT"  # for A, then B: N as in A[M, K] @ B[K, N], T if stored transposed
    epilogue: tuple[str, ...] = ()
    dependent_launch: bool = False  # whether a kernel may start before the one before it ends
    platform: str = "tensorcore"
    weight_format: str = ""  # on dlboost, how the weights are packed
    definition: str = ""  # of a user's own operator, as custom/stored.py writes it
    freeze: bool = False  # whether the weights are constant, so that they are packed only once
    groups: int = 1  # of a convolution's channels
    accumulate: DType = FLOAT32  # or FLOAT16. Integers are summed exactly, in int32.
    least_rows: int = 0  # if M is given at run time, and `args` then has the most; 0 if it is fixed
    weight_dtype: str = ""  # of quantised weights, which are converted to `in_dtype` as they are used
    group_size: int = 0  # the k that one of their scales covers; 0 for all of it
    zero_points: bool = False
    scales: str = "tensor"  # what one scale of an fp8 operand covers
    activation: str = "silu"  # of a dual product's gate
    epsilon: float = 1e-5  # that a norm adds to a mean square
    residual: bool = False  # whether a further input is added to A before a norm

    def __post_init__(self) -> None:
        """A stride of (2, 2) and a stride of 2 are the same problem."""
        args = (tuple(x) if isinstance(x, list) else x for x in self.args)
        once = (x[0] if isinstance(x, tuple) and len(set(x)) == 1 else x for x in args)
        object.__setattr__(self, "args", tuple(once))

    @property
    def sums_in_fp16(self) -> bool:
        return self.accumulate == FLOAT16

    @property
    def extensions(self) -> list[str]:
        """What it has that only kernels with a tile scheduler and operand transforms can take."""
        has = {
            "a range of M": self.least_rows and self.op not in ROW_OPERATORS,
            "quantised weights": self.weight_dtype,
            "block scales": self.scales == "block",
            "experts": self.op == "grouped_gemm",
        }
        return [name for name, value in has.items() if value]

    @property
    def rows_place(self) -> int:
        """Of M among the arguments."""
        return rows_place(self.op)

    @property
    def rows(self) -> range | None:
        """The values that M may take, if it is given at run time."""
        return range(self.least_rows, self.args[self.rows_place] + 1) if self.least_rows else None

    def with_rows(self, least: int, most: int) -> Self:
        """The same problem, for any M from `least` to `most`."""
        args = (*self.args[: self.rows_place], most, *self.args[self.rows_place + 1 :])
        return replace(self, args=args, least_rows=least)

    def at_rows(self, rows: int) -> Self:
        """The same problem, for this M alone."""
        return self.with_rows(0, rows)

    @property
    def numbers(self) -> list[int]:
        """The arguments in one flat list."""
        return [number for x in self.args for number in (x if isinstance(x, tuple) else [x])]

    def __str__(self) -> str:
        types = dict.fromkeys([self.in_dtype.name, self.out_dtype.name])
        args = [list(x) if isinstance(x, tuple) else x for x in self.args]
        if self.rows:
            args[self.rows_place] = [self.rows[0], self.rows[-1]]
        words = [self.op, str(args), "->".join(types)]
        if self.weight_dtype:
            words.append(f"weights={self.weight_dtype}" + (f"/{self.group_size}" if self.group_size else ""))
        if self.zero_points:
            words.append("zero_points")
        if self.scales != Problem.scales:
            words.append(f"scales={self.scales}")
        if self.activation != Problem.activation:
            words.append(self.activation)
        if self.residual:
            words.append("residual")
        if self.epsilon != Problem.epsilon:
            words.append(f"epsilon={self.epsilon:g}")
        if self.sums_in_fp16:
            words.append("accumulate=fp16")
        if self.groups > 1:
            words.append(f"groups={self.groups}")
        if self.definition:
            words.append(f"#{zlib.crc32(self.definition.encode()):08x}")
        if self.layout != "NT":
            words.append(self.layout)
        words += [f"+{step}" for step in self.epilogue]
        if self.freeze:
            words.append("frozen")
        if self.weight_format:
            words.append(self.weight_format)
        if self.platform != "tensorcore":
            words.append(f"({self.platform})")
        return " ".join(words)


@dataclass(frozen=True)
class Tensor:
    """A row-major, densely packed argument of a kernel."""

    name: str
    shape: Shape
    dtype: DType
    spread: float = 1.0  # standard deviation of the test data
    follows_rows: bool = False  # whether its first extent is a run-time M, of which `shape` has the most

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size
