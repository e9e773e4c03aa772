"""Tune a range of M, and race its table against kernels that were each tuned for one M, with a cold cache.

The values of M are drawn evenly, and none is the top of a piece. Their specialists are tuned together, as a
network, and each starts from the table's kernel. The library and the build cache start empty.
"""

import argparse
import contextlib
import dataclasses
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heron_tune import JobError
from heron_tune.cli.main import guarded
from heron_tune.config import Case, Workload, load_workload
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.measure.estimate import estimates
from heron_tune.measure.gpu.runner import GpuRunner
from heron_tune.measure.runner import Runner, mixing
from heron_tune.result import Result
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.store.ranges import bounds
from heron_tune.support.files import replace_files
from heron_tune.trial import PROVENANCE, Candidate
from heron_tune.tuning.network import NetworkTuner
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.ranges import pieces_of
from heron_tune.tuning.seeds import WarmStart
from heron_tune.tuning.target import open_runner
from heron_tune.tuning.workload import tune_workload

from .cache import empty_cache

RANGE = Problem("gemm", (512, 4096, 4096), least_rows=1)  # by default
RACE_EFFORT = 0.4  # of the time that a case's finals take


def workload_of(arguments: argparse.Namespace, out: str) -> Workload:
    case = {"op": "gemm", "args": [arguments.rows, arguments.k, arguments.n]}
    if arguments.weight_dtype:
        case |= {"weight_dtype": arguments.weight_dtype, "group_size": arguments.group_size}
    settings = {"cache": "cold", "vendor": False, "runner": arguments.runner, "seed": arguments.seed}
    budgets = {"time_budget": arguments.table_budget, "max_trials": arguments.trials}
    return load_workload({"cases": {"table": case}, "out_name": out}, settings | budgets)


def untuned_values(whole: Task, workload: Workload, count: int) -> list[int]:
    tops = {bounds(x.problem)[1] for x in pieces_of(whole, workload.settings)}
    others = [x for x in whole.problem.rows or () if x not in tops]
    return sorted(random.Random(workload.settings.seed).sample(others, min(count, len(others))))


def kernel_for(rows: int, whole: Task, tuned: Result) -> Candidate:
    row = next(x for x in tuned.table if x.rows[0] <= rows <= x.rows[1])
    return Candidate(Task(whole.problem.with_rows(*row.rows), whole.hardware), row.family, row.knobs)


def tune_specialists(
    seeds: Sequence[Candidate], workload: Workload, seconds: float, runner: Runner
) -> list[Result]:
    """Each seed's task is a specialist's."""
    settings = dataclasses.replace(workload.settings, time_budget=seconds)
    warm = WarmStart.open(settings, runner)
    warm.given = {x.task.problem: [x] for x in seeds}
    cases = [Case(f"M={x.task.problem.args[0]}", x.task.problem, 1) for x in seeds]
    return NetworkTuner(Workload(settings, cases), runner, Observer(), time.monotonic(), warm).run()


def race(ours: Candidate, built: dict[Task, Kernel], specialist: Candidate, runner: Runner) -> list[float]:
    """The seconds of the table's own binary at the specialist's M, and the specialist's. It checks both."""
    task = specialist.task
    if not isinstance(runner, GpuRunner):  # a dry run has only the estimate at the top of the kernel's range
        return estimates([ours, specialist], cold=True)
    kernel = built[ours.task] = built.get(ours.task) or build_kernel(ours)
    at_rows = dataclasses.replace(kernel, launches=tuple(x.at(task.problem.args[0]) for x in kernel.launches))
    outcomes = runner.race(task, [at_rows, build_kernel(specialist)])
    if failure := next((x.failure for x in outcomes if x.failure), None):
        raise JobError(f"a kernel failed in the race of {task.problem}: {failure.cause}: {failure.message}")
    return [x.seconds or 0 for x in outcomes]


def measure(arguments: argparse.Namespace, out: str, report: dict[str, Any]) -> None:
    started, workload = time.monotonic(), workload_of(arguments, out)
    with contextlib.closing(open_runner(workload.settings)) as runner:
        (tuned,) = tune_workload(workload, runner, Observer(), started)
        report |= {"tuning_seconds": round(time.monotonic() - started, 1), "tuned": tuned.to_json()}
        print(f"{tuned.problem}, {PROVENANCE[runner.source]} the {tuned.device}")
        print(f"{len(tuned.table)} kernels from {tuned.trials} trials, in {report['tuning_seconds']} s")
        for row in tuned.table:
            print(
                f"  M in {row.rows}: {row.family}, {(row.latency_ms or row.estimate_ms) * 1e3:.2f} us",
                flush=True,
            )

        whole = Task(workload.cases[0].problem, runner.hardware)
        values = untuned_values(whole, workload, arguments.values)
        kernels = [kernel_for(x, whole, tuned) for x in values]
        tasks = [Task(whole.problem.at_rows(x), whole.hardware) for x in values]
        seeds = [dataclasses.replace(x, task=task) for x, task in zip(kernels, tasks, strict=True)]
        specialists = tune_specialists(seeds, workload, arguments.specialists_budget, runner)

        print("\n| M | Table, us | Specialist, us | Its trials | Ratio |\n|" + "---:|" * 5)
        built: dict[Task, Kernel] = {}
        with mixing(runner, tasks):
            if isinstance(runner, GpuRunner):
                runner.shorten_finals(RACE_EFFORT)
            for rows, task, kernel, x in zip(values, tasks, kernels, specialists, strict=True):
                ours, best = (
                    1e6 * y for y in race(kernel, built, Candidate(task, x.family, x.knobs), runner)
                )
                times = {"table_us": ours, "specialist_us": best, "ratio": ours / best}
                report["values"].append(
                    {"rows": rows, **times, "trials": x.trials, "family": x.family, "knobs": x.knobs}
                )
                print(f"| {rows} | {ours:.2f} | {best:.2f} | {x.trials} | {ours / best:.3f} |", flush=True)

    ratios = [x["ratio"] for x in report["values"]]
    report |= {
        "mean_ratio": statistics.mean(ratios),
        "mean_loss": statistics.mean(max(x - 1, 0) for x in ratios),
    }
    print(
        f"\nThe mean ratio is {report['mean_ratio']:.3f}, and the worst {max(ratios):.3f}. Against the "
        f"faster of the two, the table loses {report['mean_loss']:.1%} on average."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=list(bounds(RANGE)), metavar=("LEAST", "MOST"))
    parser.add_argument("--k", type=int, default=RANGE.args[1])
    parser.add_argument("--n", type=int, default=RANGE.args[2])
    parser.add_argument("--weight-dtype", choices=("int4", "int8", "fp8"))
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--values", type=int, default=20, help="how many values of M to race")
    parser.add_argument("--table-budget", type=float, default=60, metavar="SECONDS")
    parser.add_argument(
        "--specialists-budget", type=float, default=80, metavar="SECONDS", help="for them all"
    )
    parser.add_argument("--trials", type=int, default=512, help="at most, for each piece and each specialist")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runner", choices=("gpu", "estimate"), default="gpu", help="estimate: a dry run")
    parser.add_argument("--json", type=Path, default=Path("out/run-time-rows.json"), metavar="FILE")
    parser.add_argument("--out", help="a new folder in which to keep the logs")
    arguments = parser.parse_args()

    report: dict[str, Any] = {"format": 1, "seed": arguments.seed, "values": []}
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        try:
            measure(arguments, arguments.out or scratch, report)
        finally:  # what was measured before a failure is kept
            replace_files({arguments.json: json.dumps(report, indent=1) + "\n"})
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
