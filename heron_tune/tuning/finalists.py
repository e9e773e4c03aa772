"""From a task's records to its Result: the best few are built, checked and timed again."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from heron_tune.config import Case
from heron_tune.measure.estimate import estimates
from heron_tune.measure.runner import Runner
from heron_tune.result import Result
from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.errors import HeronTuneError, JobError
from heron_tune.schedules.task import Task
from heron_tune.store.history import candidate_for, fastest
from heron_tune.store.library import Library
from heron_tune.store.logs import Record
from heron_tune.trial import Candidate, Failure, Outcome, Source, VendorTime

logger = logging.getLogger("heron_tune")

HEATS = 3  # if every finalist fails, the next best take their places, this many times in all


def run_finals(runner: Runner, task: Task, records: Sequence[Record]) -> tuple[Candidate, Outcome]:
    """The winner and its second timing. The first is biased, as it was picked for being low."""
    if ranked := fastest(task, records, HEATS * runner.finalists):
        return best_of(runner, task, ranked)
    raise no_kernel(task, [record.failure for record in records if record.failure])


def best_of(runner: Runner, task: Task, ranked: Sequence[Candidate]) -> tuple[Candidate, Outcome]:
    failures = []
    for start in range(0, len(ranked), runner.finalists):
        heat = ranked[start : start + runner.finalists]
        results = list(zip(heat, runner.confirm(heat), strict=True))
        for failure in (outcome.failure for _, outcome in results if outcome.failure):
            failures.append(failure)
            logger.warning("A finalist failed and was left out: %s: %s", failure.cause, failure.message)
        if passed := [result for result in results if not result[1].failure]:
            return min(passed, key=lambda result: result[1].seconds or 0)
    raise no_kernel(task, failures)


def keep_winner(library: Library, record: Record) -> None:
    """A library that is full, read-only or from a newer release costs a warning, never the run."""
    task = record.candidate.task
    known = library.best(task, record.cache)
    # A point that today's space rules out would otherwise keep its place for ever.
    outdated = known if known and not candidate_for(task, known) else None
    try:
        library.add(record, replacing=outdated)
    except HeronTuneError as error:
        logger.warning("The winner was not added to the kernel library: %s", error)


def no_kernel(task: Task, failures: Sequence[Failure]) -> JobError:
    if not failures:
        return JobError(f"no schedule is valid for {task.problem} on the {task.hardware.name}")
    counts = ", ".join(f"{count} {cause}" for cause, count in Counter(x.cause for x in failures).items())
    return JobError(
        f"every kernel for {task.problem} failed ({counts}). The last said: {failures[-1].message}"
    )


def for_each_name(first: Result, cases: Sequence[Case]) -> list[Result]:
    """For cases of one problem. The work is counted once, under the first."""
    twin = dataclasses.replace(first, new_trials=0, seconds={})
    return [first, *(dataclasses.replace(twin, name=x.name, count=x.weight) for x in cases[1:])]


def result_of(
    name: str,
    winner: Candidate,
    seconds: float,
    trials: Sequence[Record],
    /,
    *,
    source: Source,
    cache: str,
    vendor: VendorTime | None = None,
    **run: Any,
) -> Result:
    """`run` holds the Result's other fields, which say how the run went."""
    task, cold = winner.task, cache == "cold"
    return Result(
        name=name,
        op=task.problem.op,
        args=task.problem.args,
        problem=str(task.problem),
        device=task.hardware.name,
        cache=cache,
        source=source,
        latency_ms=seconds * 1e3 if source == "measured" else None,
        estimate_ms=(estimates([winner], cold)[0] if source == "measured" else seconds) * 1e3,
        tflops=task.flops / seconds / 1e12,
        roofline_share=roofline_seconds(task, cold) / seconds,
        vendor=vendor.library if vendor else None,
        vendor_ms=vendor.seconds * 1e3 if vendor and vendor.seconds else None,
        vendor_ratio=vendor.seconds / seconds if vendor and vendor.seconds else None,
        vendor_note=vendor.note if vendor else None,
        family=winner.family,
        knobs=dict(winner.config),
        trials=len(trials),
        failed=dict(Counter(str(x.failure.cause) for x in trials if x.failure)),
        run=next((x.run_fields for x in trials if x.candidate.config == winner.config), None),
        **run,
    )
