"""Benchmarks of models as processes that compile side by side, and take exclusive turns at the GPU."""

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from heron_tune.torch.backend import Compilation


def launched(module: str, words: Sequence[str], library: Path, among: int = 1) -> subprocess.Popen[bytes]:
    """A process with its share of the cores for Inductor, as one `among` so many."""
    cores = max((os.cpu_count() or 1) // among, 1)
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(cores)} if among > 1 else {}
    environment |= {**os.environ, "HERON_TUNE_CACHE": str(library)}
    return subprocess.Popen([sys.executable, "-m", module, *words], env=environment)


@contextlib.contextmanager
def turn(folder: Path) -> Iterator[None]:
    """At the GPU. The system frees the lock of a process that fails."""
    torch.cuda.synchronize()
    with (folder / ".turn").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()


class TunedInTurn(Compilation):
    def __init__(self, options: dict[str, Any], folder: Path) -> None:
        super().__init__(options)
        self._folder, self.seconds = folder, 0.0

    def rewrite(self, *args: Any) -> Any:
        with turn(self._folder):
            start, replaced = time.monotonic(), super().rewrite(*args)
            self.seconds += time.monotonic() - start
        return replaced


class _ReadyError(Exception):
    """A graph is compiled, and was about to run."""


def compiled_but_not_run(function: Callable[..., Any], backend: Callable[..., Any], *args: Any) -> Any:
    """Triton times its kernels in a graph's first call, so that call must wait for a turn."""

    def stopping(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = backend(module, inputs)

        def run(*given: Any) -> Any:
            if not is_ready:
                raise _ReadyError
            return graph(*given)

        return run

    compiled, is_ready = torch.compile(function, backend=stopping, fullgraph=True, dynamic=False), False
    with contextlib.suppress(_ReadyError):
        compiled(*args)
    is_ready = True
    return compiled


@contextlib.contextmanager
def turn_to_measure(folder: Path) -> Iterator[None]:
    with turn(folder), torch.compiler.set_stance("fail_on_recompile"):  # tuning would wait for this turn
        yield
