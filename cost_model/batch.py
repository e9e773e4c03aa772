"""A plan's Geometry, worked out for a batch of points."""

import dataclasses
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Values

Column: TypeAlias = NDArray[np.float64]  # one value for each point
Batch: TypeAlias = Any  # has the fields of Geometry, with a Column in place of each expression


def evaluate_geometry(plan: Plan, values: Values) -> Batch:
    def convert(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(convert, item))
        if dataclasses.is_dataclass(item):
            return SimpleNamespace(**{name: convert(field) for name, field in vars(item).items()})
        return values[item].astype(np.float64)

    return convert(plan.geometry)
