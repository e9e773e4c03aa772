"""A case's records from earlier runs, and the best schedules among them."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from heron_tune.config import Case
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.ops.convolution import Convolution
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.pins import Pins, pinned_plans, repaired
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate

from .logs import Record
from .logs.folder import results_in

logger = logging.getLogger("heron_tune")

MAX_FINALISTS = 36  # how many of the fastest records can have been finalists


def candidate_for(task: Task, record: Record) -> Candidate | None:
    """The record's point in the current search space of `task`, or None if it is not valid there."""
    try:
        return carried_over(record.candidate, task)
    except InputError:
        return None


def carried_over(stored: Candidate, task: Task) -> Candidate:
    """As `candidate_for`, but it raises InputError, which says why the point is not valid."""
    space, config = plan_for(task, stored.family).space, stored.config
    if _predates_its_layout(stored):
        kept = {x.name: config[x.name] for x in space.knobs if config.get(x.name) in x.values}
        config = repaired(space, kept, {})
    return Candidate(task, stored.family, space.config(space.valid_point(config)))


def _predates_its_layout(candidate: Candidate) -> bool:
    """Whether it is no point of the layout that the rules now give a concatenation, or a few channels.

    Its nearest valid point stands in for it, and that kernel has not been timed.
    """
    task, config = candidate.task, candidate.config
    if not (task.problem.definition or isinstance(task.operator, Convolution)):
        return False
    plan = plan_for(task, candidate.family)
    if not (product := plan.product) or plan.space.allows(config):
        return False
    return bool(product.concatenations) or any(
        x.source and (x.is_in_strips or f"{x.name}.packed.rows" not in config) for x in product.operands
    )


def valid_in(plan: Plan, records: Sequence[Record]) -> Iterator[int]:
    """The indices of the records that are valid points of `plan`, checked in one batch for speed."""
    points, refusals = {}, []
    for index, record in enumerate(records):
        if record.candidate.family == plan.family:
            try:
                points[index] = plan.space.point(record.candidate.config)
            except InputError as error:
                refusals.append(str(error))
    if refusals:
        logger.warning("Left out %d of the log's %s records: %s", len(refusals), plan.family, refusals[0])
    return itertools.compress(points, plan.space.valid(list(points.values())))


def fastest(task: Task, records: Iterable[Record], count: int) -> list[Candidate]:
    """Distinct valid candidates, fastest first."""
    chosen: list[Candidate] = []
    for record in sorted((x for x in records if x.seconds), key=lambda x: x.seconds or 0):
        if len(chosen) == count:
            break
        if (candidate := candidate_for(task, record)) and candidate not in chosen:
            chosen.append(candidate)
    return chosen


def with_pins(candidate: Candidate, pins: Pins, required: Sequence[str] = ()) -> Candidate:
    """The nearest valid point under `pins` and `required`. A warning lists the knobs that had to change."""
    if not pins and not required:
        return candidate
    (plan,) = pinned_plans(candidate.task, candidate.family, pins, required)
    moved = Candidate(candidate.task, candidate.family, repaired(plan.space, candidate.config, pins))
    logger.warning("Changed from the logged schedule: %s.", ", ".join(changes(candidate, moved)) or "nothing")
    return moved


def changes(before: Candidate, after: Candidate) -> list[str]:
    old, new = before.config, after.config
    return [f"{name} {old[name]} -> {new[name]}" for name in new if new[name] != old[name]]


def run_key(record: Record) -> object:
    """Older records name no run, so the device, source and cache mode also tell runs apart."""
    return record.run, record.hardware.model, record.source, record.cache


