"""Choose the points of an ablation, measure them, and work out the effects."""

import itertools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from heron_tune.config import Case, Settings
from heron_tune.measure.runner import Runner
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.task import Task
from heron_tune.store.logs import Record
from heron_tune.trial import Candidate, Source
from heron_tune.tuning.progress import Observer

from .baseline import ablation_folder, families_with, find_baseline, one_kernel_of
from .effects import Noise, mean_effect
from .findings import Ablation, Baseline, Faster, KnobResult, PointResult, StageResult, Step
from .sweep import sweep
from .variations import Variations, variations

REPEAT_EVERY = 25  # points; the baseline is timed among them, so that its noise includes any drift
FEWEST_REPEATS = 8


@dataclass(frozen=True)
class Request:
    stage: str | None  # None for all
    samples: int
    baseline_log: Path | None = None
    release: bool = False
    rows: int | None = None  # of a range of M, whose kernel to ablate; by default the most


def ablate(case: Case, request: Request, settings: Settings, runner: Runner, observer: Observer) -> Ablation:
    row = None
    if case.problem.rows:
        case, row = one_kernel_of(case, request.rows, request.stage, request.baseline_log, settings, runner)
    task = Task(case.problem, runner.hardware)
    families = families_with(request.stage, task, settings)
    baseline, climb = find_baseline(case, families, row or request.baseline_log, settings, runner, observer)
    space = settings.plans(task, baseline.family)[0].space

    varied, drawn, stepped = {}, {}, {}
    for stage in [request.stage] if request.stage else space.stages:
        varied[stage] = variations(space, space.point(baseline.config), stage, request.release)
        # The order is the stage's own, so a run with more samples or stages reuses these.
        rng = np.random.default_rng([settings.seed, zlib.crc32(stage.encode())])
        steps, others = varied[stage].draw(space, request.samples - 1, rng)
        drawn[stage] = [Candidate(task, baseline.family, space.config(x)) for x in [*steps, *others]]
        stepped[stage] = len(steps)

    queue = _with_repeats([x for points in drawn.values() for x in points], baseline, runner.source)
    log = ablation_folder(settings, case) / "trials.txt"
    records = sweep(f"{case.name}, ablation", queue, runner, settings.cache, log, observer)
    repeats = [record for x, record in zip(queue, records, strict=True) if x is baseline]
    rest = (record for x, record in zip(queue, records, strict=True) if x is not baseline)
    reference = _BaselineTimings(repeats, log)
    stages = [
        _stage_result(x, varied[x], [next(rest) for _ in drawn[x]], stepped[x], reference) for x in varied
    ]

    return Ablation(
        name=case.name,
        op=case.problem.op,
        args=case.problem.args,
        problem=str(case.problem),
        device=task.hardware.name,
        cache=settings.cache,
        source=runner.source,
        family=baseline.family,
        baseline=reference.baseline,
        stages=stages,
        climb=climb,
        faster=_faster(stages, reference),
    )


def _with_repeats(points: list[Candidate], baseline: Candidate, source: Source) -> list[Candidate]:
    count = max(len(points) // REPEAT_EVERY, FEWEST_REPEATS) if source == "measured" else 1
    cuts = [len(points) * part // count for part in range(count + 1)]
    return [x for start, stop in itertools.pairwise(cuts) for x in (baseline, *points[start:stop])]


class _BaselineTimings:
    """The baseline's repeated timings, to which every other time is compared."""

    def __init__(self, repeats: Sequence[Record], log: Path) -> None:
        if failure := next((x.failure for x in repeats if x.failure), None):
            raise JobError(
                f"the baseline failed when it was run again: {failure.cause}: {failure.message}. "
                f"To start afresh, move {log} away"
            )
        logs = np.log(sorted(x.seconds or 0 for x in repeats))
        self._source = repeats[0].source
        self._seconds = float(np.exp(logs.mean())) if len(logs) > 1 else repeats[0].seconds or 0
        self.noise = Noise(float(logs.var(ddof=1)) if len(logs) > 1 else 0, len(logs))
        self.centre = self._point(repeats[0], self._seconds)
        times = self.centre.latency_ms, self.centre.estimate_ms
        self.baseline = Baseline(self.centre.knobs, *times, len(logs), self.noise.variance**0.5)

    def point(self, record: Record) -> PointResult:
        return self._point(record, record.seconds)

    def _point(self, record: Record, seconds: float | None) -> PointResult:
        ms, failure = seconds and seconds * 1e3, record.failure
        return PointResult(
            knobs=dict(record.candidate.config),
            status=str(failure.cause) if failure else "ok",
            message=failure.message if failure else None,
            latency_ms=ms if self._source == "measured" else None,
            estimate_ms=ms if self._source == "estimated" else None,
            ratio=seconds and seconds / self._seconds,
        )


def _faster(stages: list[StageResult], reference: _BaselineTimings) -> Faster | None:
    worked = [(x.ratio, stage.name, x.knobs) for stage in stages for x in stage.points[1:] if x.ratio]
    if not worked:
        return None
    ratio, stage, knobs = min(worked, key=lambda point: point[0])
    if -math.log(ratio) <= reference.noise.least_gain(len(worked)):
        return None
    return Faster(
        stage, ratio, {x: value for x, value in knobs.items() if value != reference.centre.knobs[x]}
    )


def _stage_result(
    name: str, varied: Variations, records: list[Record], stepped: int, reference: _BaselineTimings
) -> StageResult:
    """The first `stepped` of the records were chosen, and the rest were drawn at random."""
    points = [reference.point(record) for record in records]
    chosen, drawn = (
        [math.log(x.ratio) for x in part if x.ratio] for part in (points[:stepped], points[stepped:])
    )
    pool = len(varied.points) - 1 - len(points) + len(drawn)
    knobs = (_knob_result(knob.name, points[:stepped], reference) for knob in varied.own)
    return StageResult(
        name=name,
        valid_settings=len(varied.points),
        coupled=[knob.name for knob in varied.coupled],
        effect=mean_effect(reference.noise, chosen, drawn, pool) if chosen or drawn else None,
        knob_effects=[knob for knob in knobs if knob],
        points=[reference.centre, *points],
    )


def _knob_result(
    name: str, nearest_first: list[PointResult], reference: _BaselineTimings
) -> KnobResult | None:
    baseline, steps = reference.centre.knobs, dict[int, Step]()
    for point in nearest_first:
        if point.ratio and point.knobs[name] != baseline[name]:
            moved = [x for x in baseline if x != name and point.knobs[x] != baseline[x]]
            steps.setdefault(point.knobs[name], Step(point.knobs[name], point.ratio, moved))
    if not steps:
        return None
    effect = mean_effect(reference.noise, [math.log(step.ratio) for step in steps.values()])
    return KnobResult(name, baseline[name], effect, [steps[value] for value in sorted(steps)])
