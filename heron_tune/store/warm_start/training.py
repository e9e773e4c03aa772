"""Train a warm-start model from the measurements in logs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from heron_tune.cost_model.learned import PARAMETERS, Training
from heron_tune.cost_model.shape_free import shape_free_columns
from heron_tune.cost_model.transfer import FamilyModel, thinned
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Point
from heron_tune.schedules.task import Task
from heron_tune.store.history import valid_in
from heron_tune.store.logs import Record

from .model import WarmModel

FEWEST_ROWS = 32  # a family with fewer trials gets no trees
MOST_ROWS = 600  # for each shape and family, so that a long run does not outweigh the others
# Chosen by cross-validation over shapes. Five times as many leaves in all rank hardly better.
ROWS_FOR_A_TREE, FEWEST_TREES, MOST_TREES = 25, 50, 200
TOTAL_RATE = 14  # the learning rate times the trees
TREES: dict[str, str | float] = PARAMETERS | {
    "grow_policy": "lossguide",
    "max_leaves": 24,
    "max_depth": 8,
    "min_child_weight": 4,
    "subsample": 0.8,
    "colsample_bynode": 0.25,
}


def comparable(records: Sequence[Record], cache: str, device: str = "") -> list[Record]:
    """The measurements in that cache mode on the one device whose name contains `device`."""
    measured = [x for x in records if x.source == "measured"]
    if not measured:
        raise InputError("the logs hold no measurements, and a model cannot be trained on estimates")
    chosen = [x for x in measured if x.cache == cache and device.lower() in _device_name(x).lower()]
    if len({x.candidate.task.hardware.model for x in chosen}) != 1:
        held = "; ".join(sorted({f"{_device_name(x)}, {x.cache}" for x in measured}))
        raise InputError(
            f"a model is of one device and cache mode, and the logs hold {held}. "
            "Choose with --device and --cache"
        )
    return chosen


def train_model(records: Sequence[Record]) -> WarmModel:
    """`records` must be `comparable`."""
    trials: dict[str, dict[Plan, dict[Point, float]]] = defaultdict(dict)
    worked: dict[Problem, list[Record]] = defaultdict(list)
    for plan, valid in by_plan(records):
        if timed := [x for x in valid if x.seconds]:
            seconds = {plan.space.point(x.candidate.config): x.seconds or math.inf for x in valid}
            trials[plan.family][plan] = thinned(seconds, MOST_ROWS)
            worked[plan.task.problem] += timed

    rows = {family: sum(map(len, x.values())) for family, x in trials.items()}
    trainable = {family: count for family, count in sorted(rows.items()) if count >= FEWEST_ROWS}
    if not trainable:
        raise InputError(
            f"training needs {FEWEST_ROWS} valid trials of one family, and the logs have "
            f"{max(rows.values(), default=0)}"
        )
    cache = records[0].cache
    families = {
        family: FamilyModel.fit(trials[family], cache == "cold", _training(count), shape_free_columns)
        for family, count in trainable.items()
    }
    winners = [min(timed, key=lambda x: x.seconds or 0) for timed in worked.values()]
    return WarmModel(families, winners, sum(trainable.values()))


def by_plan(records: Sequence[Record]) -> Iterator[tuple[Plan, list[Record]]]:
    """Group records by problem and family, leaving out those that are not in the current search space."""
    groups: dict[tuple[Problem, str], list[Record]] = defaultdict(list)
    for record in records:
        groups[record.candidate.task.problem, record.candidate.family].append(record)
    for (problem, family), group in groups.items():
        try:
            plan = plan_for(Task(problem, group[0].candidate.task.hardware), family)
        except InputError:
            continue
        yield plan, [group[place] for place in valid_in(plan, group)]


def _training(rows: int) -> Training:
    rounds = min(max(rows // ROWS_FOR_A_TREE, FEWEST_TREES), MOST_TREES)
    return Training("cpu", parameters=TREES | {"eta": TOTAL_RATE / rounds}, rounds=rounds)


def _device_name(record: Record) -> str:
    return record.candidate.task.hardware.name
