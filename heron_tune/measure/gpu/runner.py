"""Builds in a pool, while one separate process checks and times on the GPU."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from heron_tune.measure.build.pool import MAX_BUILDERS, Builders
from heron_tune.measure.worker import START_TIMEOUT, RemoteError, Worker, WorkerCrash, WorkerTimeout
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate, Cause, Failure, Outcome, Source, VendorTime

from . import bench
from .bench import BenchOptions
from .probe import Gpu
from .references import References, StoredData
from .vendor.guest import Guest

PREPARE_TIMEOUT = 3600.0  # a huge task whose data cannot repeat takes minutes
FINALISTS, FEWEST_FINALISTS = 12, 3


class _Leader(NamedTuple):
    """One of a task's fastest trials. Its kernel is kept, so that the finals need not build it again."""

    seconds: float
    candidate: Candidate
    kernel: Kernel


class GpuRunner:
    source: Source = "measured"
    finalists = FINALISTS

    def __init__(
        self,
        gpu: Gpu,
        options: BenchOptions,
        build_timeout: float,
        run_timeout: float,
        builders: int = MAX_BUILDERS,
    ) -> None:
        self.hardware = gpu.hardware
        self._gpu = gpu
        self._options = options
        self._timeout = run_timeout
        self._builders = Builders(build_timeout, builders)
        self.appetite = 2 * self._builders.size
        self._worker = Worker(bench.__name__)
        self._lock = threading.Lock()  # whoever holds it has the GPU, and the worker
        self._prepared: Task | None = None
        self._references: References | None = None
        self._race_seconds = bench.RACE_SECONDS
        self._epoch = 0  # trials from an earlier one have been abandoned
        self._leaders: dict[Task, list[_Leader]] = {}  # the fastest first
        self._mixed = 0  # tasks
        self._vendor = Guest(options, gpu.memory_bytes, self._lock, self._test_data)
        self._builders.spawn(self._start_worker)

    def admit(self, task: Task) -> None:
        bench.require_memory(task, self._gpu.memory_bytes)

    @contextlib.contextmanager
    def mixing(self, tasks: Sequence[Task]) -> Iterator[None]:
        with contextlib.closing(References(tasks)) as self._references:
            self._mixed = len(tasks)
            try:
                yield
            finally:
                self.abandon()
                self.shorten_finals(1)
                self._references, self._mixed = None, 0

    def shorten_finals(self, share: float) -> None:
        self.finalists = max(round(share * FINALISTS), FEWEST_FINALISTS)
        self._race_seconds = share * bench.RACE_SECONDS

    def prepare(self, task: Task) -> None:
        self._builders.spawn(self._prepare_early, task)

    def invite_vendor(self, task: Task, budget: float) -> None:
        self._vendor.invite(task, budget, self._mixed)

    def submit(self, candidates: Sequence[Candidate]) -> list[Future[Outcome]]:
        epoch = self._epoch
        return [self._builders.spawn(self._trial, x, lambda: epoch == self._epoch) for x in candidates]

    def abandon(self) -> None:
        self._epoch += 1

    def confirm(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        return self._finals(candidates, self.race)

    def sustain(self, candidates: Sequence[Candidate], seconds: float) -> list[Outcome]:
        return self._finals(candidates, functools.partial(self.race, sustained_seconds=seconds))

    def _finals(
        self, candidates: Sequence[Candidate], race: Callable[[Task, Sequence[Kernel]], list[Outcome]]
    ) -> list[Outcome]:
        leaders = self._leaders.pop(candidates[0].task, [])
        builds = [self._builders.spawn(self._kernel_of, x, leaders) for x in candidates]
        results = [build.result() for build in builds]
        kernels = [result for result in results if isinstance(result, Kernel)]
        raced = iter(self._builders.spawn(race, candidates[0].task, kernels).result())
        return [
            Outcome(failure=x)
            if isinstance(x, Failure)
            else dataclasses.replace(next(raced), source_code=x.source)
            for x in results
        ]

    def measure(self, task: Task, kernel: Kernel, wanted: Callable[[], bool] = lambda: True) -> Outcome:
        return self._on_gpu(task, wanted, bench.measure, kernel)[0]

    def race(self, task: Task, kernels: Sequence[Kernel], sustained_seconds: float = 0) -> list[Outcome]:
        """Time `kernels` in turns. Each runs alone first, so that a fault is blamed on the right one."""
        outcomes = [self.measure(task, kernel) for kernel in kernels]
        passed = [index for index, outcome in enumerate(outcomes) if not outcome.failure]
        if passed:
            raced = self._race_checked(task, [kernels[index] for index in passed], sustained_seconds)
            for index, outcome in zip(passed, raced, strict=True):
                outcomes[index] = outcome
        return outcomes

    def gpu_to_itself(self) -> threading.Lock:
        return self._lock

    def close(self) -> None:
        self.abandon()
        self._worker.dismiss()
        self._vendor.close()
        self._builders.close()
        self._worker.close()

    def _race_checked(self, task: Task, kernels: Sequence[Kernel], sustained_seconds: float) -> list[Outcome]:
        """If the vendor's process cannot run the race, the trials' process runs it without the vendor."""
        absent, seconds, sustained = None, sustained_seconds or self._race_seconds, sustained_seconds > 0
        if self._vendor.is_invited(task):
            try:
                return self._vendor.race(task, kernels, seconds, sustained)
            except JobError as reason:
                absent = VendorTime(str(reason))
        job = functools.partial(bench.race, seconds=seconds, sustained=sustained)
        return [
            dataclasses.replace(x, vendor=absent)
            for x in self._on_gpu(task, lambda: True, job, *kernels, patience=seconds)
        ]

    def _trial(self, candidate: Candidate, wanted: Callable[[], bool]) -> Outcome:
        build = self._builders.build(candidate, wanted)
        if isinstance(build.result, Failure):
            return Outcome(failure=build.result, build_seconds=build.seconds)
        outcome = self.measure(candidate.task, build.result, wanted)
        if outcome.seconds:
            # Of two trials that end at once, one may be left out, and is then built again.
            leaders = [
                *self._leaders.get(candidate.task, []),
                _Leader(outcome.seconds, candidate, build.result),
            ]
            self._leaders[candidate.task] = sorted(leaders, key=lambda x: x.seconds)[:FINALISTS]
        return dataclasses.replace(outcome, build_seconds=build.seconds)

    def _kernel_of(self, candidate: Candidate, leaders: Sequence[_Leader]) -> Kernel | Failure:
        kept = next((x.kernel for x in leaders if x.candidate == candidate), None)
        return kept or self._builders.build(candidate).result

    def _on_gpu(
        self,
        task: Task,
        wanted: Callable[[], bool],
        job: Callable[..., Any],
        *kernels: Kernel,
        patience: float = 0,
    ) -> list[Outcome]:
        data = self._test_data(task)
        with self._lock:
            if not wanted():
                raise CancelledError
            self._prepare_worker(task, data)
            start = time.perf_counter()
            outcomes: list[Outcome]
            try:
                outcomes = self._worker.call(self._timeout * len(kernels) + patience, job, kernels)
            except (RemoteError, WorkerTimeout, WorkerCrash) as error:
                causes = {RemoteError: Cause.CUDA_ERROR, WorkerTimeout: Cause.RUN_TIMEOUT}
                failure = Failure(causes.get(type(error), Cause.RUN_CRASH), str(error))
                outcomes = [Outcome(failure=failure)] * len(kernels)
            if any(outcome.failure for outcome in outcomes):
                self._worker.stop()  # its context may be poisoned, or its inputs overwritten
            share = (time.perf_counter() - start) / len(kernels)
            return [dataclasses.replace(outcome, run_seconds=share) for outcome in outcomes]

    def _start_worker(self) -> None:
        """Runs while the tuner loads TVM. If it fails, the first trial tries again and reports why."""
        with self._lock:
            self._worker.call(START_TIMEOUT, bench.start, self.hardware, self._options.ordinal)

    def _prepare_early(self, task: Task) -> None:
        """Runs beside the first builds. If it fails, the first trial tries again and reports why."""
        data = self._test_data(task)
        with self._lock:
            self._prepare_worker(task, data)

    def _test_data(self, task: Task) -> StoredData | None:
        """This may wait for the reference, so the caller must not hold the GPU's lock."""
        references = self._references
        return references.of(task) if references else None

    def _prepare_worker(self, task: Task, data: StoredData | None) -> None:
        if self._worker.running and self._prepared == task:
            return
        try:
            self._prepared = None
            mixing = self._references is not None
            self._worker.call(PREPARE_TIMEOUT, bench.prepare, task, self._options, data, mixing)
            self._prepared = task
        except (RemoteError, WorkerTimeout, WorkerCrash) as error:
            raise JobError(f"could not set {task.problem} up on the GPU: {error}") from None
