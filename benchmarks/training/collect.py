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
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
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
WORKERS_PER_CPU = 1.25  # some are always waiting for the GPU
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


class Teacher:
    """Keeps the lessons up to date in the background, so that no search waits for it."""

    def __init__(self, worker: Worker) -> None:
        self.lessons = dict.fromkeys(timing.CACHES, searching.Lessons())
        self._worker, self._thread = worker, ThreadPoolExecutor(1)

    def tell(self, records: Sequence[Record]) -> Future[None]:
        return self._thread.submit(self._learn, [x for x in records if x.seconds])

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._worker.close()

    def _learn(self, records: Sequence[Record]) -> None:
        for cache, lessons in self.lessons.items():
            try:
                if own := [x for x in records if x.cache == cache]:
                    self.lessons[cache] = self._worker.call(ROUND_TIMEOUT, searching.learn, lessons, own)
            except FAULTS as error:
                print(f"Nothing was learned from {records[0].problem}: {error}", file=sys.stderr, flush=True)


@dataclass
class Collector:
    device: Gpu | Estimates
    teacher: Teacher
    jobs: Iterator[Job]
    log: TextIO
    end: float  # by `time.monotonic`
    each: float  # seconds
    kernels: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def work(self, worker: Worker) -> None:
        """One problem after another, until the time is up. A fault costs only the rest of its problem."""
        worker.call(START_TIMEOUT, searching.start)
        while self.end - time.monotonic() > SHORTEST_JOB * self.each:
            with self._lock:
                job = next(self.jobs)
            records: list[Record] = []
            with tempfile.NamedTemporaryFile() as data:
                try:
                    records.extend(self._trials(worker, job, Path(data.name)))
                except FAULTS as error:
                    print(f"{job.task.problem}: {error}", file=sys.stderr, flush=True)
                self.device.release(job.task)
            if timed := [x for x in records if x.seconds and x.cache == job.cache]:
                self.teacher.tell(records)
                best = min(timed, key=lambda x: x.seconds or 0)
                print(
                    f"{job.task.problem}: {len(timed)} kernels, {best.candidate.family}, "
                    f"{(best.seconds or 0) * 1e6:.1f} us {best.source}, {job.cache}",
                    flush=True,
                )

    def _trials(self, worker: Worker, job: Job, data: Path) -> Iterator[Record]:
        deadline = min(time.monotonic() + self.each, self.end)
        worker.call(ROUND_TIMEOUT, searching.begin, job, self.teacher.lessons[job.cache], data)
        last_round: list[Record] = []
        tried = failed = 0
        while time.monotonic() < deadline and tried < MOST_TRIALS:
            if not (built := worker.call(ROUND_TIMEOUT, searching.next_round, last_round, deadline)):
                return
            last_round, tried = [], tried + len(built)
            for candidate, space, kernel in built:
                records = self._logged(candidate, space, self.device.measure(candidate, data, kernel))
                yield from records.values()
                last_round.append(records[job.cache])
                if (failure := records[job.cache].failure) and (failed := failed + 1) == MOST_FAILURES:
                    raise JobError(f"given up, as kernels fail: {failure.message}")

    def _logged(self, candidate: Candidate, space: str, outcomes: dict[str, Outcome]) -> dict[str, Record]:
        records = {x: Record.of(candidate, y, space, x, self.device.source) for x, y in outcomes.items()}
        with self._lock:
            self.log.write("".join(x.to_line() for x in records.values()))
            self.log.flush()
            self.kernels += 1
        return records


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=245, help="in all")
    parser.add_argument("--each", type=float, default=26, help="the seconds for one problem")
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
        teacher = Teacher(Worker(searching.__name__, _ENVIRONMENT))
        stack.callback(teacher.close)
        jobs = drawn_jobs(arguments.seed, device.hardware)
        collector = Collector(device, teacher, jobs, log, started + arguments.seconds, arguments.each)
        list(threads.map(collector.work, workers))
    seconds = time.monotonic() - started
    print(
        f"{collector.kernels} kernels in {seconds:.0f} s, for the "
        f"{device.hardware.name}. The GPU's worker was busy for {device.busy_seconds:.0f} s."
    )
    return 0


if __name__ == "__main__":
    keep_torch_out()
    sys.exit(guarded(main))
