"""Launch the best kernel of each case in a log a few times, in this process, for ncu to watch.

ncu --set full --launch-skip 2 --launch-count 1 python -m benchmarks.profile out/gemm/square
"""

import argparse
from pathlib import Path

from heron_tune.logged import fastest
from heron_tune.measure.build import build_kernel
from heron_tune.measure.gpu.driver import open_device
from heron_tune.records import find_logs, read_log

from .sanitize import launch_alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a log, or a folder of them")
    parser.add_argument("--calls", type=int, default=3)
    arguments = parser.parse_args()
    open_device(0)
    for name, log in find_logs(arguments.log):
        records = [x for x in read_log(log) if x.source == "measured"]
        for best in fastest(records[-1].candidate.task, records, 1):
            print(name, best.family, best.config, flush=True)
            launch_alone(best.task, build_kernel(best), arguments.calls)


if __name__ == "__main__":
    main()
