"""The parts of a graph that our kernels may replace, and those that they may not."""

from dataclasses import dataclass
from typing import Any

from heron_tune.schedules.ops.problem import Problem

from .calls import Call
from .views import value_of


@dataclass(frozen=True)
class Site:
    """A part of a graph that our kernels may replace: all of it, or none."""

    flops: int
    calls: tuple[Call, ...]  # in order; the graph reads only the last one's nodes

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(x.problem for x in self.calls)

    @property
    def device(self) -> Any:
        return value_of(self.calls[0].nodes[0]).device


@dataclass(frozen=True)
class Unfit:
    """A product, an attention or a norm that is left to PyTorch without a race."""

    label: str
    reason: str
