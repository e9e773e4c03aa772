"""The tuning loop of one case, which wires search, measurement and records together."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import numpy as np

from heron_tune.config import Case, Settings
from heron_tune.cost_model.features import Featurizer
from heron_tune.cost_model.learned import Training
from heron_tune.cost_model.transfer import SharedModel
from heron_tune.measure.estimate import EstimateRunner
from heron_tune.measure.runner import Runner, invite_vendor
from heron_tune.result import Result
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.hardware import Cpu
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.task import Task
from heron_tune.search.context import SearchContext
from heron_tune.search.portfolio import Portfolio
from heron_tune.store.history import fastest, valid_in
from heron_tune.store.library import Library
from heron_tune.store.logs import CaseFolder, Record, Run
from heron_tune.trial import Candidate, Outcome

from .finalists import keep_winner, no_kernel, result_of, run_finals, run_off_seconds
from .models import cost_model_for, steering
from .progress import Observer
from .seeds import WarmStart

logger = logging.getLogger("heron_tune")

ROUND = 32  # trials
FEWEST_ROUNDS, SMALLEST_ROUND = 4, 8  # only with a pretrained model, which ranks well from the start
ESTIMATED_ROUNDS = 12  # at most: the analytic model answers at once, so only the search takes time
NETWORK_BREADTH = 0.1  # of a lone case's first search, during which the builders would run out of work
FINALS_SECONDS = 1.5  # kept back from a time budget
RUN_OFF_SHARE = 0.15  # of a time budget: the most that is kept back for a run-off too


def training_for(settings: Settings, runner: Runner) -> Training:
    return Training(settings.cost_model_device, settings.device_id, settings.seed, runner.gpu_to_itself)


def round_size(settings: Settings, runner: Runner) -> int:
    return ROUND if runner.source == "measured" else max(ROUND, settings.max_trials // ESTIMATED_ROUNDS)


class CaseTuner:
    """`run` tunes the case from start to end. A network calls the steps itself, to mix its cases."""

    def __init__(
        self,
        case: Case,
        settings: Settings,
        runner: Runner,
        folder: CaseFolder,
        observer: Observer,
        features: Featurizer | None = None,
        shared: SharedModel | None = None,
        library: Library | None = None,
        warm: WarmStart | None = None,
    ) -> None:
        """The cases of a network have a `shared` model. A measured winner is added to the `library`.

        Studies give no `warm` start, whatever the settings say, so that no earlier run sways their findings.
        Nor do their finals have the vendor or a run-off.
        """
        self._started = time.monotonic()
        self._case, self._settings, self._runner = case, settings, runner
        self._is_study = warm is None
        races_vendor = settings.vendor and not self._is_study and not case.problem.rows
        self._warm = warm = warm or WarmStart()
        self._in_network = shared is not None
        self.folder, self._observer, self._library = folder, observer, library
        self.task = Task(case.problem, runner.hardware)
        runner.prepare(self.task)
        if races_vendor:
            invite_vendor(runner, self.task, settings.time_budget)
        plans = settings.plans(self.task)
        self._fingerprints = {x.family: plan_for(self.task, x.family).space.fingerprint for x in plans}
        self.records = self._earlier_records(plans)
        self._resumed = len(self.records)
        self._run = Run.after(self.records, settings.method, settings.seed)
        if others := {x.run.method for x in self.records if x.run} - {settings.method}:
            logger.warning(
                "Case %r resumes from trials of %s. To compare methods, give each its own --out.",
                *(case.name, " and ".join(sorted(others))),
            )
        self.best = min((x.seconds for x in self.records if x.seconds), default=None)
        self.pending: dict[Future[Record], Future[Outcome]] = {}  # keyed by the future of its log record
        self._exhausted = False
        self.converged = False  # set by a network, which then gives its time to other cases
        self._seconds = dict.fromkeys(("build", "run", "waiting", "finals"), 0.0)
        self._reported = (0.0, 0.0, 0.0)

        # With few trials, each round is small and waits for the last, so that it learns from all before it.
        small = max(settings.max_trials // FEWEST_ROUNDS, SMALLEST_ROUND)
        guided = warm.model and runner.source == "measured" and settings.method != "CRAND"
        self._small_round = small if guided and small < ROUND else None

        rng, training = np.random.default_rng([settings.seed, self._resumed]), training_for(settings, runner)
        models = [cost_model_for(x, settings, training, features or warm.features) for x in plans]
        breadth = NETWORK_BREADTH if self._in_network else 1
        contexts = [
            SearchContext(plan, model, rng, settings.temperature, self._small_round or ROUND, breadth)
            for plan, model in zip(plans, models, strict=True)
        ]
        self._seeds = warm.seeds(self.task)
        shared = None if settings.has_own_model else shared  # it corrects only our own estimate
        self._search = Portfolio(
            contexts, settings.method, shared, self._seeds, warm.known_families(self.task)
        )
        for record in self.records:
            self._search.observe(record.candidate, record.seconds)

    def _earlier_records(self, plans: Sequence[Plan]) -> list[Record]:
        history = self.folder.history(self.task, self._runner.source, self._settings.cache)
        records = [history[place] for place in sorted(x for plan in plans for x in valid_in(plan, history))]
        if isinstance(self._runner, EstimateRunner):  # logged estimates may come from another model
            fresh = self._runner.estimates([x.candidate for x in records])
            records = [
                dataclasses.replace(x, seconds=x.seconds and new)
                for x, new in zip(records, fresh, strict=True)
            ]
        # If nothing ever worked, the machine was at fault rather than the points: try them again.
        return records if any(x.seconds for x in records) else []

    def run(self, deadline: float | None) -> Result:
        self._observer.case_started(self._case.name, self._resumed, self._settings.max_trials, deadline)
        spare = RUN_OFF_SHARE * (deadline - time.monotonic()) if deadline else math.inf
        try:
            self._explore(deadline and deadline - FINALS_SECONDS - self._run_off(spare))
            self._runner.abandon()
            result = self.finish(spare)
        except KeyboardInterrupt:
            if so_far := self.best_so_far():
                self._observer.case_finished(so_far)
            raise
        self._observer.case_finished(result)
        return result

    def _explore(self, deadline: float | None) -> None:
        """Keep the runner fed until there is a reason to stop."""
        while True:
            # However small the budget, it cannot end the run before there is a kernel to report.
            left = deadline - time.monotonic() if deadline and self.best else None
            if left is not None and left <= 0:
                return
            if self.can_propose:
                self.start_round(round_size(self._settings, self._runner))
            if not self.pending:
                return
            start = time.monotonic()
            done, _ = wait(self.pending, left, FIRST_COMPLETED)
            self.collect(done, time.monotonic() - start)

    @property
    def trials(self) -> int:
        """How many trials have finished or are pending."""
        return len(self.records) + len(self.pending)

    @property
    def unfinished(self) -> bool:
        """True while there are points left that it may try."""
        return self.trials < self._settings.max_trials and not (self._exhausted or self.converged)

    @property
    def awaits_small_round(self) -> bool:
        """True until a small round has ended. Meanwhile the runner has room for other cases."""
        return bool(self._small_round and self.pending)

    @property
    def can_propose(self) -> bool:
        """True when few enough trials are pending to propose another batch."""
        return self.unfinished and not self.awaits_small_round and len(self.pending) <= self._runner.appetite

    def start_round(self, size: int, hints: Sequence[Candidate] = ()) -> None:
        wanted = min(self._small_round or size, self._settings.max_trials - self.trials)
        self._report_round()
        candidates = self._search.propose(wanted, hints)
        self._exhausted = len(candidates) < wanted
        self._submit(candidates)

    def start_borrowed_round(self, size: int, hints: Sequence[Candidate]) -> None:
        """Try only other tasks' winners, when there is no time to search. There may be none to try."""
        self._submit(self._search.borrow(min(size, self._settings.max_trials - self.trials), hints))

    def _submit(self, candidates: Sequence[Candidate]) -> None:
        for candidate, trial in zip(candidates, self._runner.submit(candidates), strict=True):
            logged = self.folder.journal.follow(trial, functools.partial(self._record_of, candidate))
            self.pending[logged] = trial

    def _report_round(self) -> None:
        if len(self.records) == self._resumed:
            return
        totals = self._search.search_seconds, self._seconds["waiting"], self._search.train_seconds
        search, measure, train = (now - before for now, before in zip(totals, self._reported, strict=True))
        best = self.best if self._runner.source == "measured" else None
        self.folder.add_round(search, measure, train, time.monotonic() - self._started, best)
        self._reported = totals

    def _record_of(self, candidate: Candidate, outcome: Outcome) -> Record:
        space = self._fingerprints[candidate.family]
        return Record.of(candidate, outcome, space, self._settings.cache, self._runner.source, self._run)

    def collect(self, done: set[Future[Record]], waited: float = 0.0) -> None:
        """Keep the outcomes of its own trials among `done`."""
        self._seconds["waiting"] += waited
        for future in [x for x in self.pending if x in done]:  # in the order of proposal
            self._keep(future.result(), self.pending.pop(future).result())
        if self.best is None and len(self.records) >= ROUND:
            raise no_kernel(self.task, [x.failure for x in self.records if x.failure])

    def _keep(self, record: Record, outcome: Outcome) -> None:
        self.records.append(record)
        self._search.observe(record.candidate, outcome.seconds)
        self.best = min(filter(None, (self.best, outcome.seconds)), default=None)
        self._seconds["build"] += outcome.build_seconds
        self._seconds["run"] += outcome.run_seconds
        self._observer.trial_finished(record, len(self.records), self.best)

    def release_resources(self) -> None:
        """Close the log and free most of the memory, until they are next needed."""
        self._search.release_memory()
        self.folder.journal.rest()

    def finish(self, spare: float = 0) -> Result:
        """Run the finals, with a run-off if there are seconds to `spare`, and keep the winner's files."""
        self._stop_collecting()
        self._report_round()
        if not (self._search.trained_on or self._in_network):  # so that the shortest run says where it trains
            self._search.train()
        start = time.monotonic()
        winner, outcome = run_finals(self._runner, self.task, self.records, self._run_off(spare))
        self._seconds["finals"] = time.monotonic() - start
        assert outcome.seconds and outcome.source_code
        equations = str(plan_for(self.task, winner.family).space)
        result = self._result(winner, outcome.seconds, self._stopped_by, outcome)
        source_file = "best.ll" if isinstance(self.task.hardware, Cpu) else "best.cu"
        self.folder.keep_best(result.to_json(), source_file, outcome.source_code, equations)
        if self._library and self._runner.source == "measured":
            keep_winner(self._library, record := self._record_of(winner, outcome))
            self._warm.remember(record)
        return result

    def _run_off(self, spare: float) -> float:
        return 0 if self._is_study else run_off_seconds(self._runner, self.task, spare)

    def finish_without_finals(self) -> Result:
        """For a piece of a range, whose finals are those of the range's table."""
        self._stop_collecting()
        self._report_round()
        if not (self.best and (leaders := fastest(self.task, self.records, 1))):
            raise no_kernel(self.task, [x.failure for x in self.records if x.failure])
        return self._result(leaders[0], self.best, self._stopped_by)

    def best_so_far(self) -> Result | None:
        self._stop_collecting()
        leaders = fastest(self.task, self.records, 1)
        return self._result(leaders[0], self.best, "interrupted") if self.best and leaders else None

    def _stop_collecting(self) -> None:
        """Stop logging trials, and collect those that are already in the log."""
        self.folder.journal.stop_following()
        for future in [x for x in self.pending if x.done() and not x.exception()]:
            self._keep(future.result(), self.pending.pop(future).result())

    @property
    def _stopped_by(self) -> str:
        if self.converged and self.trials < self._settings.max_trials:
            return "converged"
        if self.pending or self.unfinished:
            return "time_budget"
        return "exhausted" if self._exhausted else "max_trials"

    def _result(
        self, winner: Candidate, seconds: float, stopped_by: str, final: Outcome | None = None
    ) -> Result:
        spent = {"total": time.monotonic() - self._started, **self._seconds}
        spent |= {"search": self._search.search_seconds, "train": self._search.train_seconds}
        if self._in_network:  # the time since it opened went mostly to other cases
            spent["total"] = sum(spent[phase] for phase in ("search", "train", "waiting", "finals"))
        return result_of(
            self._case.name,
            winner,
            seconds,
            self.records,
            source=self._runner.source,
            cache=self._settings.cache,
            final=final,
            count=self._case.weight if self._in_network else None,
            records=self.folder.log_path,
            new_trials=len(self.records) - self._resumed,
            stopped_by=stopped_by,
            warm_start=self._warm.summary(self.task, self._seeds if self._search.learns else ()),
            cost_model=steering(self._settings) if self._settings.user_code else None,
            cost_model_device=self._search.trained_on,
            seconds={phase: round(value, 3) for phase, value in spent.items()},
        )
