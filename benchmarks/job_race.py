"""The races of jobs.py, in a process of their own, which loads PyTorch."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

from heron_tune.measure.gpu.bench import Bench, BenchOptions
from heron_tune.measure.gpu.launch import LoadedKernel
from heron_tune.measure.gpu.vendor.libraries import PYTORCH, library_for
from heron_tune.measure.gpu.vendor.race import lenient
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import TestData, make_test_data, one_period
from heron_tune.support.process import torch_allowed

from .entrants import OURS, Absences, zeros

FEWEST_ROUNDS, MOST_ROUNDS = 7, 200
CUBLASLT_SECONDS = 0.01  # for each algorithm on its list, to find the one that races


def prepare(tasks: Sequence[Task], with_gemlite: bool) -> None:
    """Does the host's slow work while the tasks are being tuned: imports, references and Triton's builds."""
    torch = _torch()
    for task in tasks:
        _test_data(task)
        if task.problem.weight_dtype:
            _test_data(_dense(task))
        if task.problem.weight_dtype and with_gemlite:
            with contextlib.suppress(Exception):  # the race tries again, and reports why it failed
                tensors = zeros(torch, task.tensors)
                for peer in _gemlite_peers(task.problem).values():
                    peer(tensors)
    torch.cuda.synchronize()


def race(task: Task, kernel: Kernel, seconds: float, with_gemlite: bool, cold: bool) -> dict[str, Any]:
    """The time and spread of each contender whose result is right, and why any other is absent."""
    torch = _torch()
    try:
        return _race(task, kernel, seconds, with_gemlite, BenchOptions(cold=cold))
    finally:
        gc.collect()  # the peers' copies of the weights take gigabytes
        torch.cuda.empty_cache()


def _race(
    task: Task, kernel: Kernel, seconds: float, with_gemlite: bool, options: BenchOptions
) -> dict[str, Any]:
    from heron_tune.measure.gpu.vendor.pytorch import SDPA_BACKENDS, Replay, attention, replays

    from .race import fastest_of_cublaslt

    if failure := Bench(task, options, _test_data(task)).measure(kernel).failure:
        raise JobError(f"our kernel is wrong: {failure.message}")
    bench, loaded = Bench(task, options, lenient(_test_data(task))), LoadedKernel(kernel)
    entered: dict[str, tuple[Callable[[], None], Bench]] = {
        OURS: (bench.graph(loaded, bench.race_calls), bench)
    }
    absent = Absences()

    if task.problem.op == "attention":
        for name, backend in SDPA_BACKENDS.items():
            with absent.attempt(name := f"torch {name}"):
                entered[name] = Replay(task, bench, attention(task.problem, backend)), bench
    else:
        with absent.attempt("torch"):
            if library_for(task.problem) == PYTORCH:
                entered["torch"] = replays(task, bench)[0], bench
    if task.problem.weight_dtype:
        dense = Bench(plain := _dense(task), options, lenient(_test_data(plain)))
        with absent.attempt("dense torch"):
            entered["dense torch"] = replays(plain, dense)[0], dense
        with absent.attempt("dense cublaslt"):
            entered["dense cublaslt"] = fastest_of_cublaslt(plain, dense, CUBLASLT_SECONDS), dense
    if task.problem.weight_dtype and with_gemlite:
        with absent.attempt("gemlite"):
            for name, peer in _gemlite_peers(task.problem).items():
                with absent.attempt(name):
                    entered[name] = Replay(task, bench, peer), bench

    # All take turns on one stream. A dense replay has its own number of calls, so whole replays are timed.
    graphs = [graph for graph, _ in entered.values()]
    turn = sum(x.seconds for x in bench.time(graphs, 1, 2))
    timings = bench.time(graphs, 1, min(max(round(seconds / turn), FEWEST_ROUNDS), MOST_ROUNDS))
    times = {
        name: {"us": timing.seconds * 1e6 / its.race_calls, "spread": timing.spread}
        for (name, (_, its)), timing in zip(entered.items(), timings, strict=True)
    }
    return {"times": times, "absent": dict(absent)}


def _dense(task: Task) -> Task:
    problem = task.problem
    return dataclasses.replace(
        task, problem=Problem(problem.op, problem.args, problem.in_dtype, problem.out_dtype)
    )


def _gemlite_peers(problem: Problem) -> dict[str, Any]:
    from .gemlite_peer import peers

    return peers(problem)


@functools.lru_cache(maxsize=32)
def _test_data(task: Task) -> TestData:
    return make_test_data(one_period(task))


@functools.cache
def _torch() -> Any:
    with torch_allowed():
        import torch

    torch.cuda.set_device(BenchOptions.ordinal)
    torch.cuda.current_blas_handle()  # which loads cuBLAS
    return torch
