"""Problems are drawn as well as points. Each must build, and be correct in the emulator."""

import dataclasses
import os
import random

import numpy as np
import pytest

from benchmarks.unusual_values import kinds_for, unusual_test_data
from heron_tune import InputError
from heron_tune.measure.build.nvrtc import compile_cubin
from heron_tune.schedules.check import require_correct
from heron_tune.schedules.families import FAMILIES, plan_for
from heron_tune.schedules.hardware import PRESETS
from heron_tune.schedules.ops import OPERATORS
from heron_tune.schedules.ops.epilogue import EPILOGUES
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.space import Sampler
from heron_tune.schedules.task import Task, check_problem
from heron_tune.schedules.testdata import make_test_data

SEEDS = range(int(os.environ.get("HERON_TUNE_DRAWS", 2 * len(OPERATORS))))
SMALL = {"stride": (1, 1, 2, 3), "padding": (0, 1, 2), "dilation": (1, 1, 2), "output_padding": (0, 0, 1)}
MOST_PRODUCTS, MOST_WARP_STEPS = 300_000, 600  # so that the emulator takes about a second


def drawn_size(draw, name, rank):
    if name in SMALL:
        return draw.choice(SMALL[name])
    if name in ("KD", "KH", "KW"):
        return draw.randint(1, 4)
    largest = {2: 700, 3: 130, 4: 40}.get(rank, 14)
    return draw.choice(
        [1, draw.randint(1, 4), draw.randint(1, largest), 8 * draw.randint(1, largest // 8 + 1)]
    )


def drawn_arguments(draw, operator, groups):
    for name in operator.arguments:
        sizes = [drawn_size(draw, name, len(operator.arguments)) for _ in operator.axes or "x"]
        if name in operator.per_axis and draw.random() < 0.5:
            yield tuple(sizes)
        else:
            yield sizes[0] * (groups if name in ("CI", "CO") else 1)


def drawn_task(draw, op):
    operator = OPERATORS[op]
    while True:
        dtype = draw.choice(operator.in_dtypes)
        groups = draw.choice([1, 1, 2, 3]) if operator.takes_groups else 1
        problem = Problem(
            op,
            tuple(drawn_arguments(draw, operator, groups)),
            dtype,
            draw.choice(operator.out_dtypes[dtype]),
            draw.choice(operator.layouts),
            tuple(draw.sample(list(EPILOGUES), draw.choice([0, 1, 1, 2, 3]))),
            dependent_launch=draw.random() < 0.3,
            groups=groups,
        )
        # With few SMs, small problems reach persistent kernels and stream-K too.
        gpu = dataclasses.replace(PRESETS[draw.choice([*PRESETS, "h100"])], sms=draw.choice([2, 4, 68]))
        try:
            check_problem(problem)
        except InputError:
            continue
        if (task := Task(problem, gpu)).flops <= 2 * MOST_PRODUCTS:
            return task


def drawn_point(seed):
    draw = random.Random(seed)
    for _ in range(500):
        task = drawn_task(draw, list(OPERATORS)[seed % len(OPERATORS)])
        try:
            plan = plan_for(task, draw.choice(FAMILIES))
        except InputError:  # the family says why it cannot take the task
            continue
        points = Sampler(plan.space).sample(np.random.default_rng(seed), 20)
        assert len(points), f"{plan.family} takes {task.problem}, and has no valid point"
        g = plan.geometry
        quick = points[plan.space.evaluate(points)[g.blocks * g.threads // 32 * g.k_steps] <= MOST_WARP_STEPS]
        if len(quick):
            return plan, plan.space.config(quick[0]), draw.choice(["ordinary", *kinds_for(task)])
    pytest.fail(f"no family has a quick point for {task.problem.op}")


@pytest.mark.parametrize("seed", SEEDS)
def test_it_builds_and_is_correct(seed):
    plan, config, kind = drawn_point(seed)
    task = plan.task
    print(plan.family, task.hardware.name, task.problem, kind, config)
    assert compile_cubin(plan.lower(config).kernel().source, task.hardware.arch).startswith(b"\x7fELF")
    require_correct(
        plan, config, make_test_data(task) if kind == "ordinary" else unusual_test_data(task, kind)
    )
