"""Recognise a named activation in an expression, however the model or PyTorch's decomposition spelt it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from heron_tune.schedules.elementwise.nodes import Node, total
from heron_tune.schedules.ops.epilogue import EPILOGUES

SMOOTH_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
# Functions that are made of these have no corner or step to hide between the points that are compared.
_SMOOTH = {"add", "sub", "mul", "div", "exp", "erf", "tanh", "sigmoid"}
TOLERANCE = 1e-6  # the two GELUs differ by 4e-4

_ARGUMENT = Node("argument")


def smooth_activation(value: Node) -> tuple[str, Node] | None:
    """The activation that the value ends with, and its argument."""
    for argument in _toward_the_sum(value):
        if name := _name_of(value.replacing({argument: _ARGUMENT})):
            return name, argument
    return None


def _toward_the_sum(node: Node) -> Iterator[Node]:
    while inner := next((x for x in node.args if total() in x.walk()), None):
        yield (node := inner)


@functools.lru_cache(maxsize=256)
def _name_of(function: Node) -> str | None:
    if not {x.op for x in function.walk()} <= {*_SMOOTH, "real", _ARGUMENT.op}:
        return None
    sizes = torch.logspace(-3, 5, 400, dtype=torch.float64, device="cpu")
    points = torch.cat([-sizes, sizes])
    found = _evaluated(function, points)
    for name in SMOOTH_ACTIVATIONS:
        if torch.allclose(
            found, _evaluated(EPILOGUES[name].formula(_ARGUMENT), points), TOLERANCE, TOLERANCE
        ):
            return name
    return None


def _evaluated(node: Node, points: Any) -> Any:
    if not node.args:
        return points if node == _ARGUMENT else torch.full_like(points, node.detail)
    return getattr(torch, node.op)(*(_evaluated(x, points) for x in node.args))