@dataclass(frozen=True)
class LoggedCase:
    """The records of one name and one problem. They may come from several devices and several runs."""

    name: str
    problem: Problem
    logs: Mapping[Path, Sequence[Record]]
    superseded_by: Problem | None = None  # the problem that the name has meant since
    piece_of: Case | None = None  # the case whose range of M this is a piece of

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """A trial that was copied from one log into another counts once."""
        if len(parts) == 1:
            return parts[0]
        logs, seen = {}, set[tuple[object, ...]]()
        for log, records in {log: x for part in parts for log, x in part.logs.items()}.items():
            keys = [
                (x.time, x.seconds, x.run, x.hardware.name, *x.candidate.config.values()) for x in records
            ]
            if new := [x for x, key in zip(records, keys, strict=True) if key not in seen]:
                logs[log] = new
            seen.update(keys)
        superseded_by = parts[0].superseded_by if all(x.superseded_by for x in parts) else None
        return dataclasses.replace(parts[0], logs=logs, superseded_by=superseded_by)

    def where(self, keep: Callable[[Record], bool]) -> Self:
        logs = {log: kept for log, records in self.logs.items() if (kept := list(filter(keep, records)))}
        return dataclasses.replace(self, logs=logs)

    def runs(self) -> list[Self]:
        """Split the case into one part for each run in each log."""
        groups: dict[tuple[Path, object], list[Record]] = {}
        for log, records in self.logs.items():
            for x in records:
                groups.setdefault((log, run_key(x)), []).append(x)
        return [dataclasses.replace(self, logs={log: records}) for (log, _), records in groups.items()]

    @functools.cached_property
    def records(self) -> list[Record]:
        return [record for records in self.logs.values() for record in records]

    @property
    def log(self) -> Path:
        return next(iter(self.logs))

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(x.hardware.name for x in self.records))

    @functools.cached_property
    def task(self) -> Task:
        """The task of the last measurement, or else of the last estimate."""
        return max(self.records, key=lambda x: (x.source == "measured", x.time)).candidate.task

    def comparable(self, task: Task, cache: str, pins: Pins, required: Sequence[str] = ()) -> list[Record]:
        """The records that best suit `task`, all of one device, one source and one cache mode.

        Its own device comes first, then measurements, then `cache`. A warning names the device if there
        was a choice, or if it is not the task's.
        """
        families = {plan.family for plan in pinned_plans(task, "auto", pins, required)}
        groups: dict[tuple[object, ...], list[Record]] = {}
        for x in self.records:
            if x.candidate.family in families or not (pins or required):
                closeness = x.is_for(task), x.source == "measured", x.cache == cache
                groups.setdefault((*closeness, x.hardware.model, x.cache), []).append(x)
        for key in sorted(groups, reverse=True):
            if fastest(task, groups[key], 1):
                self._warn_of_devices(groups[key][0].hardware.name, task)
                return groups[key]
        message = f"{self.log} has no working schedule of {task.problem} that is valid on the "
        message += task.hardware.name
        if pins or required:
            message += " and has the pinned knobs" if pins else " and can meet the requirements"
        if self.records and not groups:
            try:
                pinned_plans(task, self.records[0].candidate.family, pins, required)
            except InputError as reason:
                message += f"; {reason}"
        raise InputError(message)

    def _warn_of_devices(self, used: str, task: Task) -> None:
        if others := [name for name in self.devices if name != used]:
            logger.warning(
                "Case %r: using the records of the %s, and not those of the %s. `export --gpu` chooses one.",
                *(self.name, used, " or the ".join(others)),
            )
        elif used != task.hardware.name:
            logger.warning("Case %r was tuned for the %s, not the %s.", self.name, used, task.hardware.name)

    def best(self, task: Task, records: Sequence[Record]) -> tuple[Candidate, Record]:
        """The fastest of `records`, unless one that is nearly as fast won a run's final timing."""
        ranked = sorted((x for x in records if x.seconds), key=lambda x: x.seconds or 0)
        winners = [x for x in ranked[:MAX_FINALISTS] if self._result_won_by(x)]
        return next((found, x) for x in [*winners, *ranked] if (found := candidate_for(task, x)))

    def latency_of(self, record: Record) -> float | None:
        """A winner's final timing, because its first one is biased low: it was chosen for being low."""
        if _predates_its_layout(record.candidate):
            return None
        again = self._result_won_by(record).get("latency_ms")
        return again / 1e3 if type(again) is float and 0 < again < 1e12 else record.seconds

    def _result_won_by(self, record: Record) -> dict[str, Any]:
        """The result in best.json that names this record's kernel, or else an empty dictionary."""
        expected = {
            "problem": str(self.problem),
            "knobs": record.candidate.config,
            "cache": record.cache,
            "device": record.hardware.name,
            "source": record.source,
        }
        return next((x for x in self._results if expected.items() <= x.items() and not x.get("table")), {})

    @functools.cached_property
    def _results(self) -> list[dict[str, Any]]:
        return [result for log in self.logs for result in results_in(log.parent)]
