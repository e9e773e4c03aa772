"""The interface through which the tuner gets times, whatever their source."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, runtime_checkable

from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate, Outcome, Source


class Runner(Protocol):
    hardware: Hardware
    source: Source
    appetite: int  # the queue depth: trials to keep in flight, so that no worker idles during the search
    finalists: int  # how many of the fastest kernels `confirm` should be given

    def admit(self, task: Task) -> None:
        """Raise if the task cannot run here."""

    def prepare(self, task: Task) -> None:
        """Start to set up the task's inputs and reference, without waiting."""

    def submit(self, candidates: Sequence[Candidate]) -> list[Future[Outcome]]:
        """Start a trial of each candidate."""

    def abandon(self) -> None:
        """Drop the submitted trials that have not finished."""

    def confirm(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        """Build and check the finalists, and compare them as carefully as this runner can."""

    def gpu_to_itself(self) -> AbstractContextManager[Any]:
        """While this is held, no kernel is timed."""

    def close(self) -> None: ...


@runtime_checkable
class NetworkRunner(Protocol):
    """Optional methods, which save time when many tasks share one budget."""

    def mixing(self, tasks: Sequence[Task]) -> AbstractContextManager[None]:
        """While this is held, trials of these tasks are interleaved. The tasks start in this order."""

    def shorten_finals(self, share: float) -> None:
        """Until `mixing` ends, `confirm` takes about this share of its full time."""


@runtime_checkable
class VendorRunner(Protocol):
    """An optional method, of runners that can time cuBLASLt or PyTorch."""

    def invite_vendor(self, task: Task, budget: float) -> None:
        """From now on, `confirm` races the vendor beside the task's finalists, and gives each its time.

        It does not wait. The vendor may have a small share of the run's `budget`, which is in seconds.
        """


@runtime_checkable
class SustainingRunner(Protocol):
    """An optional method, of runners whose device slows down at its power limit."""

    def sustain(self, candidates: Sequence[Candidate], seconds: float) -> list[Outcome]:
        """As `confirm`, but each kernel is timed under its own load, in about so many `seconds` for all."""


def invite_vendor(runner: Runner, task: Task, budget: float | None = None) -> None:
    if isinstance(runner, VendorRunner):
        runner.invite_vendor(task, budget or math.inf)


def mixing(runner: Runner, tasks: Sequence[Task]) -> AbstractContextManager[None]:
    return runner.mixing(tasks) if isinstance(runner, NetworkRunner) else nullcontext()
