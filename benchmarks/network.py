"""How fast a network tunes on the GPU, whether it keeps to its budget, and where the time goes.

The run starts with an empty library and build cache. As for the command, the budget includes loading TVM.
"""

import argparse
import contextlib
import dataclasses
import functools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from heron_tune.config import Case, Workload, load_workload
from heron_tune.measure.gpu.runner import GpuRunner
from heron_tune.result import Result
from heron_tune.schedules.ops import operator_of
from heron_tune.store.logs import Record
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.target import open_runner
from heron_tune.tuning.workload import tune_workload

from .cache import empty_cache

# A language model's products and a few of ResNet-50's, with the epilogues that a compiler would fuse.
FUSED = {
    "qkv": {"op": "gemm", "args": [1024, 768, 2304], "epilogue": ["bias"], "count": 12},
    "out": {"op": "gemm", "args": [1024, 768, 768], "epilogue": ["bias", "residual"], "count": 12},
    "up": {"op": "gemm", "args": [1024, 768, 3072], "epilogue": ["bias", "gelu"], "count": 12},
    "down": {"op": "gemm", "args": [1024, 3072, 768], "epilogue": ["bias", "residual"], "count": 12},
    "decode": {"op": "gemm", "args": [16, 8192, 2048], "in_dtype": "bf16", "count": 8},
    "head": {"op": "gemm", "args": [1024, 2048, 128256], "in_dtype": "bf16", "count": 1},
    "stem": {"op": "c2d_ohwi", "args": [16, 224, 224, 3, 64, 7, 7, 2, 3, 1], "epilogue": ["bias", "relu"]},
    "3x3": {"op": "c2d_ohwi", "args": [16, 56, 56, 64, 64, 3, 3, 1, 1, 1], "epilogue": ["bias", "relu"]},
    "shortcut": {"op": "c2d_ohwi", "args": [16, 56, 56, 256, 512, 1, 1, 2, 0, 1], "epilogue": ["bias"]},
    "expand": {"op": "gemm", "args": [50176, 64, 256], "epilogue": ["bias", "residual", "relu"], "count": 3},
}


class Timeline(Observer):
    """When each stage of the run was first reached, in seconds from its start."""

    def __init__(self, started: float) -> None:
        self.reached: dict[str, float] = {}
        self._started = started

    def note(self, stage: str) -> None:
        self.reached.setdefault(stage, time.monotonic() - self._started)

    def network_started(self, cases: Sequence[Case], deadline: float | None) -> None:
        self.note("loaded and planned")

    def trial_finished(self, record: Record, trials: int, best: float | None) -> None:
        self.note("first trial")

    def network_advanced(self, stage: str, trials: int, max_trials: int, total: float | None) -> None:
        self.note(stage.partition(",")[0])


class Clock:
    """Adds up the wall time of calls, by name."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._calls: Counter[str] = Counter()

    def watch(self, owner: object, method: str, name_of: Callable[..., str]) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def timed(*args: Any, **options: Any) -> Any:
            name, start = name_of(*args), time.perf_counter()
            try:
                return original(*args, **options)
            finally:
                self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - start
                self._calls[name] += 1

        setattr(owner, method, timed)

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {x:.1f} s in {self._calls[name]} calls" for name, x in self._seconds.items()
        )


def as_custom(case: Case) -> Case:
    """The same computation, as `tune_compute` would store it."""
    from tvm import te

    from heron_tune.schedules.capture import problem_of

    operator = operator_of(case.problem)
    inputs = {
        x.name: te.placeholder(x.shape, x.dtype.storage, x.name) for x in operator.tensors(case.problem)[:-1]
    }
    problem = problem_of(operator.compute(case.problem, inputs), list(inputs.values()))
    return dataclasses.replace(case, problem=problem)


def report(results: Sequence[Result], budget: float, elapsed: float, builders: int) -> None:
    print(f"{'case':16} count trials failed family {'us':>9} roofline stopped by")
    for x in results:
        print(
            f"{x.name:16} {x.count:5} {x.new_trials:6} {sum(x.failed.values()):6} {x.family:6} "
            f"{1e3 * (x.latency_ms or 0):9.2f} {x.roofline_share:8.0%} {x.stopped_by}"
        )
    trials, total = (
        sum(x.new_trials for x in results),
        sum((x.count or 1) * (x.latency_ms or 0) for x in results),
    )
    print(f"\nWeighted total: {1e3 * total:.1f} us on the {results[0].device}")
    print(
        f"{trials} trials in {elapsed:.1f} s: {trials / elapsed:.1f} a second, counting start-up and finals"
    )
    print(f"Overrun of the budget of {budget:g} s: {elapsed / budget - 1:+.1%}")

    def spent(phase: str) -> float:
        return sum(x.seconds.get(phase, 0) for x in results)

    phases = ", ".join(f"{phase} {spent(phase):.1f} s" for phase in ("search", "train", "waiting", "finals"))
    print(f"Main process: {phases}; CPU {time.process_time():.1f} s")
    building = spent("build")
    print(f"Builders: {builders}, each busy {building / builders:.1f} s; {building / trials:.2f} s a build")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--config", default="resnet50.json", help="a network's config, or 'fused'")
    parser.add_argument("--time-budget", type=float, default=25)
    parser.add_argument("--custom", action="store_true", help="tune each case as a user's own operator")
    arguments = parser.parse_args()
    config = {"cases": FUSED, "max_trials": 4096} if arguments.config == "fused" else arguments.config

    started = time.monotonic()
    timeline, gpu_worker, waits = Timeline(started), Clock(), Clock()
    with empty_cache(), tempfile.TemporaryDirectory() as folder:
        settings = {"out_name": f"{folder}/out", "time_budget": arguments.time_budget, "runner": "gpu"}
        workload = load_workload(config, settings)
        with contextlib.closing(open_runner(workload.settings)) as runner:
            assert isinstance(runner, GpuRunner)
            gpu_worker.watch(runner._worker, "call", lambda _, job, *__: getattr(job, "func", job).__name__)
            waits.watch(runner, "_test_data", lambda _: "for references")
            if arguments.custom:
                workload = Workload(workload.settings, [as_custom(case) for case in workload.cases])
            results = tune_workload(workload, runner, timeline, started)
            timeline.note("tuned")
        timeline.note("closed")

    report(results, arguments.time_budget, timeline.reached["closed"], runner._builders.size)
    tuning = timeline.reached["finals"] - timeline.reached["first trial"]
    rate = sum(x.new_trials for x in results) / tuning
    print(f"From the first trial to the finals: {rate:.1f} trials a second")
    print(f"GPU worker: {gpu_worker}")
    print(f"Waits, summed over the trials' threads: {waits}")
    print("Timeline: " + ", ".join(f"{stage} {at:.1f} s" for stage, at in timeline.reached.items()))


if __name__ == "__main__":
    main()
