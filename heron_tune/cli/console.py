"""Consoles, tables, and a bar that is live on a terminal and a line now and then elsewhere."""

import math
import time
from collections.abc import Sequence
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from heron_tune.config import Case
from heron_tune.result import Result
from heron_tune.schedules.ops.problem import Problem
from heron_tune.store.logs import Record
from heron_tune.support.text import duration, printable
from heron_tune.tuning.progress import Observer

LINE_EVERY = 10.0  # seconds


def new_console(stderr: bool) -> Console:
    """Markup is turned off, so that users' text stays text."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)  # nothing to fit, so no cell need be folded
    return console


def new_table(words: Sequence[str], figures: Sequence[str], title: str | None = None) -> Table:
    """`words` are the headings of the left-aligned columns, and `figures` of the right-aligned ones."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", overflow="fold")
    return table


class ProgressBar(Observer):
    def __init__(self, verbose: bool) -> None:
        self.results: list[Result] = []
        self.network: Sequence[Case] = ()  # the cases, if a network is being tuned
        self._names: dict[Problem, str] = {}
        self._label = ""  # printed after a time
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
        self._first_ended, self._ended = 0.0, 0  # when the first new trial ended, and how many have
        self._last_line = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def network_started(self, cases: Sequence[Case], deadline: float | None) -> None:
        self.network, self._names = cases, {case.problem: case.name for case in reversed(cases)}
        self._name, self._deadline, self._last_line = "network", deadline or math.inf, time.monotonic()
        self._bar.update(self._task, description=self._name)
        self._say(f"network: {len(cases)} cases, {len(self._names)} distinct")

    def network_advanced(self, stage: str, trials: int, max_trials: int, total: float | None) -> None:
        self._max_trials = max_trials
        # Whether the times are measured is not known until a new trial has ended.
        self._show(
            trials, f"{stage}, total {duration(total)}{self._label}" if total and self._ended else stage
        )

    def case_started(self, name: str, trials: int, max_trials: int, deadline: float | None) -> None:
        self._name, self._max_trials, self._deadline = (printable(name), max_trials, deadline or math.inf)
        self._ended, self._last_line = 0, time.monotonic()
        self._bar.reset(self._task, description=self._name, total=max_trials, completed=trials, status="")
        self._say(f"{self._name}: " + (f"resuming from {trials} trials" if trials else "starting"))

    def trial_finished(self, record: Record, trials: int, best: float | None) -> None:
        self._first_ended = self._first_ended if self._ended else time.monotonic()
        self._ended += 1
        self._label = label = " (estimate)" if record.source == "estimated" else ""
        if not self.network:
            waiting = "opening" if record.problem.rows else "no kernel yet"
            self._show(trials, f"best {duration(best)}{label}" if best else waiting)
        if self._verbose:
            candidate, failure = record.candidate, record.failure
            outcome = (
                f"{failure.cause}: {failure.message}" if failure else duration(record.seconds or 0) + label
            )
            name = self._names.get(candidate.task.problem, self._name)
            self._say(printable(f"{name} #{trials} {candidate.family} {outcome} {candidate.config}"))

    def case_finished(self, result: Result) -> None:
        self.results.append(result)

    def _show(self, trials: int, status: str) -> None:
        now = time.monotonic()
        left = self._deadline - now
        if self._ended > 1:
            left = min(left, (self._max_trials - trials) * (now - self._first_ended) / (self._ended - 1))
        status += f", {max(left, 0):.0f} s left" if math.isfinite(left) else ""
        self._bar.update(self._task, total=self._max_trials, completed=trials, status=status)
        if self._bar.disable and not self._verbose and now - self._last_line > LINE_EVERY:
            self._last_line = now
            self._say(f"{self._name}: {trials}/{self._max_trials}, {status}")

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)
