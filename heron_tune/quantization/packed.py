"""A layer's weights as the kernels take them, and the checks that all their sources share."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from heron_tune.schedules.dtypes import BFLOAT16, FLOAT16, Array, DType, dtype_named
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops.quantization import PackedLayout

LAYOUT_VERSION = 1  # of PackedLayout's order in memory, which users' saved models depend on
MIDPOINTS = {"int4": 8, "int8": 128}  # the zero point of symmetric weights
SCALE_ERROR = 2**-7  # the most that rounding may move a scale, as a share of the layer's largest


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """A quantised weight [N, K]. A kernel takes `words` as B and `scales` as B_scales.

    With act-order, `order` is not None, and the kernel must be given the activations `x[:, order]`.
    """

    layout: PackedLayout
    words: Array = field(repr=False)
    scales: Array = field(repr=False)
    order: Array | None = field(default=None, repr=False)

    def dequantize(self) -> Array:
        """The weight that the kernels multiply by, with its columns in their original order."""
        weight = self.layout.dequantize(self.words, self.scales)
        return weight if self.order is None else weight[:, np.argsort(self.order)]

    def case(self, rows: int | tuple[int, int] = (1, 512)) -> dict[str, Any]:
        """The case of a config that tunes kernels for this weight, at one M or over a range."""
        return case_of(self.layout, self.scales.dtype.name, rows)


def case_of(layout: PackedLayout, dtype: str, rows: int | tuple[int, int]) -> dict[str, Any]:
    return {
        "op": "gemm",
        "args": [rows if isinstance(rows, int) else list(rows), layout.k, layout.n],
        "in_dtype": dtype,
        "weight_dtype": layout.weight_dtype,
        "group_size": layout.group_size,
        "zero_points": layout.zero_points,
    }


def packed(
    layout: PackedLayout, codes: Array, scales: Array, zeros: Array | None, order: Array | None = None
) -> PackedWeights:
    words, scales = layout.pack(codes, scales, zeros)
    return PackedWeights(layout, words, np.ascontiguousarray(scales), order)


def layout_of(weight_dtype: str, group_size: int, zero_points: bool, k: int, n: int) -> PackedLayout:
    """One group is always written as 0, so that the same weights always look for the same kernels."""
    if not isinstance(group_size, int | np.integer) or group_size < -1:
        raise InputError(f"group_size must be a whole number, and is {group_size!r:.80}")
    if min(k, n) < 1:
        raise InputError(f"a quantised weight cannot be empty, and this one is [{n}, {k}]")
    group_size = 0 if group_size in (-1, k) else int(group_size)
    return PackedLayout(str(weight_dtype), group_size, bool(zero_points), k, n)


def activation_type(wanted: Any, otherwise: Any = None) -> DType:
    """`wanted` is a name, or a type of NumPy's or PyTorch's. Without it, bfloat16 stands for float32."""
    if wanted is None:
        return FLOAT16 if str(otherwise).removeprefix("torch.") == FLOAT16.name else BFLOAT16
    dtype = dtype_named(wanted.__name__ if isinstance(wanted, type) else str(wanted))
    if dtype not in (FLOAT16, BFLOAT16):
        raise InputError(f"quantised weights need activations in float16 or bfloat16, not {dtype.name}")
    return dtype


def rounded(scales: Array, dtype: DType) -> Array:
    """The scales in the activations' type, in which the kernels apply them."""
    exact = scales.astype(np.float64)
    if not np.isfinite(exact).all():
        raise InputError("the scales hold NaN or infinity")
    with np.errstate(over="ignore"):
        result = exact.astype(dtype.numpy)
    if np.abs(result.astype(np.float64) - exact).max() > SCALE_ERROR * (largest := np.abs(exact).max()):
        raise InputError(f"the scales, of up to {largest:.3g}, are out of {dtype.name}'s range; use bfloat16")
    return result


def is_floating(array: Array) -> bool:
    return array.dtype.name in ("float16", "bfloat16", "float32", "float64")


def as_array(value: Any, name: str) -> Array:
    """PyTorch will not hand bfloat16 or fp8 to NumPy, so its tensors go as bytes."""
    if not hasattr(value, "detach"):
        try:
            return np.asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} is not an array: {error}") from None
    if value.is_meta:
        raise InputError(f"{name} is on the meta device, so it has no values")
    import torch

    kind = str(value.dtype).removeprefix("torch.")
    octets: Array = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return octets.view(getattr(ml_dtypes, kind, kind)).reshape(value.shape)
