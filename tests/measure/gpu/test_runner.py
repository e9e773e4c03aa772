import contextlib
import time

import numpy as np
import pytest

from heron_tune import InputError, JobError
from heron_tune.config import Settings
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.measure.gpu import bench
from heron_tune.measure.gpu.driver import DeviceMemory, checked, cu, open_device
from heron_tune.measure.gpu.launch import LoadedKernel
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.families import plan_for, plans_for
from heron_tune.schedules.hardware import PRESETS
from heron_tune.schedules.testdata import make_test_data, one_period
from heron_tune.trial import Candidate
from heron_tune.tuning.target import open_runner
from tests.faults.planted import naive
from tests.helpers import config_with, gemm, random_candidates

PLANTED = {
    "depth = 63;": ("wrong_result", "outputs are wrong"),
    "if (i >= 32) return;": ("wrong_result", "2048 of 4096 outputs are wrong"),
    "out[4096 + j] = 0.f;": ("wrong_result", "128 bytes outside the output changed"),
}


@pytest.fixture(scope="module")
def runner():
    with contextlib.closing(open_runner(Settings(runner="gpu", runner_timeout=3))) as runner:
        yield runner


def hopper_plan(runner, *shape, **options):
    if runner.hardware.capability != 90:
        pytest.skip("needs a Hopper GPU")
    return plan_for(gemm(*shape, gpu=runner.hardware, **options), "hopper")


def test_tensors_that_do_not_fit_are_refused_with_their_sizes():
    with pytest.raises(JobError, match=r"needs 2\.\d\d GiB .*A 0\.06, B 0\.06, dense 2\.00.* has 2\.00"):
        bench.require_memory(gemm(32768, 1024, 32768, gpu="rtx3080"), 2 * 2**30)


@pytest.mark.gpu
def test_limits_read_from_the_device_match_its_preset():
    hardware = find_gpu(0).hardware
    known = [x for x in PRESETS.values() if x.model == hardware.model]
    if not known:
        pytest.skip(f"there is no preset for the {hardware.name}")
    for limit in ("shared_per_block", "shared_per_sm", "warps_per_sm", "blocks_per_sm", "l2_bytes"):
        assert getattr(hardware, limit) == getattr(known[0], limit)
    with pytest.raises(InputError, match="there is no GPU 99"):
        find_gpu(99)


@pytest.mark.gpu
@pytest.mark.parametrize("line", PLANTED)
def test_a_bad_kernel_fails_between_two_good_ones(runner, line):
    task, (cause, message) = gemm(64, 64, 64, gpu=runner.hardware), PLANTED[line]
    before, bad, after = (runner.measure(task, naive(task, x)) for x in ("", line, ""))
    assert (bad.seconds, bad.failure.cause) == (None, cause)
    assert message in bad.failure.message
    assert before.seconds and after.seconds


@pytest.mark.gpu
def test_the_first_kernel_on_an_idle_gpu_is_timed_like_later_ones(runner):
    task = gemm(64, 64, 64, gpu=runner.hardware)
    kernel = naive(task)
    runner._worker.stop()
    time.sleep(2)
    first, *later = (runner.measure(task, kernel).seconds for _ in range(6))
    assert first < 1.25 * np.median(later)


@pytest.mark.gpu
def test_random_points_of_every_family_are_correct(runner):
    task = gemm(203, 520, 312, gpu=runner.hardware, epilogue=("bias", "gelu"))
    candidates = [x for plan in plans_for(task, "auto") for x in random_candidates(task, plan.family, 6)]
    assert [x.result().failure for x in runner.submit(candidates)] == [None] * len(candidates)


