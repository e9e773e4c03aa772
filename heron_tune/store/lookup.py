"""Find the cases that a command's LOG argument holds.

The argument may be one of our logs, one of Heron's, a folder of both, or pasted knobs.
"""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from heron_tune.config import Case, Settings
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import PRESETS, Hardware
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate

from .from_heron import HeronCase, heron_cases, is_pasted
from .history import LoggedCase, with_pins
from .logs import Record, case_path, find_logs, folder_name, is_herons, read_log
from .logs.declaration import read_declaration
from .logs.paths import BESIDE_HERON, BEST_NAME, LOG_NAME, output_folder_of
from .ranges import LoggedRange, bounds, is_part_of, part_of

logger = logging.getLogger("heron_tune")

SourceCase: TypeAlias = LoggedCase | LoggedRange | HeronCase


def logged_cases(path: Path, family: str = "auto", cases: Sequence[Case] | None = None) -> list[LoggedCase]:
    """Find the given `cases` in our logs. With none given, find every name with its latest shape.

    A range of M is found as its pieces.
    """
    logged = every_case(path, family)
    if cases is None:
        if current := _current(logged):
            return current
        raise InputError(f"{path} holds only records of its cases' earlier shapes; give a config with -c")
    found = _matching(logged, cases)
    if not found:
        held = "; ".join(list(dict.fromkeys(str(x.problem) for x in logged))[:5])
        raise InputError(f"{path} has no record of {cases[0].problem}; it holds {held}")
    _warn_of_missing(path, cases, {(x.piece_of or x).problem for x in found})
    return found


def every_case(path: Path, family: str = "auto") -> list[LoggedCase]:
    """Find every pair of a name and a problem in our logs, including the shapes that a name once had."""
    if is_pasted(path):
        raise InputError("pasted knobs are not a log; measure them here with `tune --seed-from`")
    logs = [(name, log) for name, log in find_logs(path, sharing=True) if not is_herons(log)]
    if not logs:
        raise InputError(f"{path} holds only Heron's own trials; measure them here with `tune --seed-from`")
    if not (logged := _cases_of_logs(logs, family)):
        raise InputError(
            f"{path} holds no records" + ("" if family == "auto" else f" of the {family} family")
        )
    return logged


def cases_in(path: Path, family: str, cases: Sequence[Case] | None) -> list[SourceCase]:
    """Like `logged_cases`, but a range is one case, and Heron's logs give the problems that ours lack."""
    logs = [("", path)] if is_pasted(path) else list(find_logs(path, sharing=True))
    herons = {log: name for name, log in logs if is_pasted(log) or is_herons(log)}
    if not herons:
        return [*with_ranges_whole(logged_cases(path, family, cases))]

    ours = _cases_of_logs([(name, log) for name, log in logs if log not in herons], family)
    ours = _current(ours) if cases is None else _matching(ours, cases)
    theirs, refusals = [], []
    for log, name in herons.items():
        try:
            theirs += heron_cases(name, log, cases)
        except InputError as refusal:
            refusals.append(refusal)
    known = {x.problem for x in ours}
    chosen: list[SourceCase] = [*with_ranges_whole(ours), *(x for x in theirs if x.problem not in known)]
    if cases is not None:  # of several logs that fit a case, the one in the case's own folder comes first
        chosen.sort(key=lambda x: herons.get(x.log, x.name) != x.name)
        by_name = {x.name: x for x in reversed(chosen)}
        chosen = [by_name[case.name] for case in cases if case.name in by_name]
    if not chosen:
        raise refusals[0]
    if cases is None or len(chosen) < len(cases):
        for reason in refusals:
            logger.warning("%s.", reason)
    _warn_of_missing(chosen[0].log if len(logs) == 1 else path, cases or [], {x.problem for x in chosen})
    return chosen


def with_ranges_whole(cases: Sequence[LoggedCase]) -> list[LoggedCase | LoggedRange]:
    grouped: dict[Case | int, list[LoggedCase]] = {}
    for place, case in enumerate(cases):
        grouped.setdefault(case.piece_of or place, []).append(case)
    return [
        LoggedRange(key.name, key.problem, found) if isinstance(key, Case) else found[0]
        for key, found in grouped.items()
    ]


def on_gpu(cases: Sequence[LoggedCase], wanted: str) -> list[LoggedCase]:
    """Keep the records of one device, which is given by a preset's name or by part of its own."""

    def key(name: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())

    held = list(dict.fromkeys(name for case in cases for name in case.devices))
    full = key(PRESETS[key(wanted)].name if key(wanted) in PRESETS else wanted)
    matches = [x for x in held if key(x) == full] or [x for x in held if key(wanted) in key(x)]
    if len(matches) != 1:
        fault = "fits several" if matches else "is none"
        raise InputError(f"--gpu {wanted!r:.60} {fault} of the log's devices: {', '.join(held)}")
    narrowed = [case.where(lambda x: x.hardware.name == matches[0]) for case in cases]
    for case in (x for x in narrowed if not x.logs):
        logger.warning("Case %r has no record on the %s, so it is left out.", case.name, matches[0])
    return [case for case in narrowed if case.logs]


def stand_in_for(cases: Sequence[SourceCase]) -> Hardware | None:
    """The device that the log was made on. Heron's logs do not name one."""
    return next((x.task.hardware for x in cases if not isinstance(x, HeronCase)), None)


