"""Round-to-nearest quantisation, which needs no calibration data."""

from typing import Any

import numpy as np

from heron_tune.schedules.dtypes import FLOAT8, Array, DType
from heron_tune.schedules.errors import InputError

from .packed import (
    MIDPOINTS,
    PackedWeights,
    activation_type,
    as_array,
    is_floating,
    layout_of,
    packed,
    rounded,
)

LARGEST_FP8 = 448
CHUNK = 2**18  # weights that are rounded at a time, so that the temporaries stay in the cache


def quantize(
    weight: Any,
    weight_dtype: str = "int4",
    *,
    group_size: int = 128,
    zero_points: bool = False,
    dtype: Any = None,
) -> PackedWeights:
    """Round a plain weight [N, K], a NumPy or PyTorch array, to the nearest "int4", "int8" or "fp8" values.

    Each `group_size` weights along K share a scale; with 0, each output channel has one. `dtype` is that
    of the activations, float16 or bfloat16, and is by default the weight's.

    Raises InputError if the weight is not finite, or if the group does not divide K.
    """
    weight = as_array(weight, "the weight")
    if weight.ndim != 2 or not weight.size or not is_floating(weight):
        raise InputError(
            f"the weight must be a floating-point matrix, and is {weight.dtype} {list(weight.shape)}"
        )
    (n, k), activations = weight.shape, activation_type(dtype, weight.dtype)
    layout = layout_of(weight_dtype, group_size, zero_points, k, n)
    groups, step = weight.reshape(n, layout.groups, -1), max(CHUNK // k, 1)
    chunks = [slice(start, start + step) for start in range(0, n, step)]

    low, high = np.empty((2, *groups.shape[:2], 1), np.float32)
    for rows in chunks:
        values = groups[rows].astype(np.float32)
        low[rows], high[rows] = (f(values, axis=-1, keepdims=True, initial=0) for f in (np.min, np.max))
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InputError("the weight holds NaN or infinity, which cannot be quantised")
    scales, zeros = _grid(weight_dtype, low, high, zero_points, activations)

    codes = np.empty(groups.shape, np.uint8)
    for rows in chunks:
        steps = groups[rows].astype(np.float32) / _divisor(scales[rows])
        if weight_dtype == "fp8":
            codes[rows] = steps.clip(-LARGEST_FP8, LARGEST_FP8).astype(FLOAT8.numpy).view(np.uint8)
        else:
            codes[rows] = (steps.round() + zeros[rows]).clip(0, 2 * MIDPOINTS[weight_dtype] - 1)
    kept_zeros = zeros[..., 0].astype(np.uint8) if zero_points else None
    return packed(layout, codes.reshape(n, k), scales[..., 0], kept_zeros)


def _grid(weight_dtype: str, low: Array, high: Array, zero_points: bool, dtype: DType) -> tuple[Array, Array]:
    """Each group's scale and zero point. Scales are rounded first, so codes are nearest for those in use."""
    if weight_dtype == "fp8":
        return rounded(np.maximum(-low, high) / LARGEST_FP8, dtype), np.zeros_like(low)
    midpoint = MIDPOINTS[weight_dtype]
    if not zero_points:
        return rounded(np.maximum(-low / midpoint, high / (midpoint - 1)), dtype), np.full_like(low, midpoint)
    scales = rounded(high / (top := 2 * midpoint - 1) - low / top, dtype)
    return scales, (-low / _divisor(scales)).round().clip(0, top)


def _divisor(scales: Array) -> Array:
    """A group of zeros has a scale of zero."""
    return np.where(scales == 0, np.float32(1), scales.astype(np.float32))
