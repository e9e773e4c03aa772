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

from .validity import GEMMS, LANGUAGE, random_points

# Racecheck takes seconds for each large kernel. TMA needs a K of 272 where elements are single bytes.
SMALL = [dataclasses.replace(x, args=(264, 272 if x.in_dtype.size == 1 else 264, 328)) for x in GEMMS[5:]]
SMALL_LANGUAGE = [
    dataclasses.replace(x, args=(*x.args[:-3], min(x.args[-3], 140), 768 if x.group_size else 272, 328))
    for problems in LANGUAGE.values()
    for x in problems
    if x not in LANGUAGE["rows"]
]
SMALL_ROWS = [
    dataclasses.replace(x, args=(min(x.args[0], 21), min(x.args[1], 4096 + x.args[1] % 8)))
    for x in LANGUAGE["rows"]
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=["wmma", "mma", "hopper"])
    parser.add_argument("--points", type=int, default=20, help="for each family")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="six small problems, for racecheck")
    parser.add_argument("--language", action="store_true", help="small products of language models")
    parser.add_argument("--rows", action="store_true", help="small softmaxes and norms, in the simt family")
    arguments = parser.parse_args()

    hardware = find_gpu(0).hardware
    with contextlib.closing(Builders(timeout=120)) as builders:
        problems = SMALL_LANGUAGE if arguments.language else SMALL if arguments.small else GEMMS
        families, problems = (["simt"], SMALL_ROWS) if arguments.rows else (arguments.family, problems)
        batches = random_points(hardware, families, arguments.points, arguments.seed, problems)
        builds = [(x, builders.spawn(builders.build, x)) for batch in batches for x in batch]
        for number, (candidate, build) in enumerate(builds, 1):
            kernel = build.result().result
            assert isinstance(kernel, Kernel), kernel
            for rows in [0, *kernel.edges_of(candidate.task.problem.rows)[:1]]:  # a range at both its ends
                launch_alone(0, candidate.task, kernel, rows=rows)
            print(f"{number}/{len(builds)} {candidate.family} {candidate.task.problem}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
