"""Print the tables of a peers.json: `python -m benchmarks.peer_tables FILE`."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from .suites import SUITES

CONTENDERS = {"heron_tune": "heron-tune", "torch": "PyTorch", "cublaslt": "cuBLASLt", "triton": "Triton"}


def speedup(times: dict[str, dict[str, float]]) -> float:
    """The time of the fastest peer that ran, over heron-tune's."""
    return min(x["us"] for name, x in times.items() if name != "heron_tune") / times["heron_tune"]["us"]


def _label(row: dict[str, Any]) -> str:
    return str(row["problem"]).removeprefix("gemm ").replace(" float16", "").replace("[", "").replace("]", "")


def table(report: dict[str, Any]) -> str:
    """Returns Markdown, with times in microseconds."""
    lines = []
    for name, suite in SUITES.items():
        if not (rows := [row for row in report["rows"] if row["suite"] == name]):
            continue
        peers = [peer for peer in CONTENDERS if any(peer in row["times"] for row in rows)]
        headings = ["M, K, N", "Cache", *(CONTENDERS[peer] for peer in peers), "Ratio"]
        lines += [
            f"### {suite.title}",
            "",
            f"| {' | '.join(headings)} |",
            "|---|---|" + "---:|" * (len(peers) + 1),
        ]
        for cache in ("warm", "cold"):
            group = [row for row in rows if row["cache"] == cache]
            for row in group:
                times = [f"{row['times'][x]['us']:.2f}" if x in row["times"] else "" for x in peers]
                mode = cache if row["tuned_for"] == cache else f"{cache}\\*"
                lines.append(
                    f"| {_label(row)} | {mode} | {' | '.join(times)} | {speedup(row['times']):.2f} |"
                )
            if len(group) > 3:
                mean = statistics.geometric_mean(speedup(row["times"]) for row in group)
                lines.append(f"| **Geometric mean** | {cache} |{' |' * len(peers)} **{mean:.2f}** |")
        lines.append("")
    return "\n".join(lines)


def sustained_table(report: dict[str, Any]) -> str:
    """Of the kernels that were also timed under their own load, each beside its fastest peer."""
    headings = "M, K, N", "Cache", "heron-tune", "Its clock, MHz", "Peer", "Its clock, MHz", "Ratio"
    lines = [f"| {' | '.join(headings)} |", "|---|---|" + "---:|" * 5]
    for row in report["rows"]:
        if pair := [x for x in row["times"].values() if "sustained_us" in x]:
            cells = [f"{x['sustained_us']:.1f} | {x['sustained_clock_mhz']:,.0f}" for x in pair]
            ratio = pair[1]["sustained_us"] / pair[0]["sustained_us"]
            lines.append(f"| {_label(row)} | {row['cache']} | {' | '.join(cells)} | {ratio:.2f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_bytes())
    print(table(results), sustained_table(results), sep="\n")
