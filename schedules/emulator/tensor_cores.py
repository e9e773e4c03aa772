"""The arithmetic of one tensor-core instruction, and the layout of its accumulator among a warp's lanes."""

import numpy as np

from ..dtypes import FLOAT8, Array, DType, accumulator_type
from ..hardware import WARP
from ..ops.fp16_sums import TERMS_PER_ROUNDING

FP8_FRACTION_BITS = 13  # that Ada's and Hopper's fp8 tensor cores keep as they add
FP8_LEAST_EXPONENT, FP32_LEAST_EXPONENT = -6, -126


def multiply_add(a: Array, b: Array, accumulator: Array, operand: DType, group: int = 32) -> Array:
    """accumulator + a @ b.T. In fp8, the products are added `group` at a time.

    An fp16 accumulator is rounded to nearest after every few products, as often as any tensor core does it.
    """
    a, b, total = a.astype(np.float64), b.astype(np.float64), accumulator.astype(np.float64)
    if accumulator.dtype == np.float16:
        for k in range(0, a.shape[1], TERMS_PER_ROUNDING):
            terms = slice(k, k + TERMS_PER_ROUNDING)
            total = (total + a[:, terms] @ b[:, terms].T).astype(np.float16)
        return total
    if operand == FLOAT8:
        for k in range(0, a.shape[1], group):
            total = _add_in_few_bits(a[:, k : k + group], b[:, k : k + group], total)
    else:
        total = total + a @ b.T
    return total.astype(accumulator_type(operand).numpy)


def _add_in_few_bits(a: Array, b: Array, total: Array) -> Array:
    """Every addend is aligned to the largest and truncated, and so is their sum."""
    exponents = _exponent(a, FP8_LEAST_EXPONENT)[:, None] + _exponent(b, FP8_LEAST_EXPONENT)
    largest = np.maximum(exponents.max(-1), _exponent(total, FP32_LEAST_EXPONENT))
    total = _truncated(a[:, None] * b, largest[..., None]).sum(-1) + _truncated(total, largest)
    return _truncated(total, _exponent(total, FP32_LEAST_EXPONENT))


def _exponent(x: Array, least: int) -> Array:
    return np.where(x == 0, FP32_LEAST_EXPONENT, np.maximum(np.frexp(x)[1] - 1, least))


def _truncated(x: Array, exponent: Array) -> Array:
    unit = np.ldexp(1.0, exponent - FP8_FRACTION_BITS)
    truncated: Array = np.trunc(x / unit) * unit
    return truncated


def to_lanes(tile: Array) -> Array:
    """A 16-row tile of the accumulator, as the entries that each lane holds of it."""
    return tile.reshape(2, 8, -1, 4, 2).transpose(1, 3, 2, 0, 4).reshape(WARP, -1)


def x_from_lanes(elements: Array) -> Array:
    """The first operand's 16 rows, from the four registers in which each lane holds its part."""
    return elements.reshape(8, 4, 2, 2, -1).transpose(3, 0, 2, 1, 4).reshape(16, -1)


def from_lanes(entries: Array) -> Array:
    return entries.reshape(8, 4, -1, 2, 2).transpose(3, 0, 2, 1, 4).reshape(16, -1)
