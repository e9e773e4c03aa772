"""Quantised weights: w = (code - zero) * scale, stored in the order in which tensor cores take them.

The weights are the first operand of `mma.sync` and of `wgmma`, and both give a warp 16 rows of it. So the
channels are cut into strips of 16, and a strip into blocks of 512 bytes, of which each lane reads 16:

    words[strip, block, lane * 4 + word]     scales[strip, group, lane // 4, (scale, zero), channel % 2]

A lane's words hold the registers of its fragments in order, each as two fields 16 bits apart, so that one
mask converts both. Rows r and r + 8 of a fragment are channels 2r and 2r + 1, which a lane can then store
as a pair. Nothing here depends on M, a knob or the GPU.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..aliases import Index, IRExpr, TeTensor
from ..dtypes import FLOAT8, INT32, Array, DType
from ..errors import InputError, unknown
from .problem import Problem, Shape, Tensor

WEIGHT_BITS = {"int4": 4, "int8": 8, "fp8": 8}
STRIP = 16  # channels
FRAGMENT_K = 16
PADDED_K = 64  # k is padded to a multiple of this
BLOCK_WORDS = 128
FP8_NAN = 0x7F  # with either sign
_TYPICAL_CODE = {"int4": 5, "int8": 80, "fp8": 100}  # the root mean square of a random one, less its zero


def scales_name(weights: str) -> str:
    return f"{weights}_scales"


@dataclass(frozen=True)
class PackedLayout:
    weight_dtype: str
    group_size: int  # 0 for one scale a channel
    zero_points: bool
    k: int
    n: int

    def __post_init__(self) -> None:
        if self.weight_dtype not in WEIGHT_BITS:
            raise unknown("weight_dtype", self.weight_dtype, WEIGHT_BITS)
        if self.zero_points and self.is_float:
            raise InputError("fp8 weights have no zero points")
        if self.group_size < 0 or self.k % (self.group_size or self.k):
            raise InputError(f"group_size {self.group_size} does not divide K, which is {self.k}")
        if self.groups > 1 and self.group_size % FRAGMENT_K:
            raise InputError(f"group_size must be a multiple of {FRAGMENT_K}, not {self.group_size}")

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.weight_dtype, problem.group_size, problem.zero_points, *problem.args[-2:])

    @property
    def bits(self) -> int:
        return WEIGHT_BITS[self.weight_dtype]

    @property
    def is_float(self) -> bool:
        return self.weight_dtype == "fp8"

    @property
    def default_zero(self) -> int:
        return 0 if self.is_float else 2 ** (self.bits - 1)

    @property
    def groups(self) -> int:
        return self.k // (self.group_size or self.k)

    @property
    def stored_group(self) -> int:
        """The k that one stored scale covers, or 0 for all of it.

        It is a power of two, so that it and any k tile divide one another. A group of 96 is stored as three.
        """
        return self.group_size & -self.group_size if self.groups > 1 else 0

    @property
    def block_k(self) -> int:
        return BLOCK_WORDS * 32 // (self.bits * STRIP)

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """Of the words, and of the scales."""
        strips, blocks = -(-self.n // STRIP), (self.k + -self.k % PADDED_K) // self.block_k
        groups = self.k // (self.stored_group or self.k)
        return (strips, blocks, BLOCK_WORDS), (strips, groups, STRIP * (1 + self.zero_points))

    @property
    def fields(self) -> tuple[Shape, Shape]:
        """The shape of the codes as they lie in the words, and the permutation that makes that [N, K]."""
        stored, order = (self.shapes[0][0], *self._as_stored), _TO_PACKED[self.bits]
        return tuple(stored[axis] for axis in order), tuple(map(order.index, range(len(order))))

    def tensors(self, name: str, dtype: DType) -> list[Tensor]:
        words, scales = self.shapes
        return [Tensor(name, words, INT32, 0), Tensor(scales_name(name), scales, dtype, 0)]

    def pack(self, codes: Array, scales: Array, zeros: Array | None = None) -> tuple[Array, Array]:
        """`codes` is [N, K], unsigned or as fp8 bits. The others are [N, groups]. Scales keep their type."""
        self._check(codes, scales, zeros)
        (strips, blocks, _), (_, groups, _) = self.shapes
        padded = np.zeros((strips * STRIP, blocks * self.block_k), np.uint8)
        padded[: self.n, : self.k] = codes
        fields = padded.reshape(strips, *self._as_stored).transpose(_TO_PACKED[self.bits])
        packed = fields[..., 0] | fields[..., 1] << 4 if self.bits == 4 else fields
        words = np.ascontiguousarray(packed).reshape(strips, blocks, -1).view(np.int32)

        both = np.zeros((strips * STRIP, groups, 1 + self.zero_points), scales.dtype)
        for place, values in enumerate([scales] if zeros is None else [scales, zeros.astype(np.float32)]):
            both[: self.n, :, place] = values.repeat(groups // self.groups, axis=1)
        return words, both.reshape(strips, 8, 2, groups, -1).transpose(0, 3, 1, 4, 2).reshape(self.shapes[1])

    def dequantize(self, words: Array, scales: Array) -> Array:
        """The weights as a kernel multiplies them: [N, K], each rounded once to the scales' type."""
        (strips, _, _), (_, groups, _) = self.shapes
        fields, order = np.ascontiguousarray(words).view(np.uint8), _TO_PACKED[self.bits]
        fields = np.stack([fields & 15, fields >> 4], axis=-1) if self.bits == 4 else fields
        fields = fields.reshape([(strips, *self._as_stored)[axis] for axis in order])
        codes = fields.transpose(np.argsort(order)).reshape(strips * STRIP, -1)[:, : self.k]
        values = (codes.view(FLOAT8.numpy) if self.is_float else codes).astype(np.float32)

        both = scales.reshape(strips, groups, 8, -1, 2).transpose(3, 0, 2, 4, 1).astype(np.float32)
        scale, *zero = both.reshape(-1, strips * STRIP, groups, 1)
        values = (
            values.reshape(-1, groups, self.k // groups) - (zero[0] if zero else self.default_zero)
        ) * scale
        return values.reshape(-1, self.k)[: self.n].astype(scales.dtype)

    def stage(self, words: TeTensor, scales: TeTensor) -> TeTensor:
        """`dequantize`, as a stage of a DAG."""
        from tvm import te, tirx

        def weight(j: Index, k: Index) -> IRExpr:
            register, per_word = k // FRAGMENT_K * 4 + k // 8 % 2 * 2 + j % 2, 16 // self.bits
            word, lane = register // per_word, j % STRIP // 2 * 4 + k % 8 // 2
            code = words(j // STRIP, word // 4, lane * 4 + word % 4)
            code = code >> (k % 2 * 16 + register % per_word * self.bits) & (2**self.bits - 1)
            value = tirx.reinterpret(FLOAT8.storage, code.astype("uint8")) if self.is_float else code
            group = k // self.stored_group if self.stored_group else 0
            place = j % STRIP // 2 * (2 + 2 * self.zero_points) + j % 2
            scale, zero = (scales(j // STRIP, group, place + x).astype("float32") for x in (0, 2))
            zero = zero if self.zero_points else float(self.default_zero)
            return ((value.astype("float32") - zero) * scale).astype(scales.dtype)

        return te.compute((self.n, self.k), weight, name=f"{words.op.name}_dequantized")

    def random(self, dtype: DType, spread: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """Packed weights whose standard deviation is about `spread`."""
        codes = rng.integers(0, 2**self.bits, (self.n, self.k), np.uint8)
        if self.is_float:
            codes[codes & FP8_NAN == FP8_NAN] = 0
        scales = rng.uniform(0.5, 1.5, (self.n, self.groups)) * spread / _TYPICAL_CODE[self.weight_dtype]
        zeros = rng.integers(0, 2**self.bits, scales.shape) if self.zero_points else None
        return self.pack(codes, scales.astype(dtype.numpy), zeros)

    @property
    def _as_stored(self) -> Shape:
        """A strip's [16, K] as: channel // 2, channel % 2; block, fragment, k // 8 % 2, lane % 4, k % 2."""
        return 8, 2, self.shapes[0][1], self.block_k // FRAGMENT_K, 2, 4, 2

    def _check(self, codes: Array, scales: Array, zeros: Array | None) -> None:
        if (zeros is not None) != self.zero_points:
            raise InputError(
                f"zero_points is {self.zero_points}, and {'no ' if zeros is None else ''}zeros are given"
            )
        wanted = [("codes", codes, (self.n, self.k)), ("scales", scales, (self.n, self.groups))]
        for name, values, shape in wanted if zeros is None else [*wanted, ("zeros", zeros, scales.shape)]:
            if values.shape != shape:
                raise InputError(f"the {name} must have the shape {list(shape)}, not {list(values.shape)}")
            if name != "scales" and (
                values.dtype.kind not in "iu" or not 0 <= values.min() <= values.max() < 2**self.bits
            ):
                raise InputError(f"the {name} must be whole numbers from 0 to {2**self.bits - 1}")
        if self.is_float and (codes & FP8_NAN == FP8_NAN).any():
            raise InputError("the fp8 weights hold a NaN, which the packed layout cannot")


# From (strip, *PackedLayout._as_stored) to the order in memory, for little-endian words
_TO_PACKED = {4: (0, 3, 1, 6, 4, 7, 5, 2), 8: (0, 3, 1, 6, 4, 5, 7, 2)}
