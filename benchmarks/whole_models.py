"""Whole models under the heron_tune backend, against plain torch.compile in the same process.

Each model has a process of its own, and starts with an empty library. With --side-by-side the processes
compile at the same time, and take turns at the GPU to tune and to measure.
"""

import argparse
import copy
import functools
import itertools
import json
import re
import statistics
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
NO_PRODUCTS = "attention", "softmax", "rms_norm", "layer_norm"


def first_output(outputs: Any) -> Any:
    return outputs if torch.is_tensor(outputs) else outputs[0]


def started(side: str, model: Any, x: Any, arguments: argparse.Namespace) -> tuple[Any, float]:
    """The compiled model, and the seconds that compiling it and the first call took."""
    start = time.monotonic()
    if side == "ours":
        import heron_tune.torch  # noqa: F401 (in a checkout that is not installed, this registers the backend)

        options = {"time_budget": arguments.seconds[0], "freeze": arguments.freeze}
        compiled = torch.compile(model, backend="heron_tune", options=options)
    else:
        compiled = torch.compile(model)
    with torch._inductor.config.patch(freezing=arguments.freeze and side == "peer"):
        compiled(x)
    torch.cuda.synchronize()
    return compiled, time.monotonic() - start


def compared(model: Any, x: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    ours, seconds = started("ours", model, x, arguments)
    return measured(ours, started("peer", model, x, arguments)[0], model, x) | {
        "first_start_seconds": seconds
    }


def compared_in_turns(model: Any, x: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """The peer compiles first, before another model's tuning has the cores."""
    from torch._inductor.compile_fx import compile_fx

    from .turns import TunedInTurn, compiled_but_not_run, turn_to_measure

    with torch._inductor.config.patch(freezing=arguments.freeze):
        peer = compiled_but_not_run(model, compile_fx, x)
    backend = TunedInTurn({"time_budget": arguments.seconds[0], "freeze": arguments.freeze}, arguments.out)
    ours = compiled_but_not_run(model, backend, x)
    with turn_to_measure(arguments.out):
        return measured(ours, peer, model, x) | {"tuning_and_racing_seconds": backend.seconds}


def measured(ours: Any, peer: Any, model: Any, x: Any) -> dict[str, Any]:
    import heron_tune.torch

    ways = {"ours": ours, "peer": peer, "eager": model}
    graphs, outputs = zip(*(_captured(way, x) for way in ways.values()), strict=True)
    graphed = _alternated([graph.replay for graph in graphs])
    ungraphed = _alternated([functools.partial(way, x) for way in ways.values()])
    exact = first_output(copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x))
    kernels = [kernel_times(graph) for graph in graphs[:2]]
    report = heron_tune.torch.report()
    print(report, flush=True)
    products = [x for x in report if not x["problem"].startswith(NO_PRODUCTS)]
    return {
        "ratio": graphed[1] / graphed[0],
        "us": dict(zip(ways, graphed, strict=True)),
        "us_with_no_graph": dict(zip(ways, ungraphed, strict=True)),
        "error": {
            name: float((y - exact).norm() / exact.norm()) for name, y in zip(ways, outputs, strict=True)
        },
        "share_of_flops_seen": sum(x["count"] * (x["flops"] or 0) for x in products)
        / _product_flops(model, x),
        "fused_attention": [any(map(FUSED_ATTENTION.search, x)) for x in kernels],  # of PyTorch's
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
            found = (compared_in_turns if arguments.side_by_side else compared)(model.eval(), x, arguments)
        else:
            found = {"seconds": started(arguments.step, model.eval(), x, arguments)[1]}
    replace_files(
        {arguments.out / arguments.model[0] / f"{arguments.step}.json": json.dumps(found, indent=1)}
    )


class Step:
    """One model's step, in a process that starts at once."""

    def __init__(self, name: str, step: str, arguments: argparse.Namespace) -> None:
        from .turns import launched

        self._path = arguments.out / name / f"{step}.json"
        self._path.unlink(missing_ok=True)
        own = "--model", name, "--step", step, "--seconds", str(_budgets(arguments)[name])
        among = len(arguments.model) if arguments.side_by_side and step == "compare" else 1
        library = arguments.out / name / "cache"
        self._process = launched("benchmarks.whole_models", [*sys.argv[1:], *own], library, among)

    def result(self) -> dict[str, Any]:
        """Empty if the process failed."""
        self._process.wait()
        return json.loads(self._path.read_bytes()) if self._path.exists() else {}


def _budgets(arguments: argparse.Namespace) -> dict[str, float]:
    return dict(zip(arguments.model, itertools.cycle(arguments.seconds), strict=False))


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--seconds",
        type=float,
        nargs="+",
        default=[60],
        help="of tuning: one for every model, or one for each",
    )
    parser.add_argument("--freeze", action=argparse.BooleanOptionalAction, default=True, help="on both sides")
    parser.add_argument("--side-by-side", action="store_true", help="it is quicker, and times no start")
    parser.add_argument("--restart", nargs="*", choices=MODELS, default=["bert"], help="time a second start")
    parser.add_argument("--out", type=Path, default=Path("out/whole-models"), help="a new folder")
    parser.add_argument("--step", choices=("compare", "ours", "peer"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if len(arguments.seconds) not in (1, len(arguments.model)):
        parser.error(f"--seconds takes one number, or one for each of the {len(arguments.model)} models")
    return arguments


def main() -> None:
    if (arguments := parsed()).step:
        return in_this_process(arguments)

    arguments.out.mkdir(parents=True, exist_ok=True)
    running = {x: Step(x, "compare", arguments) for x in arguments.model if arguments.side_by_side}
    models: dict[str, Any] = {}
    about = {"format": 1, "device": torch.cuda.get_device_name(), "torch": torch.__version__}
    about |= {"seconds": max(arguments.seconds), "freeze": arguments.freeze}
    for name, seconds in _budgets(arguments).items():
        if not (found := (running.get(name) or Step(name, "compare", arguments)).result()):
            continue
        models[name] = found = found | {"seconds": seconds}
        if name in arguments.restart and not running:
            starts = {x: Step(name, x, arguments).result().get("seconds") for x in ("ours", "peer")}
            found["second_start_seconds"] = starts
        figures = {key: x for key, x in found.items() if key not in ("products", "kernels")}
        print(name, json.dumps(figures), flush=True)
        replace_files(
            {arguments.out / "whole-models.json": json.dumps(about | {"models": models}, indent=1) + "\n"}
        )
    if ratios := [x["ratio"] for x in models.values()]:
        mean = statistics.geometric_mean(ratios)
        print(
            f"Over torch.compile: geometric mean {mean:.2f}, least {min(ratios):.2f} ({len(ratios)} models)"
        )
    if failed := [x for x in arguments.model if x not in models]:
        sys.exit(f"These failed: {', '.join(failed)}")
    return None


if __name__ == "__main__":
    main()
