"""Launch random points once each, in this process, for compute-sanitizer to watch.

compute-sanitizer --tool memcheck python -m benchmarks.sanitize
"""

import argparse
import contextlib
import sys

from heron_tune.measure.builders import Builders
from heron_tune.measure.gpu.alone import launch_alone
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.kernel import Kernel

from .validity import random_points


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=["wmma", "mma", "hopper"])
    parser.add_argument("--points", type=int, default=20, help="for each family")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    hardware = find_gpu(0).hardware
    with contextlib.closing(Builders(timeout=120)) as builders:
        batches = random_points(hardware, arguments.family, arguments.points, arguments.seed)
        builds = [(x, builders.spawn(builders.build, x)) for batch in batches for x in batch]
        for number, (candidate, build) in enumerate(builds, 1):
            kernel = build.result().result
            assert isinstance(kernel, Kernel), kernel
            launch_alone(0, candidate.task, kernel)
            print(f"{number}/{len(builds)} {candidate.family} {candidate.task.problem}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
