"""Kernel families. Each is a folder here whose `FAMILY` follows the protocol in `protocol.py`.

A family is imported when it is first used, so that its name can be checked without loading TVM.
"""

import functools
import importlib
import math
from typing import TYPE_CHECKING

from ..errors import InputError, OldGpuError, TooLargeError, unknown
from ..hardware import Cpu
from ..task import Task

if TYPE_CHECKING:
    from ..plan import Plan
    from .protocol import Family

FAMILIES = ("wmma", "mma", "hopper", "simt", "vnni")


def family_named(name: str) -> "Family":
    if name not in FAMILIES:
        raise unknown("family", name, FAMILIES)
    family: Family = importlib.import_module(f".{name}", __name__).FAMILY
    return family


@functools.lru_cache(maxsize=1024)
def plan_for(task: Task, family: str) -> "Plan":
    platform = task.problem.platform
    if family_named(family).platform != platform:
        raise InputError(f"the {family} family is not for the {platform} platform; try --family auto")
    if isinstance(task.hardware, Cpu) != (platform == "dlboost"):
        raise InputError(f"{task.problem} is for {platform}, and cannot run on the {task.hardware.name}")
    if not _sums_as_asked(family_named(family), task):
        able = " and ".join(x for x in FAMILIES if family_named(x).sums_in_fp16)
        raise InputError(f"the {family} family cannot accumulate in fp16, as {able} can; try --family auto")
    if (extensions := task.problem.extensions) and not family_named(family).takes_extensions:
        able = " and ".join(x for x in FAMILIES if family_named(x).takes_extensions)
        raise InputError(f"the {family} family cannot take {extensions[0]}, as {able} can; try --family auto")
    from ..rules.repair import with_repair  # which loads TVM

    return with_repair(family_named(family).plan(task))


def plans_for(task: Task, family: str) -> list["Plan"]:
    """The plan of one family, or with "auto" those of all that can take the task."""
    if family != "auto":
        return [plan_for(task, family)]
    plans: list[Plan] = []
    refusals: list[InputError] = []
    offered = [x for x in map(family_named, FAMILIES) if x.platform == task.problem.platform]
    offered = [
        x for x in offered if _sums_as_asked(x, task) and (x.takes_extensions or not task.problem.extensions)
    ]
    # A family that is not promising is the last resort, for a tensor that is too large for the others.
    for each in sorted(offered, key=lambda x: not x.is_promising(task)):
        if each.is_promising(task) or (not plans and any(isinstance(x, TooLargeError) for x in refusals)):
            try:
                plans.append(plan_for(task, each.name))
            except InputError as refusal:
                refusals.append(refusal)
    if not plans:  # the most useful refusal names the oldest GPU that would do
        raise min(refusals, key=lambda x: x.capability if isinstance(x, OldGpuError) else math.inf)
    return plans


def _sums_as_asked(family: "Family", task: Task) -> bool:
    return not task.problem.sums_in_fp16 or family.sums_in_fp16
