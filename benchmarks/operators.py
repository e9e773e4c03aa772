"""Tune a config from an empty log and an empty build cache, then race each winner against its peers."""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import heron_tune
from heron_tune.config import load_workload
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data
from heron_tune.support.files import replace_files
from heron_tune.trial import Candidate

from .cache import empty_cache


def race_all(config: str, results: list[heron_tune.Result]) -> Iterator[dict[str, Any]]:
    from .race import race  # PyTorch is loaded only once the tuning is over

    problems, hardware = {x.name: x.problem for x in load_workload(config, {}).cases}, find_gpu(0).hardware
    for result in results:
        task = Task(problems[result.name], hardware)
        kernel = build_kernel(Candidate(task, result.family, result.knobs))
        times = race(task, kernel, make_test_data(task), cold=False, with_triton=False)
        best_peer = min(x["us"] for name, x in times.items() if name != "heron_tune")
        fields = ("name", "op", "args", "count", "trials", "failed", "family", "knobs")
        yield {key: getattr(result, key) for key in fields} | {
            "launches": len(kernel.launches),
            "times": times,
            "ours_us": times["heron_tune"]["us"],
            "peer_us": best_peer,
        }


def table(rows: list[dict[str, Any]]) -> str:
    """Returns Markdown, with times in microseconds."""
    lines = [
        "| Operator | Arguments | Family | Launches | heron-tune | Fastest peer | Ratio |",
        "|---|---|---|" + "---:|" * 4,
    ]
    ratios = defaultdict(list)
    for x in rows:
        ratios[x["op"]].append(ratio := x["peer_us"] / x["ours_us"])
        name = x["op"] + (f" × {x['count']}" if x["count"] else "")  # noqa: RUF001
        cells = [name, ", ".join(map(str, x["args"])), x["family"], x["launches"]]
        lines.append(
            f"| {' | '.join(map(str, cells))} | {x['ours_us']:.2f} | {x['peer_us']:.2f} | {ratio:.2f} |"
        )
    if any(x["count"] for x in rows):
        ours, peer = (sum(x[key] * (x["count"] or 1) for x in rows) for key in ("ours_us", "peer_us"))
        return "\n".join([*lines, f"| Weighted total | | | | {ours:.0f} | {peer:.0f} | {peer / ours:.2f} |"])
    means = {op: statistics.geometric_mean(each) for op, each in ratios.items()}
    summary = ", ".join(f"{op} {mean:.2f}" for op, mean in means.items())
    overall = statistics.geometric_mean(means.values())
    return "\n".join([*lines, "", f"Geometric means: {summary}. Over the operators: {overall:.2f}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="operators.json")
    parser.add_argument("--time-budget", type=float, help="seconds for all cases, in place of the config's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--warm-start", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out/against-pytorch"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    with empty_cache():
        start, logs = time.monotonic(), tempfile.mkdtemp(prefix="logs-", dir=arguments.out)
        settings = {"runner": "gpu", "seed": arguments.seed, "time_budget": arguments.time_budget}
        settings["vendor"] = False  # every peer is raced afterwards
        results = heron_tune.tune(arguments.config, out=logs, warm_start=arguments.warm_start, **settings)
        report: dict[str, Any] = {"format": 1, "device": results[0].device, "rows": []}
        report["warm_start"] = arguments.warm_start
        report["tuning_seconds"] = round(time.monotonic() - start, 1)
        for row in race_all(arguments.config, results):
            report["rows"].append(row)
            path = arguments.out / f"{Path(arguments.config).stem}.json"
            replace_files({path: json.dumps(report, indent=1) + "\n"}, signature=b'"tuning_seconds"')
    tuning = f"{report['tuning_seconds']} s of tuning, warm start {'on' if arguments.warm_start else 'off'}"
    print(f"{report['device']}, after {tuning}\n\n{table(report['rows'])}")


if __name__ == "__main__":
    main()
