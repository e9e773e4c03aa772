"""The host's time for one eager call: of a loaded kernel, of our `linear`, and of PyTorch's own."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import heron_tune
from heron_tune.export.writer import built, write_export
from heron_tune.store.library import Library
from heron_tune.torch import linear

from .cache import empty_cache

M, K, N = 32, 2048, 1000
CALLS, ROUNDS = 200, 15  # few enough calls that the launch queue never fills


def host_us(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / CALLS


def main() -> None:
    with empty_cache(), tempfile.TemporaryDirectory() as folder:
        heron_tune.tune({"cases": {"product": ["gemm", [M, K, N]]}}, max_trials=16, out=folder, runner="gpu")
        write_export(Path(folder, "export"), "product", built(Library().records()[0].candidate), {})
        kernel = heron_tune.load(Path(folder, "export"))
        a, b, other = (torch.randn(rows, K, dtype=torch.float16, device="cuda") for rows in (M, N, M + 1))
        ways = {
            "a loaded kernel": lambda: kernel(a, b),
            "heron_tune.torch.linear, with a kernel": lambda: linear(a, b),
            "heron_tune.torch.linear, with none": lambda: linear(other, b),
            "torch.nn.functional.linear": lambda: torch.nn.functional.linear(a, b),
        }
        laps = [[host_us(way) for way in ways.values()] for _ in range(ROUNDS)]
    for name, times in zip(ways, zip(*laps, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.1f} us")


if __name__ == "__main__":
    main()
