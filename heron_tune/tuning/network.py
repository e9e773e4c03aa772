"""Tune the cases of a network together, under one budget, each learning from the others.

One runner is fed with rounds of many cases, so that it never idles between them. A range of M joins in
as its pieces.
"""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from heron_tune.config import Case, Workload
from heron_tune.config.loader import is_network
from heron_tune.cost_model.transfer import SharedModel
from heron_tune.measure.runner import NetworkRunner, Runner, mixing
from heron_tune.result import Result
from heron_tune.schedules.errors import HeronTuneError, JobError
from heron_tune.schedules.task import Task
from heron_tune.search.similarity import nearest_first
from heron_tune.store.library import Library
from heron_tune.store.logs import CaseFolder, OutputFolder, Record
from heron_tune.store.ranges import MOST_KERNELS, part_of
from heron_tune.trial import Candidate

from .budget import BORROWED_ROUND, Budget, expected_gain, has_converged, least_seconds
from .case import FINALS_SECONDS, ROUND, CaseTuner, round_size, training_for
from .finalists import for_each_name
from .progress import Observer
from .ranges import RangeTuner
from .seeds import WarmStart

logger = logging.getLogger("heron_tune")

LOOKAHEAD = 2  # times the runner's appetite, so that it has work while a case is opened
MOST_ACTIVE = 24  # layers that keep their log open and their samplers in memory
PEERS = 4  # the most similar layers, which a layer is compared with and borrows from
FIRST_ROUND_HINTS = 2  # from each peer; in later rounds, only its best


class Layer:
    """One distinct problem of a network, and all the cases that name it."""

    def __init__(
        self, cases: Sequence[Case], tuner: CaseTuner, cold: bool, weight: float | None = None
    ) -> None:
        """`tuner` writes to the first case's folder."""
        self.cases, self.tuner = cases, tuner
        self.weight = weight or sum(case.weight for case in cases)
        self.results: list[Result] = []
        self._roofline = least_seconds(tuner.task, cold)

    @property
    def roofline_share(self) -> float:
        return self._roofline / (self.tuner.best or math.inf)

    @property
    def trial_seconds(self) -> list[float]:
        """In order; infinite for a failure."""
        return [record.seconds or math.inf for record in self.tuner.records]

    def expected_saving(self, peers: Sequence["Layer"]) -> float:
        """Seconds that one more round may take off the network's total."""
        tuner = self.tuner
        if not tuner.best:
            return 0
        seconds, shares = self.trial_seconds, [peer.roofline_share for peer in peers]
        return (
            self.weight * tuner.best * expected_gain(seconds, len(tuner.pending), self.roofline_share, shares)
        )

    def leaders(self, count: int) -> list[Candidate]:
        worked = [record for record in self.tuner.records if record.seconds]
        return [record.candidate for record in sorted(worked, key=lambda x: x.seconds or 0)[:count]]

    def finish(self, allowance: float | None) -> None:
        spare = math.inf if allowance is None else allowance - FINALS_SECONDS
        self.results = for_each_name(self.tuner.finish(spare), self.cases)

    def finish_early(self) -> None:
        if not self.results and (result := self.tuner.best_so_far()):
            self.results = for_each_name(result, self.cases)


