"""How many cores this process may really use."""

import math
import os
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus(cgroups: Path = CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """A container sees all of its host's cores, but may have a quota far below them."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    paths = [line.rpartition(":")[2].strip("/") for line in _words(membership)]
    for folder in {folder for path in ["", *paths] for folder in (Path(path), *Path(path).parents)}:
        old = cgroups / "cpu" / folder
        limit = _words(cgroups / folder / "cpu.max") or _words(old / "cpu.cfs_quota_us") + _words(
            old / "cpu.cfs_period_us"
        )
        if len(limit) == 2 and all(word.isdigit() for word in limit):
            counts.append(math.ceil(int(limit[0]) / int(limit[1])))
    return max(min(counts), 1)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