def best_in(case: LoggedCase | HeronCase, task: Task, settings: Settings) -> Candidate:
    """The case's best schedule under the pins and requirements. A warning lists what had to change."""
    if isinstance(case, LoggedCase):
        best, _ = case.best(task, case.comparable(task, settings.cache, settings.set, settings.require))
        return with_pins(best, settings.set, settings.require)
    (translation,) = case.best(task, settings, 1)
    logger.warning("%s", translation)
    return translation.candidate


def _cases_of_logs(logs: Iterable[tuple[str, Path]], family: str) -> list[LoggedCase]:
    """Folders of one name and problem, such as those of two runs, make one case."""
    read = functools.cache(read_log)
    parts: dict[tuple[str, Problem, Case | None], list[LoggedCase]] = {}
    for name, log in logs:
        for case in _cases_of_log(name, log, read):
            if family != "auto":
                case = case.where(lambda x: x.candidate.family == family)
            if case.logs:
                parts.setdefault((case.name, case.problem, case.piece_of), []).append(case)
    return [LoggedCase.joined(same) for same in parts.values()]


def _cases_of_log(name: str, log: Path, read: Callable[[Path], list[Record]]) -> Iterator[LoggedCase]:
    declared = read_declaration(log.parent) if log.name == LOG_NAME else None
    records = read(log) if log.exists() or not declared else []

    # A log that `tune` did not leave in a case's folder, such as several joined, has no one latest shape.
    is_case_folder = declared or (log.name == LOG_NAME and log.with_name(BEST_NAME).exists())
    latest = records[-1].problem if records and is_case_folder else None
    if declared:
        if folder_name(declared.name) == log.absolute().parent.name.removesuffix(BESIDE_HERON):
            name = declared.name  # a long name is cut short in its folder's
        if (
            not records
            or records[-1].time <= declared.time
            or is_part_of(records[-1].problem, declared.problem)
        ):
            latest = declared.problem
    if latest and latest.rows and not (declared and latest == declared.problem):
        latest = _span(latest, {x.problem for x in records})
    yield from _cases_of_records(name, log, records, latest)

    if declared and declared.trials_in != declared.name and latest == declared.problem:
        shared = case_path(output_folder_of(log), declared.trials_in) / LOG_NAME
        if os.path.exists(shared):
            yield from (
                x for x in _cases_of_records(name, shared, read(shared), latest) if not x.superseded_by
            )
        else:
            logger.warning("The trials of case %r were in %s, which is missing.", name, shared)


def _cases_of_records(
    name: str, log: Path, records: Sequence[Record], latest: Problem | None
) -> Iterator[LoggedCase]:
    by_problem: dict[Problem, list[Record]] = {}
    for record in records:
        by_problem.setdefault(record.problem, []).append(record)
    for problem, own in by_problem.items():
        if not problem.rows:
            yield LoggedCase(name, problem, {log: own}, None if problem == latest else latest)
    for piece in sorted((x for x in by_problem if x.rows), key=bounds):
        whole = latest if latest and is_part_of(piece, latest) else _span(piece, by_problem)
        successor = None if whole == latest else latest
        yield LoggedCase(
            part_of(name, piece).name, piece, {log: by_problem[piece]}, successor, Case(name, whole)
        )


def _span(piece: Problem, logged: Iterable[Problem]) -> Problem:
    """The range that reaches over all the logged pieces of the same problem."""
    ends = [end for x in logged if x.rows and x.at_rows(1) == piece.at_rows(1) for end in bounds(x)]
    return piece.with_rows(min(ends), max(ends))


def _current(cases: Sequence[LoggedCase]) -> list[LoggedCase]:
    earlier = (((x.piece_of or x).name, x.superseded_by, (x.piece_of or x).problem) for x in cases)
    for name, successor, problem in dict.fromkeys(earlier):
        if successor:
            logger.warning(
                "Case %r is now %s, so its earlier %s is left out. A config can still ask for it.",
                *(name, successor, problem),
            )
    return [case for case in cases if not case.superseded_by]


def _matching(logged: Sequence[LoggedCase], cases: Sequence[Case]) -> list[LoggedCase]:
    """A case takes the records of its own name, or else those of its problem under any name."""
    by_problem: dict[Problem, dict[str, LoggedCase]] = {}
    for x in logged:
        by_problem.setdefault(x.problem, {})[x.name] = x

    def records_of(case: Case, piece_of: Case | None = None) -> LoggedCase:
        named = by_problem[case.problem]
        found = named.get(case.name) or LoggedCase.joined([*named.values()])
        return dataclasses.replace(found, name=case.name, piece_of=piece_of)

    found = []
    for case in cases:
        if case.problem.rows:
            pieces = [part_of(case.name, x) for x in by_problem if is_part_of(x, case.problem)]
            found += [records_of(x, Case(case.name, case.problem)) for x in pieces]
        elif case.problem in by_problem:
            found.append(records_of(case))
    return found


def _warn_of_missing(path: Path, cases: Sequence[Case], held: Container[Problem]) -> None:
    for case in (x for x in cases if x.problem not in held):
        logger.warning("%s has no record of case %r (%s), so it is left out.", path, case.name, case.problem)
