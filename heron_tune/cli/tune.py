"""The `tune` and `replay` commands, and their closing report."""

import argparse
import dataclasses
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from heron_tune.config import load_workload, settings_and_cases
from heron_tune.result import Result, TableRow, Total
from heron_tune.support.text import duration, printable, rate
from heron_tune.trial import PROVENANCE

from .arguments import overrides
from .console import ProgressBar, new_console, new_table

WIDE = 120  # columns; on a narrower terminal, the vendor's times get a table of their own
_VENDOR_HEADINGS = "Vendor", "Ratio"
_STOPS = {
    "max_trials": "reached the trial count",
    "time_budget": "used the time budget",
    "converged": "stopped getting faster",
    "exhausted": "tried every valid point",
    "interrupted": "interrupted; this is the best so far, not timed a second time",
    "replay": "replayed",
}


def run(arguments: argparse.Namespace) -> int:
    bar, complete = ProgressBar(arguments.verbose), False
    try:
        with bar:
            if arguments.tuned is not None:
                _replay(arguments, bar)
            else:
                _tune(arguments, bar)
        complete = True
    finally:  # the cases that did finish are reported even if a later one did not
        if bar.results:
            print_summary(new_console(arguments.json), bar.results, complete, len(bar.network))
            if arguments.json:
                print(json.dumps(_document(bar.results, len(bar.network))))
    return 0


def _tune(arguments: argparse.Namespace, bar: ProgressBar) -> None:
    started = time.monotonic()
    workload = load_workload(arguments.config, overrides(arguments))
    from heron_tune.tuning.workload import run_tuning  # only now, so that a bad config is refused at once

    run_tuning(workload, bar, started)


def _replay(arguments: argparse.Namespace, bar: ProgressBar) -> None:
    settings, cases = settings_and_cases(arguments.config, overrides(arguments))
    from heron_tune.tuning.replay import replay_logs  # which loads TVM

    replay_logs(arguments.tuned, settings, cases, bar)


def _document(results: Sequence[Result], network_cases: int) -> dict[str, Any]:
    document: dict[str, Any] = {"cases": [result.to_json() for result in results]}
    if network_cases:  # a sum that lacked a case would pass for a fast network
        document["total"] = dataclasses.asdict(Total.of(results)) if len(results) == network_cases else None
    return document


def print_summary(
    console: Console, results: Sequence[Result], complete: bool, network_cases: int = 0
) -> None:
    """`network_cases` is how many results there should be, if they are a network's."""
    measured = results[0].source == "measured"
    raced, wide = any(x.vendor for x in results), console.width >= WIDE
    console.print(_table(results, measured, weighted=len(results) == network_cases, vendor=raced and wide))
    if raced and not wide:
        console.print(_vendor_table(results))
    for result in results:
        if result.table:
            console.print(_kernels_table(result, measured))
    for result in results:
        for line in _details(result):
            console.print(printable(line), soft_wrap=True)
    console.print()
    for line in _vendor_lines(results):
        console.print(printable(line), soft_wrap=True)
    if network_cases:
        console.print(_total(results, network_cases), soft_wrap=True)
    if not measured:
        checked = " The kernels were compiled, and checked on the CPU." if complete else ""
        console.print(f"Nothing was measured: all figures are estimates.{checked}", soft_wrap=True)
    elif complete:  # Heron's closing lines, which scripts look for
        console.print("PASS")
        for result in results:
            console.print(f"Case {list(result.args)}, latency {result.latency_ms:.6f} ms.", soft_wrap=True)


def _table(results: Sequence[Result], measured: bool, weighted: bool, vendor: bool) -> Table:
    how, mark = PROVENANCE[results[0].source].capitalize(), "" if measured else "Est. "
    title = printable(f"{how} the {results[0].device}, {results[0].cache} cache")
    speeds = "Latency" if measured else "Est. latency", f"{mark}TFLOP/s", f"{mark}Roofline"
    weights = ("Count", f"{mark}Share") if weighted else ()
    rival = _VENDOR_HEADINGS if vendor else ()
    table = new_table(["Case", "Problem", "Family"], [*weights, *speeds, *rival, "Trials", "Failed"], title)
    total = _seconds(Total.of(results))
    for x in results:
        figures = (
            *((str(x.count), f"{(x.count or 1) * _seconds(x) / total:.0%}") if weighted else ()),
            duration(_seconds(x)),
            rate(x.tflops),
            f"{x.roofline_share:.0%}",
            *(_vendor_cells(x) if vendor else ()),
        )
        failed = "\n".join(printable(f"{count} {cause}") for cause, count in x.failed.items()) or "0"
        table.add_row(printable(x.name), x.problem, x.family, *figures, str(x.trials), failed)
    return table


