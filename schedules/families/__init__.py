"""Kernel families: which rules, around which instruction, and what a task must offer them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..dag import contraction_of
from ..errors import InputError, unknown
from ..instructions import Instruction, Unit, instruction_for
from ..plan import Plan
from ..task import Task
from . import hopper, warp


@dataclass(frozen=True)
class Family:
    unit: Unit
    declare: Callable[[Plan], None]  # raises InputError, saying why, for a task that it cannot take


FAMILIES = {
    "wmma": Family("wmma", functools.partial(warp.declare, split_k=False, rasterize=False)),
    "mma": Family("mma", functools.partial(warp.declare, split_k=True, rasterize=True)),
    "hopper": Family("wgmma", hopper.declare),
}


@functools.lru_cache(maxsize=64)
def plan_for(task: Task, family: str) -> Plan:
    if family not in FAMILIES:
        raise unknown("family", family, FAMILIES)
    plan = Plan(task, family, contraction_of(task.problem), _instruction(task, family))
    if not plan.instruction.transposes and any(x.transposed for x in plan.dag.operands):
        raise InputError(
            f"{task.problem.in_dtype.name} needs layout NT, with k contiguous in both operands: "
            f"tensor cores transpose only 16-bit types, and the layout is {task.problem.layout}"
        )
    FAMILIES[family].declare(plan)
    return plan


def plans_for(task: Task, family: str) -> list[Plan]:
    """The plan of one family, or with "auto" those of all that can take the task."""
    if family != "auto":
        return [plan_for(task, family)]
    plans, refusals = [], {}
    for name in FAMILIES:
        try:
            plans.append(plan_for(task, name))
        except InputError as refusal:
            refusals[name] = refusal
    if not plans:
        raise refusals["mma"]  # it has every type, on the oldest hardware that does
    return plans


def _instruction(task: Task, family: str) -> Instruction:
    operand, hardware = task.problem.in_dtype, task.hardware
    instruction = instruction_for(FAMILIES[family].unit, operand)
    if instruction is None:
        raise InputError(f"the {family} family has no {operand.name} instruction; try --family auto")
    if not instruction.runs_on(hardware):
        later = " or later" * (instruction.highest > instruction.lowest)
        raise InputError(
            f"{operand.name} in the {family} family needs sm_{instruction.lowest}{later}, "
            f"and {hardware.name} is sm_{hardware.capability}"
        )
    return instruction
