"""Check one point of a plan in the emulator against the NumPy reference, on a smaller shape if need be."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from .emulator import Fault, run_program
from .errors import InputError
from .families import family_named, plan_for
from .ops.problem import Problem
from .plan import Plan
from .space import Config, Knob
from .task import Task, check_problem
from .testdata import TestData, make_test_data

FEW_SMS = (4, 6, 10)  # so that persistent blocks loop over a handful of tiles
FEWEST_TILES = 4
ALIGNMENT = 16  # elements
# Steps along k, in all blocks together. A check with over the most gives up its alignment, to get to a few.
MOST_STEPS, FEW_STEPS = 256, 64
# Of an argument, that is kept. Halves alone would stop short where a knob has to divide it.
SHARES = [Fraction(x) for x in ("1/2", "1/3", "1/5", "1/7", "2/3", "3/4", "4/5")]


def check_on_cpu(plan: Plan, config: Config) -> Problem:
    """Raises Fault if the kernel is wrong. Returns the problem that was run."""
    # A deep raster group needs a tall grid, and a long wait for a promotion needs a deep k.
    for knob in (plan.geometry.raster, plan.geometry.promote):
        if isinstance(knob, Knob):
            config = {**config, knob.name: min(config.get(knob.name, knob.values[0]), 2)}
    small = scaled_down(plan, config)
    require_correct(small, config, make_test_data(small.task))
    return small.task.problem


def require_correct(plan: Plan, config: Config, data: TestData) -> None:
    """A run-time M is the most that it may be, and then the least."""
    helpers, program, problem = (
        family_named(plan.family).emulated_helpers(),
        plan.lower(config),
        plan.task.problem,
    )
    following = {x.name for x in plan.task.tensors if x.follows_rows}
    for rows in dict.fromkeys([problem.rows[-1], problem.rows[0]]) if problem.rows else [None]:
        inputs = {name: x[:rows] if name in following else x for name, x in data.inputs.items()}
        output = run_program(program, inputs, helpers).astype(np.float64)
        is_right = np.isclose(output, data.expected[:rows], data.relative, data.absolute, equal_nan=True)
        if wrong := np.count_nonzero(~is_right):
            raise Fault(
                f"{wrong} of {output.size} outputs are wrong for {problem}"
                + (f" at M = {rows}" if rows else "")
            )


def scaled_down(plan: Plan, config: Config) -> Plan:
    """A small task that keeps the knobs valid, the pipeline turning, and if it can the edges as ragged."""
    task, geometry, at = plan.task, plan.geometry, plan.space.bind(config)
    steps = min(at[geometry.k_steps], at[geometry.stages] + 1)
    tiles = min(at[geometry.tiles], FEWEST_TILES)

    def fitting(problem: Problem) -> Plan | None:
        for sms in FEW_SMS:
            with contextlib.suppress(InputError):
                check_problem(problem)
                small = plan_for(Task(problem, dataclasses.replace(task.hardware, sms=sms)), plan.family)
                here = small.space.bind(config)
                if here[small.geometry.k_steps] >= steps and here[small.geometry.tiles] >= tiles:
                    return small
        return None

    plan = _shrunk_in_step(plan, fitting)
    if _steps_in_all(plan, config) <= MOST_STEPS:
        return plan
    while _steps_in_all(plan, config) > FEW_STEPS:
        if not (smaller := next(filter(None, map(fitting, _cut_down(plan.task))), None)):
            break
        plan = smaller
    return plan


def _steps_in_all(plan: Plan, config: Config) -> int:
    geometry = plan.geometry
    return plan.space.bind(config)[geometry.tiles * geometry.split * geometry.k_steps]


def _shrunk_in_step(plan: Plan, fitting: Callable[[Problem], Plan | None]) -> Plan:
    """Halve the scalable arguments for as long as they keep their alignment."""
    original, shrinking = plan.task.problem.args, _scalable(plan.task)
    while shrinking:  # the largest argument first, so that no other is left with nothing
        problem = plan.task.problem
        place = max(shrinking, key=problem.args.__getitem__)
        size = _halved(problem.args[place], original[place])
        if smaller := next(filter(None, map(fitting, _resized(plan.task, place, size))), None):
            plan = smaller
        else:
            shrinking.remove(place)
    return plan


def _halved(size: int, original: int) -> int:
    """What was large keeps its remainder, and with it every alignment."""
    if original >= 2 * ALIGNMENT:
        return size - size // (2 * ALIGNMENT) * ALIGNMENT
    return max(size // 2, min(size, 2))


def _cut_down(task: Task) -> Iterator[Problem]:
    """Problems of less work, whatever becomes of their alignment."""
    problem = task.problem
    for share in SHARES:
        yield from (x for x in task.operator.simpler(problem, share) if x != problem)
        for place in sorted(_scalable(task), key=problem.args.__getitem__, reverse=True):
            yield from _resized(task, place, math.ceil(problem.args[place] * share))


def _resized(task: Task, place: int, size: int) -> Iterator[Problem]:
    """One argument changed alone, and then along with those that equal it, since they may have to."""
    args = task.problem.args
    equals = tuple(x for x in _scalable(task) if args[x] == args[place])
    for places in dict.fromkeys([(place,), equals]) if size != args[place] else ():
        changed = tuple(size if x in places else value for x, value in enumerate(args))
        problem = dataclasses.replace(task.problem, args=changed)
        if rows := task.problem.rows:  # the range keeps its width
            problem = dataclasses.replace(
                problem, least_rows=max(changed[problem.rows_place] + 1 - len(rows), 1)
            )
        yield problem


def _scalable(task: Task) -> list[int]:
    return [task.operator.arguments.index(name) for name in task.operator.scalable]