def _kernels_table(result: Result, measured: bool) -> Table:
    mark = "" if measured else "Est. "
    length, tiling = ("Queries", "Keys a step") if result.op == "attention" else ("M", "Tile")
    title = printable(f"{result.name}: its kernels, each at the top of its range")
    speeds = "Latency" if measured else "Est. latency", f"{mark}TFLOP/s", f"{mark}Roofline"
    table = new_table([length, "Family", tiling], speeds, title)
    for x in result.table:
        tile = " x ".join(
            str(size) for knob, size in x.knobs.items() if knob.endswith((".tile_i", ".tile_j", ".keys"))
        )
        figures = duration(_seconds(x)), rate(x.tflops), f"{x.roofline_share:.0%}"
        table.add_row("{} to {}".format(*x.rows), x.family, tile, *figures)
    return table


def _vendor_table(results: Sequence[Result]) -> Table:
    table = new_table(["Case"], ["Latency", *_VENDOR_HEADINGS])
    for x in results:
        table.add_row(printable(x.name), duration(_seconds(x)), *_vendor_cells(x))
    return table


def _vendor_cells(result: Result) -> tuple[str, str]:
    if not result.vendor_ms:
        return "", ""
    return f"{result.vendor} {duration(result.vendor_ms / 1e3)}", f"{result.vendor_ratio:.2f}x"


def _vendor_lines(results: Sequence[Result]) -> list[str]:
    """What the ratio means, and each reason for a missing one, once."""
    lines, absent = [], defaultdict(list)
    if any(x.vendor for x in results):
        lines.append("Ratio is the vendor's time over ours, in the finalists' race. Above 1, ours is faster.")
    for x in results:
        if x.vendor_note and not x.vendor:
            absent[x.vendor_note].append(x.name)
    for reason, names in absent.items():
        cases = "" if len(names) == len(results) else f" for {', '.join(names)}"
        lines.append(f"No vendor's time{cases}: {reason}")
    return lines


def _seconds(timed: Result | TableRow | Total) -> float:
    return (timed.latency_ms or timed.estimate_ms) / 1e3


def _total(results: Sequence[Result], cases: int) -> str:
    if len(results) < cases:
        return f"No weighted total: there is no result for {cases - len(results)} of the {cases} cases."
    total = Total.of(results)
    label = "Weighted total" if total.source == "measured" else "Estimated weighted total"
    so_far = " so far" if any(x.stopped_by == "interrupted" for x in results) else ""
    line = f"{label}{so_far}: {duration(_seconds(total))}, the sum of count x latency over the table."
    if total.vendor_ms:
        line += f" The vendor's is {duration(total.vendor_ms / 1e3)}, a ratio of {total.vendor_ratio:.2f}x."
    return line


def _details(result: Result) -> list[str]:
    lines = [
        f"{result.name}: {_STOPS[result.stopped_by]}; warm start {result.warm_start}; log in {result.records}"
    ]
    if result.sustained and result.clock_mhz:
        lines.append(f"  timed under sustained load, at {result.clock_mhz:,.0f} MHz")
    if result.vendor:
        lines.append(f"  vendor: {result.vendor_note}")
    if spent := result.seconds:
        trained = f" (on {result.cost_model_device})" if result.cost_model_device else ""
        lines.append(
            f"  {result.new_trials} new trials in {spent['total']:.1f} s: search {spent['search']:.1f}, "
            f"training {spent['train']:.1f}{trained}, waiting for trials {spent['waiting']:.1f}, "
            f"finalists {spent['finals']:.1f}"
        )
        if result.source == "measured":
            lines.append(
                f"  meanwhile: builds {spent['build']:.1f} s over all workers, timing {spent['run']:.1f} s"
            )
    return lines
