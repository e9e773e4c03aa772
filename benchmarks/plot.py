"""Draw the README's plot from the stored figures of the whole models and the drawn GEMMs."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from heron_tune.analysis.charts import ACCENT, INK, MAIN, new_figure, plain_log_axis, png_of
from heron_tune.support.files import replace_files

from .peer_tables import speedup

MODEL_NAMES = {
    "bert": "BERT-base",
    "gpt2": "GPT-2",
    "llama-decode": "Llama, 16 × 1",  # noqa: RUF001
    "llama-prefill": "Llama, 1 × 1,024",  # noqa: RUF001
    "resnet50": "ResNet-50",
}


def draw_models(axes: Axes, report: dict[str, Any]) -> None:
    models = report["models"]
    bars = axes.barh([MODEL_NAMES[x] for x in models], [x["ratio"] for x in models.values()], 0.6, color=MAIN)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.margins(x=0.12)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.invert_yaxis()
    axes.grid(False)
    axes.set(title=f"Whole models, on an {report['device']}", xlabel="speedup over torch.compile")


def draw_gemms(axes: Axes, report: dict[str, Any]) -> None:
    for suite, colour in (("aligned", MAIN), ("ragged", ACCENT)):
        times = [x["times"] for x in report["rows"] if x["suite"] == suite]
        ours = [x["heron_tune"]["us"] for x in times]
        axes.scatter(ours, [*map(speedup, times)], 18, colour, label=f"{len(times)} {suite}", zorder=3)
    axes.axhline(1, color=INK, linewidth=0.8)
    axes.set(xlabel="heron-tune's time, µs", ylabel="speedup over cuBLAS's best")
    plain_log_axis(axes.xaxis)
    plain_log_axis(axes.yaxis)
    axes.set_title(f"GEMMs drawn at random, on an {report['device']}")
    axes.legend(loc="upper left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("docs/data"))
    parser.add_argument("--out", type=Path, default=Path("docs/images/speed.png"))
    arguments = parser.parse_args()
    figure = new_figure(10, 3.4)
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    draw_models(left, json.loads((arguments.data / "whole-models.json").read_bytes()))
    draw_gemms(right, json.loads((arguments.data / "peers.json").read_bytes()))
    replace_files({arguments.out: png_of(figure)})


if __name__ == "__main__":
    main()
