"""Cross-validate the warm start: fit the constants and the trees without some problems, then rank those.

A ranking is of one problem's kernels in one family and cache mode. Its regret is how much slower the best of
the eight that are ranked first is than the best of all.
"""

import argparse
import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from heron_tune.cost_model.features import Featurizer, features_of
from heron_tune.cost_model.transfer import PLAIN, kinds_of
from heron_tune.store.logs import Record
from heron_tune.store.warm_start.training import by_plan, comparable, train_model

from ..calibrate import fit, groups_by_model, usable_records
from .timing import CACHES

TOP = 8
FEWEST_KERNELS = 10  # in a ranking


def rankings(records: Sequence[Record], models: Mapping[str, Featurizer]) -> Iterator[dict[str, Any]]:
    """The `records` are of one cache mode."""
    for plan, valid in by_plan([x for x in records if x.seconds]):
        if len(valid) < FEWEST_KERNELS:
            continue
        points = np.array([plan.space.point(x.candidate.config) for x in valid])
        seconds, kinds = np.array([x.seconds for x in valid]), kinds_of(plan.task)
        kind = plan.task.operator.kernel_kind or (PLAIN if PLAIN in kinds else "other product")
        for name, features in models.items():
            predicted = features(plan, points, valid[0].cache == "cold").estimate
            ranked = seconds[np.argsort(predicted, kind="stable")] / seconds.min()
            yield {
                "family": plan.family,
                "kind": kind,
                "cache": valid[0].cache,
                "model": name,
                "Spearman": spearmanr(predicted, seconds).statistic,
                "top-1 regret, %": 100 * (ranked[0] - 1),
                f"top-{TOP} regret, %": 100 * (ranked[:TOP].min() - 1),
                "error, %": 100 * np.median(np.abs(np.log(predicted / seconds))),
            }


@contextlib.contextmanager
def constants_fitted_to(records: Sequence[Record]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, groups in groups_by_model(records).items():
            stack.enter_context(mock.patch.object(kind, "costs", fit(groups, kind.starting_costs)))
        yield


def cross_validated(records: Sequence[Record], folds: int) -> Iterator[dict[str, Any]]:
    parts = defaultdict(list)
    for record in records:
        parts[zlib.crc32(str(record.problem).encode()) % folds].append(record)
    for held_out in parts.values():
        others = [x for part in parts.values() if part is not held_out for x in part]
        with constants_fitted_to(others):
            for cache in CACHES:
                models = {
                    "analytic": features_of,
                    "with trees": train_model(comparable(others, cache)).features,
                }
                yield from rankings(comparable(held_out, cache), models)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="logs, or folders of them")
    parser.add_argument("--folds", type=int, default=4)
    arguments = parser.parse_args()
    table = pd.DataFrame(cross_validated(usable_records(arguments.logs), arguments.folds))
    for keys in ["family", "kind", "model"], ["cache", "model"]:
        groups = table.groupby(keys)
        print(groups.mean(numeric_only=True).assign(rankings=groups.size()).round(2).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
