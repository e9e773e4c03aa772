"""The packed layout, read by PyTorch's own operators on any device. Importing this loads PyTorch."""

from typing import Any

import numpy as np
import torch

from heron_tune.schedules.dtypes import Array
from heron_tune.schedules.ops.quantization import STRIP, PackedLayout


def as_tensor(array: Array) -> Any:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def unpack(layout: PackedLayout, words: Any, scales: Any) -> tuple[Any, Any, Any]:
    """The codes [N, K], and the scales and zero points [N, stored groups], both in the scales' type."""
    strips, groups, _ = scales.shape
    fields = words.contiguous().view(torch.uint8)
    if layout.bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1)
    in_memory, order = layout.fields
    codes = fields.reshape(in_memory).permute(order).reshape(strips * STRIP, -1)[: layout.n, : layout.k]
    both = scales.reshape(strips, groups, STRIP // 2, -1, 2).permute(3, 0, 2, 4, 1)
    both = both.reshape(-1, strips * STRIP, groups)[:, : layout.n]
    return codes, both[0], both[1] if layout.zero_points else torch.full_like(both[0], layout.default_zero)


def dequantize(layout: PackedLayout, words: Any, scales: Any) -> Any:
    """As `PackedLayout.dequantize`. A code less its zero is exact in 16 bits, so this too rounds once."""
    codes, scales, zeros = unpack(layout, words, scales)
    values = (codes.view(torch.float8_e4m3fn) if layout.is_float else codes).to(scales.dtype)
    groups = values.reshape(*scales.shape, -1)
    return ((groups - zeros[..., None]) * scales[..., None]).reshape(layout.n, layout.k)
