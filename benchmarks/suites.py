"""The shapes that peers.py tunes and races."""

import math
import random
from dataclasses import dataclass

from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8, INT8, INT32
from heron_tune.schedules.ops.problem import Problem


@dataclass(frozen=True)
class Suite:
    title: str
    problems: list[Problem]
    tuned: tuple[str, ...] = ("warm",)  # cache modes; another mode reuses the first one's kernel
    family: str = "auto"
    triton: bool = False
    network: bool = False  # whether its shapes share their time, as a network's cases do


def _gemms(*shapes: tuple[int, int, int]) -> list[Problem]:
    return [Problem("gemm", shape) for shape in shapes]


def drawn_gemms() -> list[Problem]:
    """Forty GEMMs that nobody chose, and five with few tiles and a very deep K, as weight gradients have.

    Sides are log-uniform. They are multiples of 64 in a third of the forty, of 8 in a third, and ragged
    in the rest.
    """
    draw = random.Random(0).random  # the one method whose sequence Python promises to keep

    def side(least: int, most: int, multiple: int) -> int:
        return round(least * math.pow(most / least, draw()) / multiple) * multiple

    multiples, layouts = (64, 8, 1), ("NT", "NN", "TN", "TT")
    general = [
        Problem("gemm", tuple(side(64, 16384, multiples[n % 3]) for _ in "MKN"), layout=layouts[n % 4])
        for n in range(40)
    ]
    deep = [(side(64, 768, 64), side(16384, 131072, 64), side(64, 768, 64)) for _ in range(5)]
    return general + [Problem("gemm", shape, layout="TN") for shape in deep]


def _is_aligned(problem: Problem) -> bool:
    """Whether its rows start on 16 bytes in any layout, as cuBLAS's best kernels need."""
    return all(side % 8 == 0 for side in problem.args)


_LARGE = (4096, 4096, 4096)
_BATCHES = [(m, 4096, n) for n in (4096, 14336) for m in (1, 16, 128, 512, 2048)]

SUITES = {
    "aligned": Suite("Drawn shapes, aligned", [x for x in drawn_gemms() if _is_aligned(x)], network=True),
    "ragged": Suite("Drawn shapes, ragged", [x for x in drawn_gemms() if not _is_aligned(x)], network=True),
    "heron": Suite(
        "Heron's five shapes",
        _gemms((1024, 1024, 1024), _LARGE, (32, 2048, 1000), (32, 4096, 4096), (32, 4096, 1000)),
        tuned=("warm", "cold"),
        triton=True,
    ),
    "transformer": Suite("Transformer shapes", _gemms(*_BATCHES, (512, 768, 3072)), ("cold",), triton=True),
    "fused": Suite(
        "GEMM + bias + GELU",  # cuBLASLt fuses only the tanh form
        [Problem("gemm", (2048, 1024, 4096), epilogue=("bias", "gelu_tanh"))],
        triton=True,
    ),
    "types": Suite(
        "Other types",
        [
            Problem("gemm", _LARGE, *types)
            for types in ((BFLOAT16, BFLOAT16), (FLOAT8, BFLOAT16), (INT8, INT32))
        ],
    ),
    "wmma": Suite("The wmma family", _gemms((1024, 1024, 1024)), family="wmma"),
}
