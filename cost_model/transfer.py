"""What one task's trials say about another's: for each family, one model of the analytic model's errors.

A `FamilyModel` holds only trees and the names of their columns, so it applies to other plans of its family.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
import xgboost
from numpy.typing import NDArray

from heron_tune.cost_model.features import Features, Featurizer, features_of
from heron_tune.cost_model.learned import Training, boost, training_targets
from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.dag import reduction_of
from heron_tune.schedules.geometry import Column
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Point
from heron_tune.schedules.task import Task

FEWEST_ROWS = 16  # of a family, before its model is trusted
MOST_ROWS = 4_000  # in one training, shared evenly among the tasks
RETRAIN_GROWTH = 1.25
PLAIN = "plain product"

Trials: TypeAlias = Mapping[Plan, Mapping[Point, float]]  # seconds; infinite for a failure
Columns: TypeAlias = Mapping[str, NDArray[np.floating]]
Describe: TypeAlias = Callable[[Plan, Features], Columns]


def portable_columns(plan: Plan, features: Features) -> Columns:
    """Features under names that mean the same whatever the task."""
    task, variables, estimate = plan.task, plan.space.variables, features.estimate
    own, factors = np.split(features.matrix.T, [len(variables)])
    return {
        **{x.name: column for x, column in zip(variables, own, strict=True)},
        **{f"factor{place}": column for place, column in enumerate(factors)},
        "estimate over roofline": estimate / roofline_seconds(task, cold=True),
        "flops per byte": np.full_like(estimate, task.flops / task.bytes),
    }


@dataclass(frozen=True)
class FamilyModel:
    """Predicts log(measured / estimated)."""

    names: tuple[str, ...]
    booster: xgboost.Booster
    kinds: frozenset[str]  # of the kernels that it was trained on
    describe: Describe = portable_columns

    @classmethod
    def fit(
        cls,
        trials: Trials,
        cold: bool,
        training: Training,
        describe: Describe = portable_columns,
        featurize: Featurizer = features_of,
    ) -> Self:
        """Each task must have a trial that worked."""
        tables, targets = [], []
        for plan, seconds in trials.items():
            features = featurize(plan, np.array(list(seconds)), cold)
            tables.append({**describe(plan, features), **_kind(plan, features)})
            targets.append(training_targets(np.array(list(seconds.values())), features.estimate))
        names = tuple(dict.fromkeys(name for table in tables for name in table))
        matrix = np.concatenate([_matrix(table, names) for table in tables])
        errors, weights = map(np.concatenate, zip(*targets, strict=True))
        kinds = frozenset(kind for plan in trials for kind in kinds_of(plan.task))
        return cls(names, boost(matrix, errors, weights, training)[0], kinds, describe)

    def knows(self, task: Task) -> bool:
        """The trials of one kind of kernel say nothing about the analytic model's errors on another."""
        return self.kinds.issuperset(kinds_of(task))

    def __call__(self, plan: Plan, features: Features) -> Column:
        if not self.knows(plan.task):
            return np.zeros_like(features.estimate)
        columns = {**self.describe(plan, features), **_kind(plan, features)}
        errors: Column = self.booster.inplace_predict(_matrix(columns, self.names))
        return errors


@functools.lru_cache(maxsize=1024)
def kinds_of(task: Task) -> tuple[str, ...]:
    """What sets its kernels apart. A stored model lists these names."""
    if kind := task.operator.kernel_kind:
        return (kind,)
    several_sums = ["several sums"] if len(reduction_of(task.problem).terms) > 1 else []
    return (*task.problem.extensions, *several_sums) or (PLAIN,)


def _kind(plan: Plan, features: Features) -> Columns:
    return dict.fromkeys(kinds_of(plan.task), np.ones_like(features.estimate))


def _matrix(columns: Columns, names: tuple[str, ...]) -> NDArray[np.float32]:
    """XGBoost takes NaN for a value that is missing, as those of a stage that a task lacks are."""
    missing = np.full(len(next(iter(columns.values()))), np.nan)
    return np.array([columns.get(name, missing) for name in names], np.float32).T


class SharedModel:
    """Collects the trials of all tasks of a run, and keeps each family's model up to date with them."""

    def __init__(self, cold: bool, training: Training, features: Featurizer = features_of) -> None:
        self._cold, self._training, self._features = cold, training, features
        self._trials: dict[str, dict[Plan, dict[Point, float]]] = defaultdict(lambda: defaultdict(dict))
        self._models: dict[str, FamilyModel] = {}
        self._trained_rows: dict[str, int] = defaultdict(int)

    def observe(self, plan: Plan, point: Point, seconds: float) -> None:
        self._trials[plan.family][plan][point] = seconds

    def prior(self, family: str) -> FamilyModel | None:
        """The same object, until there are enough new trials to train another."""
        trials = self._trials[family]
        rows = sum(map(len, trials.values()))
        if rows >= max(FEWEST_ROWS, RETRAIN_GROWTH * self._trained_rows[family]):
            self._trained_rows[family] = rows
            most = max(MOST_ROWS // len(trials), FEWEST_ROWS)
            if usable := {plan: thinned(x, most) for plan, x in trials.items() if min(x.values()) < np.inf}:
                self._models[family] = FamilyModel.fit(
                    usable, self._cold, self._training, featurize=self._features
                )
        return self._models.get(family)


def thinned(seconds: Mapping[Point, float], most: int) -> dict[Point, float]:
    """Evenly spaced from the fastest to the slowest."""
    ranked = sorted(seconds, key=seconds.__getitem__)
    return {point: seconds[point] for point in ranked[:: -(-len(ranked) // most)]}
