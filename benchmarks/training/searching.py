"""The workers: each searches one problem at a time and builds its kernels, and one learns from them all.

A search for the best kernel would leave most knobs' effects unseen. So some of each round's trials try a
value that no trial has had, and one lies far from the best.
"""

import functools
import os
import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from heron_tune.config import Settings
from heron_tune.cost_model.features import Features
from heron_tune.cost_model.learned import LearnedModel, Training
from heron_tune.cost_model.transfer import FamilyModel, SharedModel
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.schedules.families import FAMILIES, plan_for, plans_for
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Point, Points
from heron_tune.schedules.testdata import make_test_data, one_period
from heron_tune.search.breeding import neighbours, trades
from heron_tune.search.context import SearchContext, as_points
from heron_tune.search.portfolio import Portfolio
from heron_tune.store.logs import Record
from heron_tune.support.process import keep_freed_memory
from heron_tune.trial import Candidate
from heron_tune.tuning.seeds import WarmStart

from .problems import Job

SEARCHED, PROBES = 7, 2  # trials in a round, beside the stray one
BREADTH, SAMPLES = 0.15, 1500
STRAY_RANK = 30  # among the samples, by prediction
WORTH_PROBING = 1.4  # times the best prediction
UNKNOWN_KNOB_ODDS = 6  # of being probed, for a knob that the shipped trees do not know
ODDS = {"hopper": 100, "simt": 3, "mma": 3, "wmma": 1}  # of being the rival; the likeliest family starts
RIVAL_EVERY = 5  # rounds


@dataclass(frozen=True)
class Lessons:
    """What the problems so far have taught of one cache mode, as a network's cases teach each other."""

    winners: Sequence[Record] = ()
    priors: Mapping[str, FamilyModel] = field(default_factory=dict)  # over the shipped model


class FamilySearch:
    def __init__(self, plan: Plan, job: Job, lessons: Lessons, rng: np.random.Generator) -> None:
        shipped = _warm_start(job.task.hardware, job.cache)
        self._warm = warm = replace(shipped, winners=[*(shipped.winners or ()), *lessons.winners])
        self._prior = lessons.priors.get(plan.family)
        model = LearnedModel(plan, job.cache == "cold", Training("cpu"), self._features)
        self.context = context = SearchContext(plan, model, rng, round_size=SEARCHED, breadth=BREADTH)
        self.portfolio = Portfolio(
            [context], "CGA", None, warm.seeds(plan.task), warm.known_families(plan.task)
        )
        self.samples = context.sampler.sample(rng, SAMPLES)
        trees = warm.model and warm.model.families.get(plan.family)
        known = {name.partition(".")[2] for name in (trees.names if trees else ())}
        self._odds = [1 if x.name.partition(".")[2] in known else UNKNOWN_KNOB_ODDS for x in plan.space.knobs]

    def _features(self, plan: Plan, points: Points, cold: bool) -> Features:
        features = self._warm.features(plan, points, cold)
        errors = self._prior(plan, features) if self._prior and len(points) else 0
        return replace(features, estimate=features.estimate * np.exp(errors))

    @property
    def best(self) -> float:
        return min(self.context.seconds.values(), default=np.inf)

    def propose(self) -> list[Candidate]:
        context, plan = self.context, self.context.plan
        if not (searched := self.portfolio.propose(SEARCHED)):
            return []
        others = self._probes(context.space.point(searched[0].config)) + self._stray()
        others = [x for x in dict.fromkeys(others) if x not in context.taken]
        context.taken.update(others)
        return searched + [Candidate(plan.task, plan.family, context.space.config(x)) for x in others]

    def _probes(self, favourite: Point) -> list[Point]:
        """For some values that no trial has had, the best predicted point that has one."""
        context = self.context
        leader = context.best(1) if len(context.best(1)) else context.array([favourite])
        pool = np.concatenate(
            [neighbours(context.space, leader), trades(context.space, leader), self.samples]
        )
        seconds, tried = context.model.predict(pool), context.array(list(context.taken))
        pool = pool[np.argsort(seconds)][: (seconds < WORTH_PROBING * seconds.min()).sum()]
        odds = np.zeros(len(pool))
        for values, had, knob_odds in zip(pool.T, tried.T, self._odds, strict=True):
            distinct, firsts = np.unique(values, return_index=True)
            untried = firsts[~np.isin(distinct, had)]
            odds[untried] += knob_odds / max(len(untried), 1)
        count = min(PROBES, int(np.count_nonzero(odds)))
        return (
            as_points(pool[context.rng.choice(len(pool), count, False, odds / odds.sum())]) if count else []
        )

    def _stray(self) -> list[Point]:
        some = self.context.rng.permutation(self.samples)[:STRAY_RANK]
        return as_points(some[[self.context.model.predict(some).argmin()]])


