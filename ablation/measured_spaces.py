"""Search spaces whose points were measured and stored, so that studies of them need no GPU."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from heron_tune.analysis.ablation.sweep import sweep
from heron_tune.config import Settings
from heron_tune.measure.runner import Runner
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.pins import Pins, pinned_plans
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Point, Sampler
from heron_tune.schedules.space.solver import Solver
from heron_tune.schedules.task import Task
from heron_tune.search.context import as_points
from heron_tune.support.files import replace_files
from heron_tune.trial import Candidate
from heron_tune.tuning.progress import Observer

FORMAT = 1
MOST_POINTS = 100_000
# The rules allow more than they did when the whole of a space was stored, and a search must not leave it.
_AS_MEASURED = {"hopper": ("persistent => cluster <= 2", "split > 1 => slots == 0")}


@dataclass(frozen=True)
class Restriction:
    shape: tuple[int, ...]  # of an fp16 GEMM
    family: str
    pins: Pins
    sample: int | None = None  # random points, where there are too many to measure them all

    @property
    def requirements(self) -> tuple[str, ...]:
        return () if self.sample else _AS_MEASURED.get(self.family, ())

    def plan(self, hardware: Hardware) -> Plan:
        task = Task(Problem("gemm", self.shape), hardware)
        return pinned_plans(task, self.family, self.pins, self.requirements)[0]

    def narrowed(self, settings: Settings) -> Settings:
        """For a search that stays within it."""
        require = *self.requirements, *settings.require
        return dataclasses.replace(settings, family=self.family, set=self.pins, require=require)

    def candidates(self, hardware: Hardware) -> list[Candidate]:
        plan = self.plan(hardware)
        if self.sample:
            points = list(
                dict.fromkeys(as_points(Sampler(plan.space).sample(np.random.default_rng(0), self.sample)))
            )
        else:
            points = Solver(plan.space).enumerate({}, MOST_POINTS)
        return [Candidate(plan.task, self.family, plan.space.config(point)) for point in points]


# Random points of each family's whole space.
SAMPLED = {f"{x}-sample": Restriction((1024, 1024, 1024), x, {}, 600) for x in ("wmma", "mma", "hopper")}

# Every point of a smaller space, in which the tiling and the pipeline vary and most other knobs are pinned.
EXHAUSTIVE = {
    "mma": Restriction(
        (1024, 1024, 1024),
        "mma",
        {
            "tile_i": (32, 64, 128),
            "tile_j": (32, 64, 128, 256),
            "warps_i": (1, 2, 4),
            "warps_j": (1, 2, 4),
            "k1": (1, 2, 4),
            "k2": (1, 2),
            "stages": (2, 3, 4, 6),
            "split": (1,),
            "raster": (1,),
            "persistent": (0,),
            "serpentine": (0,),
            "uniform_slots": (0,),
            "unroll": (16,),
            "dense.position": (2,),
            "dense.vectorize": (4,),
            "*.accumulator.shared.offset": (8,),
            "?.shared.vectorize": (8,),
            "?.shared.swizzle": (1,),
            "?.shared.bypass_l1": (1,),
            "*.matrix_?.position": (1,),
        },
    ),
    "hopper": Restriction(
        (512, 768, 3072),
        "hopper",
        {
            "tile_i": (64, 128, 192, 256),
            "tile_j": (32, 64, 96, 128, 192, 256),
            "panels": (1, 2),
            "stages": (2, 3, 4, 6),
            "split": (1, 2),
            "slots": (0, 2),
            "raster": (1,),
            "stream_k": (0,),
            "grid_split": (0,),
            "reuse_slots": (0,),
            "whole_rows": (0,),
            "swap": (0,),
            "?.shared.multicast": (1, 2),
            "?.shared.evict_first": (0,),
        },
    ),
}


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
        try:
            return cls._parse(json.loads(path.read_text("utf-8")), path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise InputError(f"{path} is not a measured space") from None

    @classmethod
    def _parse(cls, stored: dict[str, Any], path: Path) -> Self:
        if stored["format"] > FORMAT:
            raise InputError(f"{path} has format version {stored['format']}; upgrade heron-tune")
        pins = {name: tuple(values) for name, values in stored["pins"].items()}
        restriction = Restriction(tuple(stored["shape"]), stored["family"], pins, stored["sample"])
        hardware, known = Hardware(**stored["device"]), {*stored["fixed"], *stored["columns"]}
        # Knobs that came after the measurements stay at their defaults, which give the measured kernels.
        later = {x.name: x.values[:1] for x in restriction.plan(hardware).space.knobs if x.name not in known}
        restriction = dataclasses.replace(restriction, pins=pins | later)
        plan, seconds = restriction.plan(hardware), {}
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
        replace_files({path: json.dumps(stored, separators=(",", ":")) + "\n"}, signature=b'"pins"')

    @property
    def optimum(self) -> float:
        return min(filter(None, self.seconds.values()))
