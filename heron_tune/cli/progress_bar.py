"""A live bar on a terminal; a line now and then anywhere else."""

import math
import time
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from heron_tune.progress import Observer
from heron_tune.records import Record
from heron_tune.result import Result
from heron_tune.text import duration, printable

from .display import new_console

LINE_EVERY = 10.0  # seconds


class ProgressBar(Observer):
    def __init__(self, verbose: bool) -> None:
        self.results: list[Result] = []
        self._verbose = verbose
        self._console = new_console(stderr=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None, status="")
        self._name, self._max_trials, self._deadline = "", 0, math.inf
        self._first: tuple[float, int] | None = None  # when the first new trial ended, and its number
        self._last_line = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def case_started(self, name: str, trials: int, max_trials: int, deadline: float | None) -> None:
        self._name, self._max_trials, self._deadline = (printable(name), max_trials, deadline or math.inf)
        self._first, self._last_line = None, time.monotonic()
        self._bar.reset(self._task, description=self._name, total=max_trials, completed=trials, status="")
        self._say(f"{self._name}: " + (f"resuming from {trials} trials" if trials else "starting"))

    def trial_finished(self, record: Record, trials: int, best: float | None) -> None:
        now, label = time.monotonic(), " (estimate)" * (record.source == "estimated")
        since, first = self._first = self._first or (now, trials)
        left = self._deadline - now
        if trials > first:
            left = min(left, (self._max_trials - trials) * (now - since) / (trials - first))
        status = f"best {duration(best)}{label}" if best else "no kernel yet"
        status += f", {max(left, 0):.0f} s left" if math.isfinite(left) else ""
        self._bar.update(self._task, completed=trials, status=status)
        if self._verbose:
            failure = record.failure
            outcome = (
                f"{failure.cause}: {failure.message}" if failure else duration(record.seconds or 0) + label
            )
            self._say(
                printable(
                    f"{self._name} #{trials} {record.candidate.family} {outcome} {record.candidate.config}"
                )
            )
        elif self._bar.disable and now - self._last_line > LINE_EVERY:
            self._last_line = now
            self._say(f"{self._name}: {trials}/{self._max_trials}, {status}")

    def case_finished(self, result: Result) -> None:
        self.results.append(result)

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)
