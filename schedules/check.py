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
from .ops.problem import KEYS_PLACE, Problem
from .plan import Plan
from .space import Config, Knob
from .task import Task, check_problem
from .testdata import TestData, data_at, lengths_text, make_test_data, other_lengths

FEW_SMS = (4, 6, 10, 3)  # so that persistent blocks loop over a handful of tiles
MORE_SMS = (20, 40, 80, 160)  # for slices across the grid, until there are only a few tiles left
FEWEST_TILES = 4
OTHER_LENGTHS = 2  # of those at which a GPU checks a kernel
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
    """Run-time lengths are the most that they may be, then the least, and for attention also in between."""
    helpers, program, task = family_named(plan.family).emulated_helpers(), plan.lower(config), plan.task
    for lengths in [task.problem.most, *other_lengths(task)[:OTHER_LENGTHS]]:
        call = data_at(task, data, *lengths)
        output = run_program(program, call.inputs, helpers).astype(np.float64)
        is_right = np.isclose(output, call.expected, call.relative, call.absolute, equal_nan=True)
        if wrong := np.count_nonzero(~is_right):
            where = f" at {lengths_text(task, *lengths)}" if any(lengths) else ""
            raise Fault(f"{wrong} of {output.size} outputs are wrong for {task.problem}{where}")


def scaled_down(plan: Plan, config: Config) -> Plan:
    """A small task that keeps the knobs valid, the pipeline turning, and if it can the edges as ragged."""
    task, geometry, at = plan.task, plan.geometry, plan.space.bind(config)
    steps = min(at[geometry.k_steps], at[geometry.stages] + 1)
    tiles = min(at[geometry.tiles], max(FEWEST_TILES // task.operator.step_cost, 2))

    def fitting(problem: Problem) -> Plan | None:
        for sms in FEW_SMS + MORE_SMS * at[geometry.grid_split]:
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
    steps = plan.space.bind(config)[geometry.tiles * geometry.split * geometry.k_steps]
    return steps * plan.task.operator.step_cost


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
    args, operator = task.problem.args, task.operator
    equals = tuple(x for x in _scalable(task) if args[x] == args[place])
    for places in dict.fromkeys([(place,), equals]) if size != args[place] else ():
        problem = task.problem
        for x in places:
            problem = operator.resized(problem, operator.arguments[x], size)
        # A range keeps its width.
        if rows := task.problem.rows:
            problem = dataclasses.replace(
                problem, least_rows=max(problem.args[problem.rows_place] + 1 - len(rows), 1)
            )
        if keys := task.problem.keys:
            problem = dataclasses.replace(
                problem, least_keys=max(problem.args[KEYS_PLACE] + 1 - len(keys), 1)
            )
        yield problem


def _scalable(task: Task) -> list[int]:
    return [task.operator.arguments.index(name) for name in task.operator.scalable]
