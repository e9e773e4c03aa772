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


def sampled(required, family="wmma", **settings):
    (plan,) = settings_from({"require": required, "family": family} | settings).plans(TASK)
    values = plan.space.evaluate(Sampler(plan.space).sample(np.random.default_rng(0), 200))
    return plan.space, lambda x: values[plan.space.variable(x) if isinstance(x, str) else x]


def test_requirements_and_pins_narrow_the_space_together():
    space, of = sampled(["TILE_I == 2 * tile_j", "16384 < shared_bytes <= 48 * 1024"], set="stages=3")
    assert (of("dense.tile_i") == 2 * of("dense.tile_j")).all() and len(set(of("dense.tile_i"))) > 1
    assert of("dense.shared_bytes").min() > 16384 and of("dense.shared_bytes").max() <= 49152
    assert set(of("dense.wmma.accumulator.stages")) == {3}
    assert "require  dense.tile_i == 2 * dense.tile_j  # required" in str(space)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("?.shared.offset>=8", ["A.shared.offset>=8", "B.shared.offset>=8"]),
        ("?.shared.k*2 < tile_?", ["A.shared.k*2 < dense.tile_i", "B.shared.k*2 < dense.tile_j"]),
        ("max(tile_*) <= 64", ["max(dense.tile_i, dense.tile_j) <= 64"]),
        ("densei.innertileSpatial * wmma_k >= 128", ["dense.blocks_i * 16 >= 128"]),
        ("P#ST:A.shared,AX:None,PA:vectorize > dense_vectorize", ["A.shared.vectorize > dense.vectorize"]),
        ("not dense_unroll_pragma <= 1", ["not dense.unroll in {1, 4}"]),
        ("dense.wmma.accumulator_shared_pos == 3", ["A.shared.k in {16}", "B.shared.k in {16}"]),
    ],
)
def test_a_requirement_names_variables_as_a_pin_does(given, meant):
    (plan,) = settings_from({"require": given}).plans(TASK, "wmma")
    assert [str(x.holds) for x in plan.space.constraints if x.reason == "required"] == meant


def test_a_family_that_cannot_meet_a_requirement_is_left_out():
    assert [x.family for x in pinned_plans(TASK, "auto", {}, ["ping_pong or tile_i == 64"])] == ["hopper"]
    assert "wmma" not in [x.family for x in pinned_plans(TASK, "auto", {}, ["stages == 7"])]


def test_a_conflict_names_only_the_guilty_requirements_pins_and_rules():
    required = ["unroll > 1", "m > n", "tile_i == tile_j"]
    with pytest.raises(InputError) as refusal:
        pinned_plans(TASK, "wmma", {"n": (16,), "stages": (2,)}, required)
    acc = "dense.wmma.accumulator"
    assert str(refusal.value) == (
        f"wmma family: no valid point has {acc}.n=16 and meets '{acc}.m > {acc}.n': {acc}: the instruction "
        f"has this shape [{acc}.m * {acc}.n * 16 == 4096]. "
        f"The nearest valid point has {acc}.n=8 {acc}.stages=2"
    )


@pytest.mark.parametrize(
    ("required", "message"),
    [
        (["shared_byte < 5"], "require 'shared_byte < 5': unknown knob .* did you mean 'shared_bytes'"),
        (["offset > 0"], "could be .*A.shared.offset"),
        (["stages > 8"], r"meets '\S+stages > 8': \S+ is one of \[1, 2, 3, 4, 5, 6, 8\]"),
        (["threads < 32"], "dense.threads = .*, from 32 to 1024"),
        (
            ["tile_i < tile_j", "k1 > 1", "tile_j < tile_i"],
            "meets 'dense.tile_i < dense.tile_j' and 'dense.tile_j",
        ),
        (["*.offset < tile_?"], "equally many"),
        (["tile_i * 2 > dense_unroll_pragma"], "compared only with numbers; use dense.unroll"),
        (["stages >"], "require: 'stages >': expected a name or a number at the end"),
    ],
)
def test_a_requirement_that_cannot_be_met_says_why(required, message):
    with pytest.raises(InputError, match=message):
        settings_from({"require": required}).plans(TASK, "wmma")


def test_an_equality_that_starves_rejection_is_still_sampled_widely():
    space, of = sampled("shared_bytes + thread_registers + threads == 49464", "mma")
    assert len(of("dense.threads")) == 200
    assert all(of(x.holds).all() for x in space.constraints)
    assert len(set(zip(of("dense.tile_i"), of("dense.tile_j"), strict=True))) > 10
    assert set(of("dense.unroll")) == {1, 4, 16}


def test_a_requirement_beyond_the_solver_is_refused_and_drops_no_family(monkeypatch):
    with pytest.raises(InputError, match=r"can pass 2\*\*48"):
        pinned_plans(TASK, "auto", {}, ["shared_bytes ** 3 > 0"])
    monkeypatch.setattr("heron_tune.schedules.space.solver.PROOF_EFFORT", 0.001)
    with pytest.raises(InputError, match="the solver cannot tell which points meet"):
        pinned_plans(TASK, "auto", {}, ["shared_bytes * thread_registers % 1000003 == 7"])


def test_a_requirement_that_is_impossible_alone_is_blamed_alone():
    with pytest.raises(InputError, match=r"point meets 'dense.tile_i \* dense.tile_j >= 65536': .*registers"):
        pinned_plans(TASK, "wmma", {"warps_i": (1,)}, ["tile_i * tile_j >= 65536", "warps_j <= 2"])
