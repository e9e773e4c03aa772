"""What the models of all GPU kernels share. Times are in SM clocks. XGBoost corrects what they miss."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ..geometry import Column, Geometry
from ..hardware import MAX_REGISTERS, REGISTER_FILE, WARP
from ..plan import Plan
from .phases import five_phases

PER_THREAD, PER_ACCESS = 40, 3  # instructions


@dataclass(frozen=True)
class GpuCosts:
    """What a kind of kernel pays, in clocks unless noted. Each model adds constants of its own.

    The defaults are round figures, from which `python -m benchmarks.calibrate` fits them. It tries many
    values at once, as columns, so a model must not branch on a constant or change an array in place.
    """

    launch: float = 1800
    latency: float = 500  # of a load that hits L2
    miss_latency: float = 500  # added when it goes to device memory
    l2_bytes: float = 24  # that L2 serves in a clock, for each SM
    dram_share: float = 0.85  # of the nominal bandwidth


class GpuModel(ABC):
    costs = GpuCosts()  # as fitted
    starting_costs = GpuCosts()  # which a fit stays near

    def __init__(self, plan: Plan, g: Geometry[Column], cold: bool) -> None:
        self.plan, self.g, self.cold = plan, g, cold
        self.phases = five_phases(plan, g)
        self.misses_l2 = cold or plan.task.bytes > 0.7 * plan.task.hardware.l2_bytes

    @abstractmethod
    def clocks(self) -> Column: ...

    @abstractmethod
    def demand_clocks(self) -> dict[str, Column]: ...

    def seconds(self) -> Column:
        return self.clocks() / self._hertz

    def demands(self) -> dict[str, Column]:
        return {name: clocks / self._hertz for name, clocks in self.demand_clocks().items()}

    def factors(self) -> dict[str, Column]:
        return self.phases.named()

    @property
    def register_pressure(self) -> Column:
        """A thread's registers, over the most that it could have. Near 1, the compiler may spill some."""
        most = np.minimum(REGISTER_FILE / (self.g.math_warps * WARP), MAX_REGISTERS)
        pressure: Column = self.g.registers / most
        return pressure

    @property
    def streaming_latency(self) -> float:
        return self.costs.latency + self.costs.miss_latency * self.misses_l2

    def streaming_clocks(self, size: Column | int, costs: GpuCosts | None = None) -> Column | float:
        """To move `size` bytes with every SM."""
        hardware, c = self.plan.task.hardware, costs or self.costs
        from_memory = hardware.bandwidth_gbs * 1e3 / hardware.clock_mhz * c.dram_share
        return size / (from_memory if self.misses_l2 else c.l2_bytes * hardware.sms)

    @property
    def _hertz(self) -> float:
        return self.plan.task.hardware.clock_mhz * 1e6


def overlapped(*times: Column | float, power: float = 2) -> Column:
    """A little more than the largest: units that are nearly as busy get in each other's way."""
    largest = functools.reduce(np.maximum, times)
    total: Column = largest * sum((time / largest) ** power for time in times) ** (1 / power)
    return total
