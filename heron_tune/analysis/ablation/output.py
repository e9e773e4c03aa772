"""An ablation's JSON, CSV and plot."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from heron_tune.analysis.charts import ACCENT, INK, MAIN, new_figure, plain_log_axis, png_of
from heron_tune.schedules.ops.problem import rows_place
from heron_tune.store.logs import folder_name
from heron_tune.support.files import replace_files
from heron_tune.support.text import escape_formula

from .effects import Effect
from .findings import FORMAT, Ablation

_POINT_FIELDS = ("status", "latency_ms", "estimate_ms", "ratio", "message")

MOST_KNOBS = 14


def save_ablation(
    ablation: Ablation, folder: Path, stage: str | None, ranged: bool = False
) -> dict[str, Path]:
    """Estimates and further devices have names of their own, so that they never replace a measurement."""
    words = [ablation.family, stage or "all", ablation.cache, ablation.source]
    if ranged:  # nor do the kernels of one range replace each other's
        words.append(f"M{ablation.args[rows_place(ablation.op)]}")
    name = folder_name("-".join(words))
    if _device_in(folder / f"{name}.json") not in (None, ablation.device):
        name = folder_name(f"{name}-{ablation.device}")
    paths = {kind: folder / f"{name}.{kind}" for kind in ("json", "csv", "png")}
    contents: dict[Path, str | bytes] = {
        paths["json"]: json.dumps(ablation.to_json()) + "\n",
        paths["csv"]: _csv_text(ablation),
        paths["png"]: png_of(plot_ablation(ablation)),
    }
    replace_files(contents)
    return paths


def _device_in(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())["device"]
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        return None


def _csv_text(ablation: Ablation) -> str:
    knobs = list(ablation.baseline.knobs)
    table = csv.writer(text := io.StringIO())
    table.writerow(["format", "case", "source", "stage", *_POINT_FIELDS, *knobs])
    for stage in ablation.stages:
        for point in stage.points:
            row = [FORMAT, ablation.name, ablation.source, stage.name]
            row += [*(getattr(point, x) for x in _POINT_FIELDS), *(point.knobs[x] for x in knobs)]
            table.writerow(map(escape_formula, row))
    return text.getvalue()


def plot_ablation(ablation: Ablation) -> Any:
    """Stages and knobs, ranked by their effect on latency."""
    stages, knobs = ablation.ranked_stages, ablation.ranked_knobs[:MOST_KNOBS]
    heights = len(stages) * 1.3 + 1, len(knobs) + 1
    figure = new_figure(9.5, 1.9 + 0.24 * sum(heights))
    title = ablation.title
    if faster := ablation.faster:
        title += f"\nThe baseline is not the best: a setting of {faster.stage} is at {faster.ratio:.3f}x"
    figure.suptitle(title, fontsize=10)
    above, below = figure.subplots(2, height_ratios=heights)

    rng = np.random.default_rng(0)
    for row, stage in enumerate(stages):
        jitter = rng.uniform(-0.25, 0.25, len(stage.ratios))
        above.scatter(stage.ratios, row + jitter, s=9, color=MAIN, alpha=0.45, linewidths=0)
    labels = [f"{x.name}  ({len(x.points)} of {x.valid_settings:,})" for x in stages]
    _draw_effects(above, labels, [x.effect for x in stages], ablation)
    above.set_title("Stages: a dot for each setting, and their mean with its 95% interval")

    for row, knob in enumerate(knobs):
        ratios = [step.ratio for step in knob.steps]
        below.scatter(ratios, [row] * len(ratios), s=16, color=MAIN, alpha=0.7, linewidths=0)
    _draw_effects(below, [f"{x.name} = {x.baseline}" for x in knobs], [x.effect for x in knobs], ablation)
    below.set_title("Knobs: a dot for each other value, and their mean with its 95% interval")
    what = "Latency" if ablation.source == "measured" else "Estimated latency"
    band = " (grey: twice the baseline's noise)" if ablation.baseline.noise else ""
    below.set_xlabel(f"{what}, as a multiple of the baseline's{band}")
    return figure


def _draw_effects(axes: Any, labels: list[str], effects: Sequence[Effect | None], ablation: Ablation) -> None:
    noise = 2 * ablation.baseline.noise
    axes.axvspan(np.exp(-noise), np.exp(noise), color="0.8")
    axes.axvline(1, color=INK, linewidth=0.8)
    for row, x in enumerate(effects):
        if x:
            reach = [[x.ratio - x.low], [x.high - x.ratio]]
            axes.errorbar(x.ratio, row, xerr=reach, fmt="D", color=ACCENT, markersize=5, capsize=3)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    plain_log_axis(axes.xaxis, "\N{MULTIPLICATION SIGN}")
