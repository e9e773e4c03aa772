"""Tune the products of language models from scratch, and race each against its peers with a cold cache."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8
from heron_tune.schedules.ops.problem import Problem
from heron_tune.support.process import keep_torch_out

from .harness import Row, figure, ratio
from .jobs import budget, parser_for, run_jobs

TOKENS = [2**x for x in range(9)]
DECODING_TOKENS = 1, 8, 16
WEIGHT_SHAPES = (4096, 4096), (4096, 14336), (14336, 4096)
EXPERTS = (
    (8, 32, 4096, 14336),
    (8, 4096, 4096, 14336),
    (128, 512, 2048, 1536),
    (128, 16384, 2048, 1536),
    (128, 16384, 768, 2048),
)


def _bf16(op: str, args: tuple[int, ...], **options: Any) -> Problem:
    return Problem(op, args, BFLOAT16, BFLOAT16, **options)


# A job's problems are tuned together, in one budget.
JOBS = {
    **{
        f"int4-{k}x{n}": [_bf16("gemm", (m, k, n), weight_dtype="int4", group_size=128) for m in TOKENS]
        for k, n in WEIGHT_SHAPES
    },
    **{
        f"{scales}-{m}": [Problem("gemm", (m, 7168, 4096), FLOAT8, BFLOAT16, scales=scales)]
        for scales in ("block", "row")
        for m in (16, 4096)
    },
    **{f"grouped-{'x'.join(map(str, args))}": [_bf16("grouped_gemm", args)] for args in EXPERTS},
    **{f"dual-{m}": [_bf16("dual_gemm", (m, 4096, 14336))] for m in (16, 2048)},
}


def summary(rows: Sequence[Row]) -> list[str]:
    int4, grouped = ([x for x in rows if x["job"].startswith(kind)] for kind in ("int4", "grouped"))
    decoding = [x for x in int4 if x["args"][0] in DECODING_TOKENS]
    figures: list[tuple[str, Sequence[Row], tuple[str, ...]]] = [
        ("int4 at M of 1, 8 and 16, over dense cuBLAS", decoding, ("dense",)),
        ("int4 at every M, over dense cuBLAS", int4, ("dense",)),
        ("int4 at every M, over the better int4 peer", int4, ("torch", "gemlite")),
        ("Grouped GEMM, over _grouped_mm", grouped, ("torch",)),
    ]
    lines = [text for title, chosen, peers in figures if (text := figure(title, chosen, *peers))]
    if alone := [x for x in int4 if not ratio(x, "gemlite")]:
        lines.append(f"GemLite has no time for {len(alone)} of the {len(int4)} int4 shapes.")
    others = (x for x in rows if x not in (*int4, *grouped))
    return lines + [f"{x['job']}, over PyTorch: {gain:.2f}" for x in others if (gain := ratio(x, "torch"))]


def parse_arguments(given: Sequence[str] | None = None) -> argparse.Namespace:
    parser = parser_for(__doc__, JOBS, Path("out/language-kernels"))
    parser.add_argument(
        "--int4-seconds",
        type=functools.partial(budget, shapes=len(TOKENS)),
        default=30,
        help="to tune one weight for all its nine M",
    )
    parser.add_argument("--no-gemlite", dest="gemlite", action="store_false")
    return parser.parse_args(given)


def main(given: Sequence[str] | None = None) -> None:
    print(*summary(run_jobs(JOBS, "cold", parse_arguments(given))), sep="\n")


if __name__ == "__main__":
    keep_torch_out()
    main()
