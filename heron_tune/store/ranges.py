"""A case whose M is a range: the table from M to kernel that its trials give, and how a log holds it.

The range is tuned in pieces, each of which is timed at its largest M, its top. A row of the table is a run
of neighbouring pieces that share one kernel.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from heron_tune.config import Case
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate

from .history import MAX_FINALISTS, LoggedCase, candidate_for
from .logs import Record
from .logs.folder import results_in

MOST_KERNELS = 8
KERNEL_PRICE = 0.001  # a further kernel must take this fraction off the mean time over the range
TOLERANCE = 0.005  # how much slower than the best a row's other finalists may be in its lower pieces

Timed: TypeAlias = tuple[Candidate, float]  # and its seconds at the top of its rows; infinite if it failed
_Point: TypeAlias = tuple[str, frozenset[tuple[str, int]]]  # a family and its knobs
_Run: TypeAlias = tuple[int, int]  # of pieces, as the bounds of a slice


def bounds(problem: Problem) -> tuple[int, int]:
    """The least and the most M of a range."""
    assert problem.rows
    return problem.rows[0], problem.rows[-1]


def is_part_of(part: Problem, whole: Problem) -> bool:
    if not (part.rows and whole.rows):
        return False
    return part.rows[0] in whole.rows and part.rows[-1] in whole.rows and part.at_rows(1) == whole.at_rows(1)


def part_of(name: str, part: Problem) -> Case:
    """A piece of the case `name`, or a row of its table, as a case of its own."""
    return Case("{}@{}-{}".format(name, *bounds(part)), part)


def serving(rows: int | None, whole: Problem, parts: Sequence[Problem]) -> int:
    """The place of the part of a range that has this M. With no M, it is the last."""
    if rows is not None and rows not in (whole.rows or ()):
        raise InputError(f"M = {rows} is not in the range of {whole}")
    return next((place for place, x in enumerate(parts) if rows in (x.rows or ())), len(parts) - 1)


def share(least: int, most: int, whole: Problem) -> float:
    """How much these values of M count in their range.

    Half of the weight is spread evenly and half by the logarithm of M: a model decodes a few tokens far more
    often than it reads a prompt of any one length.
    """
    start, end = bounds(whole)
    evenly = (most - least + 1) / (end - start + 1)
    return (evenly + math.log((most + 1) / least) / math.log((end + 1) / start)) / 2


def choose_table(
    whole: Task, trials: Iterable[Timed], failed: Collection[Candidate] = ()
) -> list[list[Candidate]]:
    """The table that loses least against each piece's own best kernel. It is empty if the trials give none.

    Each row is a list of finalists, the best first, which are valid for the row's range and not `failed`.
    """
    tops, points, seconds = _times(trials)
    first, last = bounds(whole.problem)
    if not tops or tops[-1] != last or not np.isfinite(seconds[-1]).any():
        return []
    starts = [first, *(top + 1 for top in tops[:-1])]
    shares = np.array([share(*piece, whole.problem) for piece in zip(starts, tops, strict=True)])
    best = np.where(np.isfinite(seconds), seconds, seconds[np.isfinite(seconds)].max()).min(axis=1)
    losses = shares[:, None] * (seconds / best[:, None] - 1)

    def finalists(start: int, stop: int) -> list[tuple[float, Candidate]]:
        task = Task(whole.problem.with_rows(starts[start], tops[stop - 1]), whole.hardware)
        total, below = losses[start:stop].sum(axis=0), losses[start : stop - 1].sum(axis=0)
        found: list[tuple[float, Candidate]] = []
        limit = math.inf
        for place in np.argsort(total, kind="stable")[: np.isfinite(total).sum()]:
            candidate = Candidate(task, points[place].family, points[place].config)
            if len(found) < MAX_FINALISTS and below[place] <= limit and _is_usable(candidate, failed):
                found.append((float(total[place]), candidate))
                limit = min(limit, below[place] + TOLERANCE * shares[start : stop - 1].sum())
        return found

    # Planning a range takes time, so a run's points are taken to be valid until it has been chosen.
    runs = itertools.combinations(range(len(tops) + 1), 2)
    costs = {(start, stop): float(losses[start:stop].sum(axis=0).min()) for start, stop in runs}
    checked: dict[_Run, list[Candidate]] = {}
    while unchecked := set(chosen := _cheapest_cover(costs, len(tops))) - checked.keys():
        for run in unchecked:
            found = finalists(*run)
            costs[run], checked[run] = found[0][0] if found else math.inf, [x for _, x in found]
    return [checked[run] for run in chosen]


def _times(trials: Iterable[Timed]) -> tuple[list[int], list[Candidate], Any]:
    """The pieces' tops, the points that did well in any piece, and each point's seconds at each top."""
    timed: dict[int, dict[_Point, float]] = {}
    points: dict[_Point, Candidate] = {}
    for candidate, seconds in trials:
        points[point := (candidate.family, frozenset(candidate.config.items()))] = candidate
        timed.setdefault(bounds(candidate.task.problem)[1], {})[point] = seconds
    tops = sorted(timed)
    leaders = (sorted(timed[top], key=timed[top].__getitem__)[:MAX_FINALISTS] for top in tops)
    kept = list(dict.fromkeys(itertools.chain.from_iterable(leaders)))
    matrix, above = np.empty((len(tops), len(kept))), [math.inf] * len(kept)
    for place in reversed(
        range(len(tops))
    ):  # where a kernel was not timed, it is no slower than with more rows
        matrix[place] = above = [timed[tops[place]].get(x, y) for x, y in zip(kept, above, strict=True)]
    return tops, [points[x] for x in kept], matrix


def _is_usable(candidate: Candidate, failed: Collection[Candidate] = ()) -> bool:
    try:
        return candidate not in failed and plan_for(candidate.task, candidate.family).space.allows(
            candidate.config
        )
    except InputError:
        return False


def _cheapest_cover(costs: dict[_Run, float], pieces: int) -> list[_Run]:
    @functools.cache
    def cheapest(start: int, kernels: int) -> tuple[float, list[_Run]]:
        if start == pieces or not kernels:
            return (0.0 if start == pieces else math.inf), []
        rests = {stop: cheapest(stop, kernels - 1) for stop in range(start + 1, pieces + 1)}
        return min(
            (costs[start, stop] + KERNEL_PRICE + cost, [(start, stop), *runs])
            for stop, (cost, runs) in rests.items()
        )

    cost, runs = cheapest(0, MOST_KERNELS)
    return runs if math.isfinite(cost) else []


@dataclass(frozen=True)
class LoggedRange:
    """The pieces of one name and one range."""

    name: str
    problem: Problem
    pieces: Sequence[LoggedCase]

    @functools.cached_property
    def together(self) -> LoggedCase:
        """The records of all its pieces, in the order in which they were logged."""
        logs: dict[Path, list[Record]] = {}
        for log, records in (x for piece in self.pieces for x in piece.logs.items()):
            logs.setdefault(log, []).extend(records)
        return LoggedCase(self.name, self.problem, {x: sorted(logs[x], key=lambda x: x.time) for x in logs})

    @property
    def log(self) -> Path:
        return self.pieces[0].log

    @property
    def task(self) -> Task:
        return Task(self.problem, self.together.task.hardware)

    def of_families(self, families: Collection[str]) -> Self:
        pieces = (x.where(lambda record: record.candidate.family in families) for x in self.pieces)
        return dataclasses.replace(self, pieces=[x for x in pieces if x.logs])

    def comparable(self, task: Task, cache: str) -> list[Record]:
        """As for any case, those of one device, one source and one cache mode. The top piece says which."""
        top = max(self.pieces, key=lambda x: bounds(x.problem)[1])
        like = top.comparable(Task(top.problem, task.hardware), cache, {})[0]
        return [x for x in self.together.records if _conditions(x) == _conditions(like)]

    def table(self, task: Task, records: Sequence[Record]) -> list[LoggedCase]:
        """A case of one record for each row. With no table in best.json, one is chosen from `records`."""
        if not (rows := self._stored_table(task, records)):
            timed = [(x.candidate, x.seconds or math.inf) for x in records]
            rows = [_record_of(finalists[0], records) for finalists in choose_table(task, timed)]
        if not rows:
            raise InputError(
                f"{self.log} has no kernels for all of {task.problem} that are valid on the "
                f"{task.hardware.name}; resume its tuning"
            )
        return [LoggedCase(part_of(self.name, x.problem).name, x.problem, {self.log: [x]}) for x in rows]

    def _stored_table(self, task: Task, records: Sequence[Record]) -> list[Record]:
        """The table that a run's finals chose, with their times. One that is damaged or outdated is empty."""
        first, families = records[0], {x.candidate.family for x in records}
        wanted = {"problem": str(self.problem), "device": first.hardware.name, "cache": first.cache}
        for result in (x for log in self.together.logs for x in results_in(log.parent)):
            if (wanted | {"source": first.source}).items() <= result.items():
                with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, StopIteration):
                    rows = [self._stored_row(x, records) for x in result["table"]]
                    valid = (candidate_for(Task(x.problem, task.hardware), x) for x in rows)
                    if _covers(rows, self.problem) and all(x and x.family in families for x in valid):
                        return rows
        return []

    def _stored_row(self, row: dict[str, Any], records: Sequence[Record]) -> Record:
        least, most = row["rows"]
        seconds = (row["latency_ms"] or row["estimate_ms"]) / 1e3
        if {type(least), type(most)} != {int} or not 0 < least <= most or not 0 < seconds < 1e12:
            raise ValueError(row)
        task = Task(self.problem.with_rows(least, most), records[0].hardware)
        candidate = Candidate(task, row["family"], dict(row["knobs"]))
        return dataclasses.replace(_record_of(candidate, records), seconds=seconds, source=records[0].source)


def _conditions(record: Record) -> object:
    return record.hardware.model, record.source, record.cache


def _record_of(row: Candidate, records: Sequence[Record]) -> Record:
    """The trial of the row's point that is nearest to the row's top, as a record of the row's kernel.

    The same knobs give another kernel for another range, so the time of that is only an estimate.
    """
    top = bounds(row.task.problem)[1]
    trials = (x for x in records if x.seconds and x.candidate.config == row.config)
    trial = next(iter(sorted(trials, key=lambda x: abs(bounds(x.problem)[1] - top))))
    candidate = dataclasses.replace(row, task=Task(row.task.problem, trial.hardware))
    source = trial.source if trial.problem == row.task.problem else "estimated"
    return dataclasses.replace(trial, candidate=candidate, source=source)


def _covers(rows: Sequence[Record], whole: Problem) -> bool:
    (least, most), edges = bounds(whole), [bounds(x.problem) for x in rows]
    return [x for x, _ in edges] + [most + 1] == [least] + [x + 1 for _, x in edges]
