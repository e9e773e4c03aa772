"""Race a tuned kernel against PyTorch, cuBLASLt and Triton, on the same tensors and one stream."""

import functools
from collections.abc import Callable

import torch

from heron_tune.measure.gpu.bench import Bench, BenchOptions
from heron_tune.measure.gpu.launch import LoadedKernel
from heron_tune.measure.gpu.vendor import cublaslt, pytorch
from heron_tune.measure.gpu.vendor.race import lenient
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import TestData

SECONDS_EACH = 0.15  # of timed replays, for each contender
SUSTAINED_FROM = 150e-6  # seconds: such a kernel and its fastest peer also run alone
SUSTAINED_SECONDS = 2.0  # for the two of them


@functools.lru_cache(maxsize=1)
def _triton(problem: Problem) -> pytorch.Peer:
    """Only Triton's templates may win the autotuning. Otherwise Inductor often just calls cuBLAS."""
    torch._dynamo.reset()
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(lambda t: pytorch.fused_gemm(problem, t), dynamic=False, options=options)
    return lambda t: compiled({name: tensor for name, tensor in t.items() if name != "dense"})


def fastest_of_cublaslt(task: Task, bench: Bench, seconds_each: float = 0.02) -> Callable[[], None]:
    listed = cublaslt.replays(task, bench)
    return bench.fastest(listed, seconds_each * len(listed))


def race(
    task: Task, kernel: Kernel, data: TestData, cold: bool, with_triton: bool
) -> dict[str, dict[str, float]]:
    """Returns each contender's microseconds and spread. None is timed unless its result is right."""
    options = BenchOptions(cold=cold)
    if failure := Bench(task, options, data).measure(kernel).failure:
        raise RuntimeError(f"our kernel for {task.problem} is wrong: {failure.message}")
    pytorch.load(options.ordinal)
    bench, loaded = Bench(task, options, lenient(data)), LoadedKernel(kernel)
    replays: dict[str, Callable[[], None]] = {
        "heron_tune": bench.graph(loaded, bench.race_calls),
        "torch": pytorch.Replay(task, bench, pytorch.eager(task.problem)),
    }
    if cublaslt.computes(task.problem):
        try:
            replays["cublaslt"] = fastest_of_cublaslt(task, bench)
        except JobError as reason:
            print(f"racing {task.problem} without cuBLASLt: {reason}", flush=True)
    if with_triton:
        replays["triton"] = pytorch.Replay(task, bench, _triton(task.problem))
    timings = bench.race(list(replays.values()), SECONDS_EACH * len(replays))
    times = {
        name: {"us": x.seconds * 1e6, "spread": x.spread, "clock_mhz": x.clock_mhz or 0}
        for name, x in zip(replays, timings, strict=True)
    }
    if timings[0].seconds >= SUSTAINED_FROM:
        peer = min(list(times)[1:], key=lambda name: times[name]["us"])
        pair = "heron_tune", peer
        for name, x in zip(pair, bench.sustain([replays[x] for x in pair], SUSTAINED_SECONDS), strict=True):
            times[name] |= {"sustained_us": x.seconds * 1e6, "sustained_clock_mhz": x.clock_mhz or 0}
    return times