class NetworkTuner:
    def __init__(
        self, workload: Workload, runner: Runner, observer: Observer, started: float, warm: WarmStart
    ) -> None:
        self._cases, self._settings = workload.cases, workload.settings
        self._runner, self._observer, self._warm = runner, observer, warm
        distinct: dict[Task, list[Case]] = {}
        for case in workload.cases:
            distinct.setdefault(Task(case.problem, runner.hardware), []).append(case)
        named = {task: cases for task, cases in distinct.items() if not task.problem.rows}
        ranges = (cases for task, cases in distinct.items() if task.problem.rows)
        self._ranges = [RangeTuner(x, self._settings, runner, is_network(self._cases)) for x in ranges]
        for whole in self._ranges:
            for piece in whole.pieces:
                named.setdefault(piece, [part_of(whole.cases[0].name, piece.problem)])
        self._tasks, self._unopened = list(named), list(named.items())
        self._nearest = dict(zip(self._tasks, nearest_first(self._tasks), strict=True))
        self._layers: dict[Task, Layer] = {}  # opened and not failed, in the order of their last round
        self._out, self._folders = OutputFolder(self._settings.out), contextlib.ExitStack()
        self._errors: list[HeronTuneError] = []
        self._new_trials, self._lookahead = 0, LOOKAHEAD * runner.appetite
        self._starved = False  # whether the runner ran short of trials during the last round's search
        self._shared = SharedModel(self._settings.cold, training_for(self._settings, runner), warm.features)
        self._budget = Budget(started, self._settings.time_budget, len(named))

    def run(self) -> list[Result]:
        """A case that fails stops no other: its error is raised once they have been reported."""
        self._observer.network_started(self._cases, self._budget.end if self._budget.limited else None)
        try:
            with mixing(self._runner, self._tasks):
                self._explore()
                self._runner.abandon()
                self._run_finals()
        except KeyboardInterrupt:
            self._keep_best_so_far()
            raise
        finally:
            results = self._close()
        if self._errors:
            raise self._errors[0]
        return results

    def _explore(self) -> None:
        while self._budget.left_for_trials > 0 or self._total is None:
            fed = len(self._in_flight) <= self._lookahead and self._feed()
            if not (fed or self._in_flight):
                return
            self._collect(block=not fed)
            self._announce("opening" if self._unopened else "tuning")

    def _feed(self) -> bool:
        """Start the round that is most needed, if any is."""
        if self._unopened:
            self._open(*self._unopened.pop(0))
            return True
        unfinished = [layer for layer in self._layers.values() if layer.tuner.unfinished]
        # However small the budget, it cannot end the run before every case has a kernel to report.
        without_kernel = [layer for layer in unfinished if not layer.tuner.best and not layer.tuner.pending]
        ready = [layer for layer in unfinished if layer.tuner.best and not layer.tuner.awaits_small_round]
        if chosen := without_kernel[0] if without_kernel else self._next_layer(ready):
            with self._dropping_on_failure(chosen.tuner.task, chosen.cases):
                self._start_round(chosen, round_size(self._settings, self._runner))
        return chosen is not None

    def _next_layer(self, layers: list[Layer]) -> Layer | None:
        if not layers or self._budget.left_for_trials <= 0:
            return None
        if not self._budget.limited:  # every case will get its trials, so stay with the active ones
            return next((layer for layer in reversed(layers) if layer.tuner.can_propose), None)
        best = max(layers, key=lambda layer: layer.expected_saving(self._peers(layer)))
        # While it cannot propose, its pending trials keep the runner busy, so no other case takes its turn.
        return best if best.tuner.can_propose else None

    def _open(self, task: Task, cases: list[Case]) -> None:
        settings, ranges = self._settings, [x for x in self._ranges if task in x.pieces]
        for whole in ranges:
            whole.folder = whole.folder or self._open_folder(whole.cases)
        folder = ranges[0].folder if ranges and ranges[0].folder else self._open_folder(cases)
        self._out.expect(task.problem, folder.log_path)
        with self._dropping_on_failure(task, cases):
            tuner = CaseTuner(
                cases[0],
                settings,
                self._runner,
                folder,
                self._observer,
                shared=self._shared,
                library=Library(),
                warm=self._warm,
            )
            self._layers[task] = layer = Layer(
                cases, tuner, settings.cold, sum(x.weight_of(task) for x in ranges)
            )
            self._judge_convergence(layer)
            self._start_first_round(layer)
        self._release_idle_layers()

    def _open_folder(self, cases: Sequence[Case]) -> CaseFolder:
        folder = self._out.open([case.name for case in cases], cases[0].problem)
        self._folders.callback(folder.close)
        return folder

    def _start_first_round(self, layer: Layer) -> None:
        tuner, size = layer.tuner, self._budget.first_round_size(len(self._unopened) + 1, self._new_trials)
        if not tuner.can_propose or tuner.trials >= size:  # an earlier run has done it
            return
        if not self._budget.has_time_to_search(len(self._unopened)):
            tuner.start_borrowed_round(BORROWED_ROUND, self._hints(layer))
            self._new_trials += len(tuner.pending)
            if tuner.trials:
                return
        self._start_round(layer, size)

    def _start_round(self, layer: Layer, size: int) -> None:
        """A larger round costs no more search, so rounds grow while the runner has to wait for it."""
        trials, earlier = layer.tuner.trials, self._in_flight
        if self._starved and self._budget.left_for_trials > 0:
            size = max(size, ROUND if self._unopened else self._lookahead)
        layer.tuner.start_round(size, self._hints(layer))
        self._starved = sum(not future.done() for future in earlier) <= self._runner.appetite // 2
        self._new_trials += layer.tuner.trials - trials
        self._layers[layer.tuner.task] = self._layers.pop(layer.tuner.task)
        self._release_idle_layers()

    def _release_idle_layers(self) -> None:
        for idle in list(self._layers.values())[:-MOST_ACTIVE]:
            idle.tuner.release_resources()

    def _peers(self, layer: Layer) -> list[Layer]:
        others = (self._layers.get(self._tasks[place]) for place in self._nearest[layer.tuner.task])
        return list(itertools.islice((x for x in others if x and x.tuner.best), PEERS))

    def _hints(self, layer: Layer) -> list[Candidate]:
        each = FIRST_ROUND_HINTS if layer.tuner.trials < ROUND else 1
        leaders = [peer.leaders(each) for peer in self._peers(layer)]
        return [hint for rank in itertools.zip_longest(*leaders) for hint in rank if hint]

    def _collect(self, block: bool) -> None:
        left = self._budget.left_for_trials
        patience = left if self._budget.limited and left > 0 else None
        start = time.monotonic()
        done, _ = wait(self._in_flight, patience if block else 0, FIRST_COMPLETED)
        waited = time.monotonic() - start
        advanced = [layer for layer in self._layers.values() if not done.isdisjoint(layer.tuner.pending)]
        for layer in advanced:
            with self._dropping_on_failure(layer.tuner.task, layer.cases):
                layer.tuner.collect(done, waited / len(advanced))
            self._judge_convergence(layer)

    def _judge_convergence(self, layer: Layer) -> None:
        """With no time budget, the user has asked for `max_trials`."""
        layer.tuner.converged = self._budget.limited and has_converged(layer.trial_seconds)

    def _run_finals(self) -> None:
        layers = [x for task, x in self._layers.items() if not task.problem.rows]
        ranges = [x for x in self._ranges if self._layers.keys() >= set(x.pieces)]
        turns = [min(len(x.pieces), MOST_KERNELS) for x in ranges]
        for place, layer in enumerate(layers, 1):
            self._announce(f"finals, {place} of {len(layers) + len(ranges)}")
            turn_of_layer = self._finals_turn(sum(turns), len(layers) - place)
            with turn_of_layer as allowance, self._dropping_on_failure(layer.tuner.task, layer.cases):
                layer.finish(allowance)
        for place, whole in enumerate(ranges, 1):
            self._announce(f"finals, {len(layers) + place} of {len(layers) + len(ranges)}")
            turn = functools.partial(self._finals_turn, sum(turns[place:]))
            try:
                whole.finish(self._tuners_of(whole), turn, self._warm.remember)
            except JobError as error:
                logger.warning("Case %r is left out: %s", whole.cases[0].name, error)
                self._errors.append(error)
        if (late := time.monotonic() - self._budget.end) > 0:
            logger.warning("Giving every case a checked kernel took %.1f s more than the time budget.", late)

    @contextlib.contextmanager
    def _finals_turn(self, *later: int) -> Iterator[float | None]:
        """Fit one race into its share of the time that is left, which it yields. `later` turns follow it."""
        remaining, start = 1 + sum(later), time.monotonic()
        effort = self._budget.finals_effort(remaining)
        if isinstance(self._runner, NetworkRunner):
            self._runner.shorten_finals(effort)
        yield self._budget.finals_allowance(remaining) if self._budget.limited else None
        self._budget.finals_took(time.monotonic() - start, effort)

    def _tuners_of(self, whole: RangeTuner) -> list[CaseTuner]:
        return [self._layers[x].tuner for x in whole.pieces if x in self._layers]

    @contextlib.contextmanager
    def _dropping_on_failure(self, task: Task, cases: Sequence[Case]) -> Iterator[None]:
        """A layer that fails is left out, and its error is kept for the end of the run."""
        try:
            yield
        except HeronTuneError as error:
            has_success = any(x.tuner.best for x in self._layers.values())
            if isinstance(error, JobError) and self._errors and not has_success:
                raise  # after two failures and no success, the machine is at fault
            logger.warning("Case %r is left out: %s", cases[0].name, error)
            self._errors.append(error)
            if layer := self._layers.pop(task, None):
                layer.tuner.release_resources()

    def _keep_best_so_far(self) -> None:
        """After an interruption, each layer reports its best trial with no final timing."""
        self._runner.abandon()
        for task, layer in self._layers.items():
            if not task.problem.rows:
                layer.finish_early()
        for whole in self._ranges:
            whole.finish_early(self._tuners_of(whole))

    def _close(self) -> list[Result]:
        self._folders.close()
        found = [x.results for x in self._layers.values()] + [x.results for x in self._ranges]
        named = {result.name: result for results in found for result in results}
        results = [named[case.name] for case in self._cases if case.name in named]
        for result in results:
            self._observer.case_finished(result)
        return results

    @property
    def _in_flight(self) -> list[Future[Record]]:
        return [future for layer in self._layers.values() for future in layer.tuner.pending]

    @property
    def _total(self) -> float | None:
        times = [layer.weight * (layer.tuner.best or 0) for layer in self._layers.values()]
        return sum(times) if all(times) and not self._unopened else None

    def _announce(self, stage: str) -> None:
        trials = sum(len(layer.tuner.records) for layer in self._layers.values())
        total = None if self._errors else self._total
        self._observer.network_advanced(stage, trials, len(self._tasks) * self._settings.max_trials, total)
