"""The runner for machines with no GPU. It estimates times, and builds and checks only the finalists."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

import numpy as np

from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate, Outcome, Source

from .build.pool import Builders

if TYPE_CHECKING:
    from heron_tune.cost_model.features import Featurizer

logger = logging.getLogger("heron_tune")

PROGRESS_EVERY = 10.0  # seconds


class EstimateRunner:
    source: Source = "estimated"
    appetite = 0
    finalists = 3

    def __init__(self, hardware: Hardware, cold: bool, build_timeout: float) -> None:
        self.hardware = hardware
        self.features: Featurizer | None = None  # if set, its estimates replace the analytic model's
        self._cold = cold
        self._builders = Builders(build_timeout, most=self.finalists)

    def admit(self, task: Task) -> None:
        pass

    def prepare(self, task: Task) -> None:
        pass

    def estimates(self, candidates: Sequence[Candidate]) -> list[float]:
        return estimates(candidates, self._cold, self.features)

    def submit(self, candidates: Sequence[Candidate]) -> list[Future[Outcome]]:
        futures: list[Future[Outcome]] = [Future() for _ in candidates]
        for future, seconds in zip(futures, self.estimates(candidates), strict=True):
            future.set_result(Outcome(seconds))
        return futures

    def abandon(self) -> None:
        pass

    def confirm(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        from .check import build_and_check  # here, so that the workers start before this process loads TVM

        checks = [self._builders.spawn(build_and_check, self._builders, x) for x in candidates]
        while pending := wait(checks, PROGRESS_EVERY).not_done:
            logger.info("Checking the finalists on the CPU: %d of %d are left.", len(pending), len(checks))
        return [
            outcome if (outcome := check.result()).failure else dataclasses.replace(outcome, seconds=seconds)
            for check, seconds in zip(checks, self.estimates(candidates), strict=True)
        ]

    def gpu_to_itself(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def close(self) -> None:
        self._builders.close()


def estimates(
    candidates: Sequence[Candidate], cold: bool, features: "Featurizer | None" = None
) -> list[float]:
    """Estimate each candidate's seconds with `features`, or else with the analytic model.

    Both are fits, which may pass the roofline where a kernel comes close to it. No estimate does.
    """
    # These are imported here, so that this process and its workers load TVM at the same time.
    from heron_tune.cost_model.features import features_of
    from heron_tune.schedules.analytic import roofline_seconds
    from heron_tune.schedules.families import plan_for

    seconds = np.empty(len(candidates))
    for key in {(x.task, x.family) for x in candidates}:
        plan = plan_for(*key)
        members = [index for index, x in enumerate(candidates) if (x.task, x.family) == key]
        points = np.array([plan.space.point(candidates[index].config) for index in members])
        fitted = (features or features_of)(plan, points, cold).estimate
        seconds[members] = np.maximum(fitted, roofline_seconds(plan.task, cold))
    return list(map(float, seconds))
