"""Weights for the weight-only kernels, from a checkpoint or by rounding. Nothing here needs PyTorch."""

from .checkpoints import pack_weights
from .packed import PackedWeights
from .rounding import quantize

__all__ = ["PackedWeights", "pack_weights", "quantize"]
