"""Tune attention from scratch, and race each shape against every fused backend of PyTorch's, warm."""

from collections.abc import Sequence
from pathlib import Path

from heron_tune.schedules.dtypes import BFLOAT16
from heron_tune.schedules.ops.problem import Problem
from heron_tune.support.process import keep_torch_out

from .harness import figure
from .jobs import parser_for, run_jobs

SHAPES = {  # batch, heads, kv_heads, queries, keys, head
    "bert-128": (8, 12, 12, 128, 128, 64),
    "bert-512": (8, 12, 12, 512, 512, 64),
    "vit": (8, 12, 12, 197, 197, 64),
    "causal-1024": (1, 32, 8, 1024, 1024, 128),
    "causal-4096": (2, 32, 8, 4096, 4096, 128),
    "diffusion-self": (2, 8, 8, 4096, 4096, 40),
    "diffusion-cross": (2, 8, 8, 4096, 77, 40),
    "decoding-one": (1, 32, 8, 1, 4096, 128),
    "decoding-batch": (16, 32, 8, 1, 2048, 128),
}
JOBS = {
    name: [Problem("attention", args, BFLOAT16, BFLOAT16, causal=name.startswith("causal"))]
    for name, args in SHAPES.items()
}


def main(given: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, JOBS, Path("out/attention"))
    parser.set_defaults(gemlite=False)
    rows = run_jobs(JOBS, "warm", parser.parse_args(given))
    print(figure("Over the fastest backend", rows, "torch") or "No shape was raced.")


if __name__ == "__main__":
    keep_torch_out()
    main()
