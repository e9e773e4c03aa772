"""A Plan: the space that a family's stage rules declare, and the way from a point of it to a program.

A rule works in two phases. Its constructor is given the handle of one stage, and declares that stage's
knobs, equations and buffers. It builds only expression trees. Its other methods run later, for one
point: `at[term]` reads a number and changes nothing, and code is written only by calling an emitter,
which is a method that takes a writer or a schedule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .dag import Contraction, Reduction, reduction_of
from .geometry import Geometry
from .lowering.program import Program
from .shared_memory import Arena, SharedBuffer, SharedMemoryPlanner
from .space import Binding, Config, Constraint, Derived, Expr, Knob, Space, Term
from .task import Task


@dataclass(frozen=True, eq=False)
class Plan:
    task: Task
    family: str
    space: Space
    geometry: Geometry[Term]
    product: Contraction | None  # as the rules laid it out; None if the family needs no matrix product
    accumulator: str  # the name of the stage that does the arithmetic
    emit: Callable[[Binding], Program]

    @property
    def output(self) -> str:
        """The name of the last stage."""
        return self.task.tensors[-1].name

    @property
    def reduction(self) -> Reduction:
        """Raises InputError for a chain of reductions, which is not a single one."""
        return reduction_of(self.task.problem)

    def lower(self, config: Config) -> Program:
        """Raises InputError unless `config` is a valid point, so no other value reaches code."""
        return self.emit(self.space.bind(config))


@dataclass(frozen=True)
class Stage:
    """The handle through which a rule declares what one stage owns."""

    name: str
    task: Task
    _space: Space
    _buffers: list[SharedBuffer]

    def knob(self, label: str, values: Sequence[int], meaning: str) -> Knob:
        self._space.knobs.append(knob := Knob(self.name, label, values, meaning))
        return knob

    def derive(self, label: str, definition: Term) -> Derived:
        self._space.derived.append(derived := Derived(self.name, label, definition))
        return derived

    def require(self, holds: Expr, reason: str) -> None:
        self._space.constraints.append(Constraint(self.name, reason, holds))

    def shared_buffer(
        self, size: Term, alignment: int, arena: Arena = Arena.MAIN, priority: Term = 0
    ) -> SharedBuffer:
        self._buffers.append(buffer := SharedBuffer(self.name, size, alignment, arena, priority))
        return buffer


class PlanBuilder:
    """Hands a family its stages, and collects what their rules declare."""

    def __init__(self, task: Task, family: str, unit: str) -> None:
        """`unit` names what does the arithmetic, as in the stage `dense.wgmma.accumulator`."""
        self.task, self.family = task, family
        self.output = task.tensors[-1].name
        self.accumulator = f"{self.output}.{unit}.accumulator"
        self._space = Space()
        self._buffers: list[SharedBuffer] = []

    @property
    def reduction(self) -> Reduction:
        return reduction_of(self.task.problem)

    def stage(self, name: str) -> Stage:
        """Stages are added from the output back to the inputs, so each new one is listed first."""
        self._space.stages.insert(0, name)
        return Stage(name, self.task, self._space, self._buffers)

    def plan_shared_memory(self, output: Stage) -> tuple[SharedMemoryPlanner, Expr]:
        """Once every buffer has been declared: their planner, and the bytes that a block needs."""
        planner = SharedMemoryPlanner(sorted(self._buffers, key=lambda x: self._space.stages.index(x.stage)))
        total = output.derive("shared_bytes", planner.bytes)
        output.require(total <= self.task.hardware.shared_per_block, "shared memory fits")
        return planner, total

    def finish(
        self, geometry: Geometry[Term], emit: Callable[[Binding], Program], product: Contraction | None = None
    ) -> Plan:
        return Plan(self.task, self.family, self._space, geometry, product, self.accumulator, emit)
