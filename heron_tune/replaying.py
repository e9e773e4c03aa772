"""Rebuild, check and time the best schedules of a log, with no tuning."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from heron_tune.config import Case, Settings
from heron_tune.finals import fastest, result_of, run_finals
from heron_tune.measure.runner import Runner
from heron_tune.progress import Observer
from heron_tune.records import Record, find_logs, read_log
from heron_tune.result import Result
from heron_tune.runners import open_runner
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops.base import Problem
from heron_tune.schedules.task import Task

logger = logging.getLogger("heron_tune")


@dataclass
class _Logged:
    name: str
    log: Path
    records: list[Record] = field(default_factory=list)


def replay_logs(
    path: Path, settings: Settings, cases: Sequence[Case] | None, observer: Observer
) -> list[Result]:
    """The given `cases`, or else every problem in the log or folder of logs."""
    logged = _by_problem(path, settings.family)
    if cases is None:
        cases = [Case(entry.name, problem) for problem, entry in logged.items()]
    missing = [case for case in cases if case.problem not in logged]
    if len(missing) == len(cases):
        held = "; ".join(str(problem) for problem in list(logged)[:5])
        raise InputError(f"{path} has no record of {cases[0].problem}; it holds {held}")
    for case in missing:
        logger.warning("%s has no record of case %r (%s), so it is left out.", path, case.name, case.problem)

    newest = max((x for entry in logged.values() for x in entry.records), key=lambda x: x.time)
    with contextlib.closing(open_runner(settings, newest.candidate.task.hardware)) as runner:
        return [
            _replay(case, logged[case.problem], runner, settings, observer)
            for case in cases
            if case not in missing
        ]


def _by_problem(path: Path, family: str) -> dict[Problem, _Logged]:
    logged: dict[Problem, _Logged] = {}
    for name, log in find_logs(path):
        for record in read_log(log):
            if family in ("auto", record.candidate.family):
                logged.setdefault(record.candidate.task.problem, _Logged(name, log)).records.append(record)
    if not logged:
        raise InputError(f"{path} holds no records" + f" of the {family} family" * (family != "auto"))
    return logged


def _replay(case: Case, logged: _Logged, runner: Runner, settings: Settings, observer: Observer) -> Result:
    task = Task(case.problem, runner.hardware)
    runner.admit(task)
    records = _most_relevant(task, logged, settings.cache)
    runner.prepare(task)
    winner, outcome = run_finals(runner, task, records)
    assert outcome.seconds
    result = result_of(
        case.name,
        winner,
        outcome.seconds,
        records,
        source=runner.source,
        cache=settings.cache,
        records=logged.log,
        stopped_by="replay",
    )
    observer.case_finished(result)
    return result


def _most_relevant(task: Task, logged: _Logged, cache: str) -> list[Record]:
    """Times compete only with their like: one source, one model of GPU and one cache mode."""
    groups: dict[tuple[object, ...], list[Record]] = {}
    for x in logged.records:
        closeness = x.source == "measured", x.is_for(task), x.cache == cache
        groups.setdefault((*closeness, x.candidate.task.hardware.model, x.cache), []).append(x)
    for key in sorted(groups, reverse=True):
        if fastest(task, groups[key], 1):
            return groups[key]
    raise InputError(
        f"{logged.log} has no working schedule of {task.problem} that is valid on the {task.hardware.name}"
    )
