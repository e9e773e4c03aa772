"""`space`: the stages, knobs and equations of each case, and checks of random points."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np

from heron_tune.config import Case, Settings, load_workload, values
from heron_tune.measure.build.pool import Builders
from heron_tune.measure.check import build_and_check
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Sampler
from heron_tune.schedules.task import Task
from heron_tune.store.ranges import bounds
from heron_tune.support.text import printable
from heron_tune.trial import Candidate
from heron_tune.tuning.ranges import pieces_of
from heron_tune.tuning.target import target_hardware

from .arguments import overrides

DEFAULT_CHECKS = 6
MAX_SAMPLES = 100_000


def run(arguments: argparse.Namespace) -> int:
    workload = load_workload(arguments.config, overrides(arguments))
    count = DEFAULT_CHECKS if arguments.check else 0
    if arguments.sample is not None:
        with values.located("--sample"):
            count = values.whole(arguments.sample, most=MAX_SAMPLES)
    settings, out = workload.settings, sys.stderr if arguments.json else sys.stdout
    hardware = target_hardware(settings)
    reports = []
    with contextlib.ExitStack() as stack:
        builders = (
            stack.enter_context(contextlib.closing(Builders(settings.build_timeout)))
            if arguments.check
            else None
        )
        for case in workload.cases:
            with values.located(f"case {case.name!r:.80}"):
                plans = settings.plans(Task(case.problem, hardware))
            report, candidates = _describe(case, plans, settings, count)
            if not arguments.json:
                _print(report, plans, candidates)
            reports.append(report | (_check(builders, candidates, out) if builders else {}))
    if arguments.json:
        print(json.dumps({"cases": reports}))
    return int(any(report.get("correct") != report.get("sampled") for report in reports))


def _describe(
    case: Case, plans: Sequence[Plan], settings: Settings, count: int
) -> tuple[dict[str, Any], list[Candidate]]:
    rng, families, candidates = np.random.default_rng(settings.seed), [], []
    for number, plan in enumerate(plans):
        space, sampler = plan.space, Sampler(plan.space)
        size, exact = sampler.size()
        families.append({
            "family": plan.family,
            "stages": space.stages,
            "size": size,
            "size_is_exact": exact,
            "fingerprint": space.fingerprint,
            "knobs": {x.name: sorted(values) for x, values in zip(space.knobs, space.choices, strict=True)},
            "constraints": [str(rule) for rule in space.constraints],
        })  # fmt: skip
        points = sampler.sample(rng, len(range(number, count, len(plans))))  # an equal share each
        candidates += [Candidate(plan.task, plan.family, space.config(point)) for point in points]
    report = {
        "name": case.name,
        "op": case.problem.op,
        "args": list(case.problem.args),
        "device": plans[0].task.hardware.name,
        "stages": list(dict.fromkeys(stage for plan in plans for stage in plan.space.stages)),
        "size": sum(family["size"] for family in families),  # type: ignore[misc]
        "size_is_exact": all(family["size_is_exact"] for family in families),
        "families": families,
        "samples": [{"family": x.family, "knobs": x.config} for x in candidates],
    }
    if case.problem.rows:
        report["pieces"] = [bounds(x.problem) for x in pieces_of(plans[0].task, settings)]
    return report, candidates


def _print(report: dict[str, Any], plans: Sequence[Plan], candidates: Sequence[Candidate]) -> None:
    for plan, family in zip(plans, report["families"], strict=True):
        size = f"{family['size']:,}"
        if not family["size_is_exact"]:
            size = f"about {family['size']:.2g} (by sampling)" if family["size"] else "too rare to count"
        knobs, constraints = len(plan.space.knobs), len(plan.space.constraints)
        print(printable(f"== {report['name']}: {plan.task.problem} on the {report['device']}"))
        print(f"   {plan.family} family: {knobs} knobs, {constraints} constraints; valid points: {size}")
        print(f"\n{plan.space}\n")
    if pieces := report.get("pieces"):
        listed = ", ".join(f"{least} to {most}" for least, most in pieces)
        print(f"That is for one kernel over the whole range. `tune` searches the pieces {listed}.\n")
    for candidate in candidates:
        print(candidate.family, json.dumps(candidate.config))


def _check(builders: Builders, candidates: Sequence[Candidate], out: TextIO) -> dict[str, int]:
    checks = [builders.spawn(build_and_check, builders, candidate) for candidate in candidates]
    built = correct = 0
    for candidate, check in zip(candidates, checks, strict=True):
        failure = check.result().failure
        built += not (failure and failure.in_build)
        correct += not failure
        if failure:
            print(
                printable(f"{failure.cause}: {failure.message}: {candidate.family} {candidate.config}"),
                file=out,
            )
    print(f"{len(candidates)} sampled, {built} built, {correct} correct on the CPU", file=out)
    return {"sampled": len(candidates), "built": built, "correct": correct}
