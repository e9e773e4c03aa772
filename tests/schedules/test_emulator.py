"""Kernels of every family are correct on the CPU, and the emulator notices when they are not."""

import dataclasses

import numpy as np
import pytest
import tvm
from tvm import tirx

from heron_tune.schedules import ir
from heron_tune.schedules.check import FEWEST_TILES, MOST_STEPS, check_on_cpu, scaled_down
from heron_tune.schedules.emulator import Fault
from heron_tune.schedules.emulator.machine import run_program
from heron_tune.schedules.families import family_named, plan_for, plans_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.testdata import make_test_data
from tests.helpers import config_with, gemm, random_configs, task_of

TASKS = [
    gemm(1, 1, 1),
    gemm(1, 512, 131),
    gemm(67, 131, 37, out="fp32"),
    gemm(1024, 1024, 1024),
    gemm(136, 200, 72, "bf16", layout="TN", epilogue=("bias", "gelu")),
    gemm(75, 136, 88, layout="NN", epilogue=("gelu_tanh", "residual")),
    gemm(104, 136, 77, layout="TT", epilogue=("silu",)),
    gemm(99, 272, 120, "int8", epilogue=("bias", "relu")),
    gemm(99, 528, 120, "fp8"),
    gemm(70, 100, 90, "tf32"),
    gemm(130, 96, 70, gpu="t4"),
]


@pytest.mark.parametrize(
    "plan",
    [x for task in TASKS for x in plans_for(task, "auto")],
    ids=lambda x: f"{x.family} {x.task.problem}",
)
def test_random_points_are_correct(plan):
    for config in random_configs(plan, 2):
        checked = check_on_cpu(plan, config)
        assert all(small <= large for small, large in zip(checked.args, plan.task.problem.args, strict=True))


SMALL = {"tile_i": 64, "tile_j": 64}
TECHNIQUES = [
    ("wmma", {"m": 32, "stages": 3, "prefetch": 1}),
    ("wmma", {"m": 8, "stages": 1}),
    ("mma", {"swizzle": 1, "bypass_l1": 1, "prefetch": 1, "raster": 2, "uniform_slots": 1}),
    ("mma", {"split": 3}),
    ("mma", {"persistent": 1, "serpentine": 1, "prefetch": 1, "stages": 3, "raster": 2, "k1": 2, "k2": 1}),
    ("hopper", {"swap": 1, "split": 4}),
    ("hopper", {"multicast": 2, "slots": 2}),
    ("hopper", {"ping_pong": 1, "stream_k": 0, "slots": 1}),
    ("hopper", {"stream_k": 1}),
    ("hopper", {"persistent": 1, "multicast": 2, "whole_rows": 1, "tile_j": 80}),
    ("hopper", {"split": 3, "reuse_slots": 1, "multicast": 1, "slots": 0}),
    ("hopper", {"split": 3, "reuse_slots": 0, "swap": 0, "slots": 1}),
    ("hopper", {"split": 2, "reuse_slots": 1, "swap": 1, "slots": 2, "tile_j": 128, "consumers": 2}),
    ("hopper", {"split": 2, "reuse_slots": 1, "multicast": 2}),
    ("hopper", {"swap": 1, "slots": 2, "tile_i": 96, "tile_j": 128, "consumers": 2, "ping_pong": 0}),
    ("hopper", {"swap": 1, "slots": 1, "tile_i": 48, "tile_j": 128, "ping_pong": 1}),
    ("hopper", {"tile_i": 16, "swap": 0}),
]


@pytest.mark.parametrize(("family", "pins"), TECHNIQUES, ids=str)
def test_each_technique_is_correct_on_a_ragged_shape_scaled_down(family, pins):
    plan = plan_for(gemm(2003, 1000, 3000), family)
    m, k, n = check_on_cpu(plan, config_with(plan, **SMALL | pins)).args
    assert m * k * n < 10**8
    assert (m % 16, k % 16, n % 16) == (2003 % 16, 1000 % 16, 3000 % 16)


