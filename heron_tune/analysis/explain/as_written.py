"""One of Heron's schedules as it was written, and the reasons why our kernel differs from it.

No code is generated for it, so its loops and factors are worked out from its knobs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from heron_tune.config.heron_knobs import WMMA_K
from heron_tune.schedules.analytic.phases import five_phases
from heron_tune.schedules.geometry import Geometry, Load, Store, evaluate
from heron_tune.schedules.hardware import MAX_REGISTERS, WARP
from heron_tune.schedules.space import Derived, Expr, Knob, Point, Space, Term, Variable
from heron_tune.store.from_heron.translation import COPIES, LOADS, Change, Translation

from .loop_nest import Line

ADDRESS_REGISTERS = 24  # as our own rules allow


@dataclass(frozen=True)
class Breach:
    constraint: str
    equation: str | None  # None for a value that the knob does not offer
    values: dict[str, int]  # of its variables, and of those from which they are derived


@dataclass(frozen=True)
class Repair:
    change: str
    reasons: list[str]


@dataclass(frozen=True)
class AsWritten:
    origin: str
    blocks: int
    tile: tuple[int, ...]  # a block's, along i and j
    threads: int
    warps: tuple[int, ...]
    fragments: tuple[int, ...]  # a warp's
    instruction: tuple[int, ...]
    accumulator_registers: dict[str, int]  # a thread's, by the accumulator's type
    shared_bytes: dict[str, int]
    assumed: dict[str, int]  # for knobs that the dictionary lacks
    loop_nest: list[Line]
    phases: dict[str, float]
    broken: list[Breach]
    changes: list[Repair]


def as_written(translation: Translation) -> AsWritten:
    kernel, plan = _HeronKernel(translation), translation.plan
    space, literal = plan.space, translation.literal
    point = space.point(translation.candidate.config)
    phases = five_phases(plan, evaluate(kernel.geometry(), space.evaluate([point])))
    return AsWritten(
        origin=translation.origin,
        blocks=kernel.blocks,
        tile=kernel.tile,
        threads=kernel.threads,
        warps=kernel.warps,
        fragments=kernel.fragments,
        instruction=kernel.instruction,
        accumulator_registers={f"fp{8 * size}": kernel.accumulator_registers(size) for size in (4, 2)},
        shared_bytes=kernel.shared_bytes(),
        assumed={x.name: space.config(literal)[x.name] for x in translation.differences if x.old is None},
        loop_nest=list(kernel.loop_nest()),
        phases={factor: float(column[0]) for factor, column in phases.named().items()},
        broken=list(_breaches(space, literal)),
        changes=[Repair(str(x), _reasons(x, space, literal, point)) for x in translation.differences],
    )


class _HeronKernel:
    """Heron's seven stages. It accumulates, and stages the result, in the output's type."""

    def __init__(self, translation: Translation) -> None:
        plan, self._schedule = translation.plan, translation.schedule
        axes, problem = self._schedule.axes, plan.task.problem
        *self._batch, m, self._depth, n = problem.args
        self._axes = list(zip(axes, (m, n), strict=True))
        self._in_bytes, self._out_bytes = problem.in_dtype.size, problem.out_dtype.size
        self._knobs = plan.space.config(translation.literal)  # with defaults for what Heron's lacks
        self._output, self._accumulator = plan.output, plan.accumulator
        self._staging = f"{plan.accumulator}.shared"

        self.blocks = math.prod([*self._batch, *(x.blocks for x in axes)])
        self.tile = tuple(extent // x.blocks for x, extent in self._axes)
        self.warps = tuple(x.warps for x in axes)
        self.threads = math.prod(self.warps) * WARP
        self.fragments = tuple(math.prod(x.loops(extent)) for x, extent in self._axes)
        self.instruction = (*(x.wmma for x in axes), WMMA_K)

    def _read_at(self, level: int) -> list[tuple[int, int]]:
        """The rows and columns of A and of B that one warp reads inside the k loop at `level`."""
        columns = self._schedule.k_within(level, self._depth)
        return [(x.rows_within(level, extent), columns) for x, extent in self._axes]

    def _buffers(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of each stage that is in shared memory."""
        read = zip(COPIES, self.warps, self._read_at(self._schedule.shared_level), strict=True)
        buffers = {stage: (warps * rows, columns) for stage, warps, (rows, columns) in read}
        return buffers | {self._staging: (self.tile[0], self.tile[1])}

    def _pitch_bytes(self, stage: str) -> int:
        pitch = self._buffers()[stage][1] + self._knobs[f"{stage}.offset"]
        return pitch * (self._in_bytes if stage in COPIES else self._out_bytes)

    def shared_bytes(self) -> dict[str, int]:
        return {stage: rows * self._pitch_bytes(stage) for stage, (rows, _) in self._buffers().items()}

    def accumulator_registers(self, element_bytes: int) -> int:
        return _registers(math.prod(self.tile) // math.prod(self.warps) * element_bytes)

    def geometry(self) -> Geometry[Term]:
        buffers, tile_k = self._buffers(), self._schedule.k_within(0, self._depth)
        load_a, load_b = (
            Load[Term](
                elements=math.prod(buffers[x]),
                row_bytes=buffers[x][1] * self._in_bytes,
                pitch_bytes=self._pitch_bytes(x),
                vector=self._knobs[f"{x}.vectorize"],
            )
            for x in COPIES
        )
        operands = sum(map(math.prod, self._read_at(self._schedule.fragment_level))) * self._in_bytes
        registers = self.accumulator_registers(self._out_bytes) + _registers(operands) + ADDRESS_REGISTERS
        return Geometry(
            tile=(self.tile[0], self.tile[1], tile_k),
            warp_tile=(self.tile[0] // self.warps[0], self.tile[1] // self.warps[1]),
            tiles=self.blocks,
            k_steps=self._depth // tile_k,
            blocks=self.blocks,
            threads=self.threads,
            math_warps=math.prod(self.warps),
            registers=min(registers, MAX_REGISTERS),  # the compiler spills the rest
            shared_bytes=sum(self.shared_bytes().values()),
            stages=1,
            loads=(load_a, load_b),
            store=Store(
                vector=self._knobs[f"{self._output}.vectorize"],
                row_bytes=self.tile[1] * self._out_bytes,
                pitch_bytes=self._pitch_bytes(self._staging),
            ),
        )

    def loop_nest(self) -> Iterator[Line]:
        """Loops of extent 1 are left out, except those of the grid and those in which something loads."""
        schedule, count = self._schedule, math.prod(self.fragments)
        grid = {"blockIdx.x": self.blocks, "threadIdx.x": WARP, "threadIdx.y": math.prod(self.warps)}
        for depth, (name, extent) in enumerate(grid.items()):
            yield Line(f"for {name} in {extent}:", depth=depth)
        depth = len(grid)
        yield Line("clear a fragment", self._accumulator, depth, count)
        levels = zip(*(x.loops(size) for x, size in self._axes), schedule.k_loops(self._depth), strict=True)
        for level, extents in enumerate(levels):
            loads = level in (schedule.shared_level, schedule.fragment_level)
            for name, extent in zip("ijk", extents, strict=True):
                if extent > 1 or (loads and name == "k"):
                    yield Line(f"for {name}_{level} in {extent}:", depth=depth)
                    depth += 1
            if level == schedule.shared_level:
                yield from (self._copy("shared", x, self._buffers()[x], depth) for x in COPIES)
            if level == schedule.fragment_level:
                for stage, shape, rows in zip(LOADS, self._read_at(level), self.instruction, strict=False):
                    yield Line("load_matrix_sync", stage, depth, math.prod(shape) // (rows * WMMA_K))
        yield Line("mma_sync", self._accumulator, depth)
        yield Line("store_matrix_sync", self._staging, len(grid), count)
        yield self._copy("global", self._output, self.tile, len(grid))

    def _copy(self, memory: str, stage: str, shape: tuple[int, ...], depth: int) -> Line:
        vector = self._knobs[f"{stage}.vectorize"]
        sweeps = math.ceil(math.prod(shape) / (self.threads * vector))
        return Line(
            f"copy {shape[0]} x {shape[1]} to {memory} memory, {vector} at a time", stage, depth, sweeps
        )


def _registers(warp_bytes: int) -> int:
    """A thread's share, in 32-bit registers."""
    return warp_bytes // (4 * WARP)


def _breaches(space: Space, point: Point) -> Iterator[Breach]:
    values = space.evaluate([point])
    for rule in space.violations(point):
        named = list(_variables_in(rule.holds))
        named += [y for x in named if isinstance(x, Derived) for y in _variables_in(x.definition)]
        yield Breach(rule.name, str(rule.holds), {x.name: int(values[x][0]) for x in named})
    for knob, value in zip(space.knobs, point, strict=True):
        if value not in knob.values:
            yield Breach(_within_values(knob), None, {knob.name: value})


def _variables_in(expr: Expr) -> Iterator[Variable]:
    if isinstance(expr, Variable):
        yield expr
    else:
        for operand in expr.operands:
            yield from _variables_in(operand)


def _within_values(knob: Knob) -> str:
    return f"{knob} must be one of {sorted(knob.values)}"


def _reasons(change: Change, space: Space, literal: Point, point: Point) -> list[str]:
    """What would break if one knob of the change went back. The repair is minimal, so something would."""
    reasons = [change.remark] if change.remark else []
    if change.old is None:
        reasons.append("the dictionary does not give it")
    for place, knob in enumerate(space.knobs):
        if knob in change.knobs and literal[place] != point[place]:
            for rule in space.violations((*point[:place], literal[place], *point[place + 1 :])):
                reasons.append(str(rule) if rule.reason in ("pinned", "required") else rule.name)
            if literal[place] not in knob.values:
                reasons.append(_within_values(knob))
    return list(dict.fromkeys(reasons))