class Search:
    """Most rounds go to the leading family, and the others to one rival."""

    def __init__(self, job: Job, lessons: Lessons) -> None:
        rng = np.random.default_rng(job.seed)
        plans = {x.family: x for x in plans_for(job.task, "auto")}
        families = [job.family if job.family in plans else max(plans, key=ODDS.__getitem__)]
        if rivals := [x for x in plans if x not in families]:
            odds = np.array([ODDS[x] for x in rivals])
            families.append(rng.choice(rivals, p=odds / odds.sum()))
        self._searches = [FamilySearch(plans[x], job, lessons, rng) for x in families]
        self._is_fixed, self._rounds = bool(job.family), 0

    def observe(self, candidate: Candidate, seconds: float | None) -> None:
        (search,) = (x for x in self._searches if x.context.plan.family == candidate.family)
        search.portfolio.observe(candidate, seconds)

    def propose(self) -> list[Candidate]:
        ranked = self._searches if self._is_fixed else sorted(self._searches, key=lambda x: x.best)
        self._rounds += 1
        return ranked[-1 if self._rounds % RIVAL_EVERY == 2 else 0].propose()


@functools.cache
def _warm_start(hardware: Hardware, cache: str) -> WarmStart:
    return WarmStart.on(hardware, "measured", Settings(cache=cache))


@functools.cache
def _shared_model(hardware: Hardware, cache: str) -> SharedModel:
    return SharedModel(cache == "cold", Training("cpu"), _warm_start(hardware, cache).features)


# The collector calls the functions below.
_searches: list[Search] = []


def start() -> None:
    os.nice(10)  # every worker waits for the one that measures
    keep_freed_memory()


def begin(job: Job, lessons: Lessons, data: Path) -> None:
    """The job's test data goes to the file `data`."""
    data.write_bytes(pickle.dumps(make_test_data(one_period(job.task)), pickle.HIGHEST_PROTOCOL))
    _searches[:] = [Search(job, lessons)]


def next_round(trials: Sequence[Record], deadline: float) -> list[tuple[Candidate, str, Kernel]]:
    """Learn from the last round's `trials`. Returns new points, each with its space's fingerprint."""
    (search,) = _searches
    for trial in trials:
        search.observe(trial.candidate, trial.seconds)
    built = []
    for candidate in search.propose():
        if time.monotonic() < deadline:
            space = plan_for(candidate.task, candidate.family).space
            built.append((candidate, space.fingerprint, build_kernel(candidate)))
    return built


def learn(lessons: Lessons, records: Sequence[Record]) -> Lessons:
    """Add one problem's `records`, which are of one cache mode and have times."""
    shared = _shared_model(records[0].hardware, records[0].cache)
    for record in records:
        plan = plan_for(record.candidate.task, record.candidate.family)
        shared.observe(plan, plan.space.point(record.candidate.config), record.seconds or np.inf)
    priors = {family: prior for family in FAMILIES if (prior := shared.prior(family))}
    return Lessons([*lessons.winners, min(records, key=lambda x: x.seconds or np.inf)], priors)
