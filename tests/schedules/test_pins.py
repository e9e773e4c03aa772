import numpy as np
import pytest

from heron_tune import InputError
from heron_tune.config import settings_from
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.pins import pinned_plans, repaired
from heron_tune.schedules.space import Sampler
from tests.helpers import config_with, gemm

TASK = gemm(1024, 1024, 1024)


def test_pins_are_read_from_flags_and_from_a_config_alike():
    flags, keys = ["stages=4", "tile_i=64,128"], {"stages": 4, "tile_i": [64, 128]}
    expected = {"stages": (4,), "tile_i": (64, 128)}
    assert settings_from({"set": flags}).set == settings_from({"set": keys}).set == expected


def test_endings_patterns_and_derived_variables_narrow_the_space():
    pins = {"STAGES": (3, 4), "?.shared.offset": (8,), "dense.threads": (128,)}
    (plan,) = pinned_plans(TASK, "wmma", pins)
    values = plan.space.evaluate(Sampler(plan.space).sample(np.random.default_rng(0), 200))
    seen = {x.name: set(values[x].tolist()) for x in plan.space.variables}
    assert seen["dense.wmma.accumulator.stages"] == {3, 4}
    assert seen["A.shared.offset"] == seen["B.shared.offset"] == {8}
    assert seen["dense.threads"] == {128}
    assert len(plan_for(TASK, "wmma").space.constraints) < len(plan.space.constraints)


def test_a_family_without_the_knob_is_left_out():
    assert [x.family for x in pinned_plans(TASK, "auto", {"ping_pong": (1,)})] == ["hopper"]


def test_a_conflict_names_only_the_guilty_pins_and_a_point_that_works():
    pins = {"unroll": (4,), "tile_i": (256,), "tile_j": (256,), "warps_i": (1,), "warps_j": (1,)}
    with pytest.raises(InputError, match="fragments fit in registers") as refusal:
        pinned_plans(TASK, "wmma", pins)
    conflict, _, nearest = str(refusal.value).partition(". The nearest valid point has ")
    assert "unroll" not in conflict and "dense.unroll=4" in nearest
    assert pinned_plans(TASK, "wmma", settings_from({"set": nearest.split()}).set)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"stagse": (2,)}, "did you mean 'stages'"),
        ({"offset": (8,)}, "could be .*A.shared.offset"),
        ({"stages": (7,)}, r"is one of \[1, 2, 3, 4, 5, 6, 8\]"),
        ({"tile_i": (1024,), "tile_j": (16,), "warps_i": (1,), "warps_j": (1,)}, "fit in registers"),
    ],
)
def test_a_bad_pin_says_why(pins, message):
    with pytest.raises(InputError, match=message):
        pinned_plans(TASK, "wmma", pins)


def test_a_repair_changes_no_more_than_it_must():
    plan = plan_for(TASK, "wmma")
    config = config_with(plan, prefetch=1, stages=3)
    moved = repaired(plan.space, config, {"stages": (1,)})
    assert plan.space.allows(moved)
    assert {x.rpartition(".")[2] for x in config if config[x] != moved[x]} <= {"stages", "prefetch"}
