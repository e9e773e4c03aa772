"""Whole models under the heron_tune backend, against plain torch.compile in the same process.

Each model has a process of its own, and starts with an empty library.
"""

import argparse
import copy
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from heron_tune.support.files import replace_files

from .models import MODELS

ROUNDS, CALLS = 40, 5  # of timings in alternation, and in each
FUSED_ATTENTION = re.compile("flash|fmha|sdpa", re.IGNORECASE)


def first_output(outputs: Any) -> Any:
    return outputs if torch.is_tensor(outputs) else outputs[0]


def started(side: str, model: Any, x: Any, arguments: argparse.Namespace) -> tuple[Any, float]:
    """The compiled model, and the seconds that compiling it and the first call took."""
    start = time.monotonic()
    if side == "ours":
        import heron_tune.torch  # noqa: F401 (in a checkout that is not installed, this registers the backend)

        options = {"time_budget": arguments.seconds, "freeze": arguments.freeze}
        compiled = torch.compile(model, backend="heron_tune", options=options)
    else:
        compiled = torch.compile(model)
    with torch._inductor.config.patch(freezing=arguments.freeze and side == "peer"):
        compiled(x)
    torch.cuda.synchronize()
    return compiled, time.monotonic() - start


def compared(model: Any, x: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    import heron_tune.torch

    ours, seconds = started("ours", model, x, arguments)
    ways = {"ours": ours, "peer": started("peer", model, x, arguments)[0], "eager": model}
    graphs, outputs = zip(*(_captured(way, x) for way in ways.values()), strict=True)
    graphed = _alternated([graph.replay for graph in graphs])
    ungraphed = _alternated([functools.partial(way, x) for way in ways.values()])
    exact = first_output(copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x))
    kernels = [kernel_times(graph) for graph in graphs[:2]]
    report = heron_tune.torch.report()
    print(report, flush=True)
    return {
        "ratio": graphed[1] / graphed[0],
        "us": dict(zip(ways, graphed, strict=True)),
        "us_with_no_graph": dict(zip(ways, ungraphed, strict=True)),
        "error": {
            name: float((y - exact).norm() / exact.norm()) for name, y in zip(ways, outputs, strict=True)
        },
        "share_of_flops_seen": sum(x["count"] * (x["flops"] or 0) for x in report) / _product_flops(model, x),
        "fused_attention": [any(map(FUSED_ATTENTION.search, x)) for x in kernels],
        "first_start_seconds": seconds,
        "products": report,
        "kernels": dict(zip(ways, kernels, strict=False)),
    }


def _captured(model: Any, x: Any) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        output = first_output(model(x))
    return graph, output


def _alternated(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Each call's median microseconds. The order turns, so that none always follows the same one."""
    laps: list[list[float]] = [[] for _ in calls]
    for turn in range(ROUNDS):
        for place in [*range(len(calls))][:: 1 if turn % 2 else -1]:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            calls[place]()  # so that the timed ones are queued before the GPU gets to them
            start.record()
            for _ in range(CALLS):
                calls[place]()
            stop.record()
            stop.synchronize()
            laps[place].append(start.elapsed_time(stop) * 1e3 / CALLS)
    return [*map(statistics.median, laps)]


def kernel_times(graph: Any) -> dict[str, tuple[int, float]]:
    """Each kernel's launches in one replay, and the microseconds by which they moved the end forward."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    launches = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    counts: Counter[str] = Counter()
    times: Counter[str] = Counter()
    now = min((x.time_range.start for x in launches), default=0)
    for x in sorted(launches, key=lambda x: x.time_range.end):  # dependent launches overlap
        counts[x.name[:80]] += 1
        times[x.name[:80]] += x.time_range.end - now
        now = x.time_range.end
    return {name: (counts[name], round(us, 1)) for name, us in times.most_common()}


def _product_flops(model: Any, x: Any) -> int:
    """By PyTorch's own count, which for attention is left out."""
    attentions = {op: lambda *_, **__: 0 for op in flop_registry if "attention" in str(op)}
    with FlopCounterMode(display=False, custom_mapping=attentions) as counter:
        model(x)
    return int(counter.get_total_flops())


def in_this_process(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, x = MODELS[arguments.model[0]]()
    with torch.no_grad():
        if arguments.step == "compare":
            found = compared(model.eval(), x, arguments)
        else:
            found = {"seconds": started(arguments.step, model.eval(), x, arguments)[1]}
    replace_files(
        {arguments.out / arguments.model[0] / f"{arguments.step}.json": json.dumps(found, indent=1)}
    )


def in_a_process(name: str, step: str, arguments: argparse.Namespace) -> dict[str, Any]:
    flags = [
        "--model",
        name,
        "--step",
        step,
        "--seconds",
        str(arguments.seconds),
        "--out",
        str(arguments.out),
    ]
    flags.append("--freeze" if arguments.freeze else "--no-freeze")
    environment = os.environ | {"HERON_TUNE_CACHE": str(arguments.out / name / "cache")}
    subprocess.run([sys.executable, "-m", "benchmarks.whole_models", *flags], env=environment, check=True)
    return json.loads((arguments.out / name / f"{step}.json").read_bytes())  # type: ignore[no-any-return]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=60, help="of tuning, for each model")
    parser.add_argument("--freeze", action=argparse.BooleanOptionalAction, default=True, help="on both sides")
    parser.add_argument("--restart", nargs="*", choices=MODELS, default=["bert"], help="time a second start")
    parser.add_argument("--out", type=Path, default=Path("out/whole-models"), help="a new folder")
    parser.add_argument("--step", choices=("compare", "ours", "peer"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        return in_this_process(arguments)

    models: dict[str, Any] = {}
    about = {"format": 1, "device": torch.cuda.get_device_name(), "torch": torch.__version__}
    about |= {"seconds": arguments.seconds, "freeze": arguments.freeze}
    for name in arguments.model:
        found = models[name] = in_a_process(name, "compare", arguments)
        if name in arguments.restart:
            found["second_start_seconds"] = {
                x: in_a_process(name, x, arguments)["seconds"] for x in ("ours", "peer")
            }
        print(
            name,
            json.dumps({key: x for key, x in found.items() if key not in ("products", "kernels")}),
            flush=True,
        )
        replace_files(
            {arguments.out / "whole-models.json": json.dumps(about | {"models": models}, indent=1) + "\n"}
        )
    ratios = [x["ratio"] for x in models.values()]
    print(
        f"Over torch.compile: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
    )
    return None


if __name__ == "__main__":
    main()
