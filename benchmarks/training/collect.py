"""Measure training data: draw problems by seed, and give each the same seconds of one core.

In a network one process searches for all cases, and every builder plans each case anew. Here a problem stays
with one worker, and there are no finals. Each kernel is checked and timed in both cache modes.
"""

import argparse
import contextlib
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TextIO

from heron_tune import HeronTuneError, JobError
from heron_tune.cli.main import guarded
from heron_tune.measure.estimate import estimates
from heron_tune.measure.gpu import bench
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.measure.worker import START_TIMEOUT, RemoteError, Worker, WorkerCrash, WorkerTimeout
from heron_tune.schedules.hardware import Hardware, preset
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.task import Task
from heron_tune.store.logs import Record
from heron_tune.support.process import keep_torch_out, usable_cpus
from heron_tune.trial import Candidate, Cause, Failure, Outcome, Source

from ..cache import empty_cache
from . import searching, timing
from .problems import Job, drawn_jobs

FAULTS = HeronTuneError, RemoteError, WorkerCrash, WorkerTimeout
ROUND_TIMEOUT, RUN_TIMEOUT = 30.0, 5.0
MOST_TRIALS = 80  # of a problem, as some build many times faster than others
MOST_FAILURES = 2  # of a problem, as each may cost the GPU's worker a new start
SHORTEST_JOB = 0.25  # of its time; with less left, a problem is not begun
WORKERS_PER_CPU = 1.15  # some are always waiting for the GPU
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


class Estimates:
    """For a dry run."""

    source: Source = "estimated"
    busy_seconds = 0.0

    def __init__(self) -> None:
        self.hardware = preset("h100")

    def measure(self, candidate: Candidate, _data: Path, _kernel: Kernel) -> dict[str, Outcome]:
        return {x: Outcome(estimates([candidate], x == "cold")[0]) for x in timing.CACHES}

    def release(self, task: Task) -> None:
        pass

    def close(self) -> None:
        pass


class Gpu:
    """One thread talks to the worker, which dies with the thread that started it."""

    source: Source = "measured"

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.busy_seconds = hardware, 0.0
        self._worker, self._thread = Worker(timing.__name__), ThreadPoolExecutor(1)
        self._thread.submit(self._start)

    def measure(self, candidate: Candidate, data: Path, kernel: Kernel) -> dict[str, Outcome]:
        return self._thread.submit(self._measure, candidate.task, data, kernel).result()

    def release(self, task: Task) -> None:
        self._thread.submit(self._worker.call, RUN_TIMEOUT, timing.release, task)

    def close(self) -> None:
        self._worker.close()
        self._thread.shutdown(cancel_futures=True)

    def _start(self) -> None:
        self._worker.call(START_TIMEOUT, bench.start, self.hardware, 0)

    def _measure(self, task: Task, data: Path, kernel: Kernel) -> dict[str, Outcome]:
        start = time.monotonic()
        try:
            return self._worker.call(RUN_TIMEOUT, timing.measure, task, data, kernel)
        except (RemoteError, WorkerCrash, WorkerTimeout) as error:
            self._worker.stop()  # its context may be poisoned
            self._start()
            return dict.fromkeys(timing.CACHES, Outcome(failure=Failure(Cause.RUN_CRASH, str(error))))
        finally:
            self.busy_seconds += time.monotonic() - start


class Collector:
    def __init__(
        self, device: Gpu | Estimates, jobs: Iterator[Job], log: TextIO, end: float, each: float
    ) -> None:
        self._device, self._jobs, self._log, self._end, self._each = device, jobs, log, end, each
        self._lock = threading.Lock()
        self.trials, self.winners = 0, list[Record]()

    def work(self, worker: Worker) -> None:
        """One problem after another, until the time is up. A fault costs only the rest of its problem."""
        worker.call(START_TIMEOUT, searching.start)
        while self._end - time.monotonic() > SHORTEST_JOB * self._each:
            with self._lock:
                job = next(self._jobs)
            with tempfile.NamedTemporaryFile() as data:
                try:
                    self._tune(worker, job, Path(data.name))
                except FAULTS as error:
                    print(f"{job.task.problem}: {error}", file=sys.stderr, flush=True)
                self._device.release(job.task)

    def _tune(self, worker: Worker, job: Job, data: Path) -> None:
        deadline = min(time.monotonic() + self._each, self._end)
        worker.call(ROUND_TIMEOUT, searching.begin, job, [*self.winners], data)
        records: list[Record] = []
        told = 0
        while time.monotonic() < deadline and len(records) < MOST_TRIALS:
            news, told = [(x.candidate, x.seconds) for x in records[told:]], len(records)
            if not (built := worker.call(ROUND_TIMEOUT, searching.next_round, news, deadline)):
                break
            for candidate, space, kernel in built:
                records.append(self._trial(candidate, space, data, kernel)[job.cache])
                if len(failures := [x.failure for x in records if x.failure]) == MOST_FAILURES:
                    raise JobError(f"given up, as kernels fail: {failures[-1].message}")
        if timed := [x for x in records if x.seconds]:
            best = min(timed, key=lambda x: x.seconds or 0)
            self.winners.append(best)
            print(
                f"{job.task.problem}: {len(records)} trials, {best.candidate.family}, "
                f"{(best.seconds or 0) * 1e6:.1f} us {best.source}, {job.cache}",
                flush=True,
            )

    def _trial(self, candidate: Candidate, space: str, data: Path, kernel: Kernel) -> dict[str, Record]:
        outcomes = self._device.measure(candidate, data, kernel)
        records = {x: Record.of(candidate, y, space, x, self._device.source) for x, y in outcomes.items()}
        with self._lock:
            self._log.write("".join(x.to_line() for x in records.values()))
            self._log.flush()
            self.trials += 1
        return records


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=260, help="in all")
    parser.add_argument("--each", type=float, default=20, help="the seconds for one problem")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=round(WORKERS_PER_CPU * usable_cpus()))
    parser.add_argument("--runner", choices=("gpu", "estimate"), default="gpu", help="estimate: a dry run")
    parser.add_argument("--out", type=Path, default=Path("out/training/records.txt"), help="a log to add to")
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    with contextlib.ExitStack() as stack:
        stack.enter_context(empty_cache())
        device = Gpu(find_gpu(0).hardware) if arguments.runner == "gpu" else Estimates()
        stack.callback(device.close)
        log = stack.enter_context(arguments.out.open("a", encoding="utf-8"))
        threads = stack.enter_context(ThreadPoolExecutor(arguments.workers))
        workers = [Worker(searching.__name__, _ENVIRONMENT) for _ in range(arguments.workers)]
        for worker in workers:
            stack.callback(worker.close)
        jobs = drawn_jobs(arguments.seed, device.hardware)
        collector = Collector(device, jobs, log, started + arguments.seconds, arguments.each)
        list(threads.map(collector.work, workers))
    seconds = time.monotonic() - started
    print(
        f"{collector.trials} kernels of {len(collector.winners)} problems in {seconds:.0f} s, for the "
        f"{device.hardware.name}. The GPU's worker was busy for {device.busy_seconds:.0f} s."
    )
    return 0


if __name__ == "__main__":
    keep_torch_out()
    sys.exit(guarded(main))
