"""Tune cases, race the winners in another process, and word the results. A failure costs one row."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from heron_tune import HeronTuneError, Result
from heron_tune.config import Workload
from heron_tune.measure.runner import Runner
from heron_tune.measure.worker import RemoteError, Worker, WorkerCrash, WorkerTimeout
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.workload import tune_workload

from . import entrants
from .entrants import OURS

Row: TypeAlias = dict[str, Any]

PREPARE_TIMEOUT, RACE_TIMEOUT = 240.0, 60.0
FAILURES = HeronTuneError, RemoteError, WorkerCrash, WorkerTimeout


class Finished(Observer):
    """Keeps the results of a network's other cases, if one has no working kernel and so fails the run."""

    def __init__(self) -> None:
        self.results: dict[str, Result] = {}

    def case_finished(self, result: Result) -> None:
        self.results[result.name] = result


def tune_what_works(workload: Workload, runner: Runner) -> tuple[dict[str, Result], str]:
    """The results by case, and the reason why any case has none."""
    finished = Finished()
    try:
        tune_workload(workload, runner, finished, time.monotonic())
    except HeronTuneError as error:
        return finished.results, str(error)
    return finished.results, "it was not tuned"


@contextlib.contextmanager
def racing_process() -> Iterator[Callable[..., Any]]:
    """After a failure its CUDA context may be unusable, so the next call starts a new process."""
    worker = Worker(entrants.__name__, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})

    def call(timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return worker.call(timeout, function, *args)
        except FAILURES:
            worker.stop()
            raise

    with ThreadPoolExecutor(1) as thread, contextlib.closing(worker):
        yield lambda *args: thread.submit(call, *args)


def ratio(row: Row, *peers: str) -> float | None:
    """The time of the fastest peer whose name starts with one of these, over ours."""
    theirs = [x["us"] for name, x in row["times"].items() if name.startswith(peers)]
    return min(theirs) / row["times"][OURS]["us"] if theirs else None


def line(row: Row) -> str:
    times = [f"{name} {x['us']:.2f} us" for name, x in row["times"].items()]
    ratios = {"the peers": ratio(row, "torch", "gemlite"), "dense": ratio(row, "dense")}
    gains = [f"{x:.2f}x {name}" for name, x in ratios.items() if x]
    notes = [f"\n  no time for {name}: {reason}" for name, reason in row["absent"].items()]
    return f"{row['problem']}: {', '.join(times + gains)}{''.join(notes)}"


def figure(title: str, rows: Sequence[Row], *peers: str) -> str | None:
    """It says how many of its shapes it covers, so that a failed row cannot flatter it."""
    if not (ratios := list(filter(None, (ratio(x, *peers) for x in rows)))):
        return None
    mean, shapes = statistics.geometric_mean(ratios), f"{len(ratios)} of {len(rows)} shapes"
    return f"{title}: geometric mean {mean:.2f}, least {min(ratios):.2f} ({shapes})"
