"""Tune a case whose M is a range: cut it into pieces, and end with a table of a few checked kernels.

The network tuner tunes the pieces, so they share a model and a budget, and try each other's winners.
"""

import bisect
import dataclasses
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from heron_tune.config import Case, Settings
from heron_tune.measure.runner import Runner
from heron_tune.result import Result, TableRow
from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.errors import InputError, JobError
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.task import Task
from heron_tune.store.history import fastest
from heron_tune.store.library import Library
from heron_tune.store.logs import CaseFolder, Record
from heron_tune.store.ranges import MOST_KERNELS, Timed, bounds, choose_table, share
from heron_tune.trial import Candidate, Outcome

from .case import CaseTuner
from .finalists import HEATS, best_of, for_each_name, keep_winner, no_kernel, result_of

logger = logging.getLogger("heron_tune")

MOST_PIECES = 12
FINEST_STEP = 8  # rows; no tile has fewer
LAUNCH_SECONDS = 3e-6
TILE_ROWS = 128  # a kernel skips the tiles that lie past M, so it wastes about this many rows at most
TILING_LOSS = 0.05  # for each doubling between M and the M that a kernel was tuned for
NEGLIGIBLE_LOSS = 0.04  # at one end of a piece, and so half as much on average
LEADERS, NEIGHBOURS = 2, (-1, 1, 2, 3)  # a piece times the leaders of the pieces at these distances
NEIGHBOURS_TURNS = 3  # that may take as long as the finals of about this many rows
NEW_FINALISTS = 3  # of a row whose kernels have still to be built
NOT_RACED = "a range of M is not raced against the vendor"
_STOPS = ("interrupted", "time_budget", "converged", "max_trials", "exhausted")  # the first that a piece has

# A step of the finals takes a turn. It says how many steps will follow, and is told how long it may take.
Turn: TypeAlias = Callable[[int], AbstractContextManager[float | None]]


def pieces_of(whole: Task, settings: Settings) -> list[Task]:
    """Cut the piece that would lose most to kernels tuned for each M, again and again, at a round number."""
    least, most = bounds(whole.problem)

    def loss(piece: tuple[int, int]) -> float:
        """Roughly, the fraction by which a kernel for the piece's top is too slow at its other end."""
        start, top = max(piece[0], FINEST_STEP), piece[1]
        padding = rough_seconds(whole, min(start + TILE_ROWS, top)) / rough_seconds(whole, start) - 1
        return padding + TILING_LOSS * math.log2(top / start)

    tops = [most]
    while len(tops) < MOST_PIECES:
        so_far = [(below + 1, top) for below, top in itertools.pairwise([least - 1, *tops])]
        if not (lossy := [x for x in so_far if _roundest(*x) and loss(x) > NEGLIGIBLE_LOSS]):
            break
        bisect.insort(tops, _roundest(*max(lossy, key=lambda x: share(x[0], x[1], whole.problem) * loss(x))))

    pieces: list[Task] = []
    for top in tops:  # a piece that the pins or requirements leave with no kernel joins the next
        task = Task(whole.problem.with_rows(least, top), whole.hardware)
        try:
            settings.plans(task)
        except InputError:
            if top == most:
                raise
        else:
            pieces.append(task)
            least = top + 1
    return pieces


def rough_seconds(whole: Task, rows: int) -> float:
    task = Task(whole.problem.at_rows(rows), whole.hardware)
    return LAUNCH_SECONDS + roofline_seconds(task, cold=True) + task.flops / task.peak_flops / 2


