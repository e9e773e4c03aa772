"""The schedule that an ablation starts from."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heron_tune.config import Case, Settings
from heron_tune.measure.runner import Runner
from heron_tune.schedules.errors import InputError, JobError, unknown
from heron_tune.schedules.task import Task
from heron_tune.store.from_heron.cases import FAMILY as HERONS_FAMILY
from heron_tune.store.history import LoggedCase
from heron_tune.store.logs import CaseFolder, case_path
from heron_tune.store.lookup import best_in, cases_in
from heron_tune.store.ranges import LoggedRange, serving
from heron_tune.trial import Candidate
from heron_tune.tuning.case import CaseTuner
from heron_tune.tuning.models import check_user_code
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.ranges import pieces_of

from .climb import climb
from .findings import Climb
from .sweep import sweep

logger = logging.getLogger("heron_tune")

SHORT_RUN = 128  # trials


class _FolderKeepingBest(CaseFolder):
    """The short run adds to the log, but must not replace the kernel that a longer one left."""

    def keep_best(
        self, summary: Mapping[str, Any], source_file: str, source_code: str, equations: str
    ) -> None:
        if not (self.path / "best.json").exists():
            super().keep_best(summary, source_file, source_code, equations)


def families_with(stage: str | None, task: Task, settings: Settings) -> list[str]:
    plans = settings.plans(task)
    if families := [plan.family for plan in plans if stage in (None, *plan.space.stages)]:
        return families
    raise unknown("stage", str(stage), dict.fromkeys(x for plan in plans for x in plan.space.stages))


def ablation_folder(settings: Settings, case: Case) -> Path:
    return case_path(settings.out, case.name) / "ablation"


def one_kernel_of(
    case: Case, rows: int | None, stage: str | None, log: Path | None, settings: Settings, runner: Runner
) -> tuple[Case, LoggedCase | None]:
    """Of a range, the row of the log's table that serves this M, and its record. With no log, the piece."""
    task = Task(case.problem, runner.hardware)
    if not log:
        pieces = [x.problem for x in pieces_of(task, settings)]
        return Case(case.name, pieces[serving(rows, case.problem, pieces)]), None
    (logged,) = cases_in(log, settings.family, [case])
    assert isinstance(logged, LoggedRange)
    table = logged.table(task, logged.comparable(task, settings.cache))
    row, families = (
        table[serving(rows, case.problem, [x.problem for x in table])],
        families_with(stage, task, settings),
    )
    if row.records[0].candidate.family not in families and (logged := logged.of_families(families)).pieces:
        table = logged.table(task, logged.comparable(task, settings.cache))
        row = table[serving(rows, case.problem, [x.problem for x in table])]
    return Case(case.name, row.problem), row


def find_baseline(
    case: Case,
    families: list[str],
    log: Path | LoggedCase | None,
    settings: Settings,
    runner: Runner,
    observer: Observer,
) -> tuple[Candidate, Climb | None]:
    """The best schedule in `log`, as it is. With no `log`, the case's own best, improved by a climb."""
    task = Task(case.problem, runner.hardware)
    check_user_code(settings)
    if log:
        (logged,) = cases_in(log, settings.family, [case]) if isinstance(log, Path) else [log]
        _warn_of_unused_code(settings, logged.log)
    else:
        logged = _own_log(case, families, settings, runner, observer)
    assert not isinstance(logged, LoggedRange)
    held = {x.candidate.family for x in logged.records} if isinstance(logged, LoggedCase) else {HERONS_FAMILY}
    if held.isdisjoint(families):
        raise InputError(
            f"{logged.log} has no record of {case.problem} in the {' or '.join(families)} family. Its "
            f"records are of {' and '.join(sorted(held))}; --family and --stage choose the family"
        )
    if isinstance(logged, LoggedCase):
        logged = logged.where(lambda x: x.candidate.family in families)
    baseline, climbed = best_in(logged, task, settings), None
    if not log:
        name, trials = f"{case.name}, improving the baseline", ablation_folder(settings, case) / "climb.txt"
        baseline, climbed = climb(
            baseline,
            settings.plans(task, baseline.family)[0],
            settings.cold,
            lambda points: sweep(name, points, runner, settings.cache, trials, observer),
        )

    runner.prepare(task)
    (outcome,) = runner.confirm([baseline])
    if failure := outcome.failure:
        raise JobError(f"the baseline from {logged.log} failed: {failure.cause}: {failure.message}")
    return baseline, climbed


def _own_log(
    case: Case, families: list[str], settings: Settings, runner: Runner, observer: Observer
) -> LoggedCase:
    """The case's usable records, after a short run if it has few."""
    task, trials = Task(case.problem, runner.hardware), min(settings.max_trials, SHORT_RUN)
    spaces = {plan.family: plan.space for plan in settings.plans(task)}

    with contextlib.closing(_FolderKeepingBest(settings.out, case.name)) as folder:

        def usable() -> LoggedCase:
            records = [
                x
                for x in folder.history(task, runner.source, settings.cache)
                if x.candidate.family in families and spaces[x.candidate.family].allows(x.candidate.config)
            ]
            return LoggedCase(case.name, case.problem, {folder.log_path: records})

        if len((logged := usable()).records) >= trials:
            _warn_of_unused_code(settings, logged.log)
            return logged
        family = families[0] if len(families) == 1 else settings.family
        short = dataclasses.replace(settings, family=family, max_trials=trials)
        CaseTuner(case, short, runner, folder, observer).run(deadline=None)
        return usable()


def _warn_of_unused_code(settings: Settings, log: Path) -> None:
    for code in settings.user_code:
        logger.warning("The baseline comes from %s with no search, so %s is not used.", log, code)
