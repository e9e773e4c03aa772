"""Elementwise steps that are fused onto an operator's sums, before they are rounded."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Arrays, Tensor

_TANH_SCALE = math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class Epilogue:
    """Either a function of the value, or the addition of a tensor of the same name."""

    function: Callable[[Any, Any], Any] | None = None  # (maths library, value) -> value
    added_axes: int = 0  # the added tensor has this many of the output's last axes
    on_integers: bool = False
    instructions: int = 1  # roughly, for each element


def _gelu_tanh(f: Any, x: Any) -> Any:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
    return x / (1.0 + f.exp(x * (-2 * _TANH_SCALE - 2 * _TANH_SCALE * 0.044715 * x * x)))


EPILOGUES = {
    "bias": Epilogue(added_axes=1, on_integers=True, instructions=2),
    "residual": Epilogue(added_axes=2, on_integers=True, instructions=6),
    "relu": Epilogue(lambda f, x: f.max(x, 0), on_integers=True),
    "gelu": Epilogue(lambda f, x: 0.5 * x * (1.0 + f.erf(x * math.sqrt(0.5))), instructions=26),
    "gelu_tanh": Epilogue(_gelu_tanh, instructions=16),
    "silu": Epilogue(lambda f, x: x / (1.0 + f.exp(-x)), instructions=16),
}


def inputs(steps: Sequence[str], output: Tensor) -> list[Tensor]:
    added = {name: axes for name in steps if (axes := EPILOGUES[name].added_axes)}
    return [Tensor(name, output.shape[-axes:], output.dtype) for name, axes in added.items()]


def compute(
    steps: Sequence[str], value: Any, index: tuple[Any, ...], tensors: Mapping[str, Any], wide: str
) -> Any:
    """The TVM expression for one output element."""
    from tvm import tirx

    for name in steps:
        step = EPILOGUES[name]
        if step.function:
            value = step.function(tirx, value)
        else:
            value = value + tensors[name][index[-step.added_axes :]].astype(wide)
    return value


def reference(steps: Sequence[str], values: NDArray[np.float64], tensors: Arrays) -> NDArray[np.float64]:
    for name in steps:
        if function := EPILOGUES[name].function:
            from scipy.special import erf

            with np.errstate(over="ignore"):  # exp overflows to the right limit
                values = function(SimpleNamespace(max=np.maximum, exp=np.exp, erf=erf), values)
        else:
            values += tensors[name].astype(np.float64)
    return values
