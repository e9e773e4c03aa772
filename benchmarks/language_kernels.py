"""Tune the products of language models from scratch, and race each against its peers with a cold cache."""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from heron_tune import HeronTuneError, Result
from heron_tune.config import Case, Settings, Workload
from heron_tune.measure.gpu.vendor.libraries import PYTORCH
from heron_tune.measure.runner import Runner
from heron_tune.measure.worker import RemoteError, Worker, WorkerCrash, WorkerTimeout
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.support.files import replace_files
from heron_tune.support.process import keep_torch_out
from heron_tune.trial import Candidate
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.target import open_runner
from heron_tune.tuning.workload import tune_workload

from . import cold_race
from .cache import empty_cache
from .cold_race import OURS

Row: TypeAlias = dict[str, Any]
Jobs: TypeAlias = Mapping[str, Sequence[Problem]]  # by name

LONGEST_BUDGET = 30
PREPARE_TIMEOUT, RACE_TIMEOUT = 240.0, 60.0
FAILURES = HeronTuneError, RemoteError, WorkerCrash, WorkerTimeout
_REPORTED = "seconds", "int4_seconds", "dependent_launch"
TOKENS = [2**x for x in range(9)]
DECODING_TOKENS = 1, 8, 16
WEIGHT_SHAPES = (4096, 4096), (4096, 14336), (14336, 4096)
EXPERTS = (
    (8, 32, 4096, 14336),
    (8, 4096, 4096, 14336),
    (128, 512, 2048, 1536),
    (128, 16384, 2048, 1536),
    (128, 16384, 768, 2048),
)


def _bf16(op: str, args: tuple[int, ...], **options: Any) -> Problem:
    return Problem(op, args, BFLOAT16, BFLOAT16, **options)


# A job's problems are tuned together, in one budget.
JOBS = {
    **{
        f"int4-{k}x{n}": [_bf16("gemm", (m, k, n), weight_dtype="int4", group_size=128) for m in TOKENS]
        for k, n in WEIGHT_SHAPES
    },
    **{
        f"{scales}-{m}": [Problem("gemm", (m, 7168, 4096), FLOAT8, BFLOAT16, scales=scales)]
        for scales in ("block", "row")
        for m in (16, 4096)
    },
    **{f"grouped-{'x'.join(map(str, args))}": [_bf16("grouped_gemm", args)] for args in EXPERTS},
    **{f"dual-{m}": [_bf16("dual_gemm", (m, 4096, 14336))] for m in (16, 2048)},
}


class Finished(Observer):
    """Keeps the results of a network's other cases, if one has no working kernel and so fails the run."""

    def __init__(self) -> None:
        self.results: dict[str, Result] = {}

    def case_finished(self, result: Result) -> None:
        self.results[result.name] = result


def tune_what_works(workload: Workload, runner: Runner) -> tuple[dict[str, Result], str]:
    """The results by case, and the reason why any case has none."""
    finished = Finished()
    try:
        tune_workload(workload, runner, finished, time.monotonic())
    except HeronTuneError as error:
        return finished.results, str(error)
    return finished.results, "it was not tuned"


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
    ready = racer(PREPARE_TIMEOUT, cold_race.prepare, tasks, arguments.gemlite)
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
                cold_race.race,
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


def ratio(row: Row, *peers: str) -> float | None:
    """The time of the fastest peer whose name starts with one of these, over ours."""
    theirs = [x["us"] for name, x in row["times"].items() if name.startswith(peers)]
    return min(theirs) / row["times"][OURS]["us"] if theirs else None


def line(row: Row) -> str:
    times = [f"{name} {x['us']:.2f} us" for name, x in row["times"].items()]
    ratios = {"the peers": ratio(row, "torch", "gemlite"), "dense": ratio(row, "dense")}
    gains = [f"{x:.2f}x {name}" for name, x in ratios.items() if x]
    notes = [f"\n  no time for {name}: {reason}" for name, reason in row["absent"].items()]
    return f"{row['problem']}: {', '.join(times + gains)}{''.join(notes)}"


