"""The GPU's worker, which checks and times each kernel in both cache modes. A build takes far longer."""

import pickle
from pathlib import Path

from heron_tune.measure.gpu.bench import Bench, BenchOptions
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.task import Task
from heron_tune.trial import Outcome

CACHES = "warm", "cold"

_benches: dict[Task, dict[str, Bench]] = {}


def measure(task: Task, data: Path, kernel: Kernel) -> dict[str, Outcome]:
    """By cache mode. `data` is the file of the task's test data."""
    if task not in _benches:
        loaded = pickle.loads(data.read_bytes())
        _benches[task] = {x: Bench(task, BenchOptions(cold=x == "cold"), loaded) for x in CACHES}
    outcomes = {cache: bench.measure(kernel) for cache, bench in _benches[task].items()}
    if any(x.failure for x in outcomes.values()):
        release(task)  # its inputs may be overwritten
    return outcomes


def release(task: Task) -> None:
    _benches.pop(task, None)
