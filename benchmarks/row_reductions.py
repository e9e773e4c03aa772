"""Tune softmax and the two norms from scratch, and race each against eager PyTorch and torch.compile."""

import argparse
import contextlib
import dataclasses
import json
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from heron_tune import Result
from heron_tune.config import Case, Settings, Workload
from heron_tune.measure.gpu.vendor.libraries import PYTORCH
from heron_tune.measure.runner import Runner
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT32
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.support.files import replace_files
from heron_tune.support.process import keep_torch_out
from heron_tune.trial import Candidate
from heron_tune.tuning.target import open_runner

from . import row_race
from .cache import empty_cache
from .entrants import OURS
from .harness import (
    FAILURES,
    PREPARE_TIMEOUT,
    RACE_TIMEOUT,
    Row,
    line,
    racing_process,
    ratio,
    tune_what_works,
)

BF16 = BFLOAT16, BFLOAT16
# These were fixed before anything was measured.
SHAPES = {
    "llama3-logits": Problem("softmax", (16, 128256), *BF16),
    "gpt2-logits": Problem("softmax", (1024, 50257)),
    "bert-scores": Problem("softmax", (49152, 512)),
    "expert-router": Problem("softmax", (4096, 128), FLOAT32, FLOAT32),
    "llama-8b-decoding": Problem("rms_norm", (16, 4096), *BF16),
    "llama-1b-prefill": Problem("rms_norm", (2048, 2048), *BF16),
    "llama-70b-prefill": Problem("rms_norm", (8192, 8192), *BF16),
    "query-heads": Problem("rms_norm", (131072, 128), *BF16, epsilon=1e-6),
    "bert-one-sequence": Problem("layer_norm", (128, 768), residual=True),
    "bert-batch": Problem("layer_norm", (4096, 768), residual=True),
    "vit-large": Problem("layer_norm", (12608, 1024)),
    "swin-tiny": Problem("layer_norm", (100352, 96)),
}
LAUNCH_BYTES = 2**22  # that take about as long to move as a launch takes


def tuned(tasks: dict[str, Task], runner: Runner, settings: Settings) -> tuple[dict[str, Result], str]:
    """A network's time goes where count times latency is greatest, so the counts even its cases out."""
    largest = max(task.bytes for task in tasks.values()) + LAUNCH_BYTES
    cases = [Case(name, x.problem, largest // (x.bytes + LAUNCH_BYTES)) for name, x in tasks.items()]
    return tune_what_works(Workload(settings, cases), runner)


def raced(task: Task, result: Result, racer: Callable[..., Any], arguments: argparse.Namespace) -> Row:
    from heron_tune.measure.build.compiler import build_kernel

    row = {field: getattr(result, field) for field in ("trials", "failed", "knobs", "latency_ms")}
    try:
        kernel, cold = build_kernel(Candidate(task, result.family, result.knobs)), arguments.cache == "cold"
        return row | dict(
            racer(RACE_TIMEOUT, row_race.race, task, kernel, arguments.race_seconds, cold).result()
        )
    except FAILURES as error:
        return row | {"absent": {OURS: str(error)}}


def summary(rows: Sequence[Row]) -> list[str]:
    """A shape counts only if both peers have a time, and each figure says how many shapes it covers."""
    lines = []
    for op in dict.fromkeys(x["op"] for x in rows):
        chosen = [x for x in rows if x["op"] == op]
        ratios = [gain for x in chosen if not x["absent"] and (gain := ratio(x, "torch"))]
        figures = (
            f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
            if ratios
            else "none"
        )
        lines.append(f"{op}, over the better peer: {figures} ({len(ratios)} of {len(chosen)} shapes)")
    return lines


def parse_arguments(given: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--seconds", type=float, default=27, help="to tune all the shapes")
    parser.add_argument("--race-seconds", type=float, default=0.2, help="to time one shape's contenders")
    parser.add_argument("--cache", choices=["warm", "cold"], default="warm")
    parser.add_argument("--dependent-launch", action="store_true", help="our calls may overlap one another")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=Path("out/row-reductions/results.json"))
    parser.add_argument("--logs", type=Path, default=Path("out/row-reductions/logs"))
    return parser.parse_args(given)


def main(given: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(given)
    for folder in arguments.json.parent, arguments.logs:
        folder.mkdir(parents=True, exist_ok=True)
    settings = Settings(
        runner="gpu",
        cache=arguments.cache,
        seed=arguments.seed,
        time_budget=arguments.seconds,
        max_trials=10**6,
        vendor=False,
        warm_start=False,
        out_name=tempfile.mkdtemp(dir=arguments.logs),
    )
    with empty_cache(), contextlib.closing(open_runner(settings)) as runner, contextlib.ExitStack() as stack:
        tasks = {
            name: Task(
                dataclasses.replace(SHAPES[name], dependent_launch=arguments.dependent_launch),
                runner.hardware,
            )
            for name in arguments.only
        }
        # Each operator has a process, so that Inductor has finished by the time that the tuning has.
        racers = {op: stack.enter_context(racing_process()) for op in {x.problem.op for x in tasks.values()}}
        compiling = [
            racer(PREPARE_TIMEOUT, row_race.prepare, [x for x in tasks.values() if x.problem.op == op])
            for op, racer in racers.items()
        ]
        results, reason = tuned(tasks, runner, settings)
        for each in compiling:
            each.exception()  # if it failed, so will the races, which say why

        report: Row = {"format": 1, "device": runner.hardware.name, "torch": PYTORCH.version, "rows": []}
        report |= {key: getattr(arguments, key) for key in ("seconds", "cache", "dependent_launch", "seed")}
        for name, task in tasks.items():
            row: Row = {"name": name, "op": task.problem.op, "problem": str(task.problem), "times": {}}
            result = results.get(name)
            row |= raced(task, result, racers[row["op"]], arguments) if result else {"absent": {OURS: reason}}
            report["rows"].append(row)
            replace_files(
                {arguments.json: json.dumps(report, indent=1) + "\n"}, signature=b'"dependent_launch"'
            )
            print(line(row), flush=True)
    print("", report["device"], *summary(report["rows"]), sep="\n")


if __name__ == "__main__":
    keep_torch_out()
    main()
