"""Fit the analytic models' constants to measured logs, and print them as each model holds them.

The records of a benchmark's problem, or of its twin, are left out.
"""

import argparse
import copy
import dataclasses
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from heron_tune.schedules.analytic.gpu import GpuCosts, GpuModel
from heron_tune.schedules.families import family_named
from heron_tune.schedules.geometry import Column, evaluate
from heron_tune.store.logs import Record, find_logs, read_log
from heron_tune.store.warm_start.training import by_plan

from .reserved import twin_of

REGULARISATION = 0.1  # weight of each constant's log distance from its starting point
WMMA_REGULARISATION = 0.5  # it has few records, and the gathers in half of them are modelled only roughly
MAX_LOG_STEP = np.log(6)  # no constant moves further, so each keeps its meaning
FORGIVEN = 0.7  # of the error that all of a task's points have in common, as it leaves their order alone
NUDGE = 1e-4  # of a constant's logarithm, for a derivative
SHARES = (  # fractions, which must not exceed 1
    *("math_share", "fp8_share", "dram_share", "multicast", "repeats", "rereads", "kept"),
    *("early", "preloaded", "overlapped_launch"),
)


@dataclass(frozen=True)
class Group:
    """The measurements of one task, family and cache mode."""

    model: GpuModel
    seconds: Column

    def estimates(self, costs: GpuCosts) -> Column:
        """Where the constants are columns, the result has a row for each of their rows."""
        model = copy.copy(self.model)
        model.costs = costs
        return model.seconds()

    def residuals(self, costs: GpuCosts) -> Column:
        """Fast points weigh most, and a task's weight grows only with the square root of its records."""
        errors, weights = np.log(self.estimates(costs) / self.seconds), self.seconds.min() / self.seconds
        common = np.average(errors, axis=-1, weights=weights, keepdims=True)
        residuals: Column = (errors - FORGIVEN * common) * weights**0.5 / len(weights) ** 0.25
        return residuals


def usable_records(paths: Iterable[Path]) -> list[Record]:
    records = [x for path in paths for _, log in find_logs(path) for x in read_log(log)]
    allowed = {problem for problem in {x.problem for x in records} if not twin_of(problem)}
    return [x for x in records if x.source == "measured" and x.problem in allowed]


def groups_by_model(records: Iterable[Record]) -> dict[type[GpuModel], list[Group]]:
    alike, groups = defaultdict(list), defaultdict(list)
    for record in (x for x in records if x.seconds):
        alike[record.hardware, record.cache].append(record)
    for (_, cache), own in alike.items():
        for plan, valid in (x for x in by_plan(own) if x[1]):
            values = plan.space.evaluate([plan.space.point(x.candidate.config) for x in valid])
            model = family_named(plan.family).model(plan, evaluate(plan.geometry, values), cache == "cold")
            if isinstance(model, GpuModel):
                groups[type(model)].append(Group(model, np.array([x.seconds for x in valid])))
    return groups


def fit(groups: Sequence[Group], start: GpuCosts) -> GpuCosts:
    origin, costs_of = np.log(dataclasses.astuple(start)), type(start)
    pull = WMMA_REGULARISATION if groups[0].model.plan.family == "wmma" else REGULARISATION

    def residuals(logs: Column) -> Column:
        """For one set of constants, or for each row of several."""
        costs = costs_of(*np.exp(logs if logs.ndim == 1 else logs.T[..., None]))
        return np.concatenate([*(x.residuals(costs) for x in groups), pull * (logs - origin)], -1)

    def jacobian(logs: Column) -> Column:
        found = residuals(logs + NUDGE * np.eye(len(logs) + 1, len(logs)))
        slopes: Column = (found[:-1] - found[-1]).T / NUDGE
        return slopes

    ceilings = [1e-9 if field.name in SHARES else np.inf for field in dataclasses.fields(start)]
    bounds = origin - MAX_LOG_STEP, np.minimum(origin + MAX_LOG_STEP, ceilings)
    options = {"loss": "soft_l1", "f_scale": 0.02, "ftol": 1e-3, "max_nfev": 30}
    found = least_squares(residuals, origin, jacobian, bounds, **options)
    return costs_of(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def source_of(kind: type[GpuModel], groups: Sequence[Group], costs: GpuCosts) -> str:
    """It leaves out the constants that keep their default, as those that this model never reads do."""
    pairs = [(x.estimates(costs), x.seconds) for x in groups]
    error = np.median(np.abs(np.log(np.concatenate([x / y for x, y in pairs]))))
    rank = np.nanmedian([spearmanr(*pair).statistic for pair in pairs if len(pair[0]) >= 8])
    default = type(costs)()
    changed = ", ".join(f"{name}={x:g}" for name, x in vars(costs).items() if x != getattr(default, name))
    count = sum(len(x.seconds) for x in groups)
    return "\n".join(
        [
            f"class {kind.__name__}:",
            f"    # Fitted to {count:,} records: median error {error:.0%}, median Spearman {rank:.2f}",
            f"    costs = {type(costs).__name__}(",
            textwrap.fill(f"{changed},", 110, initial_indent=" " * 8, subsequent_indent=" " * 8),
            "    )  # fmt: skip",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="logs, or folders of them")
    for kind, groups in groups_by_model(usable_records(parser.parse_args().logs)).items():
        print(source_of(kind, groups, fit(groups, kind.starting_costs)), flush=True)


if __name__ == "__main__":
    main()
