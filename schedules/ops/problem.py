"""A problem, and the tensors that it reads and writes."""

import itertools
import math
import operator
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..dtypes import FLOAT16, FLOAT32, Array, DType
from ..kernel import KEYS, ROWS, Size, sizes_at

Arguments: TypeAlias = tuple[Any, ...]  # whole numbers, or a Shape for one that differs by axis
Arrays: TypeAlias = Mapping[str, Array]  # by tensor name
Shape: TypeAlias = tuple[int, ...]
Values: TypeAlias = NDArray[np.float64]

ROWS_PLACE = -3  # among the arguments of an operator that takes M at run time: K and N follow it
ROW_OPERATORS = ("softmax", "rms_norm", "layer_norm")  # whose arguments are rows and columns
KEYS_PLACE = -2  # among attention's arguments
ATTENTION_KEYS = ("causal", "mask", "mask_shape", "scale", "strides", "least_keys")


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
    norm: str = ""  # of A's rows, folded into the product
    causal: bool = False  # whether a query sees only the keys up to its own index
    mask: str = ""  # "additive" or "boolean", if attention has a further input that masks its scores
    mask_shape: tuple[str, ...] = ("batch", "heads", "queries", "keys")  # with "1" where it is broadcast
    scale: float | None = None  # of the scores, unless it is head ** -0.5
    # For Q, K, V and the output: the elements from one batch, head and token to the next; () if dense.
    strides: tuple[Shape, ...] = ()
    least_keys: int = 0  # as `least_rows`, which is for attention's queries

    def __post_init__(self) -> None:
        """A stride of (2, 2) and a stride of 2 are the same problem, and so are other such spellings."""
        object.__setattr__(self, "mask_shape", tuple(map(str, self.mask_shape)))
        object.__setattr__(self, "strides", tuple(map(tuple, self.strides)) if any(self.strides) else ())
        if (self.op, self.layout) == ("attention", "BHSD"):
            object.__setattr__(self, "layout", Problem.layout)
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
            "attention": self.op == "attention",
            "a range of M": self.least_rows and self.op not in ROW_OPERATORS,
            "quantised weights": self.weight_dtype,
            "block scales": self.scales == "block",
            "a folded norm": self.norm,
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
    def keys(self) -> range | None:
        """The numbers of keys that attention may be given at run time."""
        return range(self.least_keys, self.args[KEYS_PLACE] + 1) if self.least_keys else None

    def with_keys(self, least: int, most: int) -> Self:
        return replace(
            self, args=(*self.args[:KEYS_PLACE], most, *self.args[KEYS_PLACE + 1 :]), least_keys=least
        )

    @property
    def most(self) -> tuple[int, int]:
        """The most rows and keys that a call may have. Each is 0 unless it is given at run time."""
        return (self.rows or [0])[-1], (self.keys or [0])[-1]

    def at(self, rows: int, keys: int = 0) -> Self:
        """The same problem, for these run-time lengths alone. A 0 leaves a length as it is."""
        problem = self.at_rows(rows) if rows else self
        return problem.with_keys(0, keys) if keys else problem

    @property
    def attention_keys(self) -> list[str]:
        """Those of its fields that are set, and that only attention takes."""
        return [key for key in ATTENTION_KEYS if getattr(self, key) != getattr(Problem, key)]

    @property
    def numbers(self) -> list[int]:
        """The arguments in one flat list."""
        return [number for x in self.args for number in (x if isinstance(x, tuple) else [x])]

    def __str__(self) -> str:
        types = dict.fromkeys([self.in_dtype.name, self.out_dtype.name])
        args = [list(x) if isinstance(x, tuple) else x for x in self.args]
        if self.rows:
            args[self.rows_place] = [self.rows[0], self.rows[-1]]
        if self.keys:
            args[KEYS_PLACE] = [self.keys[0], self.keys[-1]]
        words = [self.op, str(args), "->".join(types)]
        if self.causal:
            words.append("causal")
        if self.mask:
            words.append(f"mask={self.mask}[{','.join(self.mask_shape)}]")
        if self.scale is not None:
            words.append(f"scale={self.scale:g}")
        if self.strides:
            words.append(f"strides={[list(x) for x in self.strides]}".replace(" ", ""))
        if self.weight_dtype:
            words.append(f"weights={self.weight_dtype}" + (f"/{self.group_size}" if self.group_size else ""))
        if self.zero_points:
            words.append("zero_points")
        if self.scales != Problem.scales:
            words.append(f"scales={self.scales}")
        if self.activation != Problem.activation:
            words.append(self.activation)
        if self.norm:
            words.append(f"norm={self.norm}")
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
    """An argument of a kernel. Unless it has `strides`, it is row-major and densely packed."""

    name: str
    shape: Shape
    dtype: DType
    spread: float = 1.0  # standard deviation of the test data
    extents: tuple[str, ...] = ()  # if any follows a run-time length: ROWS, KEYS or "" for each
    strides: tuple[int | Size, ...] = ()  # elements

    @property
    def follows_rows(self) -> bool:
        """Whether its first extent is a run-time M."""
        return self.extents[:1] == (ROWS,)

    @property
    def sizes(self) -> tuple[int | Size, ...]:
        """The shape, in terms of the run-time lengths. `shape` has the most."""
        pairs = itertools.zip_longest(self.shape, self.extents)
        return tuple(Size(1, (extent,)) if extent else most for most, extent in pairs)

    @property
    def all_strides(self) -> tuple[int | Size, ...]:
        """Whether it is dense or not."""
        inner = itertools.accumulate(self.sizes[:0:-1], operator.mul, initial=1)
        return self.strides or tuple(inner)[::-1]

    @property
    def steps(self) -> Shape:
        """The strides, at the most lengths."""
        return sizes_at(self.all_strides, *lengths_of([self], [self.shape]))

    @property
    def dense_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def bytes(self) -> int:
        """From its first element to its last, with any gaps."""
        if not self.strides:
            return self.dense_bytes
        return (
            1 + sum((n - 1) * step for n, step in zip(self.shape, self.steps, strict=True))
        ) * self.dtype.size

    def at(self, rows: int, keys: int = 0) -> Self:
        """The tensor of a call with these run-time lengths."""
        shape, strides = (sizes_at(x, rows, keys) for x in (self.sizes, self.strides))
        return replace(self, shape=shape, strides=strides, extents=())

    def view(self, memory: Array) -> Array:
        """Its elements, within the bytes of `memory`."""
        return np.ndarray(self.shape, self.dtype.numpy, memory, 0, [x * self.dtype.size for x in self.steps])


def places_of_lengths(tensors: Sequence[Tensor]) -> list[tuple[int, int] | None]:
    """For ROWS and for KEYS, the first tensor that has that run-time length, and along which axis."""
    return [
        next(((place, x.extents.index(name)) for place, x in enumerate(tensors) if name in x.extents), None)
        for name in (ROWS, KEYS)
    ]


def lengths_of(tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
    """The run-time rows and keys of a call whose tensors have these shapes, or 0 for one that is fixed."""
    rows, keys = (shapes[x[0]][x[1]] if x else 0 for x in places_of_lengths(tensors))
    return rows, keys
