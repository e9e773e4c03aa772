"""Training problems, drawn by seed in about the mix that users run. None is a benchmark's, or its twin."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32, TFLOAT32
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.gemm import LAYOUTS
from heron_tune.schedules.ops.problem import ROW_OPERATORS, Problem
from heron_tune.schedules.task import Task, check_problem
from heron_tune.schedules.testdata import one_period

from ..reserved import twin_of

# Larger problems would keep the GPU, or NumPy's reference, busy for longer than a build takes.
MOST_FLOPS, MOST_BYTES = 5e11, 5e8
MOST_REFERENCE_FLOPS, MOST_REFERENCE_BYTES = 2e10, 3e7
# A tiny problem's time is that of a launch, whatever its kernel, so few of those are kept.
TINY_SECONDS, TINY_KEPT = 0.8e-6, 0.2
WIDTHS = (384, 512, 640, 768, 896, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
LINEAR_EPILOGUES = (
    *((), (), (), ("bias",), ("bias",), ("residual",), ("gate",), ("silu",)),
    *(("bias", "residual"), ("bias", "gelu"), ("bias", "gelu_tanh")),
)
CONVOLUTION_EPILOGUES = (), ("bias",), ("bias", "relu"), ("bias", "relu"), ("bias", "residual", "relu")


class Dice(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, least: int, most: int, multiple: int = 1) -> int:
        """Even in its logarithm."""
        return max(round(least * (most / least) ** self.random() / multiple), 1) * multiple

    def count(self, least: int, most: int) -> int:
        """As batches and lengths are: mostly a power of two, or else three times one, or anything."""
        size, kind = self.size(least, most), self.random()
        if kind > 0.85:
            return size
        factor = 3 if kind > 0.6 and size > 2 else 1
        return min(factor << max(round(math.log2(size / factor)), 0), most)

    def types(self) -> dict[str, Any]:
        return dict.fromkeys(("in_dtype", "out_dtype"), self.choice((FLOAT16, BFLOAT16)))

    def weights(self) -> tuple[int, int]:
        """K and N of one of a transformer's layers."""
        width = self.choice(WIDTHS)
        inner = round(width * self.choice((2.7, 3.5, 4)) / 256) * 256
        layers = [(width, x) for x in (width, width * 3 // 2, width * 3, inner, inner)] + [(inner, width)] * 2
        return (width, self.size(30_000, 160_000, 64)) if self.chance(0.07) else self.choice(layers)

    def launch(self, problem: Problem, probability: float = 0.4) -> Problem:
        """Often as the PyTorch backend asks for it."""
        return replace(problem, dependent_launch=self.chance(probability), freeze=self.chance(probability))

    def ranged(self, problem: Problem, probability: float) -> Problem:
        """Sometimes a piece of a range of M."""
        most = problem.args[problem.rows_place]
        return problem.with_rows(most // 2 + 1, most) if most > 1 and self.chance(probability) else problem


def linear(dice: Dice, rows: tuple[int, int] = (128, 16384)) -> Problem:
    args, epilogue = (dice.count(*rows), *dice.weights()), dice.choice(LINEAR_EPILOGUES)
    layout = "NN" if dice.chance(0.2) else "NT"
    return dice.ranged(
        dice.launch(Problem("gemm", args, **dice.types(), layout=layout, epilogue=epilogue)), 0.1
    )


def skinny(dice: Dice) -> Problem:
    return linear(dice, (1, 96))


def any_gemm(dice: Dice) -> Problem:
    multiples = [dice.choice((1, 1, 2, 8)) for _ in range(3)] if dice.chance(0.3) else None
    args = tuple(dice.size(64, 16384, x) for x in multiples or [dice.choice((8, 64, 64, 128))] * 3)
    return Problem("gemm", args, **dice.types(), layout=dice.choice(LAYOUTS))


def deep_gemm(dice: Dice) -> Problem:
    """As a weight's gradient is."""
    args = dice.size(64, 1280, 64), dice.size(8192, 131072, 512), dice.size(64, 1280, 64)
    return Problem("gemm", args, **dice.types(), layout=dice.choice(("TN", "TN", *LAYOUTS)))


def other_types(dice: Dice) -> Problem:
    types = dice.choice(((FLOAT8, BFLOAT16), (FLOAT8, BFLOAT16), (INT8, INT32), (TFLOAT32, FLOAT32)))
    scales = "row" if types[0] == FLOAT8 and dice.chance(0.5) else "tensor"
    return Problem("gemm", (dice.count(8, 16384), *dice.weights()), *types, scales=scales)


def batched(dice: Dice) -> Problem:
    length, head = dice.count(128, 1024), dice.choice((64, 80, 128, 512))
    args = dice.choice(((length, head, length), (length, length, head)))
    return Problem("bmm", (dice.count(4, 192), *args), **dice.types(), layout=dice.choice(("NT", "NN")))


def _layer(dice: Dice) -> tuple[int, ...]:
    """The arguments of one of a convolutional network's layers, whose channels grow as its image shrinks."""
    batch, side = dice.count(2, 64), dice.choice((7, 8, 10, 14, 16, 19, 28, 32, 38, 56, 64, 80))
    if dice.chance(0.08):
        taps, side = dice.choice((3, 7)), dice.choice((160, 192, 256))
        return batch, side, side, 3, dice.choice((32, 64, 96)), taps, taps, 2, taps // 2, 1
    width, taps = dice.size(2400 // side, 6000 // side, dice.choice((32, 64, 64))), dice.choice((1, 1, 3, 3))
    inputs, outputs = dice.choice(((1, 4), (4, 1), (2, 4)) if taps == 1 else ((1, 1), (1, 1), (1, 2)))
    stride = 2 if dice.chance(0.2) else 1
    return batch, side, side, inputs * width, outputs * width, taps, taps, stride, taps // 2, 1


def channels_last(dice: Dice) -> Problem:
    op, epilogue = dice.choice(("c2d_ohwi", "c2d_ohwi", "c2d_nhwc")), dice.choice(CONVOLUTION_EPILOGUES)
    return dice.launch(Problem(op, _layer(dice), epilogue=epilogue), 0.5)


def channels_first(dice: Dice) -> Problem:
    return dice.launch(Problem("c2d", _layer(dice), epilogue=dice.choice(((), *CONVOLUTION_EPILOGUES))), 0.25)


def other_convolution(dice: Dice) -> Problem:
    batch, side, _, inputs, outputs, taps, _, stride, padding, _ = _layer(dice)
    channels, walk = (inputs, outputs), (stride, padding)
    return dice.choice(
        (
            Problem("c1d", (batch, side * side, *channels, taps, *walk, 1)),
            Problem("c3d", (-(-batch // 4), 4, side, side, *channels, taps, taps, taps, *walk, 1)),
            Problem("t2d", (batch, side, side, *channels, taps, taps, *walk, 1, 0)),
            Problem("dil", (batch, side, side, *channels, taps, taps, *walk, 2)),
            Problem("scan", (dice.count(256, 4096), *[dice.count(128, 2048)] * 2)),
        )
    )


def _tokens(dice: Dice, decoding: float) -> int:
    return dice.count(1, 48) if dice.chance(decoding) else dice.count(48, 4096)


def _quantized(dice: Dice, problem: Problem) -> Problem:
    weight_dtype = dice.choice(("int4", "int4", "int4", "int4", "int8", "fp8"))
    groups = (128, 128, 128, 64, 32) if weight_dtype == "int4" else (0, 128)
    zero_points = weight_dtype == "int4" and dice.chance(0.25)
    return replace(
        problem, weight_dtype=weight_dtype, group_size=dice.choice(groups), zero_points=zero_points
    )


def _language(dice: Dice, op: str, decoding: float, **options: Any) -> Problem:
    problem = Problem(op, (_tokens(dice, decoding), *dice.weights()), **(dice.types() | options))
    return dice.ranged(replace(problem, dependent_launch=dice.chance(0.5)), 0.2)


def quantized(dice: Dice) -> Problem:
    return _quantized(dice, _language(dice, "gemm", 0.7, epilogue=dice.choice(((), (), ("residual",)))))


def block_scaled(dice: Dice) -> Problem:
    return _language(dice, "gemm", 0.4, in_dtype=FLOAT8, out_dtype=BFLOAT16, scales="block")


def dual(dice: Dice) -> Problem:
    problem = _language(dice, "dual_gemm", 0.6)
    return _quantized(dice, problem) if dice.chance(0.35) else problem


def folded_norm(dice: Dice) -> Problem:
    problem = _language(dice, dice.choice(("gemm", "gemm", "dual_gemm")), 0.8, norm="rms")
    return _quantized(dice, problem) if dice.chance(0.2) else problem


def grouped(dice: Dice) -> Problem:
    experts = dice.choice((8, 16, 32, 64, 128))
    args = experts, experts * dice.count(2, 512), dice.size(512, 4096, 256), dice.size(512, 8192, 256)
    return Problem("grouped_gemm", args, **dice.types())


def attention(dice: Dice) -> Problem:
    heads, length = dice.choice((8, 12, 16, 24, 32)), dice.count(192, 6144)
    causal, layout = dice.chance(0.45), dice.choice(("BHSD", "BSHD"))
    kv_heads = heads // dice.choice((1, 4)) if causal else heads
    keys = dice.size(32, 256) if not causal and dice.chance(0.2) else length
    head = dice.choice((64, 128, 128) if causal else (32, 48, 64, 64, 64, 80, 128))
    args = dice.count(1, max(8192 // length, 2)), heads, kv_heads, length, keys, head
    return Problem("attention", args, **dice.types(), layout=layout, causal=causal)


def decoding_attention(dice: Dice) -> Problem:
    kv_heads, keys = dice.choice((4, 8, 8, 16)), dice.count(128, 8192)
    args = dice.count(1, 32), kv_heads * dice.choice((1, 4, 4, 8)), kv_heads, 1, keys, dice.choice((64, 128))
    problem = Problem("attention", args, **dice.types(), dependent_launch=dice.chance(0.5))
    if dice.chance(0.5):
        return replace(problem, mask="additive", mask_shape=("batch", "1", "1", "keys"))
    return problem.with_keys(1, keys) if dice.chance(0.3) else problem


def rows(dice: Dice) -> Problem:
    op = dice.choice(ROW_OPERATORS)
    if op == "softmax":
        columns = (
            dice.size(20_000, 200_000, dice.choice((1, 64))) if dice.chance(0.4) else dice.count(64, 4096)
        )
    else:
        columns = dice.choice((64, 128, 192, 256, *WIDTHS))
    count = dice.count(1, 64) if columns > 500 and dice.chance(0.3) else dice.count(64, 2**26 // columns)
    types = {"in_dtype": FLOAT32, "out_dtype": FLOAT32} if dice.chance(0.12) else dice.types()
    residual, dependent = op != "softmax" and dice.chance(0.35), dice.chance(0.4)
    return Problem(op, (count, columns), **types, residual=residual, dependent_launch=dependent)


def streaming(dice: Dice) -> Problem:
    """What has too little reuse for tensor cores."""
    batch, side, _, channels, _, _, _, stride, _, _ = _layer(dice)
    op, taps = dice.choice(("gemv", "gemv", "mean", "var", "dep", "dep", "dep_nhwc")), dice.choice((3, 3, 5))
    if op == "gemv":
        return Problem(op, dice.weights())
    if op in ("mean", "var"):
        return Problem(op, (batch, channels, side, side))
    return Problem(op, (batch, side, side, channels, channels, taps, taps, stride, taps // 2, 1))


@dataclass(frozen=True)
class Kind:
    draw: Callable[[Dice], Problem]
    share: int  # in a hundred
    cold: float  # how often its search is steered by the times with a cold cache
    family: str = ""  # that gets most of its trials, if that is not to be the fastest


KINDS = (
    Kind(linear, 11, 0.5),
    Kind(skinny, 8, 0.7),
    Kind(any_gemm, 13, 0.2),
    Kind(deep_gemm, 4, 0.2),
    Kind(other_types, 3, 0.3),
    Kind(batched, 2, 0.2),
    Kind(channels_last, 8, 0.2),
    Kind(channels_first, 5, 0.1),
    Kind(other_convolution, 3, 0),
    Kind(quantized, 8, 1),
    Kind(block_scaled, 3, 1),
    Kind(dual, 3, 1),
    Kind(folded_norm, 3, 1),
    Kind(grouped, 3, 1),
    Kind(attention, 5, 0.2),
    Kind(decoding_attention, 3, 0.6),
    Kind(rows, 6, 0.3),
    Kind(streaming, 4, 0.2, "simt"),
    # These two families are all that older GPUs have, and their constants are fitted here.
    Kind(linear, 4, 0.2, "mma"),
    Kind(linear, 1, 0.2, "wmma"),
)


@dataclass(frozen=True)
class Job:
    task: Task
    cache: str  # whose times steer the search
    family: str
    seed: int


def drawn_jobs(seed: int, hardware: Hardware) -> Iterator[Job]:
    """Without end. The kinds take turns, so the mix is the same wherever the caller stops."""
    dice, seen, counts = Dice(seed), set(), dict.fromkeys(KINDS, 0)
    while True:
        kind = min(KINDS, key=lambda x: (counts[x] + 0.5) / x.share)
        task = Task(kind.draw(dice), hardware)
        if task.problem not in seen and _is_suitable(task, keeps_tiny=dice.chance(TINY_KEPT)):
            seen.add(task.problem)
            counts[kind] += 1
            yield Job(task, "cold" if dice.chance(kind.cold) else "warm", kind.family, dice.getrandbits(32))


def _is_suitable(task: Task, keeps_tiny: bool) -> bool:
    try:
        check_problem(task.problem)
    except InputError:
        return False
    if roofline_seconds(task, cold=True) < TINY_SECONDS and not keeps_tiny:
        return False
    if task.flops > MOST_FLOPS or task.bytes > MOST_BYTES or twin_of(task.problem):
        return False
    period = one_period(task)
    return period.flops <= MOST_REFERENCE_FLOPS and period.bytes <= MOST_REFERENCE_BYTES