def figure(title: str, rows: Sequence[Row], *peers: str) -> str | None:
    """It says how many of its shapes it covers, so that a failed row cannot flatter it."""
    if not (ratios := list(filter(None, (ratio(x, *peers) for x in rows)))):
        return None
    mean, shapes = statistics.geometric_mean(ratios), f"{len(ratios)} of {len(rows)} shapes"
    return f"{title}: geometric mean {mean:.2f}, least {min(ratios):.2f} ({shapes})"


def summary(rows: Sequence[Row]) -> list[str]:
    int4, grouped = ([x for x in rows if x["job"].startswith(kind)] for kind in ("int4", "grouped"))
    decoding = [x for x in int4 if x["args"][0] in DECODING_TOKENS]
    figures: list[tuple[str, Sequence[Row], tuple[str, ...]]] = [
        ("int4 at M of 1, 8 and 16, over dense cuBLAS", decoding, ("dense",)),
        ("int4 at every M, over dense cuBLAS", int4, ("dense",)),
        ("int4 at every M, over the better int4 peer", int4, ("torch", "gemlite")),
        ("Grouped GEMM, over _grouped_mm", grouped, ("torch",)),
    ]
    lines = [text for title, chosen, peers in figures if (text := figure(title, chosen, *peers))]
    if alone := [x for x in int4 if not ratio(x, "gemlite")]:
        lines.append(f"GemLite has no time for {len(alone)} of the {len(int4)} int4 shapes.")
    others = (x for x in rows if x not in (*int4, *grouped))
    return lines + [f"{x['job']}, over PyTorch: {gain:.2f}" for x in others if (gain := ratio(x, "torch"))]


@contextlib.contextmanager
def racing_process() -> Iterator[Callable[..., Any]]:
    """After a failure its CUDA context may be unusable, so the next call starts a new process."""
    worker = Worker(cold_race.__name__, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})

    def call(timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return worker.call(timeout, function, *args)
        except FAILURES:
            worker.stop()
            raise

    with ThreadPoolExecutor(1) as thread, contextlib.closing(worker):
        yield lambda *args: thread.submit(call, *args)


def parser_for(description: str | None, jobs: Jobs, out: Path) -> argparse.ArgumentParser:
    """With the flags that `run_jobs` reads."""

    def starting_with(start: str) -> list[str]:
        return fnmatch.filter(jobs, f"{start}*") or parser.error(f"no job's name starts with {start!r}")

    parser = argparse.ArgumentParser(description=description, epilog=f"The jobs are {', '.join(jobs)}.")
    parser.add_argument(
        "--only", nargs="+", type=starting_with, default=[[*jobs]], help="the starts of jobs' names"
    )
    parser.add_argument("--seconds", type=_budget, default=10, help="to tune one shape")
    parser.add_argument("--race-seconds", type=float, default=0.4, help="to time one shape's contenders")
    parser.add_argument("--dependent-launch", action="store_true", help="our calls may overlap one another")
    parser.add_argument("--family", default="auto")
    parser.add_argument("--warm-start", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=out / "results.json")
    parser.add_argument("--logs", type=Path, default=out / "logs")
    return parser


def _budget(text: str, shapes: int = 1) -> float:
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


def parse_arguments(given: Sequence[str] | None = None) -> argparse.Namespace:
    parser = parser_for(__doc__, JOBS, Path("out/language-kernels"))
    parser.add_argument(
        "--int4-seconds",
        type=functools.partial(_budget, shapes=len(TOKENS)),
        default=30,
        help="to tune one weight for all its nine M",
    )
    parser.add_argument("--no-gemlite", dest="gemlite", action="store_false")
    return parser.parse_args(given)


def main(given: Sequence[str] | None = None) -> None:
    print(*summary(run_jobs(JOBS, "cold", parse_arguments(given))), sep="\n")


if __name__ == "__main__":
    keep_torch_out()
    main()
