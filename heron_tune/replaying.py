"""Rebuild, check and time the best schedules of a log, with no tuning."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from heron_tune.config import Case, Settings
from heron_tune.finals import best_of, result_of, run_finals
from heron_tune.logged import LoggedCase, logged_cases, with_pins
from heron_tune.measure.runner import Runner
from heron_tune.progress import Observer
from heron_tune.result import Result
from heron_tune.runners import open_runner
from heron_tune.schedules.task import Task


def replay_logs(
    path: Path, settings: Settings, cases: Sequence[Case] | None, observer: Observer
) -> list[Result]:
    logged = logged_cases(path, settings.family, cases)
    with contextlib.closing(open_runner(settings, logged[0].task.hardware)) as runner:
        return [_replay(case, runner, settings, observer) for case in logged]


def _replay(case: LoggedCase, runner: Runner, settings: Settings, observer: Observer) -> Result:
    task = Task(case.problem, runner.hardware)
    runner.admit(task)
    records = case.comparable(task, settings.cache, settings.set)
    runner.prepare(task)
    if settings.set:
        winner, outcome = best_of(runner, task, [with_pins(case.best(task, records)[0], settings.set)])
    else:
        winner, outcome = run_finals(runner, task, records)
    assert outcome.seconds
    result = result_of(
        case.name,
        winner,
        outcome.seconds,
        records,
        source=runner.source,
        cache=settings.cache,
        records=case.log,
        stopped_by="replay",
    )
    observer.case_finished(result)
    return result
