"""Named epilogues. Each name is shorthand for an expression, in the form that `tune_compute` stores."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..elementwise.nodes import Node, apply, axis, constant, read
from .problem import Tensor

_TANH_SCALE = math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class Epilogue:
    formula: Callable[..., Node]  # of the value so far, and of the tensor's element if there is a tensor
    tensor: Literal["per channel", "per element"] | None = None  # a further input, which has the step's name
    on_integers: bool = False


def _gelu_tanh(x: Node) -> Node:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
    return x / (1.0 + apply("exp", x * (-2 * _TANH_SCALE - 2 * _TANH_SCALE * 0.044715 * x * x)))


EPILOGUES = {
    "bias": Epilogue(operator.add, "per channel", on_integers=True),
    "residual": Epilogue(operator.add, "per element", on_integers=True),
    "gate": Epilogue(operator.mul, "per element"),
    "relu": Epilogue(lambda x: apply("max", x, constant(0.0)), on_integers=True),
    "gelu": Epilogue(lambda x: 0.5 * x * (1.0 + apply("erf", x * math.sqrt(0.5)))),
    "gelu_tanh": Epilogue(_gelu_tanh),
    "silu": Epilogue(lambda x: x / (1.0 + apply("exp", x * -1.0))),
}
ACTIVATIONS = tuple(name for name, step in EPILOGUES.items() if not step.tensor)


def expand(names: Sequence[str], value: Node, output: Tensor, channel_axis: int) -> tuple[Node, list[Tensor]]:
    """The expression that the names stand for, applied to `value`, and the tensors that it reads."""
    tensors, rank = [], len(output.shape)
    for name in names:
        step = EPILOGUES[name]
        if step.tensor:
            axes = [channel_axis % rank] if step.tensor == "per channel" else range(rank)
            tensors.append(Tensor(name, tuple(output.shape[x] for x in axes), output.dtype))
            value = step.formula(value, read(name, *map(axis, axes)))
        else:
            value = step.formula(value)
    if output.dtype.is_integer:
        value = value.replacing({x: constant(int(x.detail)) for x in value.walk() if x.op == "real"})
    return value, tensors
