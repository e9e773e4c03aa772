"""Restricted spaces that were measured point by point, so that searches can be replayed on them."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from heron_tune.measure.runner import Runner
from heron_tune.progress import Observer
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.base import Problem
from heron_tune.schedules.pins import Pins, pinned_plans
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Point
from heron_tune.schedules.space.solver import Solver
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate, Failure, Outcome, Source

from .sweep import sweep

FORMAT = 1
MOST_POINTS = 100_000


@dataclass(frozen=True)
class Restriction:
    shape: tuple[int, ...]  # of an fp16 GEMM
    family: str
    pins: Pins

    def plan(self, hardware: Hardware) -> Plan:
        return pinned_plans(Task(Problem("gemm", self.shape), hardware), self.family, self.pins)[0]

    def candidates(self, hardware: Hardware) -> list[Candidate]:
        plan = self.plan(hardware)
        points = Solver(plan.space).enumerate({}, MOST_POINTS)
        return [Candidate(plan.task, self.family, plan.space.config(point)) for point in points]


@dataclass(frozen=True)
class MeasuredSpace:
    restriction: Restriction
    plan: Plan
    seconds: dict[Point, float | None]  # with a warm cache; None for a failure

    @classmethod
    def measure(cls, restriction: Restriction, runner: Runner, log: Path, observer: Observer) -> Self:
        plan = restriction.plan(runner.hardware)
        records = sweep(plan.family, restriction.candidates(runner.hardware), runner, "warm", log, observer)
        return cls(restriction, plan, {plan.space.point(x.candidate.config): x.seconds for x in records})

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = json.loads(path.read_text("utf-8"))
        if stored["format"] > FORMAT:
            raise InputError(f"{path} has format version {stored['format']}; upgrade heron-tune")
        pins = {name: tuple(values) for name, values in stored["pins"].items()}
        restriction = Restriction(tuple(stored["shape"]), stored["family"], pins)
        plan, seconds = restriction.plan(Hardware(**stored["device"])), {}
        for *values, nanoseconds in stored["rows"]:
            point = plan.space.point(stored["fixed"] | dict(zip(stored["columns"], values, strict=True)))
            seconds[point] = nanoseconds and nanoseconds / 1e9
        return cls(restriction, plan, seconds)

    def save(self, path: Path) -> None:
        """A row holds the knobs that vary, and then nanoseconds."""
        configs = [self.plan.space.config(point) for point in self.seconds]
        columns = [name for name in configs[0] if len({config[name] for config in configs}) > 1]
        stored = {
            "format": FORMAT,
            **dataclasses.asdict(self.restriction),
            "device": dataclasses.asdict(self.plan.task.hardware),
            "fixed": {name: value for name, value in configs[0].items() if name not in columns},
            "columns": columns,
            "rows": [
                [*(config[name] for name in columns), seconds and round(seconds * 1e9)]
                for config, seconds in zip(configs, self.seconds.values(), strict=True)
            ],
        }
        path.write_text(json.dumps(stored, separators=(",", ":")) + "\n", "utf-8")

    @property
    def optimum(self) -> float:
        return min(filter(None, self.seconds.values()))


class ReplayRunner:
    """Answers from a measured space, at once and with no GPU."""

    source: Source = "measured"
    appetite = 0
    finalists = 1

    def __init__(self, space: MeasuredSpace) -> None:
        self.hardware = space.plan.task.hardware
        self._space = space

    def admit(self, task: Task) -> None:
        if task != self._space.plan.task:
            raise InputError(f"this space was measured for {self._space.plan.task.problem}")

    def prepare(self, task: Task) -> None:
        pass

    def submit(self, candidates: Sequence[Candidate]) -> list[Future[Outcome]]:
        futures: list[Future[Outcome]] = [Future() for _ in candidates]
        for future, outcome in zip(futures, self.confirm(candidates), strict=True):
            future.set_result(outcome)
        return futures

    def abandon(self) -> None:
        pass

    def confirm(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        times = (self._space.seconds[self._space.plan.space.point(x.config)] for x in candidates)
        failed = Outcome(failure=Failure("replayed_failure", "it failed when the space was measured"))
        return [Outcome(x, source_code="// Replayed: nothing was built.\n") if x else failed for x in times]

    def gpu_to_itself(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def close(self) -> None:
        pass
