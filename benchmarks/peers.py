"""Tune each shape from an empty log and an empty build cache, then race the winner against peers."""

import argparse
import contextlib
import dataclasses
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from heron_tune import JobError, Result
from heron_tune.config import Case, Settings, Workload
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.measure.runner import Runner
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data, one_period
from heron_tune.support.files import replace_files
from heron_tune.trial import Candidate
from heron_tune.tuning.budget import least_seconds
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.target import open_runner
from heron_tune.tuning.workload import tune_workload

from .cache import empty_cache
from .peer_tables import speedup, sustained_table, table
from .race import race
from .suites import SUITES

Winners: TypeAlias = dict[tuple[str, Problem, str], tuple[Result, Kernel]]  # by suite, problem and cache mode


def jobs_for(cache: str, arguments: argparse.Namespace) -> Iterator[tuple[list[tuple[str, Problem]], float]]:
    """The shapes that are tuned together, each with its suite's name, and their seconds."""
    shapes = [(x, y) for x in arguments.suite if cache in SUITES[x].tuned for y in SUITES[x].problems]
    if together := [x for x in shapes if SUITES[x[0]].network]:
        yield together, arguments.network_seconds
    yield from (([x], arguments.seconds) for x in shapes if x not in together)


def evenly_weighted(tasks: Sequence[Task], cold: bool) -> list[Case]:
    """A network's time goes where count times latency is greatest, and a geometric mean weighs all alike."""
    floors = [least_seconds(x, cold) for x in tasks]
    counts = [round(max(floors) / x) if len(tasks) > 1 else None for x in floors]
    return [Case(str(x.problem), x.problem, count) for x, count in zip(tasks, counts, strict=True)]


def start_up(settings: Settings, runner: Runner) -> None:
    """One trial of no suite's shape, or loading TVM in each worker would use up the first shape's time."""
    with tempfile.TemporaryDirectory() as out:
        once = dataclasses.replace(settings, out_name=out, max_trials=1)
        workload = Workload(once, [Case("start-up", Problem("gemv", (64, 64)))])
        tune_workload(workload, runner, Observer(), time.monotonic())


def tune_all(cache: str, arguments: argparse.Namespace) -> Winners:
    winners: Winners = {}
    if not (jobs := list(jobs_for(cache, arguments))):
        return winners
    options = {"seed": arguments.seed, "warm_start": arguments.warm_start}
    # Every peer is raced afterwards.
    settings = Settings(runner="gpu", cache=cache, max_trials=10**6, vendor=False, **options)
    with empty_cache(), contextlib.closing(open_runner(settings)) as runner:
        start_up(settings, runner)
        for shapes, seconds in jobs:
            suite, tasks = shapes[0][0], [Task(problem, runner.hardware) for _, problem in shapes]
            out = tempfile.mkdtemp(prefix=f"{suite}-{cache}-", dir=arguments.out / "logs")
            own = dataclasses.replace(
                settings, out_name=out, family=SUITES[suite].family, time_budget=seconds
            )
            workload = Workload(own, evenly_weighted(tasks, settings.cold))
            results = tune_workload(workload, runner, Observer(), time.monotonic())
            for (name, problem), task, x in zip(shapes, tasks, results, strict=True):
                winners[name, problem, cache] = x, build_kernel(Candidate(task, x.family, x.knobs))
                print(f"tuned {problem}, {cache}: {x.latency_ms:.5f} ms, {x.trials} trials", flush=True)
    return winners


def race_all(winners: Winners, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    hardware = find_gpu(0).hardware
    for name, problem in ((key, x) for key in arguments.suite for x in SUITES[key].problems):
        suite, task = SUITES[name], Task(problem, hardware)
        data = make_test_data(one_period(task))
        for cache in suite.tuned if arguments.quick or suite.network else ("warm", "cold"):
            result, kernel = winners.get((name, problem, cache)) or winners[name, problem, suite.tuned[0]]
            try:
                times = race(task, kernel, data, cache == "cold", suite.triton and not arguments.quick)
            except (
                RuntimeError,
                JobError,
            ) as error:  # if our kernel caused it, the second race raises it again
                print(f"racing {problem} again without Triton: {error}", flush=True)
                times = race(task, kernel, data, cache == "cold", with_triton=False)
            yield {
                "suite": name,
                "problem": str(problem),
                "cache": cache,
                "tuned_for": result.cache,
                "ratio": speedup(times),
                "times": times,
                "warm_start": result.warm_start,
                "trials": result.trials,
                "failed": result.failed,
                "tuning_seconds": result.seconds.get("total"),
                "family": result.family,
                "knobs": result.knobs,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=60, help="time to tune each shape")
    parser.add_argument("--network-seconds", type=float, default=180, help="for all the drawn shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="skip Triton and the untuned cache modes")
    parser.add_argument("--warm-start", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, default=Path("out/peers"))
    arguments = parser.parse_args()
    (arguments.out / "logs").mkdir(parents=True, exist_ok=True)

    device, path = find_gpu(0).hardware.name, arguments.out / "peers.json"
    report: dict[str, Any] = {"format": 1, "device": device, "torch": torch.__version__, "rows": []}
    if path.exists() and (earlier := json.loads(path.read_text()))["device"] == device:
        report["rows"] = [row for row in earlier["rows"] if row["suite"] not in arguments.suite]
    for row in race_all(tune_all("warm", arguments) | tune_all("cold", arguments), arguments):
        report["rows"].append(row)
        replace_files({path: json.dumps(report, indent=1) + "\n"})
        print(f"raced {row['problem']}, {row['cache']}: {row['ratio']:.3f}x the fastest peer", flush=True)
    print(table(report), sustained_table(report), sep="\n")


if __name__ == "__main__":
    main()