@pytest.mark.parametrize("pins", [SMALL | {"swap": 0}, {"tile_i": 24, "tile_j": 128, "swap": 1}], ids=str)
def test_slices_across_the_grid_are_added_up_by_a_dependent_kernel(pins):
    plan = plan_for(gemm(40, 600, 104, epilogue=("bias",)), "hopper")
    config = config_with(plan, grid_split=1, panels=2, **pins)
    program = plan.lower(config)
    assert plan.space.bind(config)[plan.geometry.split] == 5
    assert is_correct("hopper", program)
    assert [x.dependent for x in program.launches] == [False, True]


def test_a_deep_product_of_many_slices_is_checked_on_a_small_one():
    plan = plan_for(gemm(256, 65536, 256, layout="TN"), "hopper")
    config = config_with(plan, **SMALL, grid_split=1, panels=1, stages=3)
    assert check_on_cpu(plan, config).args[1] <= 4096


def test_partials_wait_until_the_slots_that_receive_them_are_idle():
    plan = plan_for(gemm(64, 1024, 64), "hopper")
    pins = SMALL | {"split": 2, "panels": 1, "stages": 2, "consumers": 1, "slots": 0}
    own, reused = (plan.lower(config_with(plan, reuse_slots=x, **pins)) for x in (0, 1))
    assert reused.launches[0].shared_bytes < own.launches[0].shared_bytes - 16000
    assert is_correct("hopper", reused)
    assert not is_correct("hopper", without(reused, "mbarrier_arrive_cluster"))


def test_a_short_last_step_multiplies_no_padding():
    plan = plan_for(gemm(64, 72, 64), "hopper")
    program = plan.lower(config_with(plan, **SMALL, split=1, panels=1, grid_split=0))
    data, helpers, issued = make_test_data(plan.task), family_named("hopper").emulated_helpers(), []
    counting = helpers | {"wgmma": lambda warp, *x: issued.append(warp.index) or helpers["wgmma"](warp, *x)}
    assert np.allclose(
        run_program(program, data.inputs, counting), data.expected, data.relative, data.absolute
    )
    assert issued.count(0) == 5


@pytest.mark.parametrize(("multicast", "rows"), [(1, [16, 64]), (2, [8, 32])])
def test_a_short_last_step_loads_no_padding(multicast, rows):
    plan = plan_for(gemm(128, 72, 128, layout="TN"), "hopper")
    pins = {"split": 1, "panels": 1, "grid_split": 0, "persistent": 0, "multicast": multicast}
    program = plan.lower(config_with(plan, **SMALL, **pins))
    assert sorted(x.box[0] for x in program.launches[0].arguments if getattr(x, "tensor", "") == "B") == rows
    assert is_correct("hopper", program)


def without(program, helper):
    def visit(statement):
        call = statement.value
        gone = ir.is_call(call, "tirx.call_extern") and call.args[0].value.partition("<")[0] == helper
        return tirx.Evaluate(0) if gone else statement

    functions = {
        name: function.with_body(ir.rewrite(function.body, tirx.Evaluate, visit))
        for name, function in program.module.functions.items()
    }
    return dataclasses.replace(program, module=tvm.IRModule(functions))


def is_correct(family, program):
    data = make_test_data(program.task)
    try:
        return np.allclose(
            run_program(program, data.inputs, family_named(family).emulated_helpers()),
            data.expected,
            data.relative,
            data.absolute,
        )
    except Fault:
        return False


@pytest.mark.parametrize(
    ("family", "helper"),
    [
        ("wmma", "syncthreads"),
        ("mma", "cp_async_wait"),
        ("mma", "cp_async_commit"),
        ("hopper", "mbarrier_wait"),
        ("hopper", "mbarrier_arrive"),
        ("hopper", "wgmma_wait"),
        ("hopper", "tma_store_wait"),
    ],
)
def test_a_missing_barrier_or_wait_is_noticed(family, helper):
    plan = plan_for(gemm(64, 512, 64), family)
    pins = {"slots": 1, "panels": 1, "split": 1} if family == "hopper" else {"warps_i": 2, "vectorize": 4}
    program = plan.lower(config_with(plan, **SMALL, stages=2, **pins))
    assert is_correct(family, program)
    assert not is_correct(family, without(program, helper))


