"""The tuning loop, which wires search, measurement and records together."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import numpy as np

from heron_tune.config import Case, Settings, Workload
from heron_tune.config.values import located
from heron_tune.cost_model.device import require_device
from heron_tune.cost_model.features import Featurizer, features_of
from heron_tune.cost_model.learned import CostModel, Training
from heron_tune.finals import no_kernel, result_of, run_finals
from heron_tune.logged import fastest
from heron_tune.measure.runner import Runner
from heron_tune.progress import Observer
from heron_tune.records import CaseFolder, Record
from heron_tune.result import Result
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.pins import pinned_plans
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.task import Task
from heron_tune.search import Ground, Portfolio
from heron_tune.trial import Candidate, Outcome

ROUND = 32  # trials
ESTIMATED_ROUNDS = 12  # at most: the analytic model answers at once, so only the search takes time
FINALS_SECONDS = 1.5  # kept back from a time budget


def tune_workload(workload: Workload, runner: Runner, observer: Observer, started: float) -> list[Result]:
    """`started` is when the time budget began, on the clock of `time.monotonic`."""
    settings = workload.settings
    require_device(settings.cost_model_device, settings.device_id)
    for case in workload.cases:  # refuse a bad last case now, not after tuning the others
        with located(f"case {case.name!r:.80}"):
            pinned_plans(task := Task(case.problem, runner.hardware), settings.family, settings.set)
            runner.admit(task)

    results = []
    for number, case in enumerate(workload.cases):
        deadline = None
        if settings.time_budget:
            now = time.monotonic()
            deadline = now + (started + settings.time_budget - now) / (len(workload.cases) - number)
        with contextlib.closing(CaseFolder(settings.out, case.name)) as folder:
            results.append(CaseTuner(case, settings, runner, folder, observer).run(deadline))
    return results


class CaseTuner:
    def __init__(
        self,
        case: Case,
        settings: Settings,
        runner: Runner,
        folder: CaseFolder,
        observer: Observer,
        features: Featurizer = features_of,
    ) -> None:
        self._started = time.monotonic()
        self._name, self._settings, self._runner = case.name, settings, runner
        self._folder, self._observer = folder, observer
        self._task = Task(case.problem, runner.hardware)
        runner.prepare(self._task)
        plans = pinned_plans(self._task, settings.family, settings.set)
        self._records = self._earlier_records(plans)
        self._resumed = len(self._records)
        self._best = min((x.seconds for x in self._records if x.seconds), default=None)
        self._pending: dict[Future[Outcome], Candidate] = {}
        self._seconds = dict.fromkeys(("build", "run", "waiting", "finals"), 0.0)
        self._reported = (0.0, 0.0, 0.0)

        training = Training(
            settings.cost_model_device, settings.device_id, settings.seed, runner.gpu_to_itself
        )
        rng = np.random.default_rng([settings.seed, self._resumed])
        models = [CostModel(plan, settings.cold, training, features) for plan in plans]
        self._search = Portfolio([Ground(x, rng, settings.temperature) for x in models], settings.method)
        for record in self._records:
            self._search.observe(record.candidate, record.seconds)

    def run(self, deadline: float | None) -> Result:
        self._observer.case_started(self._name, self._resumed, self._settings.max_trials, deadline)
        try:
            stopped_by = self._explore(deadline and deadline - FINALS_SECONDS)
            self._runner.abandon()
            self._search.train()
            start = time.monotonic()
            winner, outcome = run_finals(self._runner, self._task, self._records)
            self._seconds["finals"] = time.monotonic() - start
        except KeyboardInterrupt:
            if self._best and (leaders := fastest(self._task, self._records, 1)):
                self._observer.case_finished(self._result(leaders[0], self._best, "interrupted"))
            raise
        assert outcome.seconds and outcome.source_code
        result = self._result(winner, outcome.seconds, stopped_by)
        equations = str(plan_for(self._task, winner.family).space)
        self._folder.keep_best(result.to_json(), outcome.source_code, equations)
        self._observer.case_finished(result)
        return result

    def _earlier_records(self, plans: Sequence[Plan]) -> list[Record]:
        spaces = {plan.family: plan.space for plan in plans}
        history = self._folder.history(self._task, self._runner.source, self._settings.cache)
        records = [
            x
            for x in history
            if (space := spaces.get(x.candidate.family)) and space.allows(x.candidate.config)
        ]
        # If nothing ever worked, the machine was at fault rather than the points: try them again.
        return records if any(x.seconds for x in records) else []

    def _explore(self, deadline: float | None) -> str:
        """Keep the runner fed until there is a reason to stop. Returns that reason."""
        limit, exhausted = self._settings.max_trials, False
        size = ROUND if self._runner.source == "measured" else max(ROUND, limit // ESTIMATED_ROUNDS)
        while True:
            # However small the budget, it cannot end the run before there is a kernel to report.
            left = deadline - time.monotonic() if deadline and self._best else None
            if left is not None and left <= 0:
                stopped_by = "time_budget"
                break
            wanted = min(size, limit - len(self._records) - len(self._pending))
            if wanted > 0 and not exhausted and len(self._pending) <= self._runner.appetite:
                self._report_round()
                candidates = self._search.propose(wanted)
                exhausted = len(candidates) < wanted
                self._pending |= zip(self._runner.submit(candidates), candidates, strict=True)
            if not self._pending:
                stopped_by = "exhausted" if exhausted else "max_trials"
                break
            self._collect(left)
        self._report_round()
        return stopped_by

    def _collect(self, timeout: float | None) -> None:
        start = time.monotonic()
        done, _ = wait(self._pending, timeout, FIRST_COMPLETED)
        self._seconds["waiting"] += time.monotonic() - start
        for future in [x for x in self._pending if x in done]:  # in the order of proposal
            self._keep(self._pending.pop(future), future.result())
        if self._best is None and len(self._records) >= ROUND:
            raise no_kernel(self._task, [x.failure for x in self._records if x.failure])

    def _keep(self, candidate: Candidate, outcome: Outcome) -> None:
        space = plan_for(self._task, candidate.family).space.fingerprint
        record = Record.of(candidate, outcome, space, self._settings.cache, self._runner.source)
        self._folder.append(record)
        self._records.append(record)
        self._search.observe(candidate, outcome.seconds)
        self._best = min(filter(None, (self._best, outcome.seconds)), default=None)
        self._seconds["build"] += outcome.build_seconds
        self._seconds["run"] += outcome.run_seconds
        self._observer.trial_finished(record, len(self._records), self._best)

    def _report_round(self) -> None:
        if len(self._records) == self._resumed:
            return
        totals = self._search.search_seconds, self._seconds["waiting"], self._search.train_seconds
        search, measure, train = (now - before for now, before in zip(totals, self._reported, strict=True))
        best = self._best if self._runner.source == "measured" else None
        self._folder.add_round(search, measure, train, time.monotonic() - self._started, best)
        self._reported = totals

    def _result(self, winner: Candidate, seconds: float, stopped_by: str) -> Result:
        spent = {"total": time.monotonic() - self._started, **self._seconds}
        spent |= {"search": self._search.search_seconds, "train": self._search.train_seconds}
        return result_of(
            self._name,
            winner,
            seconds,
            self._records,
            source=self._runner.source,
            cache=self._settings.cache,
            records=self._folder.log_path,
            new_trials=len(self._records) - self._resumed,
            stopped_by=stopped_by,
            cost_model_device=self._search.trained_on,
            seconds={phase: round(value, 3) for phase, value in spent.items()},
        )
