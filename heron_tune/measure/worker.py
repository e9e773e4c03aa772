"""Child processes that run functions for the tuner, and can crash or hang without harming it.

They are plain subprocesses: a fork is unsafe beside threads and CUDA, and multiprocessing's other
start methods run the user's script again.
"""

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from heron_tune.schedules.errors import HeronTuneError
from heron_tune.support.process import import_without_gc, keep_torch_out

T = TypeVar("T")

START_TIMEOUT = 300.0
_PR_SET_PDEATHSIG = 1
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:];"
    "from heron_tune.measure.worker import serve; serve(*sys.argv[1:4])"
)


class WorkerTimeout(Exception):
    pass


class WorkerCrash(Exception):
    pass


class RemoteError(Exception):
    """The function raised an exception. The process is still running."""


class Worker:
    """A process that starts on first use, and again after a crash. It dies with the starting thread."""

    def __init__(self, preload: str, environment: Mapping[str, str] | None = None) -> None:
        self._preload = preload
        self._environment = {**os.environ, **(environment or {})}
        self._child: tuple[subprocess.Popen[bytes], Connection, Any] | None = None
        self._lock = threading.Lock()
        self._closed = False

    @property
    def running(self) -> bool:
        return self._child is not None

    def call(self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """The time that the process takes to start does not count towards `timeout`."""
        self.start()
        result: T = self._exchange(timeout, (function, args))
        return result

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerCrash("the worker was shut down")
            if self._child:
                return
            ours, theirs = Pipe()
            output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
            arguments = [str(theirs.fileno()), str(os.getpid()), self._preload, *sys.path]
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    env=self._environment,
                    process_group=0,  # so that only the parent receives Ctrl-C
                )
            self._child = process, ours, output
        self._exchange(START_TIMEOUT, (os.getpid, ()))

    def stop(self) -> str:
        """End the process and wait for it. Returns how it ended, with the last line of its output."""
        with self._lock:
            if not self._child:
                return "the worker was shut down"
            (process, _, output), self._child = self._child, None
            process.kill()
            status = process.wait()
        with output:
            output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
            last = output.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return ": ".join([f"the worker died ({ending})", *last])

    def dismiss(self) -> None:
        """Start to close, without waiting. A process takes a while to free its memory and CUDA context."""
        with self._lock:
            self._closed = True
            if self._child:
                self._child[0].kill()

    def close(self) -> None:
        self.dismiss()
        self.stop()

    def _exchange(self, timeout: float, request: Any) -> Any:
        if not (child := self._child):
            raise WorkerCrash("the worker was shut down")
        process, connection, _ = child
        try:
            connection.send(request)
            if not connection.poll(timeout):
                self.stop()
                raise WorkerTimeout(f"no answer within {timeout:g} s")
            error, result = connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)  # so that we report its own exit status, and not our kill
            raise WorkerCrash(self.stop()) from None
        if error:
            raise error
        return result


class WorkerPool:
    def __init__(self, size: int, preload: str, environment: Mapping[str, str]) -> None:
        self.size = size
        self._workers = [Worker(preload, environment) for _ in range(size)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.close()


def serve(descriptor: str, parent: str, preload: str) -> None:
    """The child's main loop."""
    # A worker stuck in a compiler or a kernel would never notice that its pipe had closed.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Job schedulers send SIGTERM to every process. If a worker died of it, its trial would count as a crash.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.getppid() != int(parent):
        return
    keep_torch_out()
    import_without_gc(preload)
    connection = Connection(int(descriptor))
    with contextlib.suppress(EOFError):
        while True:
            function, args = connection.recv()
            try:
                connection.send((None, function(*args)))
            except HeronTuneError as error:
                connection.send((error, None))
            except Exception as error:
                connection.send((RemoteError(f"{type(error).__name__}: {error}"), None))
