"""Attention's kernels, against the float64 reference: in the emulator, and on a GPU."""

import dataclasses

import numpy as np
import pytest

from benchmarks.unusual_values import unusual_test_data
from heron_tune.analysis.explain.loop_nest import gpu_loop_nest
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.schedules.check import require_correct
from heron_tune.schedules.emulator import run_program
from heron_tune.schedules.families import family_named, plan_for, plans_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data
from heron_tune.trial import Candidate
from tests.helpers import config_with, random_candidates, random_configs, task_of

SMALL_GPU = dataclasses.replace(preset("h100"), sms=2)


def attention(*args, gpu=SMALL_GPU, **options):
    return task_of("attention", *args, gpu=gpu, **options)


CASES = {
    "ping-pong over several tiles": (
        attention(1, 3, 1, 50, 50, 24, causal=True, dtype="bf16"),
        "hopper",
        {"consumers": 2, "keys": 16, "ping_pong": 1, "persistent": 1, "pack_heads": 0},
    ),
    "a group that does not divide the tile": (
        attention(1, 3, 1, 30, 40, 72, mask="additive", layout="BSHD"),
        "hopper",
        {"consumers": 1, "keys": 32, "overlap": 0, "pack_heads": 1, "split": 1},
    ),
    "splits with no keys at the least lengths": (
        attention(1, 2, 1, 5, 60, 8, least_rows=1, least_keys=1, dependent_launch=True),
        "hopper",
        {"consumers": 1, "keys": 16, "overlap": 1, "pack_heads": 1, "split": 3, "dependent_launch": 1},
    ),
    "decoding, by warps and by blocks": (
        attention(1, 4, 1, 1, 70, 40, mask="boolean", dependent_launch=True),
        "mma",
        {"warps_i": 1, "warps_j": 2, "m_tiles": 1, "keys": 16, "pack_heads": 1, "split": 2}
        | {"dependent_launch": 1},
    ),
    "two tiles of rows for a warp": (
        attention(1, 1, 1, 70, 45, 16, causal=True, least_rows=60),
        "mma",
        {"warps_i": 2, "warps_j": 1, "m_tiles": 2, "keys": 32, "split": 1, "in_registers": 0},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_the_reference(name):
    task, family, pins = CASES[name]
    plan = plan_for(task, family)
    require_correct(plan, config_with(plan, **pins), make_test_data(task))


@pytest.mark.parametrize("family", ["mma", "hopper"])
def test_random_points_give_zeros_for_a_row_with_every_key_masked(family):
    plan = plan_for(attention(1, 2, 1, 19, 37, 16, mask="boolean"), family)
    data = unusual_test_data(plan.task, "masked rows")
    assert (data.expected == 0).all(-1).any()
    for config in random_configs(plan, 2):
        require_correct(plan, config, data)


def output_of(task, inputs, **pins):
    plan = plan_for(task, "hopper")
    program = plan.lower(config_with(plan, consumers=1, keys=16, **pins))
    return run_program(program, inputs, family_named("hopper").emulated_helpers())


@pytest.mark.parametrize("split", [1, 2])
def test_the_largest_scores_that_fp16_can_make_do_not_overflow(split):
    task = attention(1, 1, 1, 4, 32, 24)
    inputs = dict(make_test_data(task).inputs)
    inputs["K"] = np.sign(inputs["K"]) * np.float16(60000)
    inputs["Q"] = inputs["K"][:, :, [3, 30, 17, 8]]
    np.testing.assert_array_equal(output_of(task, inputs, split=split), inputs["V"][:, :, [3, 30, 17, 8]])


def test_a_causal_tile_never_reads_the_keys_beyond_its_last_query():
    task = attention(1, 1, 1, 16, 64, 8, causal=True)
    inputs = dict(make_test_data(task).inputs)
    inputs["V"][:, :, 16:] = np.nan  # which even a weight of zero would spread
    assert np.isfinite(output_of(task, inputs, split=1)).all()


@pytest.mark.parametrize(("gpu", "families"), [("rtx3080", ["mma"]), ("h100", ["mma", "hopper"])])
def test_the_widest_head_fits_and_compiles(gpu, families):
    task = attention(1, 4, 2, 100, 30, 256, gpu=gpu, causal=True)
    assert [plan.family for plan in plans_for(task, "auto")] == families
    (candidate,) = random_candidates(task, families[-1], 1)
    assert build_kernel(candidate).launches[0].shared_bytes <= task.hardware.shared_per_block


@pytest.mark.parametrize("family", ["mma", "hopper"])
def test_explain_names_every_stage_in_the_loop_nest(family):
    plan = plan_for(attention(1, 2, 1, 70, 70, 16, causal=True), family)
    program = plan.lower(config_with(plan, split=2))
    assert {line.stage for line in gpu_loop_nest(plan, program)} - {""} == set(plan.space.stages)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mma", "hopper"])
def test_results_are_right_and_repeat_bit_for_bit_on_the_gpu(family):
    from heron_tune.measure.gpu.bench import Bench, BenchOptions
    from heron_tune.measure.gpu.driver import checked, cu
    from heron_tune.measure.gpu.launch import LoadedKernel
    from heron_tune.measure.gpu.probe import find_gpu

    task = Task(attention(2, 8, 2, 77, 1000, 80, dtype="bf16").problem, find_gpu(0).hardware)
    if family not in [plan.family for plan in plans_for(task, "auto")]:
        pytest.skip(f"this GPU has no {family} family")
    kernel = build_kernel(Candidate(task, family, config_with(plan_for(task, family), split=4)))
    bench, loaded, outputs = Bench(task, BenchOptions()), LoadedKernel(kernel), set()
    for _ in range(5):
        assert bench.fault(bench.graph(loaded, 3)) is None
        output = np.empty(task.tensors[-1].bytes, np.uint8)
        checked(cu.cuMemcpyDtoH(output, bench.tensors.addresses[0]["dense"], output.size))
        outputs.add(output.tobytes())
    assert len(outputs) == 1


@pytest.mark.gpu
def test_a_users_soft_cap_bias_and_window_are_right_on_the_gpu():
    from examples.own_attention import k, output, q, slopes, v
    from heron_tune.measure.gpu.bench import Bench, BenchOptions
    from heron_tune.measure.gpu.probe import find_gpu
    from heron_tune.schedules.capture import problem_of

    task = Task(problem_of(output, [q, k, v, slopes]), find_gpu(0).hardware)
    candidates = [x for plan in plans_for(task, "auto") for x in random_candidates(task, plan.family, 4)]
    bench = Bench(task, BenchOptions())
    assert [bench.measure(build_kernel(x)).failure for x in candidates] == [None] * len(candidates)
