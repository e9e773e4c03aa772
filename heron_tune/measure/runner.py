"""The interface through which the tuner gets times, whatever their source."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol

from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate, Outcome, Source


class Runner(Protocol):
    hardware: Hardware
    source: Source
    appetite: int  # trials to keep in flight, so that no worker idles during a round of search
    finalists: int

    def admit(self, task: Task) -> None:
        """Raise if the task cannot run here."""

    def prepare(self, task: Task) -> None:
        """Start getting ready for the task."""

    def submit(self, candidates: Sequence[Candidate]) -> list[Future[Outcome]]: ...

    def abandon(self) -> None:
        """Drop the submitted trials that have not finished."""

    def confirm(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        """Build and check the finalists, and compare them as carefully as this runner can."""

    def gpu_to_itself(self) -> AbstractContextManager[Any]:
        """While this is held, no kernel is timed."""

    def close(self) -> None: ...
