"""Random valid points of each family: do they all build, and are they correct on the GPU?"""

import argparse
import contextlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from heron_tune import InputError
from heron_tune.config import Settings
from heron_tune.measure.worker import keep_torch_out
from heron_tune.runners import open_runner
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32, TFLOAT32
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.base import Problem
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate

# Square, skinny, prime and ragged shapes, with every type, layout and epilogue among them.
PROBLEMS = [
    Problem("gemm", (1024, 1024, 1024)),
    Problem("gemm", (32, 2048, 1000)),
    Problem("gemm", (1, 4096, 4099), out_dtype=FLOAT32),
    Problem("gemm", (127, 251, 509)),
    Problem("gemm", (2003, 1000, 3001), epilogue=("bias", "relu")),
    Problem("gemm", (2056, 520, 2696), BFLOAT16, BFLOAT16, "TN", ("bias", "gelu")),
    Problem("gemm", (1003, 776, 4104), FLOAT16, FLOAT16, "NN", ("gelu_tanh", "residual")),
    Problem("gemm", (1608, 1096, 1999), FLOAT16, FLOAT32, "TT", ("silu",)),
    Problem("gemm", (1777, 1040, 2500), INT8, INT32, epilogue=("bias",)),
    Problem("gemm", (1531, 2064, 2520), FLOAT8, BFLOAT16),
    Problem("gemm", (1499, 500, 2300), TFLOAT32, FLOAT32),
]


def random_points(
    hardware: Hardware, families: list[str], count: int, seed: int
) -> Iterator[list[Candidate]]:
    """A batch for each problem. A family's `count` is spread over the problems that it can take."""
    from heron_tune.schedules.families import plan_for
    from heron_tune.schedules.space import Sampler

    plans = []
    for problem in PROBLEMS:
        for family in families:
            with contextlib.suppress(InputError):
                plans.append(plan_for(Task(problem, hardware), family))
    rng, takes = np.random.default_rng(seed), Counter(plan.family for plan in plans)
    for problem in PROBLEMS:
        yield [
            Candidate(plan.task, plan.family, plan.space.config(point))
            for plan in plans
            if plan.task.problem == problem
            for point in Sampler(plan.space).sample(rng, -(-count // takes[plan.family]))
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=["wmma", "mma", "hopper"])
    parser.add_argument("--points", type=int, default=500, help="for each family")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/validity.jsonl"))
    arguments = parser.parse_args()
    keep_torch_out()

    tried: Counter[str] = Counter()
    correct: Counter[str] = Counter()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with (
        contextlib.closing(open_runner(Settings(runner="gpu", runner_timeout=5))) as runner,
        arguments.out.open("w") as out,
    ):
        for batch in filter(
            None, random_points(runner.hardware, arguments.family, arguments.points, arguments.seed)
        ):
            runner.prepare(batch[0].task)
            for candidate, future in zip(batch, runner.submit(batch), strict=True):
                outcome, failure = future.result(), future.result().failure
                tried[candidate.family] += 1
                correct[candidate.family] += not failure
                row = {
                    "problem": str(candidate.task.problem),
                    "family": candidate.family,
                    "knobs": candidate.config,
                }
                row |= {
                    "seconds": outcome.seconds,
                    "build_seconds": outcome.build_seconds,
                    "failure": failure and vars(failure),
                }
                print(json.dumps(row), file=out, flush=True)
                if failure:
                    print(candidate.task.problem, candidate.family, failure, flush=True)
    for family, count in tried.items():
        print(
            f"{family}: {correct[family]} of {count} built and were correct on the {runner.hardware.name}"
        )
    return int(correct != tried)


if __name__ == "__main__":
    sys.exit(main())
