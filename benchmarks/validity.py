"""Random valid points of each family: do they build, and are they correct on the GPU whatever the values?"""

import argparse
import contextlib
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from heron_tune import InputError
from heron_tune.config import Settings
from heron_tune.measure.build.pool import Builders
from heron_tune.measure.gpu.bench import Bench, BenchOptions
from heron_tune.measure.runner import Runner
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32, TFLOAT32
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.pins import pinned_plans
from heron_tune.schedules.space import Sampler
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import TestData, one_period
from heron_tune.store.logs import CaseFolder, Record
from heron_tune.trial import Candidate, Failure
from heron_tune.tuning.target import open_runner

from .unusual_values import kinds_for, unusual_test_data

# Square, skinny, prime and ragged shapes, with every type, layout and epilogue among them.
GEMMS = [
    Problem("gemm", (1024, 1024, 1024)),
    Problem("gemm", (32, 2048, 1000)),
    Problem("gemm", (1, 4096, 4099), out_dtype=FLOAT32),
    Problem("gemm", (127, 251, 509)),
    Problem("gemm", (200, 20000, 136), layout="TN", epilogue=("bias", "residual")),
    Problem("gemm", (2003, 1000, 3001), epilogue=("bias", "relu")),
    Problem("gemm", (2056, 520, 2696), BFLOAT16, BFLOAT16, "TN", ("bias", "gelu")),
    Problem("gemm", (1003, 776, 4104), FLOAT16, FLOAT16, "NN", ("gelu_tanh", "residual")),
    Problem("gemm", (1608, 1096, 1999), FLOAT16, FLOAT32, "TT", ("silu",)),
    Problem("gemm", (1777, 1040, 2500), INT8, INT32, epilogue=("bias",)),
    Problem("gemm", (1531, 2064, 2520), FLOAT8, BFLOAT16),
    Problem("gemm", (1499, 500, 2300), TFLOAT32, FLOAT32),
]
FUSED = ("bias", "relu", "residual")
# For each other operator, a plain case and an awkward one.
OTHERS = [
    Problem("bmm", (12, 512, 64, 512)),
    Problem("bmm", (37, 200, 136, 333), layout="TN", epilogue=FUSED),
    Problem("gemv", (1024, 1024)),
    Problem("gemv", (1003, 777), INT8, INT32, epilogue=FUSED),
    Problem("scan", (256, 1024, 256)),
    Problem("scan", (333, 77, 130), BFLOAT16, FLOAT32),
    Problem("mean", (8, 64, 28, 28)),
    Problem("mean", (5, 3, 37, 41), epilogue=FUSED),
    Problem("var", (8, 64, 28, 28)),
    Problem("var", (5, 3, 37, 41), BFLOAT16, FLOAT32),
    Problem("c1d", (4, 892, 128, 256, 3, 1, 4, 1)),
    Problem("c1d", (3, 264, 72, 100, 1, 1, 0, 1), epilogue=FUSED),
    Problem("c2d", (8, 56, 56, 64, 64, 3, 3, 1, 1, 1)),
    Problem("c2d", (3, 61, 47, 3, 50, 7, 5, 2, 3, 1), epilogue=FUSED),
    Problem("c2d_nhwc", (8, 28, 28, 128, 128, 3, 3, 1, 1, 1)),
    Problem("c2d_nhwc", (1, 35, 33, 48, 70, 1, 7, 1, 2, 1), INT8, INT32, epilogue=FUSED),
    Problem("c2d_ohwi", (8, 14, 14, 256, 256, 3, 3, 1, 1, 1), dependent_launch=True),
    Problem("c2d_ohwi", (2, 23, 19, 24, 50, 3, 2, 2, 1, 1), epilogue=("silu", "gate")),
    Problem("c2d_ohwi", (3, 61, 47, 3, 64, 7, 7, 2, 3, 1), epilogue=FUSED),
    Problem("dil", (8, 28, 28, 128, 256, 1, 1, 2, 0, 2)),
    Problem("dil", (3, 29, 31, 40, 72, 3, 2, 2, 1, 3), TFLOAT32, FLOAT32),
    Problem("c3d", (2, 4, 14, 14, 128, 128, 3, 3, 3, 1, 1, 1)),
    Problem("c3d", (1, 7, 9, 11, 20, 33, 2, 3, 1, 2, 1, 2), FLOAT8, BFLOAT16),
    Problem("t2d", (4, 14, 14, 128, 96, 3, 3, 1, 1, 1, 0)),
    Problem("t2d", (3, 13, 9, 40, 21, 4, 3, 2, 1, 2, 1), epilogue=FUSED),
    Problem("dep", (4, 56, 56, 32, 32, 3, 3, 1, 1, 1)),
    Problem("dep", (3, 19, 23, 10, 30, 5, 3, 2, 2, 1), epilogue=FUSED),
]
GENERAL_CONVOLUTIONS = [
    Problem("c2d", (4, 28, 28, 128, 128, 3, 3, 1, 1, 1), groups=32),
    Problem("c2d_ohwi", (3, 17, 19, 144, 120, 3, 5, (2, 1), (1, 4), (1, 2)), epilogue=FUSED, groups=3),
    Problem("c2d_nhwc", (2, 17, 17, 128, 96, 1, 7, 1, (0, 3), 1)),
    Problem("t1d", (3, 101, 48, 40, 7, 3, 2, 1, 1), epilogue=FUSED, groups=2),
    Problem("t3d", (2, 4, 7, 9, 32, 24, 2, 3, 4, (1, 2, 2), (0, 1, 1), 1, (0, 1, 0))),
    Problem("dep_nhwc", (4, 28, 28, 96, 96, 3, 3, (2, 1), 1, 1), epilogue=FUSED),
]
# Sums that need no promotion, sums that do, and ragged ones. Only wmma and mma take them.
FP16_SUMS = [
    Problem("gemm", (1024, 1024, 1024), accumulate=FLOAT16),
    Problem("gemm", (256, 8192, 192), out_dtype=FLOAT32, accumulate=FLOAT16),
    Problem("gemm", (127, 1251, 509), layout="TN", epilogue=("bias", "gelu"), accumulate=FLOAT16),
    Problem("bmm", (5, 200, 136, 333), layout="NN", epilogue=FUSED, accumulate=FLOAT16),
    Problem("c2d", (2, 14, 15, 136, 72, 3, 3, 1, 1, 1), accumulate=FLOAT16),
    Problem("t2d", (3, 13, 9, 40, 21, 4, 3, 2, 1, 2, 1), epilogue=FUSED, accumulate=FLOAT16),
]
ORDINARY = GEMMS + OTHERS + GENERAL_CONVOLUTIONS + FP16_SUMS
BF16 = BFLOAT16, BFLOAT16
# The products of language models, by kind. Only mma and hopper take them.
LANGUAGE = {
    "ranges": [
        Problem("gemm", (512, 1024, 1024), least_rows=1),
        Problem("gemm", (700, 523, 1001), *BF16, "NN", FUSED, least_rows=130),
        Problem("gemm", (30, 2064, 20000), FLOAT8, BFLOAT16, least_rows=25, dependent_launch=True),
        Problem("gemm", (2100, 272, 2200), INT8, INT32, least_rows=3),
        Problem("gemm", (70, 500, 300), TFLOAT32, FLOAT32, least_rows=1),
    ],
    "quantized": [
        Problem("gemm", (16, 4096, 4096), *BF16, weight_dtype="int4", group_size=128, dependent_launch=True),
        Problem(
            "gemm", (300, 7392, 1001), epilogue=FUSED, weight_dtype="int4", group_size=96, zero_points=True
        ),
        Problem("gemm", (64, 1024, 20000), weight_dtype="int4", group_size=16, least_rows=1),
        Problem("gemm", (5, 1024, 520), *BF16, weight_dtype="int4", group_size=256, zero_points=True),
        Problem("gemm", (33, 1000, 520), out_dtype=FLOAT32, weight_dtype="int8"),
        Problem("gemm", (130, 1088, 520), weight_dtype="int8", group_size=64, zero_points=True),
        Problem("gemm", (9, 1001, 776), *BF16, weight_dtype="int8", least_rows=2),
        Problem("gemm", (70, 1024, 264), *BF16, weight_dtype="int8", group_size=32, zero_points=True),
        Problem("gemm", (24, 1536, 1000), weight_dtype="fp8", group_size=128),
        Problem("gemm", (1, 2048, 1000), *BF16, weight_dtype="fp8"),
    ],
    "scales": [
        Problem("gemm", (16, 7168, 1024), FLOAT8, BFLOAT16, scales="block"),
        Problem("gemm", (2100, 1040, 2200), FLOAT8, FLOAT16, epilogue=FUSED, scales="block"),
        Problem("gemm", (200, 1001, 333), FLOAT8, FLOAT32, scales="block", least_rows=1),
        Problem("gemm", (333, 1024, 1000), FLOAT8, BFLOAT16, epilogue=("bias",), scales="row", least_rows=7),
    ],
    "dual": [
        Problem("dual_gemm", (2100, 520, 2200), *BF16),
        Problem("dual_gemm", (16, 2048, 1000), layout="NN", activation="gelu", dependent_launch=True),
        Problem("dual_gemm", (127, 251, 509), epilogue=FUSED, least_rows=1, freeze=True),
        Problem("dual_gemm", (40, 1024, 1000), *BF16, weight_dtype="int4", group_size=128, least_rows=1),
    ],
    "norm": [
        Problem("gemm", (16, 4096, 4096), *BF16, least_rows=1, dependent_launch=True, norm="rms"),
        Problem("gemm", (1, 1001, 777), out_dtype=FLOAT32, norm="rms", epsilon=1e-6),
        Problem("gemm", (2100, 1040, 2200), layout="NN", epilogue=FUSED, norm="rms"),
        Problem("dual_gemm", (64, 2048, 20000), *BF16, dependent_launch=True, norm="rms"),
        Problem("dual_gemm", (300, 520, 1000), least_rows=1, norm="rms"),
        Problem("gemm", (24, 1024, 520), weight_dtype="int4", group_size=128, norm="rms"),
    ],
    "grouped": [
        Problem("grouped_gemm", (8, 32, 1024, 1000), *BF16, dependent_launch=True),
        Problem("grouped_gemm", (128, 4000, 264, 520), epilogue=("silu",)),
        Problem("grouped_gemm", (5, 3000, 520, 2056), *BF16, "NN", least_rows=1),
        Problem("grouped_gemm", (300, 77, 251, 131), out_dtype=FLOAT32),
        Problem("grouped_gemm", (3, 500, 528, 264), FLOAT8, BFLOAT16),
    ],
}


