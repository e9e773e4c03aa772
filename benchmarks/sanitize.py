"""Launch random points once each, in this process, for compute-sanitizer to watch.

compute-sanitizer --tool memcheck python -m benchmarks.sanitize
"""

import argparse
import contextlib
import dataclasses
import sys

from heron_tune.measure.build.pool import Builders
from heron_tune.measure.gpu.alone import launch_alone
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.testdata import other_lengths

from .validity import GEMMS, LANGUAGE, random_points

# Racecheck takes seconds for each large kernel. TMA needs a K of 272 where elements are single bytes.
SMALL = [dataclasses.replace(x, args=(264, 272 if x.in_dtype.size == 1 else 264, 328)) for x in GEMMS[-6:]]


def small(problem: Problem) -> Problem:
    """One of the problems of language models, with as awkward a shape."""
    if problem.op == "attention":
        batch, heads, kv_heads, queries, keys, head = problem.args
        args: tuple[int, ...] = min(batch, 2), heads, kv_heads, min(queries, 150), min(keys, 200), head
    elif problem in LANGUAGE["rows"]:
        rows, columns = problem.args
        args = min(rows, 21), min(columns, 4096 + columns % 8)
    else:
        *experts, rows, _, _ = problem.args
        args = *experts, min(rows, 140), 768 if problem.group_size else 272, 328
    return dataclasses.replace(problem, args=args)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=["wmma", "mma", "hopper"])
    parser.add_argument("--points", type=int, default=20, help="for each family")
    parser.add_argument("--require", action="append", default=[], help="as for `heron-tune tune`")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="six small problems, for racecheck")
    parser.add_argument(
        "--kind", nargs="+", choices=LANGUAGE, default=[], help="small problems of these kinds"
    )
    arguments = parser.parse_args()

    hardware = find_gpu(0).hardware
    with contextlib.closing(Builders(timeout=120)) as builders:
        problems = [small(x) for kind in arguments.kind for x in LANGUAGE[kind]] or (
            SMALL if arguments.small else GEMMS
        )
        batches = random_points(
            hardware, arguments.family, arguments.points, arguments.seed, problems, arguments.require
        )
        builds = [(x, builders.spawn(builders.build, x)) for batch in batches for x in batch]
        for number, (candidate, build) in enumerate(builds, 1):
            kernel = build.result().result
            assert isinstance(kernel, Kernel), kernel
            for rows, keys in [(0, 0), *other_lengths(candidate.task)]:  # a range at both its ends
                launch_alone(0, candidate.task, kernel, rows=rows, keys=keys)
            print(f"{number}/{len(builds)} {candidate.family} {candidate.task.problem}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
