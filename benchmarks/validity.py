"""Random valid points of each family: do they all build, and are they correct on the GPU?"""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from heron_tune import InputError
from heron_tune.config import Settings
from heron_tune.measure.runner import Runner
from heron_tune.records import CaseFolder, Record
from heron_tune.runners import open_runner
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32, TFLOAT32
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.base import Problem
from heron_tune.schedules.space import Sampler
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
    hardware: Hardware, families: list[str], count: int, seed: int, problems: list[Problem] = PROBLEMS
) -> Iterator[list[Candidate]]:
    """A batch for each problem. A family's `count` is spread over the problems that it can take."""
    plans = []
    for problem in problems:
        for family in families:
            with contextlib.suppress(InputError):
                plans.append(plan_for(Task(problem, hardware), family))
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=["wmma", "mma", "hopper"])
    parser.add_argument("--points", type=int, default=500, help="for each family")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/validity"))
    arguments = parser.parse_args()

    tried: Counter[str] = Counter()
    correct: Counter[str] = Counter()
    with contextlib.closing(open_runner(Settings(runner="gpu", runner_timeout=5))) as runner:
        batches = random_points(runner.hardware, arguments.family, arguments.points, arguments.seed)
        for batch in filter(None, batches):
            for record in _measure(runner, batch, arguments.out):
                tried[record.candidate.family] += 1
                correct[record.candidate.family] += not record.failure
                if record.failure:
                    print(record.candidate.task.problem, record.failure, record.candidate.config, flush=True)
    for family, count in tried.items():
        print(f"{family}: {correct[family]} of {count} built and were correct on the {runner.hardware.name}")
    return int(correct != tried)


if __name__ == "__main__":
    sys.exit(main())