FP32 = FLOAT32, FLOAT32
# Chains of row reductions, which only simt takes: rows for a few lanes, a block and a cluster, and odd ones
LANGUAGE["rows"] = [
    Problem("softmax", (16, 128256), *BF16, dependent_launch=True),
    Problem("softmax", (70, 50257), least_rows=1),
    Problem("softmax", (5003, 24), *FP32),
    Problem("rms_norm", (300, 4096), *BF16, residual=True, least_rows=1, dependent_launch=True),
    Problem("rms_norm", (1001, 333), out_dtype=FLOAT32, epilogue=("silu", "gate"), epsilon=1e-6),
    Problem("layer_norm", (517, 768), residual=True, dependent_launch=True),
    Problem("layer_norm", (33, 5121), *FP32, least_rows=20),
]
JOINED = 150 * 3 * 4 * 64, 64, 3 * 4 * 64  # the strides of Q, K and V, as slices of one product's output
LANGUAGE["attention"] = [
    Problem("attention", (3, 12, 12, 512, 512, 128), *BF16, causal=True, dependent_launch=True),
    Problem("attention", (9, 14, 2, 197, 333, 40), layout="BSHD"),
    Problem(
        "attention", (2, 32, 8, 1, 1500, 128), *BF16, mask="additive", mask_shape=("batch", "1", "1", "keys")
    ),
    Problem("attention", (2, 4, 4, 150, 150, 64), strides=(JOINED, JOINED, JOINED, (150 * 256, 64, 256))),
    Problem("attention", (1, 3, 1, 130, 77, 256), *BF16, mask="boolean", causal=True),
    Problem("attention", (5, 8, 4, 700, 700, 72), causal=True, least_rows=1, least_keys=1),
    Problem("attention", (2, 2, 2, 65, 1001, 8), *BF16, scale=0.5, least_keys=17),
    Problem("attention", (1, 4, 2, 300, 129, 168), causal=True),
]