@pytest.mark.parametrize(("steps", "stages", "prefetch"), [(2, 2, 0), (4, 3, 1)])
def test_a_persistent_block_copies_its_next_tile_during_this_one(steps, stages, prefetch):
    """Five tiles on two SMs: the blocks have unequal shares, and a tile need not start at the first slot."""
    plan = plan_for(gemm(150, 32 * steps - 8, 32, gpu=dataclasses.replace(preset("rtx3080"), sms=2)), "mma")
    pins = {"tile_i": 32, "tile_j": 32, "warps_i": 1, "warps_j": 2, "k1": 2, "k2": 1, "vectorize": 4}
    program = plan.lower(
        config_with(plan, persistent=1, stages=stages, prefetch=prefetch, uniform_slots=prefetch, **pins)
    )
    assert program.launches[0].grid == (2, 1, 1)
    assert is_correct("mma", program)
    assert not is_correct("mma", without(program, "syncthreads"))
    assert not is_correct("mma", without(program, "cp_async_wait"))


@pytest.mark.parametrize(
    ("helper", "fault"),
    [
        ("fence_proxy_async", "no fence.proxy.async"),
        ("wgmma_fence", "no wgmma.fence"),
        ("fence_operands", "no fence for the compiler"),
        ("fence_mbarrier_init", "no fence after its initialisation"),
        ("griddep_wait", "before griddepcontrol.wait"),
    ],
)
def test_a_missing_fence_is_noticed(helper, fault):
    plan = plan_for(gemm(64, 64, 64, dependent_launch=True), "hopper")
    program = plan.lower(config_with(plan, **SMALL, slots=1, split=1, dependent_launch=1))
    inputs, helpers = make_test_data(plan.task).inputs, family_named("hopper").emulated_helpers()
    run_program(program, inputs, helpers)
    with pytest.raises(Fault, match=fault):
        run_program(without(program, helper), inputs, helpers)


@pytest.mark.parametrize(
    "task", [task_of("mean", 8, 1, 28, 28), task_of("gemv", 1, 4096)], ids=["mean", "gemv"]
)
def test_an_output_of_one_element_is_staged_by_fragment_rows(task):
    plan = plan_for(task, "mma")
    knobs = {"dense.tile_i": 32, "dense.tile_j": 32, "dense.position": 2, "dense.unroll": 4}
    knobs |= {"dense.mma.accumulator.k1": 4, "dense.mma.accumulator.stages": 2, "A.shared.vectorize": 8}
    assert is_correct("mma", plan.lower(knobs))


@pytest.mark.parametrize(
    ("task", "family"),
    [
        (task_of("dep", 1, 56, 56, 96, 96, 31, 31, 1, 15, 1), "simt"),
        (task_of("dep", 1, 56, 56, 96, 96, 31, 31, 1, 15, 1), "wmma"),
        (task_of("c2d", 8, 224, 224, 64, 64, 31, 31, 1, 15, 1), "wmma"),
        (task_of("c3d", 2, 32, 64, 64, 32, 32, 11, 11, 11, 1, 5, 1), "wmma"),
    ],
    ids=lambda x: str(getattr(x, "problem", x)),
)
def test_a_check_of_a_large_filter_shrinks_to_a_few_steps(task, family):
    plan = plan_for(task, family)
    small = scaled_down(plan, config := random_configs(plan, 1)[0])
    geometry = small.geometry
    assert 4 <= small.space.bind(config)[geometry.tiles * geometry.k_steps] <= MOST_STEPS
    assert min(task.operator.sizes(small.task.problem).padding) > 0


def test_an_image_shrinks_around_a_filter_that_split_k_needs_whole():
    plan = plan_for(task_of("c1d", 1, 12000, 1, 1, 4097, 1, 0, 1), "mma")
    small = scaled_down(plan, config := config_with(plan, split=16, stages=8, tile_j=16, k1=1, k2=1))
    assert small.space.bind(config)[small.geometry.tiles] == FEWEST_TILES


def test_a_read_past_a_tensor_is_noticed():
    plan, shorter = plan_for(gemm(64, 64, 64), "mma"), gemm(63, 64, 64)
    program = dataclasses.replace(plan.lower(random_configs(plan, 1)[0]), task=shorter)
    with pytest.raises(Fault, match="outside A"):
        run_program(program, make_test_data(shorter).inputs, family_named("mma").emulated_helpers())