@pytest.mark.gpu
def test_one_wrong_output_is_found_in_a_task_whose_data_repeats(runner):
    task = gemm(2000, 1024, 3000, gpu=runner.hardware, epilogue=("bias", "residual"))
    assert one_period(task) != task
    kernel = build_kernel(random_candidates(task, "mma", 1)[0])
    assert runner.measure(task, kernel).failure is None

    ready = bench.Bench(task, bench.BenchOptions())
    loaded = LoadedKernel(kernel)
    replay, last = ready.graph(loaded, 1), ready.tensors.addresses[0]["dense"] + task.tensors[-1].bytes - 2

    def spoilt():
        replay()
        checked(cu.cuMemsetD8Async(last, 0x70, 2, ready.stream))

    assert ready.fault(spoilt) == "1 of 6000000 outputs are wrong"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pins",
    [{"split": 1}, {"split": 4}, {"stream_k": 1}, {"grid_split": 1}, {"reuse_slots": 1}, {"multicast": 2}],
    ids=str,
)
@pytest.mark.parametrize("way", [1, 2])
def test_dependent_launches_are_correct_back_to_back(runner, pins, way):
    plan = hopper_plan(runner, 1000, 2048, 1000, dependent_launch=True)
    candidate = Candidate(plan.task, "hopper", config_with(plan, dependent_launch=way, **pins))
    assert runner.confirm([candidate])[0].failure is None


@pytest.mark.gpu
@pytest.mark.parametrize("pins", [{"split": 8}, {"stream_k": 1}, {"grid_split": 1}], ids=str)
def test_split_sums_repeat_bit_for_bit(runner, pins):
    plan = hopper_plan(runner, 200, 8192, 1000, out="fp32")
    open_device(0)
    tensors = {x.name: DeviceMemory(x.bytes) for x in plan.task.tensors}
    data = make_test_data(plan.task)
    for name, values in data.inputs.items():
        tensors[name].write(values)
    kernel = LoadedKernel(build_kernel(Candidate(plan.task, "hopper", config_with(plan, **pins))))
    launches = kernel.bind({name: memory.address for name, memory in tensors.items()})
    outputs = set()
    for _ in range(20):
        for launch in launches:
            launch(cu.CUstream(0))
        checked(cu.cuCtxSynchronize())
        outputs.add(tensors["dense"].read(np.float32).tobytes())
    (output,) = outputs
    np.testing.assert_allclose(np.frombuffer(output, np.float32), data.expected.ravel(), atol=data.absolute)


@pytest.mark.gpu
def test_finalists_are_timed_under_sustained_load_with_their_clocks(runner):
    plan = hopper_plan(runner, 2048, 2048, 2048)
    fast, slow = (
        Candidate(plan.task, "hopper", config_with(plan, tile_i=x, tile_j=x, split=1, multicast=1, stages=4))
        for x in (128, 16)
    )
    outcomes = runner.sustain([fast, slow], 0.4)
    assert all(x.sustained and 200 < x.clock_mhz < 1.3 * runner.hardware.clock_mhz for x in outcomes)
    assert outcomes[0].seconds < outcomes[1].seconds


@pytest.mark.gpu
def test_a_peeled_last_step_is_in_the_sums_call_after_call(runner):
    """Where ptxas may read this kernel's accumulator early, a few thousand outputs lose their last terms."""
    plan = hopper_plan(runner, 257, 9933, 14892, layout="NN")
    pins = {"tile_i": 160, "tile_j": 64, "swap": 1, "consumers": 2, "ping_pong": 1}
    pins |= {"panels": 1, "persistent": 1, "stages": 7, "slots": 0, "dependent_launch": 1}
    loads = {"A.shared.multicast": 4, "B.shared.multicast": 2, "B.shared.evict_first": 1}
    packing = {"A.packed.rows": 1, "A.packed.lanes": 32, "B.packed.rows": 4, "B.packed.lanes": 4}
    config = config_with(plan, **pins, stream_k=0, raster=1, evict_first=0) | loads | packing
    kernel, ready = (
        build_kernel(Candidate(plan.task, "hopper", config)),
        bench.Bench(plan.task, bench.BenchOptions()),
    )
    loaded = LoadedKernel(kernel)
    once = ready.graph(loaded, 1)
    assert not any(ready.fault(once) for _ in range(200))
