"""The `explain` command."""

import argparse
import functools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from heron_tune.analysis.explain.as_written import as_written
from heron_tune.analysis.explain.counters import find_ncu, read_counters
from heron_tune.analysis.explain.facts import explain
from heron_tune.analysis.explain.prose import describe, describe_as_written
from heron_tune.config import Case, Settings, settings_and_cases, values
from heron_tune.cost_model.learned import LearnedModel, Training
from heron_tune.measure.estimate import estimates
from heron_tune.measure.gpu.probe import NoGpuError, find_gpu
from heron_tune.schedules.errors import InputError, JobError
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.task import Task
from heron_tune.search.context import SearchContext
from heron_tune.search.portfolio import Portfolio
from heron_tune.store.from_heron import Translation
from heron_tune.store.history import LoggedCase, candidate_for, changes, with_pins
from heron_tune.store.lookup import cases_in
from heron_tune.store.ranges import LoggedRange, part_of
from heron_tune.trial import Candidate
from heron_tune.tuning.ranges import pieces_of
from heron_tune.tuning.target import target_hardware

from .arguments import chosen_rows, overrides

logger = logging.getLogger("heron_tune")

PROPOSALS = 32


@dataclass(frozen=True)
class _Subject:
    name: str
    candidate: Candidate
    cache: str
    latency: float | None = None  # only if this very point was measured, on this GPU
    changes: Sequence[str] = ()  # from the schedule in the log
    translation: Translation | None = None  # if that was Heron's


def run(arguments: argparse.Namespace) -> int:
    settings, cases = settings_and_cases(arguments.config, overrides(arguments))
    reports, subjects = [], list(_subjects(arguments, settings, cases))
    if rows := chosen_rows(arguments):
        subjects = [x for x in subjects if rows in (x.candidate.task.problem.rows or ())]
        if not subjects:
            raise InputError(f"--rows: no case has a range of M with {rows} in it")
    for subject in subjects:
        task = subject.candidate.task
        if arguments.profile:
            _require_profiler(task, settings)
        explanation, kernel = explain(subject.name, subject.candidate, subject.cache, subject.latency)
        report: dict[str, Any] = explanation.to_json() | {"changes": list(subject.changes)}
        text = [describe(explanation)]
        if subject.translation:
            written = as_written(subject.translation)
            report["as_written"] = asdict(written)
            text.insert(0, describe_as_written(subject.name, explanation.problem, written) + "\n")
        if arguments.profile:
            report["counters"] = read_counters(task, kernel, settings.device_id, subject.cache == "cold")
            for function, counters in report["counters"].items():
                text += [f"\nNsight Compute, {function}"]
                text += [f"  {name:56}{value:>14,.2f}" for name, value in counters.items()]
        if arguments.source:
            key, title = ("cuda_source", "CUDA source") if kernel.launches else ("assembly", "Assembly")
            report[key] = kernel.source
            text += [f"\n{title}\n", kernel.source]
        reports.append(report)
        if not arguments.json:
            print("\n".join(text), end="\n\n")
    if arguments.json:
        print(json.dumps({"cases": reports}))
    return 0


def _subjects(
    arguments: argparse.Namespace, settings: Settings, cases: list[Case] | None
) -> Iterator[_Subject]:
    hardware = functools.cache(lambda: target_hardware(settings))  # so that it warns only once
    if arguments.log is not None:
        found = cases_in(arguments.log, settings.family, cases)
        for logged in settings.selected(found) if cases is None else found:
            if isinstance(logged, LoggedRange):
                yield from _from_range(logged, arguments.record, settings)
            elif isinstance(logged, LoggedCase):
                yield _from_log(logged, arguments.record, settings)
            elif arguments.record is not None:
                raise InputError(f"--record is for our own logs, and {logged.log} is Heron's")
            else:
                (ours,) = logged.best(Task(logged.problem, hardware()), settings, 1)
                logger.warning("%s", ours)
                yield _Subject(logged.name, ours.candidate, settings.cache, None, ours.changes, ours)
    elif cases is None or arguments.record is not None:
        raise InputError("--record needs a log" if cases else "give a log, or a config with -c")
    else:
        for case in cases:
            with values.located(f"case {case.name!r:.80}"):
                parts = [case]
                if case.problem.rows:
                    pieces = pieces_of(Task(case.problem, hardware()), settings)
                    parts = [part_of(case.name, x.problem) for x in pieces]
                best = [_best_estimated(Task(x.problem, hardware()), settings) for x in parts]
            yield from (_Subject(x.name, y, settings.cache) for x, y in zip(parts, best, strict=True))


def _from_range(case: LoggedRange, number: str | None, settings: Settings) -> list[_Subject]:
    """Each kernel of its table, or else one trial of one of its pieces."""
    if number is None:
        task = Task(case.problem, preset(settings.gpu)) if settings.gpu else case.task
        return [_from_log(x, None, settings) for x in case.table(task, case.comparable(task, settings.cache))]
    records = case.together.records
    with values.located("--record"):
        problem = records[values.whole(number, most=len(records)) - 1].problem
    piece = part_of(case.name, problem)
    return [_from_log(replace(case.together, name=piece.name, problem=problem), number, settings)]


def _from_log(case: LoggedCase, number: str | None, settings: Settings) -> _Subject:
    if number is None:
        task = Task(case.problem, preset(settings.gpu)) if settings.gpu else case.task
        logged, record = case.best(
            task, case.comparable(task, settings.cache, settings.set, settings.require)
        )
    else:
        with values.located("--record"):
            record = case.records[values.whole(number, most=len(case.records)) - 1]
        task = Task(case.problem, preset(settings.gpu)) if settings.gpu else record.candidate.task
        if not (found := candidate_for(task, record)):
            raise InputError(f"record {number} of {case.log} is not valid on the {task.hardware.name}")
        logged = found
    candidate = with_pins(logged, settings.set, settings.require)
    measured = candidate == logged and record.is_for(task) and record.source == "measured"
    latency = case.latency_of(record) if measured else None
    return _Subject(case.name, candidate, record.cache, latency, changes(logged, candidate))


def _best_estimated(task: Task, settings: Settings) -> Candidate:
    rng = np.random.default_rng(settings.seed)
    plans = settings.plans(task)
    contexts = [SearchContext(plan, LearnedModel(plan, settings.cold, Training()), rng) for plan in plans]
    if not (candidates := Portfolio(contexts, "CGA").propose(PROPOSALS)):
        raise InputError(f"no schedule is valid for {task.problem} on the {task.hardware.name}")
    return candidates[int(np.argmin(estimates(candidates, settings.cold)))]


def _require_profiler(task: Task, settings: Settings) -> None:
    if task.problem.platform == "dlboost":
        raise InputError("--profile reads a GPU's counters, and dlboost runs on the CPU")
    try:
        here = find_gpu(settings.device_id).hardware
    except NoGpuError as reason:
        raise JobError(f"--profile needs a GPU: {reason}") from None
    if here.arch != task.hardware.arch:
        raise JobError(f"the schedule is for {task.hardware.arch}, and the {here.name} is {here.arch}")
    find_ncu()
