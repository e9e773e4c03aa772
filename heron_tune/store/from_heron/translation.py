"""One of Heron's schedules as the nearest valid point of the wmma family."""

import itertools
import math
from dataclasses import dataclass

from heron_tune.config.heron_knobs import WMMA_K
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Knob, Point
from heron_tune.trial import Candidate

from .schedule import Schedule

BLOCK_LEVEL = 1  # of Heron's output loops; ours are counted from there
COPIES = "A.shared", "B.shared"
LOADS = "A.shared.wmma.matrix_a", "B.shared.wmma.matrix_b"
THREE_LOOPS = "k has three loops here, with k1 in {} and k2 in {}, and shared tiles load in the outer two"
WHOLE_TILES = "a shared copy takes all of a tile's rows here"


@dataclass(frozen=True)
class Change:
    name: str
    old: int | str | None  # None if Heron's dictionary lacks the knob
    new: int | str
    knobs: frozenset[Knob]  # ours, that decide it
    remark: str = ""  # why, if our kernels cannot have Heron's form whatever their knobs

    def __str__(self) -> str:
        return f"{self.name} {'unset' if self.old is None else self.old} -> {self.new}"


@dataclass(frozen=True)
class Translation:
    candidate: Candidate
    origin: str  # the file and line of Heron's schedule
    schedule: Schedule
    plan: Plan  # with the user's pins and requirements
    literal: Point  # the schedule in our knobs, before any repair; it may lie outside their values
    differences: list[Change]

    @property
    def changes(self) -> list[str]:
        return list(map(str, self.differences))

    def __str__(self) -> str:
        return f"Translated {self.origin}. Changed to fit here: {', '.join(self.changes) or 'nothing'}."


def translate(schedule: Schedule, plan: Plan, origin: str) -> Translation:
    """`plan` is the wmma family's, of a problem that the schedule fits."""
    from heron_tune.schedules.space.solver import Solver  # OR-Tools is slow to import

    space = plan.space
    stated, loops = _counterparts(schedule, plan), _KLoops(schedule, plan)
    given = {name: value for name, value in stated.items() if value is not None} | loops.knobs
    target = tuple(given.get(knob.name, knob.values[0]) for knob in space.knobs)
    wanted = space.config(target)
    point = target if space.allows(wanted) else Solver(space).nearest(target, {})
    if point is None:
        raise InputError(
            f"no wmma schedule is valid for {plan.task.problem} on the {plan.task.hardware.name}"
        )

    config, values = space.config(point), space.evaluate([target, point])
    # A position means little without its loops, so what is compared is the depth of k that it loads.
    before = {name: stated.get(name, x) for name, x in wanted.items() if name not in loops.knobs}
    changes = []
    for name, old in (before | loops.depths).items():
        literal, new = values[variable := space.variable(name)].tolist()
        remark = loops.limits if name in loops.depths and literal != old else ""
        changes.append(Change(name, old, new, variable.knobs, remark))
    changes.append(loops.change(config))
    assert plan.product
    for copy, axis, name, extent in zip(COPIES, schedule.axes, "ij", plan.product.shape, strict=True):
        tile = f"{plan.output}.tile_{name}"
        if (rows := axis.warps * axis.rows_within(schedule.shared_level, extent)) != wanted[tile]:
            changes.append(Change(f"{copy} rows", rows, config[tile], frozenset(), WHOLE_TILES))
    candidate = Candidate(plan.task, plan.family, config)
    return Translation(candidate, origin, schedule, plan, target, [x for x in changes if x.old != x.new])


def _counterparts(schedule: Schedule, plan: Plan) -> dict[str, int | None]:
    """Our knobs that one of Heron's sets on its own."""
    assert plan.product
    output, accumulator = plan.output, plan.accumulator
    knobs: dict[str, int | None] = {}
    for name, size, extent, axis in zip("ij", "mn", plan.product.shape, schedule.axes, strict=True):
        knobs[f"{output}.tile_{name}"] = extent // axis.blocks
        knobs[f"{accumulator}.shared.warps_{name}"] = axis.warps
        knobs[f"{accumulator}.{size}"] = axis.wmma
    for stage, vector in zip((*COPIES, output), schedule.vectors, strict=True):
        knobs[f"{stage}.vectorize"] = vector
    for stage, offset in zip((*COPIES, f"{accumulator}.shared"), schedule.offsets, strict=True):
        knobs[f"{stage}.offset"] = offset
    level, power = schedule.output_level, schedule.unroll_power
    knobs[f"{output}.position"] = max((level or BLOCK_LEVEL) - BLOCK_LEVEL, 0)
    knobs[f"{output}.unroll"] = None if power is None else 4**power
    return knobs


class _KLoops:
    """Maps Heron's four loops over k to our three, so that each load covers as much of k as before."""

    def __init__(self, schedule: Schedule, plan: Plan) -> None:
        assert plan.product
        self._depth, self._names = plan.product.depth, [f"{plan.accumulator}.{x}" for x in ("k1", "k2")]
        self._levels = schedule.k_loops(self._depth)
        inside = [schedule.k_within(level, self._depth) for level in range(len(self._levels))]
        positions = schedule.shared_level, schedule.fragment_level
        shared, fragments = (inside[level] for level in positions)
        self.depths = {f"{x}.k": shared for x in COPIES} | {f"{x}.k": fragments for x in LOADS}
        literal = schedule.k_levels[1], inside[1] // WMMA_K, *positions

        def distance(choice: tuple[int, ...]) -> tuple[float, ...]:
            k1, k2, copy, load = choice
            ours = k1 * k2 * WMMA_K, k2 * WMMA_K, WMMA_K
            return (
                abs(math.log(ours[copy] / shared)),
                abs(math.log(ours[load] / fragments)),
                self._depth % ours[0] > 0,
                sum(abs(x - y) for x, y in zip(choice, literal, strict=True)),
            )

        names = *self._names, f"{COPIES[0]}.position", f"{LOADS[0]}.position"
        offered = {knob.name: knob.values for knob in plan.space.knobs}
        choices = (x for x in itertools.product(*(offered[name] for name in names)) if x[2] <= x[3])
        k1, k2, copy, load = min(choices, key=distance)
        self.knobs = dict(zip(self._names, (k1, k2), strict=True))
        self.knobs |= {f"{x}.position": copy for x in COPIES} | {f"{x}.position": load for x in LOADS}
        self._extents = frozenset(knob for knob in plan.space.knobs if knob.name in self._names)
        self.limits = THREE_LOOPS.format(*(sorted(offered[name]) for name in self._names))

    def change(self, config: dict[str, int]) -> Change:
        """From Heron's loops to those of `config`. Loops of extent 1 are left out."""

        def loops(knobs: dict[str, int]) -> tuple[int, ...]:
            k1, k2 = (knobs[name] for name in self._names)
            return -(-self._depth // (k1 * k2 * WMMA_K)), k1, k2

        old, literal, new = (
            "x".join(str(x) for x in extents if x > 1) or "1"
            for extents in (self._levels, loops(self.knobs), loops(config))
        )
        return Change("k loops", old, new, self._extents, self.limits if literal != old else "")
