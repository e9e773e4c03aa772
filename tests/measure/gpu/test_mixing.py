"""Switching between tasks, with the GPU's worker in this process and benches that need no GPU."""

import contextlib
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from heron_tune.measure.build.pool import Build
from heron_tune.measure.gpu import bench
from heron_tune.measure.gpu import runner as gpu_runner
from heron_tune.measure.gpu.references import References
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.testdata import make_test_data
from heron_tune.trial import Candidate, Outcome
from tests.helpers import gemm

A, B, C = gemm(64, 64, 64), gemm(32, 64, 64, "bf16"), gemm(16, 64, 64)


@pytest.fixture
def made():
    """The task and the data of each bench that was set up."""
    return []


@pytest.fixture
def gpu():
    """It has room for two small benches."""
    return SimpleNamespace(hardware=A.hardware, memory_bytes=2.5 * bench._bench_bytes(A) / bench.MEMORY_SHARE)


@pytest.fixture
def open_runner(monkeypatch, gpu, made):
    class Bench:
        def __init__(self, task, options, data):
            self.bytes = bench._bench_bytes(task, bench._sets_for(task, options, bench._free_bytes()))
            self.measure = lambda _: Outcome(task.flops)
            made.append((task, data))

    def free_bytes():
        return int(gpu.memory_bytes) - sum(x.bytes for x in bench._benches.values())

    worker = SimpleNamespace(running=True, call=lambda _, job, *args: job(*args), close=bool, dismiss=bool)
    monkeypatch.setattr(gpu_runner, "Worker", lambda _: worker)
    monkeypatch.setattr(gpu_runner, "Builders", CountingBuilders)
    monkeypatch.setattr(bench, "Bench", Bench)
    monkeypatch.setattr(bench, "start", lambda *_: None)
    monkeypatch.setattr(bench, "_benches", {})
    monkeypatch.setattr(bench, "_free_bytes", free_bytes)
    return lambda **options: gpu_runner.GpuRunner(gpu, bench.BenchOptions(**options), 1, 1)


@pytest.fixture
def runner(open_runner):
    return open_runner()


class CountingBuilders:
    size = 1

    def __init__(self, *_):
        self.built = []

    def spawn(self, function, *args):
        (future := Future()).set_result(function(*args))
        return future

    def build(self, candidate, wanted=None):
        self.built.append(candidate)
        return Build(Kernel(str(candidate.config), (), (), b""), 0)


def test_mixed_tasks_keep_the_benches_used_last_and_get_their_data_ready_made(runner, made):
    order = [A, B, A, C, A, B]
    with runner.mixing([A, B, C]):
        assert [runner.measure(task, None).seconds for task in order] == [task.flops for task in order]
        runner.shorten_finals(0.5)
        assert runner.finalists == 6
    assert runner.finalists == 12
    assert [task for task, _ in made] == [A, B, C, B]
    for task, data in made:
        own = make_test_data(task)
        np.testing.assert_allclose(data.expected, own.expected, atol=1e-9)
        assert data.inputs["A"].tobytes() == own.inputs["A"].tobytes()


def test_otherwise_only_one_bench_is_held(runner, made):
    for task in (A, B, A):
        runner.measure(task, None)
    assert made == [(A, None), (B, None), (A, None)]


def test_data_that_is_too_large_to_store_is_left_to_the_gpu_worker():
    with contextlib.closing(References([A], room=A.bytes)) as references:
        assert references.of(A) is None


def test_a_cold_network_on_a_10_gb_card_keeps_its_benches(open_runner, gpu, made, monkeypatch):
    monkeypatch.setattr(gpu_runner, "References", lambda _: SimpleNamespace(of=lambda _: None, close=bool))
    gpu.memory_bytes = 9.5 * 2**30
    tasks = [gemm(m, 768, n, gpu="rtx3080") for m in (128, 1024) for n in (768, 2304, 3072)]
    with (runner := open_runner(cold=True)).mixing(tasks):
        for task in 2 * tasks:
            runner.measure(task, None)
    assert [task for task, _ in made] == tasks


def test_finalists_are_not_built_again_unless_they_come_from_an_earlier_run(runner, monkeypatch):
    monkeypatch.setattr(bench, "race", lambda kernels, **_: [Outcome(1e-3)] * len(kernels))
    tried, logged = (Candidate(A, "mma", {"tile": tile}) for tile in (64, 128))
    runner.submit([tried])
    outcomes = runner.confirm([tried, logged])
    assert [x.source_code for x in outcomes] == [str(tried.config), str(logged.config)]
    assert runner._builders.built == [tried, logged]
