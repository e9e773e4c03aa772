"""From a task's records to its Result: the best few are built, checked and timed again."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from heron_tune.config import Case
from heron_tune.measure.estimate import estimates
from heron_tune.measure.runner import Runner, SustainingRunner
from heron_tune.result import Result
from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.errors import HeronTuneError, JobError
from heron_tune.schedules.task import Task
from heron_tune.store.history import candidate_for, fastest
from heron_tune.store.library import Library
from heron_tune.store.logs import Record
from heron_tune.trial import Candidate, Failure, Outcome, Source

logger = logging.getLogger("heron_tune")

HEATS = 3  # if every finalist fails, the next best take their places, this many times in all
RUN_OFF_SIZE, RUN_OFF_SECONDS = 3, 4.0  # the clock swings with a period of about a second
POWER_BOUND = 10e-6  # seconds of arithmetic at the peak rate, from which a kernel can reach the power limit


def run_off_seconds(runner: Runner, task: Task, spare: float = math.inf) -> float:
    """What the leaders of a task's finals get under sustained load, if so many seconds are to `spare`."""
    is_due = isinstance(runner, SustainingRunner) and task.flops / task.peak_flops >= POWER_BOUND
    return RUN_OFF_SECONDS if is_due and spare >= RUN_OFF_SECONDS else 0


def run_finals(
    runner: Runner, task: Task, records: Sequence[Record], run_off: float = 0
) -> tuple[Candidate, Outcome]:
    """The winner and its second timing. The first is biased, as it was picked for being low."""
    if ranked := fastest(task, records, HEATS * runner.finalists):
        return best_of(runner, task, ranked, run_off)
    raise no_kernel(task, [record.failure for record in records if record.failure])


def best_of(
    runner: Runner, task: Task, ranked: Sequence[Candidate], run_off: float = 0
) -> tuple[Candidate, Outcome]:
    failures: list[Failure] = []

    def fastest_first(
        heat: Sequence[Candidate], outcomes: Sequence[Outcome]
    ) -> list[tuple[Candidate, Outcome]]:
        for failure in (x.failure for x in outcomes if x.failure):
            failures.append(failure)
            logger.warning("A finalist failed and was left out: %s: %s", failure.cause, failure.message)
        passed = (x for x in zip(heat, outcomes, strict=True) if not x[1].failure)
        return sorted(passed, key=lambda result: result[1].seconds or 0)

    for start in range(0, len(ranked), runner.finalists):
        heat = ranked[start : start + runner.finalists]
        passed = fastest_first(heat, runner.confirm(heat))
        # In turns, kernels share one clock. Under its own load, one that needs less energy gets a higher.
        if passed and run_off and isinstance(runner, SustainingRunner):
            leaders = [candidate for candidate, _ in passed[:RUN_OFF_SIZE]]
            passed[:RUN_OFF_SIZE] = fastest_first(leaders, runner.sustain(leaders, run_off))
        if passed:
            return passed[0]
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
    final: Outcome | None = None,
    **run: Any,
) -> Result:
    """`final` is the winner's outcome in the finals. `run` holds the fields that say how the run went."""
    task, cold, final = winner.task, cache == "cold", final or Outcome()
    vendor = final.vendor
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
        clock_mhz=final.clock_mhz and round(final.clock_mhz),
        sustained=final.sustained,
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
