"""Every problem that a benchmark or a study times. Nothing is trained or fitted on one, or on its twin.

A twin is a problem of any operator, layout or type with as many outputs, each a sum of as many terms.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ablation.ladder_study import DEFAULT_CONFIG as LADDER
from ablation.measured_spaces import EXHAUSTIVE, SAMPLED
from ablation.search_study import LIVE_SHAPES
from heron_tune.config import load_workload
from heron_tune.schedules.ops import operator_of
from heron_tune.schedules.ops.problem import Problem

from . import attention, language_kernels, network, row_reductions, run_time_rows, suites, warm_start

CONFIGS = Path(__file__).parents[1] / "configs"
DECODING_CONTEXT = 256


def twin_of(problem: Problem) -> Problem | None:
    """The benchmark's problem that rules this one out, if there is one."""
    return next(filter(None, map(_by_work().get, _work(problem))), None)


def reserved_problems() -> list[Problem]:
    jobs = [*attention.JOBS.values(), *language_kernels.JOBS.values()]
    studied = [*(x.shape for x in (EXHAUSTIVE | SAMPLED).values()), *LIVE_SHAPES]
    files = [x for x in sorted(CONFIGS.iterdir()) if x.is_file() and not x.name.startswith("dlboost")]
    configs: list[Any] = [*files, LADDER, {"cases": network.FUSED}]
    return [
        *(x for suite in suites.SUITES.values() for x in suite.problems),
        *(x for job in jobs for x in job),
        *row_reductions.SHAPES.values(),
        run_time_rows.RANGE,
        *warm_start.held_out(),
        *(Problem("gemm", shape) for shape in studied),
        *(case.problem for config in configs for case in load_workload(config, {}).cases),
        *_whole_models(),
    ]


@functools.cache
def _by_work() -> dict[tuple[int, int], Problem]:
    return {work: problem for problem in reversed(reserved_problems()) for work in _work(problem)}


def _work(problem: Problem) -> Iterator[tuple[int, int]]:
    """The outputs and the terms of each, for every M that it takes."""
    operator, most = operator_of(problem), problem.most[0] or 1
    outputs, terms = math.prod(operator.shapes(problem)[-1]), operator.terms(problem)
    return ((outputs // most * rows, terms) for rows in problem.rows or [1])


def _whole_models() -> Iterator[Problem]:
    """What the backend finds in the models of models.py and decoding.py, which would need PyTorch to load."""
    llama: dict[str, Any] = {"hidden": 2048, "heads": (32, 8), "inner": 8192, "vocabulary": 128256}
    small: dict[str, Any] = {"hidden": 768, "heads": (12, 12), "inner": 3072}
    yield from _transformer(8, 128, 128, **small, vocabulary=768)
    yield Problem("gemm", (8, 768, 768))  # BERT's pooler
    yield from _transformer(1, 256, 256, **small, vocabulary=50257)
    for lengths in (16, 1, 1), (1, 1024, 1024), (1, 1, DECODING_CONTEXT), (16, 1, DECODING_CONTEXT):
        yield from _transformer(*lengths, **llama)
    # torchvision's ResNet-50 differs from resnet50.json's in that a stage's 3 x 3 convolution has the stride.
    for side, width in (56, 128), (28, 256), (14, 512):
        yield Problem("c2d_ohwi", (16, side, side, 2 * width, width, 1, 1, 1, 0, 1))
        yield Problem("c2d_ohwi", (16, side, side, width, width, 3, 3, 2, 1, 1))


def _transformer(
    batch: int, queries: int, keys: int, hidden: int, heads: tuple[int, int], inner: int, vocabulary: int
) -> Iterator[Problem]:
    """Q, K and V may be one product or three, and a gate and its partner one or two."""
    tokens, head = batch * queries, hidden // heads[0]
    shared = heads[1] * head
    for width in hidden, shared, hidden + 2 * shared, inner, 2 * inner, vocabulary:
        yield Problem("gemm", (tokens, hidden, width))
    yield Problem("gemm", (tokens, inner, hidden))
    yield Problem("attention", (batch, *heads, queries, keys, head))
    yield Problem("rms_norm", (tokens, hidden))
