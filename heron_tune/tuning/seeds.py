"""What a run knows before its first trial: the points to try first, and a model trained on other shapes.

Seeds are the winners of the nearest tuned shapes. Others come from the `seed_from` setting, or from a log
that Heron left in the output folder.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from heron_tune.config import Settings, Workload, values
from heron_tune.cost_model.features import Featurizer, features_of
from heron_tune.measure.estimate import EstimateRunner
from heron_tune.measure.runner import Runner
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.search.similarity import distances
from heron_tune.store.from_heron import HeronCase, heron_cases
from heron_tune.store.history import LoggedCase, fastest
from heron_tune.store.library import Library
from heron_tune.store.logs import Record, folder_name, is_herons
from heron_tune.store.logs.paths import LOG_NAME
from heron_tune.store.lookup import cases_in
from heron_tune.store.ranges import LoggedRange
from heron_tune.store.warm_start.model import WarmModel, load_model, shipped_model
from heron_tune.trial import Candidate, Source

logger = logging.getLogger("heron_tune")

SEEDS = 6  # for a case, from the user's log and again from earlier winners
ELSEWHERE = 1.0  # another device or cache mode is as far as doubling one of the sizes

UNSEEDED_METHOD = "CRAND"


@dataclass
class WarmStart:
    """With no arguments, it is turned off."""

    model: WarmModel | None = None
    winners: list[Record] | None = None
    cache: str = "warm"
    given: dict[Problem, list[Candidate]] = field(default_factory=dict)  # seeds from the user's own files

    @classmethod
    def open(cls, settings: Settings, runner: Runner) -> Self:
        """If `runner` estimates, it does so with the model from now on."""
        start = cls.on(runner.hardware, runner.source, settings)
        if isinstance(runner, EstimateRunner) and settings.warm_start:
            runner.features = start.features
        return start

    @classmethod
    def on(cls, hardware: Hardware, source: Source, settings: Settings) -> Self:
        if not settings.warm_start:
            return cls()
        chosen = settings.warm_start_model
        model = load_model(Path(chosen).expanduser()) if chosen else shipped_model(settings.cache)
        fits = model.cache == settings.cache and _serves(model.hardware, hardware, source)
        if chosen and not fits:
            logger.warning(
                "The model in %s is for the %s with a %s cache, so its trees are not used.",
                *(chosen, model.hardware.name, model.cache),
            )
        known = [*Library().records(), *model.winners]
        same_arch = [x for x in known if x.candidate.task.hardware.arch == hardware.arch]
        return cls(model if fits else None, same_arch, cache=settings.cache)

    @property
    def features(self) -> Featurizer:
        return self.model.features if self.model else features_of

    def known_families(self, task: Task) -> set[str]:
        """The families whose predictions can be trusted before any trial."""
        return {name for name, x in self.model.families.items() if x.knows(task)} if self.model else set()

    def remember(self, winner: Record) -> None:
        """Keep a winner as a seed for the run's later cases."""
        if self.winners is not None:
            self.winners.append(winner)

    def seeds(self, task: Task) -> list[Candidate]:
        return [*self.given.get(task.problem, ()), *self._nearest_winners(task)]

    def _nearest_winners(self, task: Task) -> list[Candidate]:
        """The winners of the nearest tuned shapes, the nearest first. The user's own win ties."""
        winners = [x for x in self.winners or () if _kind(x.candidate.task) == _kind(task)]
        if not winners:
            return []
        distance = distances(task, [x.candidate.task for x in winners])
        distance += ELSEWHERE * np.array([self._mismatches(task, x) for x in winners])
        another = np.array([x.candidate.task.problem != task.problem for x in winners])
        return [winners[place].candidate for place in np.lexsort((another, distance))[:SEEDS]]

    def summary(self, task: Task, seeds: Sequence[Candidate] = ()) -> str:
        """What was used, in the words of `Result.warm_start`."""
        used = {"model": self.known_families(task), "seeds": seeds}
        return "+".join(name for name, value in used.items() if value) or "off"

    def _mismatches(self, task: Task, winner: Record) -> int:
        return (winner.candidate.task.hardware.model != task.hardware.model) + (winner.cache != self.cache)


def _kind(task: Task) -> tuple[str, str]:
    return task.problem.platform, task.operator.kernel_kind


def _serves(trained_on: Hardware, hardware: Hardware, source: Source) -> bool:
    """Measurements can correct a model from another card of the architecture, and estimates cannot."""
    return trained_on.arch == hardware.arch if source == "measured" else trained_on.model == hardware.model


def given_seeds(workload: Workload, hardware: Hardware) -> dict[Problem, list[Candidate]]:
    """Only points are handed on. Each is measured as any other trial is."""
    settings = workload.settings
    if settings.seed_from:
        with values.located("seed_from"):
            if settings.method == UNSEEDED_METHOD:
                raise InputError(f"{UNSEEDED_METHOD} draws every point at random, so it takes no seeds")
            found = cases_in(Path(settings.seed_from).expanduser(), settings.family, workload.cases)
            parts = (y for x in found for y in (x.pieces if isinstance(x, LoggedRange) else [x]))
            return {x.problem: _seeds(x, hardware, settings) for x in parts}

    seeds = {}
    for case in workload.cases if settings.warm_start and settings.method != UNSEEDED_METHOD else ():
        if is_herons(log := settings.out / folder_name(case.name) / LOG_NAME):
            try:
                seeds[case.problem] = _seeds(heron_cases(case.name, log, [case])[0], hardware, settings)
            except InputError as reason:  # nobody asked for this log, so it must not stop the run
                logger.warning("Not seeding from Heron's log: %s.", reason)
    return seeds


def _seeds(case: LoggedCase | HeronCase, hardware: Hardware, settings: Settings) -> list[Candidate]:
    task = Task(case.problem, hardware)
    if isinstance(case, LoggedCase):
        return fastest(task, case.comparable(task, settings.cache, settings.set, settings.require), SEEDS)
    translations = case.best(task, settings, SEEDS)
    for translation in translations:
        logger.warning("Seed for %s: %s", case.name, translation)
    return [x.candidate for x in translations]
