"""Rebuild, check and time the best schedules of a log, with no tuning."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from heron_tune.config import Case, Settings
from heron_tune.config.loader import is_network
from heron_tune.measure.runner import Runner, invite_vendor, mixing
from heron_tune.result import Result
from heron_tune.schedules.task import Task
from heron_tune.store.from_heron import HeronCase
from heron_tune.store.history import LoggedCase, changes, with_pins
from heron_tune.store.logs import Record
from heron_tune.store.lookup import SourceCase, cases_in, stand_in_for
from heron_tune.store.ranges import LoggedRange
from heron_tune.trial import Candidate, Outcome

from .finalists import best_of, result_of, run_finals, run_off_seconds
from .progress import Observer
from .ranges import table_result
from .seeds import WarmStart
from .target import open_runner

logger = logging.getLogger("heron_tune")


def replay_logs(
    path: Path, settings: Settings, cases: Sequence[Case] | None, observer: Observer
) -> list[Result]:
    logged = cases_in(path, settings.family, cases)
    if cases is None:  # a config's cases have been selected already
        logged = settings.selected(logged)
    with contextlib.closing(open_runner(settings, stand_in_for(logged))) as runner:
        # A replay does not search, so a warm start has only estimates to correct.
        warm = WarmStart.open(settings, runner) if runner.source == "estimated" else WarmStart()
        if cases and is_network(cases):
            return _replay_network(cases, logged, runner, settings, warm, observer)
        results, replayed = [], {}
        for case in logged:  # names that share a log are timed once
            if (key := (case.problem, case.log)) not in replayed:
                replayed[key] = _replay(case, runner, settings, warm)
            results.append(replace(replayed[key], name=case.name))
            observer.case_finished(results[-1])
        return results


def _replay_network(
    cases: Sequence[Case],
    logged: Sequence[SourceCase],
    runner: Runner,
    settings: Settings,
    warm: WarmStart,
    observer: Observer,
) -> list[Result]:
    """Each distinct problem once, and a Result for each name."""
    observer.network_started(cases, None)
    counts = {case.name: case.weight for case in cases}
    tasks = [Task(case.problem, runner.hardware) for case in logged]
    replayed: dict[Task, Result] = {}
    results = []
    with mixing(runner, list(dict.fromkeys(tasks))):
        for case, task in zip(logged, tasks, strict=True):
            if task not in replayed:
                replayed[task] = _replay(case, runner, settings, warm)
            results.append(replace(replayed[task], name=case.name, count=counts[case.name]))
            observer.case_finished(results[-1])
    return results


def _replay(case: SourceCase, runner: Runner, settings: Settings, warm: WarmStart) -> Result:
    runner.admit(task := Task(case.problem, runner.hardware))
    if settings.vendor and not task.problem.rows:
        invite_vendor(runner, task)
    if isinstance(case, LoggedRange):
        result = _replay_table(case, task, runner, settings)
    elif isinstance(case, HeronCase):
        result = _replay_herons(case, task, runner, settings)
    else:
        result = _replay_ours(case, task, runner, settings)
    return replace(result, warm_start=warm.summary(task))


def _replay_herons(case: HeronCase, task: Task, runner: Runner, settings: Settings) -> Result:
    """Heron ranked them on another GPU, so its best are timed again. With no GPU, its ranking stands."""
    translations = case.best(task, settings, runner.finalists if runner.source == "measured" else 1)
    runner.prepare(task)
    winner, outcome = best_of(runner, task, [x.candidate for x in translations])
    chosen = next(x for x in translations if x.candidate == winner)
    logger.warning("%s", chosen)
    return replace(
        _result(case, winner, outcome, [], runner, settings),
        trials=len(case.trials),
        failed={"in_heron": case.failures} if case.failures else {},
        changes=chosen.changes,
    )


def _replay_ours(case: LoggedCase, task: Task, runner: Runner, settings: Settings) -> Result:
    records = case.comparable(task, settings.cache, settings.set, settings.require)
    runner.prepare(task)
    changed = []
    if settings.set or settings.require:
        logged, _ = case.best(task, records)
        winner, outcome = best_of(runner, task, [with_pins(logged, settings.set, settings.require)])
        changed = changes(logged, winner)
    else:
        winner, outcome = run_finals(runner, task, records, run_off_seconds(runner, task))
    # Of the case's logs, the Result names the one that holds the winner.
    holder = case.where(lambda x: x.candidate.config == winner.config and x.hardware == records[0].hardware)
    result = _result(holder if holder.logs else case, winner, outcome, records, runner, settings)
    return replace(result, changes=changed)


def _replay_table(case: LoggedRange, task: Task, runner: Runner, settings: Settings) -> Result:
    winners, changed = [], []
    records = case.comparable(task, settings.cache)
    for row in case.table(task, records):
        runner.prepare(own := Task(row.problem, runner.hardware))
        logged, _ = row.best(own, row.records)
        winners.append(best_of(runner, own, [with_pins(logged, settings.set, settings.require)]))
        changed += [f"{row.name}: {x}" for x in changes(logged, winners[-1][0])]
    run = {"records": case.log, "stopped_by": "replay", "changes": changed}
    return table_result(case.name, task, winners, records, settings, runner, **run)


def _result(
    case: SourceCase,
    winner: Candidate,
    outcome: Outcome,
    records: Sequence[Record],
    runner: Runner,
    settings: Settings,
) -> Result:
    assert outcome.seconds
    return result_of(
        case.name,
        winner,
        outcome.seconds,
        records,
        source=runner.source,
        cache=settings.cache,
        final=outcome,
        records=case.log,
        stopped_by="replay",
    )
