"""What a family of kernels provides. Nothing outside its folder needs to know more about it."""

from typing import TYPE_CHECKING, Protocol

from ..analytic import AnalyticModel
from ..geometry import Column, Geometry
from ..glossary import Glossary
from ..plan import Plan
from ..task import Task

if TYPE_CHECKING:
    from ..emulator import Helpers


class Family(Protocol):
    """Subclass it to get the defaults."""

    name: str
    glossary: Glossary
    platform: str = "tensorcore"
    sums_in_fp16: bool = False  # whether it can, for `accumulate: fp16`
    takes_extensions: bool = False  # those of `Problem.extensions`, such as a range of M
    unused_factors: tuple[str, ...] = ()  # five-phase factors that say nothing about its kernels

    def is_promising(self, task: Task) -> bool:
        """Whether `--family auto` should try it."""
        return True

    def plan(self, task: Task) -> Plan:
        """Apply its stage rules. Raises InputError, saying why, for a task that it cannot take."""

    def model(self, plan: Plan, geometry: Geometry[Column], cold: bool) -> AnalyticModel:
        """Its analytic model of a batch of points."""

    def emulated_helpers(self) -> "Helpers":
        """NumPy models of the device functions that its kernels call.

        They are imported on demand, as the emulator loads SciPy and a run on a GPU never needs it.
        """
        return {}
