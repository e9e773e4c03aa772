import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from tvm import te

from heron_tune.cost_model.features import features_of
from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.analytic.phases import five_phases, resident_blocks
from heron_tune.schedules.capture import problem_of
from heron_tune.schedules.families import plan_for, plans_for
from heron_tune.schedules.geometry import evaluate
from heron_tune.schedules.hardware import PRESETS
from heron_tune.schedules.space import Sampler
from heron_tune.schedules.task import Task
from tests.helpers import config_with, gemm
from tests.user_operators import finished, summed, tensor


def test_the_five_phases_of_a_point_that_heron_chose():
    """One warp with 64 fragments, and 16x16 shared tiles."""
    plan, accumulator = plan_for(gemm(1024, 1024, 1024), "wmma"), "dense.wmma.accumulator"
    knobs = dict.fromkeys(["dense.tile_i", "dense.tile_j", f"{accumulator}.m", f"{accumulator}.n"], 16)
    knobs |= {"A.shared.offset": 16, "B.shared.vectorize": 4, "B.shared.offset": 24, "dense.vectorize": 4}
    point = plan.space.valid_point(knobs)
    phases = five_phases(plan, evaluate(plan.geometry, plan.space.evaluate([point])))
    assert (phases.load_a.sweeps, phases.load_b.sweeps) == (8, 2)
    assert (phases.load_a.p_load, phases.load_b.p_load, phases.p_store) == (0.125, 0.5, 0.5)
    assert (phases.load_a.thread_util, phases.load_b.thread_util, phases.p_align) == (1, 1, 1)

    tall = (1024, *point[1:])
    assert plan.space.evaluate([tall])[plan.space.variable(f"{accumulator}.registers")] == 512
    assert [rule.reason for rule in plan.space.violations(tall)] == ["fragments fit in registers"]


@pytest.mark.parametrize(
    ("gpu", "fp16", "int8"),
    [("t4", 65, 130), ("a100", 312, 624), ("rtx3080", 59.5, 238), ("rtx4090", 165.2, 660.6)],
)
def test_presets_give_the_published_peak(gpu, fp16, int8):
    peaks = [gemm(64, 64, 64, dtype, gpu=gpu).peak_flops / 1e12 for dtype in ("fp16", "int8")]
    assert peaks == pytest.approx([fp16, int8], rel=0.01)


def test_mma_is_as_fast_on_sm_120_as_on_sm_89():
    def estimate(capability):
        hardware = dataclasses.replace(PRESETS["rtx4090"], capability=capability)
        plan = plan_for(gemm(4096, 4096, 4096, gpu=hardware), "mma")
        point = plan.space.point(config_with(plan, tile_i=128, tile_j=128, stages=3))
        return features_of(plan, np.array([point]), False).estimate

    assert estimate(120) == estimate(89)


@pytest.mark.parametrize("gpu", PRESETS)
@pytest.mark.parametrize("shape", [(1, 8, 1), (16, 4096, 14336), (4096, 4096, 4096)])
@pytest.mark.parametrize("cold", [False, True])
def test_no_estimate_beats_the_roofline(gpu, shape, cold):
    for plan in plans_for(gemm(*shape, gpu=gpu), "auto"):
        features = features_of(plan, Sampler(plan.space).sample(np.random.default_rng(0), 500), cold)
        assert np.isfinite(features.matrix).all()
        assert features.estimate.min() >= roofline_seconds(plan.task, cold)


@pytest.mark.parametrize(
    "worse",
    [
        {"A.shared.vectorize": 1, "A.shared.bypass_l1": 0},
        {"A.shared.swizzle": 0},
        {"dense.tile_i": 32, "dense.tile_j": 32},
    ],
)
def test_known_mistakes_are_estimated_to_be_slower(worse):
    plan = plan_for(gemm(4096, 4096, 4096, gpu="rtx4090"), "mma")
    good = config_with(
        plan, tile_i=128, tile_j=128, warps_i=2, warps_j=2, k1=4, k2=1, stages=3, swizzle=1, bypass_l1=1,
        prefetch=1, split=1, unroll=16, serpentine=0, persistent=0,
    )  # fmt: skip
    points = np.array([plan.space.valid_point(x) for x in (good, good | worse)])
    fast, slow = features_of(plan, points, cold=False).estimate
    assert fast < slow


@pytest.mark.parametrize(
    ("gpu", "resource", "threads", "registers", "shared", "blocks"),
    [
        ("h100", "registers", 160, 136, 0, 2),  # three warps for each scheduler, not 15 for the SM
        ("h100", "registers", 128, 128, 0, 4),
        ("t4", "shared memory", 128, 32, 21_800, 2),  # rounded up to 22,016
    ],
)
def test_occupancy_follows_the_hardware_s_allocation(gpu, resource, threads, registers, shared, blocks):
    geometry = SimpleNamespace(threads=np.array(threads), registers=registers, shared_bytes=shared)
    assert resident_blocks(PRESETS[gpu], geometry)[resource] == blocks


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("gelu", lambda x: 0.5 * x * (1 + te.erf(x * 0.5**0.5))),
        ("gelu", lambda x: x * (te.erf(x / 2**0.5) + 1) / 2),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + te.tanh(0.7978846 * (x + 0.044715 * x * x * x)))),
        ("silu", lambda x: x * te.sigmoid(x)),
    ],
)
def test_a_users_own_activation_gets_the_estimate_of_the_named_one(name, spelling):
    a, b = tensor(512, 768), tensor(3072, 768)
    sums = summed(lambda i, j, k: a[i, k].astype("float32") * b[j, k].astype("float32"), (512, 3072), 768)
    own = Task(problem_of(finished(lambda i, j: spelling(sums[i, j]), (512, 3072)), [a, b]), PRESETS["h100"])
    for plan in plans_for(own, "auto"):
        points = Sampler(plan.space).sample(np.random.default_rng(0), 20)
        named, bare = (plan_for(gemm(512, 768, 3072, epilogue=x), plan.family) for x in ((name,), ()))
        estimates = [features_of(x, points, cold=False).estimate for x in (plan, named, bare)]
        np.testing.assert_array_equal(estimates[0], estimates[1])
        assert (estimates[0] > estimates[2]).all()