def _roundest(start: int, top: int) -> int:
    """Where to cut a piece: the multiple of the highest power of two, as it fills most tiles. 0 if none."""
    step = 1 << top.bit_length()
    while step >= FINEST_STEP:
        if (edge := (top - 1) // step * step) >= start:
            return edge
        step //= 2
    return 0


class RangeTuner:
    """One distinct range of a workload, and all the cases that name it. Its pieces share the first's log."""

    def __init__(self, cases: Sequence[Case], settings: Settings, runner: Runner, counted: bool) -> None:
        """It is `counted` if it is part of a network."""
        self.cases, self._settings, self._runner, self._counted = cases, settings, runner, counted
        self.task = Task(cases[0].problem, runner.hardware)
        self.pieces = pieces_of(self.task, settings)
        self.folder: CaseFolder | None = None  # opened with its first piece
        self._result: Result | None = None

    @property
    def results(self) -> list[Result]:
        return for_each_name(self._result, self.cases) if self._result else []

    def weight_of(self, piece: Task) -> float:
        """A gain of 1% is worth as much where M is small as where it is large."""
        (least, top), most = bounds(piece.problem), bounds(self.task.problem)[1]
        scale = rough_seconds(self.task, most) / rough_seconds(self.task, top)
        return sum(x.weight for x in self.cases) * share(least, top, self.task.problem) * scale

    def finish(self, tuners: Sequence[CaseTuner], turn: Turn, remember: Callable[[Record], None]) -> None:
        """Choose the table, check and time its kernels, and keep their files."""
        assert self.folder
        pieces, start = [x.finish_without_finals() for x in tuners], time.monotonic()
        for tuner in tuners:
            if tuner.folder is not self.folder:  # another range has the same piece, so copy its trials
                self.folder.history(tuner.task, self._runner.source, self._settings.cache)
        trials = [(x.candidate, x.seconds or math.inf) for tuner in tuners for x in tuner.records]
        with turn(min(len(tuners), MOST_KERNELS) // NEIGHBOURS_TURNS) as seconds:
            trials += self._time_neighbours(tuners, seconds)
        winners = self._run_finals(trials, turn)
        self._result = self._result_of(winners, pieces, tuners, time.monotonic() - start)

        sources, equations = [], []
        for winner, outcome in winners:
            space, heading = plan_for(winner.task, winner.family).space, _heading(winner)
            sources.append(f"// {heading}\n{outcome.source_code}")
            equations.append(f"== {heading}\n{space}")
            if self._runner.source == "measured":
                record = Record.of(winner, outcome, space.fingerprint, self._settings.cache, "measured")
                keep_winner(Library(), record)
                remember(record)
        self.folder.keep_best(self._result.to_json(), "best.cu", "\n".join(sources), "\n\n".join(equations))

    def finish_early(self, tuners: Sequence[CaseTuner]) -> None:
        """After an interruption, each piece's best trial is a row: no kernel of several pieces was timed."""
        pieces = list(filter(None, (x.best_so_far() for x in tuners)))
        if not self._result and len(pieces) == len(self.pieces):
            rows = [(fastest(x.task, x.records, 1)[0], Outcome(x.best)) for x in tuners]
            self._result = self._result_of(rows, pieces, tuners, 0)

    def _time_neighbours(self, tuners: Sequence[CaseTuner], seconds: float | None) -> list[Timed]:
        """Time in each piece the kernels that might serve it too. As with the finals, nothing is logged."""
        leaders = dict(enumerate(fastest(x.task, x.records, LEADERS) for x in tuners))
        wanted: list[Candidate] = []
        for (place, tuner), step in itertools.product(enumerate(tuners), NEIGHBOURS):
            spaces = {x.family: x.space for x in self._settings.plans(tuner.task)}
            tried = [*wanted, *(x.candidate for x in tuner.records)]
            for leader in leaders.get(place + step, ()):
                lent = Candidate(tuner.task, leader.family, leader.config)
                if lent not in tried and lent.family in spaces and spaces[lent.family].allows(lent.config):
                    wanted.append(lent)
        done, _ = wait(trials := self._runner.submit(wanted), seconds)
        self._runner.abandon()
        ended = ((x, trial) for x, trial in zip(wanted, trials, strict=True) if trial in done)
        return [(x, trial.result().seconds or math.inf) for x, trial in ended]

    def _run_finals(self, trials: Sequence[Timed], turn: Turn) -> list[tuple[Candidate, Outcome]]:
        """If all of a row's finalists fail, the table is chosen again without them."""
        failed: list[Candidate] = []
        errors: list[JobError] = []
        passed: dict[Task, tuple[Candidate, Outcome]] = {}
        while len(errors) < HEATS and (table := choose_table(self.task, trials, failed)):
            if not (waiting := [row for row in table if row[0].task not in passed]):
                return [passed[row[0].task] for row in table]
            heats = list(map(self._heat, waiting))
            # A row of several pieces has new kernels. As trials, those of all the rows are built at once.
            new = [x for heat in heats for x in heat if x.task not in self.pieces]
            faults = [(x, y.result().failure) for x, y in zip(new, self._runner.submit(new), strict=True)]
            failed += [x for x, fault in faults if fault]
            for place, heat in enumerate(heats, 1):
                task = heat[0].task
                try:
                    if not (sound := [x for x in heat if x not in failed]):
                        raise no_kernel(task, [fault for x, fault in faults if fault and x in heat])
                    with turn(len(heats) - place):
                        passed[task] = best_of(self._runner, task, sound)
                except JobError as error:
                    logger.warning("The table of case %r is chosen again: %s", self.cases[0].name, error)
                    failed += heat
                    errors.append(error)
                    break
        if errors:
            raise errors[-1]
        raise JobError(f"no {MOST_KERNELS} of the kernels cover {self.task.problem}; make it several cases")

    def _heat(self, row: Sequence[Candidate]) -> Sequence[Candidate]:
        if self._runner.source == "estimated":  # they would rank as before, and each check takes seconds
            return row[:1]
        return row[: self._runner.finalists if row[0].task in self.pieces else NEW_FINALISTS]

    def _result_of(
        self,
        winners: Sequence[tuple[Candidate, Outcome]],
        pieces: Sequence[Result],
        tuners: Sequence[CaseTuner],
        finals: float,
    ) -> Result:
        assert self.folder
        spent = Counter({"finals": finals, "total": finals})
        for piece in pieces:
            spent.update(piece.seconds)
        return table_result(
            self.cases[0].name,
            self.task,
            winners,
            [record for x in tuners for record in x.records],
            self._settings,
            self._runner,
            count=self.cases[0].weight if self._counted else None,
            records=self.folder.log_path,
            new_trials=sum(x.new_trials for x in pieces),
            stopped_by=min((x.stopped_by for x in pieces), key=_STOPS.index),
            warm_start=max((x.warm_start for x in pieces), key=lambda x: (x != "off", len(x))),
            cost_model=pieces[-1].cost_model,
            cost_model_device=next((x.cost_model_device for x in pieces if x.cost_model_device), None),
            seconds={phase: round(value, 3) for phase, value in spent.items()},
        )


def table_result(
    name: str,
    whole: Task,
    winners: Sequence[tuple[Candidate, Outcome]],
    trials: Sequence[Record],
    settings: Settings,
    runner: Runner,
    **run: Any,
) -> Result:
    """`run` holds the Result's fields that say how the run went."""
    rows = [
        result_of(name, x, outcome.seconds or 0, trials, source=runner.source, cache=settings.cache, **run)
        for x, outcome in winners
    ]
    figures = [field.name for field in dataclasses.fields(TableRow) if field.name != "rows"]
    table = [
        TableRow(rows=bounds(winner.task.problem), **{name: getattr(row, name) for name in figures})
        for (winner, _), row in zip(winners, rows, strict=True)
    ]
    note = NOT_RACED if settings.vendor and runner.source == "measured" else None
    return dataclasses.replace(rows[-1], problem=str(whole.problem), table=table, vendor_note=note)


def _heading(row: Candidate) -> str:
    return "M from {} to {}, in the {} family".format(*bounds(row.task.problem), row.family)