def random_points(
    hardware: Hardware,
    families: list[str],
    count: int,
    seed: int,
    problems: list[Problem] = GEMMS,
    required: Sequence[str] = (),
) -> Iterator[list[Candidate]]:
    """A batch for each problem. A family's `count` is spread over the problems that it can take."""
    plans = []
    for problem in problems:
        for family in families:
            with contextlib.suppress(InputError):
                plans += pinned_plans(Task(problem, hardware), family, {}, required)
    rng, takes = np.random.default_rng(seed), Counter(plan.family for plan in plans)
    for problem in problems:
        yield [
            Candidate(plan.task, plan.family, plan.space.config(point))
            for plan in plans
            if plan.task.problem == problem
            for point in Sampler(plan.space).sample(rng, -(-count // takes[plan.family]))
        ]


def _measure(runner: Runner, batch: list[Candidate], out: Path) -> Iterator[Record]:
    task = batch[0].task
    runner.prepare(task)
    with contextlib.closing(CaseFolder(out, str(task.problem))) as folder:
        for candidate, future in zip(batch, runner.submit(batch), strict=True):
            space = plan_for(task, candidate.family).space.fingerprint
            folder.append(record := Record.of(candidate, future.result(), space, "warm", runner.source))
            yield record


def failures_on_gpu(task: Task, kernels: Sequence[Kernel], data: TestData) -> list[Failure | None]:
    """In this process, since a runner's worker makes its own data."""
    bench = Bench(task, BenchOptions(), data)
    return [bench.measure(kernel).failure for kernel in kernels]


def _with_unusual_values(
    builders: Builders, sound: list[Candidate], kinds: Sequence[str]
) -> Iterator[tuple[Candidate, str, Failure | None]]:
    """`sound` were correct on ordinary data, so their builds are cached."""
    builds = [builders.spawn(builders.build, x) for x in sound]
    kernels = [kernel for x in builds if isinstance(kernel := x.result().result, Kernel)]
    for kind in kinds if sound else ():
        task = sound[0].task
        failures = failures_on_gpu(task, kernels, unusual_test_data(one_period(task), kind))
        yield from zip(sound, [kind] * len(sound), failures, strict=True)


def _parse_arguments() -> argparse.Namespace:
    ordinary = list(dict.fromkeys(x.op for x in ORDINARY))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=["wmma", "mma", "hopper", "simt"])
    parser.add_argument("--points", type=int, default=500, help="for each family and operator")
    parser.add_argument("--op", nargs="+", choices=[*ordinary, "others", *LANGUAGE], default=["gemm"])
    parser.add_argument(
        "--quick", action="store_true", help="every problem, with one point a family and one unusual input"
    )
    parser.add_argument("--unusual", type=int, help="how many of a problem's points get unusual values too")
    parser.add_argument("--require", action="append", default=[], help="as for `heron-tune tune`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/validity"))
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.op, arguments.points = [*ordinary, *LANGUAGE], 1
    elif "others" in arguments.op:
        others = [op for op in ordinary if op != "gemm"]
        arguments.op = [op for op in [*ordinary, *LANGUAGE] if op in arguments.op or op in others]
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    draw = random.Random(arguments.seed)
    tried: Counter[str] = Counter()
    correct: Counter[str] = Counter()

    def count(candidate: Candidate, kind: str, failure: Failure | None) -> None:
        problem = candidate.task.problem
        name = f"{op} with fp16 sums" if problem.sums_in_fp16 else op
        tried[key := f"{name}, {candidate.family}, {kind}"] += 1
        correct[key] += not failure
        if failure:
            print(problem, kind, failure, candidate.config, flush=True)

    settings = Settings(runner="gpu", runner_timeout=5)
    with (
        contextlib.closing(open_runner(settings)) as runner,
        contextlib.closing(Builders(settings.build_timeout, most=4)) as builders,
    ):
        for op in arguments.op:
            problems = LANGUAGE.get(op) or [x for x in ORDINARY if x.op == op]
            batches = random_points(
                runner.hardware,
                arguments.family,
                arguments.points,
                arguments.seed,
                problems,
                arguments.require,
            )
            for batch in filter(None, batches):
                records = list(_measure(runner, batch, arguments.out))
                for record in records:
                    count(record.candidate, "ordinary values", record.failure)
                sound = [record.candidate for record in records if not record.failure]
                some = draw.sample(sound, min(arguments.unusual or len(sound), len(sound)))
                kinds = kinds_for(batch[0].task)
                if arguments.quick and kinds:
                    kinds = (draw.choice(kinds),)
                for result in _with_unusual_values(builders, some, kinds):
                    count(*result)
                print(f"{len(sound)} of {len(records)} points: {batch[0].task.problem}", flush=True)
    for key, total in sorted(tried.items()):
        print(f"{key}: {correct[key]} of {total} built and were correct on the {runner.hardware.name}")
    return int(correct != tried)


if __name__ == "__main__":
    sys.exit(main())
