"""A pool of build workers, and the threads that wait on them for each trial."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from heron_tune.measure.worker import RemoteError, WorkerCrash, WorkerPool, WorkerTimeout
from heron_tune.schedules.errors import HeronTuneError
from heron_tune.schedules.kernel import Kernel
from heron_tune.support.process import keep_freed_memory, usable_cpus
from heron_tune.trial import Candidate, Cause, Failure

from .cache import BuildCache

T = TypeVar("T")

MAX_BUILDERS = 32  # more would build faster than one process can measure
MESSAGE_LIMIT = 2_000
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Build:
    result: Kernel | Failure
    seconds: float


def builders_for(cpus: int, most: int = MAX_BUILDERS) -> int:
    return min(cpus if cpus <= 4 else cpus - 1, most)  # searching and measuring fill about one core


class Builders:
    def __init__(self, timeout: float, most: int = MAX_BUILDERS) -> None:
        self.size = builders_for(usable_cpus(), most)
        self._timeout = timeout
        self.workers = WorkerPool(self.size, "heron_tune.measure.build.compiler", _ENVIRONMENT)
        # A thread waits for a worker, then for the GPU. Spare ones keep the workers busy meanwhile.
        self._threads = ThreadPoolExecutor(4 * self.size + 1, "trial")
        self.starting = [self.spawn(self._start_worker) for _ in range(self.size)]

    def spawn(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Run it on a thread that lives until `close`, as a worker dies with the thread that started it."""
        return self._threads.submit(function, *args)

    def build(self, candidate: Candidate, wanted: Callable[[], bool] = lambda: True) -> Build:
        with self.workers.borrow() as worker:
            if not wanted():
                raise CancelledError
            start = time.perf_counter()
            result: Kernel | Failure
            try:
                result = worker.call(self._timeout, _build_kernel, candidate)
            except (RemoteError, HeronTuneError) as error:
                result = Failure(Cause.BUILD_ERROR, str(error)[:MESSAGE_LIMIT])
            except WorkerTimeout as error:
                result = Failure(Cause.BUILD_TIMEOUT, str(error))
            except WorkerCrash as error:
                result = Failure(Cause.BUILD_CRASH, str(error))
            return Build(result, time.perf_counter() - start)

    def require_worker(self) -> None:
        """Wait until a worker has started. Raises if it cannot start."""
        with self.workers.borrow() as worker:
            worker.start()

    def close(self) -> None:
        self.workers.close()
        self._threads.shutdown(cancel_futures=True)
        BuildCache().trim()

    def _start_worker(self) -> None:
        # If it cannot start, the first build that needs it tries again and reports why.
        with contextlib.suppress(WorkerCrash, WorkerTimeout):
            self.require_worker()


def _build_kernel(candidate: Candidate) -> Kernel:
    from .compiler import build_kernel  # here, so that only the worker has to load TVM

    keep_freed_memory()
    return build_kernel(candidate)
