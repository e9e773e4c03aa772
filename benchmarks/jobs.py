"""Run the jobs of language_kernels.py or attention.py. A job's problems are tuned in one budget."""

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from heron_tune import Result
from heron_tune.config import Case, Settings, Workload
from heron_tune.measure.gpu.vendor.libraries import PYTORCH
from heron_tune.measure.runner import Runner
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.support.files import replace_files
from heron_tune.trial import Candidate
from heron_tune.tuning.target import open_runner

from . import job_race
from .cache import empty_cache
from .entrants import OURS
from .harness import FAILURES, PREPARE_TIMEOUT, RACE_TIMEOUT, Row, line, racing_process, tune_what_works

Jobs: TypeAlias = Mapping[str, Sequence[Problem]]  # by name

LONGEST_BUDGET = 30
_REPORTED = "seconds", "int4_seconds", "dependent_launch"


def parser_for(description: str | None, jobs: Jobs, out: Path) -> argparse.ArgumentParser:
    """With the flags that `run_jobs` reads."""

    def starting_with(start: str) -> list[str]:
        return fnmatch.filter(jobs, f"{start}*") or parser.error(f"no job's name starts with {start!r}")

    parser = argparse.ArgumentParser(description=description, epilog=f"The jobs are {', '.join(jobs)}.")
    parser.add_argument(
        "--only", nargs="+", type=starting_with, default=[[*jobs]], help="the starts of jobs' names"
    )
    parser.add_argument("--seconds", type=budget, default=10, help="to tune one shape")
    parser.add_argument("--race-seconds", type=float, default=0.4, help="to time one shape's contenders")
    parser.add_argument("--dependent-launch", action="store_true", help="our calls may overlap one another")
    parser.add_argument("--family", default="auto")
    parser.add_argument("--warm-start", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=out / "results.json")
    parser.add_argument("--logs", type=Path, default=out / "logs")
    return parser


def budget(text: str, shapes: int = 1) -> float:
    if not 0 < float(text) <= LONGEST_BUDGET * shapes:
        raise argparse.ArgumentTypeError(
            f"a shape is tuned for at most {LONGEST_BUDGET} s, and for more than 0"
        )
    return float(text)


def chosen_jobs(arguments: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(name for names in arguments.only for name in names))


def run_jobs(jobs: Jobs, cache: str, arguments: argparse.Namespace) -> list[Row]:
    """Each row is printed, and the report is written anew, as soon as its race is over."""
    for folder in arguments.json.parent, arguments.logs:
        folder.mkdir(parents=True, exist_ok=True)
    options = {key: getattr(arguments, key) for key in ("seed", "family", "warm_start")}
    settings = Settings(runner="gpu", cache=cache, max_trials=10**6, vendor=False, **options)
    options |= {key: x for key, x in vars(arguments).items() if key in _REPORTED}
    rows: list[Row] = []
    with empty_cache(), contextlib.closing(open_runner(settings)) as runner, racing_process() as racer:
        report = {
            "format": 1,
            "device": runner.hardware.name,
            "torch": PYTORCH.version,
            **options,
            "rows": rows,
        }
        for name in chosen_jobs(arguments):
            for row in run_job(name, jobs[name], runner, racer, settings, arguments):
                rows.append(row)
                replace_files(
                    {arguments.json: json.dumps(report, indent=1) + "\n"}, signature=b'"warm_start"'
                )
                print(line(row), flush=True)
    print("", report["device"], sep="\n")
    return rows


def run_job(
    name: str,
    job: Sequence[Problem],
    runner: Runner,
    racer: Callable[..., Any],
    settings: Settings,
    arguments: argparse.Namespace,
) -> Iterator[Row]:
    """`racer(timeout, function, *args)` gives the future of a call in the races' process."""
    problems = [dataclasses.replace(x, dependent_launch=arguments.dependent_launch) for x in job]
    tasks = [Task(x, runner.hardware) for x in problems]
    ready = racer(PREPARE_TIMEOUT, job_race.prepare, tasks, arguments.gemlite)
    from heron_tune.measure.build.compiler import build_kernel  # TVM loads while that process starts

    results, reason = _tuned(name, problems, runner, settings, arguments)
    ready.exception()  # if it failed, so will the races, which say why
    for task in tasks:
        row: Row = {
            "job": name,
            "problem": str(task.problem),
            "args": task.problem.args,
            "times": {},
            "absent": {},
        }
        if not (result := results.get(_case_name(task.problem))):
            yield row | {"absent": {OURS: reason}}
            continue
        row |= {field: getattr(result, field) for field in ("trials", "failed", "family", "knobs")}
        try:
            kernel = build_kernel(Candidate(task, result.family, result.knobs))
            row |= racer(
                RACE_TIMEOUT,
                job_race.race,
                task,
                kernel,
                arguments.race_seconds,
                arguments.gemlite,
                settings.cold,
            ).result()
        except FAILURES as error:
            row["absent"] = {OURS: str(error)}
        yield row | {"tuned_us": 1e3 * (result.latency_ms or 0)}


def _tuned(
    name: str, problems: Sequence[Problem], runner: Runner, settings: Settings, arguments: argparse.Namespace
) -> tuple[dict[str, Result], str]:
    """A network's time goes where count times latency is greatest, so the counts even its cases out."""
    is_network = len(problems) > 1
    cases = [
        Case(_case_name(x), x, min(max(128 // x.args[0], 1), 4) if is_network else None) for x in problems
    ]
    settings = dataclasses.replace(
        settings,
        out_name=tempfile.mkdtemp(prefix=f"{name}-", dir=arguments.logs),
        time_budget=arguments.int4_seconds if is_network else arguments.seconds,
    )
    return tune_what_works(Workload(settings, cases), runner)


def _case_name(problem: Problem) -> str:
    return "x".join(map(str, problem.args))
