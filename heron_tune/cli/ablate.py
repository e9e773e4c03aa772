"""The `ablate` command."""

import argparse
import contextlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from heron_tune.analysis.ablation.baseline import ablation_folder, families_with
from heron_tune.analysis.ablation.effects import Effect
from heron_tune.analysis.ablation.findings import Ablation, Climb
from heron_tune.analysis.ablation.output import save_ablation
from heron_tune.analysis.ablation.study import Request, ablate
from heron_tune.config import Case, Settings, load_workload, settings_and_cases, values
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.task import Task
from heron_tune.store.from_heron import HeronCase
from heron_tune.store.logs.paths import LOG_NAME, output_folder_of
from heron_tune.store.lookup import cases_in, stand_in_for
from heron_tune.support.text import duration, printable
from heron_tune.tuning.target import open_runner

from .arguments import chosen_rows, overrides
from .console import ProgressBar, new_console, new_table


def run(arguments: argparse.Namespace) -> int:
    with values.located("--samples"):
        samples = values.whole(arguments.samples)
    stage = None if arguments.stage.lower() == "all" else arguments.stage
    log = arguments.baseline
    request = Request(stage, samples, log, arguments.release, chosen_rows(arguments))
    settings, cases, stand_in = _what_to_ablate(arguments.config, log, overrides(arguments))

    if request.rows and not any(x.problem.rows for x in cases):
        raise InputError("--rows is for a case whose M is a range")

    console, reports = new_console(arguments.json), []
    with contextlib.closing(open_runner(settings, stand_in)) as runner:
        for case in cases:  # refuse a bad last case now, not after the others
            with values.located(f"case {case.name!r:.80}"):
                families_with(stage, task := Task(case.problem, runner.hardware), settings)
                runner.admit(task)
        for case in cases:
            with ProgressBar(arguments.verbose) as bar:
                ablation = ablate(case, request, settings, runner, bar)
            files = save_ablation(ablation, ablation_folder(settings, case), stage, bool(case.problem.rows))
            _print(console, ablation)
            console.print(printable(f"Wrote {files['json']}, .csv and .png") + "\n", soft_wrap=True)
            reports.append(ablation.to_json() | {"files": {kind: str(x) for kind, x in files.items()}})
    if arguments.json:
        print(json.dumps({"cases": reports}))
    return 0


def _what_to_ablate(
    config: str | None, log: Path | None, flags: dict[str, Any]
) -> tuple[Settings, list[Case], Hardware | None]:
    """With no config, a log of ours also says which GPU to estimate for, and the files go beside it."""
    if config is not None:
        workload = load_workload(config, flags)
        settings, cases = workload.settings, workload.cases
        if log:  # as in a replay, a case that the log lacks is left out with a warning
            cases = [Case(x.name, x.problem) for x in cases_in(log, settings.family, cases)]
        return settings, cases, None
    if log is None:
        raise InputError("ablate needs -c FILE, --baseline LOG, or both")

    settings, _ = settings_and_cases(None, flags)
    logged = settings.selected(cases_in(log, settings.family, None))
    if "out_name" not in flags and not isinstance(logged[0], HeronCase) and logged[0].log.name == LOG_NAME:
        settings = replace(settings, out_name=str(output_folder_of(logged[0].log)))
    return settings, [Case(x.name, x.problem) for x in logged], stand_in_for(logged)


def _effect_cells(effect: Effect | None) -> tuple[str, str]:
    return (f"{effect.ratio:.3f}x", f"{effect.low:.3f} to {effect.high:.3f}") if effect else ("-", "-")


def _settings_text(knobs: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in knobs.items())


def _climb_text(climb: Climb, baseline: Mapping[str, int]) -> str:
    if not climb.steps:
        return "It is the log's best schedule, and none of the neighbours that were tried beat it."
    changes = {name: value for name, value in baseline.items() if value != climb.start[name]}
    return f"It takes {1 - climb.ratio:.1%} less time than the log's best, by {_settings_text(changes)}"


def _print(console: Console, ablation: Ablation) -> None:
    baseline, measured = ablation.baseline, ablation.source == "measured"
    console.print(printable(f"{ablation.name}: {ablation.title}; warm start off"), soft_wrap=True)
    time = duration((baseline.latency_ms or baseline.estimate_ms or 0) / 1e3)
    noise = f"noise {baseline.noise:.2%} over {baseline.repeats} repeats" if measured else "an estimate"
    console.print(f"Baseline: {time} ({noise}). Below, times are multiples of it.", soft_wrap=True)
    if ablation.climb:
        console.print(_climb_text(ablation.climb, baseline.knobs), soft_wrap=True)
    if faster := ablation.faster:
        console.print(
            f"The baseline is not the best: a setting of {faster.stage} takes {1 - faster.ratio:.1%} less "
            f"time, with {_settings_text(faster.changes)}",
            soft_wrap=True,
        )

    mark = "" if measured else "Est. "
    table = new_table(["Stage"], ["Valid", "Tried", f"{mark}Mean", "95% interval", "Best", "Worst", "Failed"])
    for stage in ablation.ranked_stages:
        extremes = [f"{pick(stage.ratios):.3f}x" if stage.ratios else "-" for pick in (min, max)]
        causes = Counter(x.status for x in stage.points if x.status != "ok")
        failed = "\n".join(printable(f"{count} {cause}") for cause, count in causes.items()) or "0"
        counts = f"{stage.valid_settings:,}", str(len(stage.points))
        table.add_row(stage.name, *counts, *_effect_cells(stage.effect), *extremes, failed)
    console.print(table)
    for stage in ablation.stages:
        if stage.coupled:
            console.print(f"{stage.name} is coupled with {', '.join(stage.coupled)}", soft_wrap=True)

    table = new_table(["Knob", "Worst value"], [f"{mark}Mean", "95% interval"])
    for knob in ablation.ranked_knobs:
        worst = max(knob.steps, key=lambda step: step.ratio)
        cell = f"{worst.value}: {worst.ratio:.3f}x"
        if worst.moved:
            cell += f" (with {', '.join(x.rpartition('.')[2] for x in worst.moved)})"
        table.add_row(f"{knob.name} = {knob.baseline}", cell, *_effect_cells(knob.effect))
    if ablation.ranked_knobs:  # very few samples may cover no knob
        console.print(table)
