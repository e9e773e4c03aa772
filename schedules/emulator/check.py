"""Check one point of a plan against the NumPy reference, on a smaller shape if need be."""

import dataclasses
import math

import numpy as np

from ..families import plan_for
from ..ops.base import Problem
from ..ops.testdata import make_test_data
from ..plan import Bound, Plan
from ..space import Config, Knob
from ..task import Task
from .machine import run_program
from .memory import Fault

FEW_SMS = (4, 6, 10)  # so that persistent blocks loop over a handful of tiles
SCALES = sorted(((i, j, k) for i in (1, 2, 3, 5) for j in (1, 2, 3, 5) for k in (1, 3, 9)), key=math.prod)


def check_on_cpu(plan: Plan, config: Config) -> Problem:
    """Raises Fault if the kernel is wrong. Returns the problem that was run."""
    if isinstance(group := plan.geometry.raster, Knob):  # a deep group needs a tall grid
        config = {**config, group.name: min(config.get(group.name, 1), 2)}
    small = scaled_down(plan, config)
    data = make_test_data(small.task)
    output = run_program(small.lower(config), data.inputs).astype(np.float64)
    allowed = data.absolute + data.relative * np.abs(data.expected)
    if wrong := np.count_nonzero(~(np.abs(output - data.expected) <= allowed)):
        raise Fault(f"{wrong} of {output.size} outputs are wrong for {small.task.problem}")
    return small.task.problem


def scaled_down(plan: Plan, config: Config) -> Plan:
    """The smallest task that keeps the knobs valid, the edges as ragged, and the pipeline turning."""
    task, geometry, at = plan.task, plan.geometry, Bound(plan.space, config)
    across, down = (at[load.sharers] for load in geometry.loads)
    periods = [
        at[tile] * count
        for tile, count in zip(geometry.tile, (down, across, at[geometry.split]), strict=True)
    ]
    extents = (*plan.dag.shape, plan.dag.depth)

    def shrunk(extent: int, period: int, count: int) -> int:
        period = math.lcm(period, 16)  # keeps every alignment
        return min(extent, count * period + extent % period)

    for i, j, k in SCALES:
        sizes = map(shrunk, extents, periods, (i, j, k * at[geometry.stages] + 1))
        problem = task.operator.resized(task.problem, *sizes)
        for sms in FEW_SMS:
            small = plan_for(Task(problem, dataclasses.replace(task.hardware, sms=sms)), plan.family)
            if small.space.allows(config):
                return small
    return plan
