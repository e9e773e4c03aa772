"""The races of row_reductions.py, in processes of their own. Only those load PyTorch."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from heron_tune.measure.gpu.bench import Bench, BenchOptions
from heron_tune.measure.gpu.launch import LoadedKernel
from heron_tune.measure.gpu.vendor.race import lenient
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data, one_period
from heron_tune.support.process import torch_allowed

from .entrants import OURS, Absences, zeros

EAGER, COMPILED = "torch eager", "torch.compile"


@functools.cache
def peers(problem: Problem) -> dict[str, Callable[[Mapping[str, Any]], Any]]:
    """Each takes the kernel's tensors by name, and returns its output."""
    torch = _torch()

    def eager(A: Any, weight: Any = None, bias: Any = None, residual: Any = None) -> Any:
        x = A if residual is None else A + residual
        if problem.op == "softmax":
            return torch.softmax(x, -1)
        if problem.op == "rms_norm":
            return torch.nn.functional.rms_norm(x, weight.shape, weight, problem.epsilon)
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, problem.epsilon)

    def on_inputs(function: Callable[..., Any]) -> Callable[[Mapping[str, Any]], Any]:
        return lambda tensors: function(**{name: x for name, x in tensors.items() if name != "dense"})

    return {EAGER: on_inputs(eager), COMPILED: on_inputs(torch.compile(eager, dynamic=False, fullgraph=True))}


def prepare(tasks: Sequence[Task]) -> None:
    """Inductor compiles while the tasks are being tuned."""
    torch = _torch()
    for task in tasks:
        inputs = zeros(torch, task.tensors[:-1])
        with contextlib.suppress(Exception):  # the race tries again, and reports why it failed
            peers(task.problem)[COMPILED](inputs)
    torch.cuda.synchronize()


def race(task: Task, kernel: Kernel, seconds: float, cold: bool) -> dict[str, Any]:
    """The time and spread of each contender whose result is right, and why any other is absent."""
    contenders = peers(task.problem)
    from heron_tune.measure.gpu.vendor.pytorch import Replay

    options, data = BenchOptions(cold=cold), make_test_data(one_period(task))
    if failure := Bench(task, options, data).measure(kernel).failure:
        raise JobError(f"our kernel is wrong: {failure.message}")
    bench, loaded = Bench(task, options, lenient(data)), LoadedKernel(kernel)
    entered: dict[str, Callable[[], None]] = {OURS: bench.graph(loaded, bench.race_calls)}
    absent = Absences()
    for name, peer in contenders.items():
        with absent.attempt(name):
            entered[name] = Replay(task, bench, peer)
    timings = zip(entered, bench.race(list(entered.values()), seconds), strict=True)
    return {
        "times": {name: {"us": x.seconds * 1e6, "spread": x.spread} for name, x in timings},
        "absent": dict(absent),
    }


@functools.cache
def _torch() -> Any:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool would take the cores that build our kernels
    with torch_allowed():
        import torch
    return torch
