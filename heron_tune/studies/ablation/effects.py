"""Effects on latency, with confidence intervals. Every sample is log(time / the baseline's time)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from heron_tune.cost_model.batch import Column
from heron_tune.schedules.space import Points

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Effect:
    """Latency as a multiple of the baseline's, with its confidence interval."""

    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, mean: float, variance: float, freedom: int, among: int = 1) -> Self:
        """An effect picked as the largest `among` several gets a wider interval (Bonferroni)."""
        tail = (1 - CONFIDENCE) / 2 / among
        margin = float(stats.t.isf(tail, max(freedom, 1))) * math.sqrt(max(variance, 0))
        return cls(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))

    @property
    def size(self) -> float:
        return abs(math.log(self.ratio))


@dataclass(frozen=True)
class Noise:
    """Of the baseline's repeated timings."""

    variance: float
    repeats: int


def stage_effect(samples: Column, population: int, noise: Noise) -> Effect:
    """The geometric mean over all `population` settings. If all were timed, only noise is left."""
    count = len(samples)
    unseen = 1 - count / population
    between = max(float(samples.var(ddof=1)) - noise.variance, 0) if count > 1 else 0
    variance = (between * unseen + noise.variance) / count + noise.variance / noise.repeats
    return Effect.of(float(samples.mean()), variance, (count if unseen else noise.repeats) - 1)


def knob_effect(settings: Points, samples: Column, column: int, noise: Noise) -> tuple[int, Effect] | None:
    """The knob's value that is furthest in latency from the baseline's, which is in the first row.

    An additive fit holds the stage's other knobs level. Their interactions widen the interval.
    """
    values = [int(x) for x in np.unique(settings[:, column]) if x != settings[0, column]]
    if not values:
        return None
    own, others = _indicators(settings[:, [column]]), _indicators(np.delete(settings, column, axis=1))
    design = np.column_stack([own, np.ones(len(samples)), others])
    if np.linalg.matrix_rank(design) < len(values) + np.linalg.matrix_rank(design[:, len(values) :]):
        design = design[:, : len(values) + 1]  # it moves only with another knob, so they share the effect

    inverse = np.linalg.pinv(design)
    fitted = inverse @ samples
    freedom = len(samples) - int(np.linalg.matrix_rank(design))
    residual = float(((samples - design @ fitted) ** 2).sum()) / freedom if freedom else 0
    at = int(np.abs(fitted[: len(values)]).argmax())
    variance = max(residual, noise.variance) * float(inverse[at] @ inverse[at])
    freedom = freedom if residual > noise.variance else noise.repeats - 1
    return values[at], Effect.of(float(fitted[at]), variance, freedom, len(values))


def _indicators(settings: Points) -> Column:
    """A column for each value of each knob, other than the baseline's."""
    columns = [knob == value for knob in settings.T for value in np.unique(knob) if value != knob[0]]
    return np.array(columns, float).reshape(-1, len(settings)).T
