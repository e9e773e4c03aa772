"""Count the cores that this process may use, and speed up the command and its workers."""

import contextlib
import ctypes
import functools
import gc
import importlib
import math
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

CGROUPS = Path("/sys/fs/cgroup")
KEPT_BYTES = 32 * 2**20  # the most that glibc allows as its threshold for mmap
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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


class _FinderWithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def keep_torch_out() -> None:
    """TVM imports PyTorch wherever it is installed, which costs seconds and 500 MB.

    So make it look uninstalled. A None in sys.modules would crash SciPy.
    """
    sys.meta_path[:] = [_FinderWithoutTorch if finder is PathFinder else finder for finder in sys.meta_path]


@contextlib.contextmanager
def torch_allowed() -> Iterator[None]:
    """A user's own code may need PyTorch, even where it is kept from TVM."""
    sys.meta_path.append(finder := PathFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def import_without_gc(name: str) -> ModuleType:
    """Imported objects live until exit, and collecting garbage among them takes a sixth of the time."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def keep_freed_memory() -> None:
    """glibc returns freed memory to the system, so every build and search would fault it in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * KEPT_BYTES)
