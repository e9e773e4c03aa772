"""Tune shapes that the shipped model never saw in 32 trials, and race each winner against the best known.

Each is tuned by a new process, with an empty library and build cache. The time is that of the whole command.
The best known kernels are stored. With --long-run, each shape is also tuned at length to find a better one.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from heron_tune import InputError, JobError
from heron_tune.cli.main import guarded
from heron_tune.config import Settings
from heron_tune.measure.runner import Runner
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.store.history import fastest
from heron_tune.store.logs import read_log
from heron_tune.store.logs.record import problem_fields
from heron_tune.support.files import replace_files
from heron_tune.trial import PROVENANCE, Candidate
from heron_tune.tuning.target import open_runner

from .cache import empty_cache

BEST_KNOWN = Path(__file__).parent / "data/held-out.txt"
CASE_KEYS = ("op", "args", "in_dtype", "out_dtype", "layout", "epilogue")


def tune_afresh(
    problem: Problem, trials: int, warm_start: bool, arguments: argparse.Namespace
) -> dict[str, Any]:
    """Returns the command's result, with its wall time."""
    out = Path(tempfile.mkdtemp(prefix=f"{problem.op}-", dir=arguments.out))
    case = {key: problem_fields(problem)[key] for key in CASE_KEYS}
    settings = {"max_trials": trials, "seed": arguments.seed, "runner": arguments.runner}
    config = {"cases": {"case": case}, "out_name": str(out), "warm_start": warm_start, **settings}
    (out / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "heron_tune", "tune", "-c", str(out / "config.json"), "--json"]
    with empty_cache():
        start = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True)
        wall_seconds = time.monotonic() - start
    if done.returncode:
        raise JobError(f"tuning {problem} failed:\n{done.stderr[-2000:]}")
    return {**json.loads(done.stdout)["cases"][0], "wall_seconds": round(wall_seconds, 2)}


def race(problem: Problem, rows: Sequence[dict[str, Any]], runner: Runner) -> dict[str, float]:
    """The winner of the first of `rows`, against those of the others and the stored best."""
    task = Task(problem, runner.hardware)
    stored = [x for x in read_log(BEST_KNOWN) if x.problem == problem]
    kernels = [Candidate(task, x["family"], x["knobs"]) for x in rows] + fastest(task, stored, len(stored))
    runner.prepare(task)
    ours_seconds, *others = (outcome.seconds for outcome in runner.confirm(kernels))
    if not ours_seconds or not any(others):
        raise JobError(f"in the race of {problem}, the winner or every known kernel failed")
    best = min(filter(None, others))
    return {"ours_us": ours_seconds * 1e6, "best_known_us": best * 1e6, "ratio": ours_seconds / best}


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Returns Markdown, with times in microseconds."""
    lines = ["| Shape | Warm start | Wall time | Winner | Best known | Ratio |", "|---|---|" + "---:|" * 4]
    lines += [
        f"| {x['problem']} | {x['warm_start']} | {x['wall_seconds']:.1f} s | {x['ours_us']:.2f} "
        f"| {x['best_known_us']:.2f} | {x['ratio']:.3f} |"
        for x in rows
    ]
    mean = statistics.geometric_mean(x["ratio"] for x in rows)
    return "\n".join([*lines, "", f"Geometric mean of the winner's time over the best known: {mean:.3f}."])


def held_out(wanted: str = "") -> list[Problem]:
    shapes = dict.fromkeys(x.problem for x in read_log(BEST_KNOWN))
    if not (problems := [x for x in shapes if wanted in str(x)]):
        raise InputError(f"no held-out shape contains {wanted!r}")
    return problems


@contextlib.contextmanager
def saving(report: dict[str, Any], path: Path) -> Iterator[None]:
    """Save the report after each shape. A shape that fails does not stop the others."""
    try:
        yield
    except JobError as error:
        print(error, file=sys.stderr)
    replace_files({path: json.dumps(report, indent=1) + "\n"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="shapes that contain it, such as gemm")
    parser.add_argument("--warm-start", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--long-run", type=int, default=0, metavar="TRIALS", help="with no warm start")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runner", choices=("gpu", "estimate"), default="gpu", help="estimate: a dry run")
    parser.add_argument("--out", type=Path, default=Path("out/warm-start"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    path, problems = arguments.out / "warm-start.json", held_out(arguments.only)

    report: dict[str, Any] = {"format": 1, "trials": arguments.trials, "seed": arguments.seed, "rows": []}
    tuned = []
    for problem in problems:  # tune all first, as the race's workers would compete for cores and the GPU
        with saving(report, path):
            report["rows"].append(
                row := tune_afresh(problem, arguments.trials, arguments.warm_start, arguments)
            )
            print(f"tuned {problem} in {row['wall_seconds']} s: {row['seconds']}", flush=True)
            rivals = (
                [tune_afresh(problem, arguments.long_run, False, arguments)] if arguments.long_run else []
            )
            tuned.append((problem, row, rivals))
    with contextlib.closing(open_runner(Settings(runner=arguments.runner))) as runner:
        for problem, row, rivals in tuned:
            with saving(report, path):
                row |= race(problem, [row, *rivals], runner)
                print(f"raced {problem}: {row['ratio']:.3f}, {runner.source}", flush=True)
    print(
        f"\nTimes {PROVENANCE[runner.source]} the {runner.hardware.name}, after {arguments.trials} trials\n"
    )
    if raced := [row for row in report["rows"] if "ratio" in row]:
        print(table(raced))
    if len(raced) < len(problems):
        raise JobError(f"{len(problems) - len(raced)} of the {len(problems)} shapes failed, as said above")
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
