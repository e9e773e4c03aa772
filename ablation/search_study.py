"""Compare the search methods: replayed on spaces that were measured whole, or live on a GPU."""

import argparse
import contextlib
import dataclasses
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from ablation.measured_spaces import EXHAUSTIVE, SAMPLED, MeasuredSpace
from heron_tune.cli.arguments import Parser, count
from heron_tune.cli.console import ProgressBar
from heron_tune.cli.main import guarded
from heron_tune.config import Case, Settings
from heron_tune.cost_model.features import features_of, variables_only
from heron_tune.measure.runner import Runner
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.search.portfolio import METHODS
from heron_tune.store.logs import CaseFolder, Record
from heron_tune.support.text import duration
from heron_tune.trial import PROVENANCE, Candidate, Failure, Outcome, Source
from heron_tune.tuning.case import CaseTuner
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.target import open_runner

_FAILED = Outcome(failure=Failure("replayed_failure", "it failed when the space was measured"))

CLOSE = 1.02  # a time within this factor of the best counts as reaching it
REPLAY_SEEDS, LIVE_SEEDS = 20, 3
LIVE_METHODS = "CGA", "GA", "CRANDS"
LIVE_SHAPES = (
    (768, 2048, 1536),
    (48, 5120, 2560),
    (3000, 1280, 640),
)  # one wave, a skinny one, and several waves


class ReplayRunner:
    """Looks each trial's time up in a measured space, so it needs no GPU."""

    source: Source = "measured"
    appetite = 0
    finalists = 1

    def __init__(self, space: MeasuredSpace) -> None:
        self.hardware = space.plan.task.hardware
        self._space = space

    def admit(self, task: Task) -> None:
        pass

    def prepare(self, task: Task) -> None:
        pass

    def submit(self, candidates: Sequence[Candidate]) -> list[Future[Outcome]]:
        futures: list[Future[Outcome]] = [Future() for _ in candidates]
        for future, outcome in zip(futures, self.confirm(candidates), strict=True):
            future.set_result(outcome)
        return futures

    def abandon(self) -> None:
        pass

    def confirm(self, candidates: Sequence[Candidate]) -> list[Outcome]:
        times = (self._space.seconds[self._space.plan.space.point(x.config)] for x in candidates)
        return [Outcome(x, source_code="// Replayed: nothing was built.\n") if x else _FAILED for x in times]

    def gpu_to_itself(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def close(self) -> None:
        pass


class _Reached(Exception):
    pass


class _StopWhenClose(Observer):
    def __init__(self, optimum: float) -> None:
        self.trials = 0
        self._goal = CLOSE * optimum

    def trial_finished(self, record: Record, trials: int, best: float | None) -> None:
        self.trials = trials
        if best and best <= self._goal:
            raise _Reached


def replayed_trials(space: MeasuredSpace, method: str, seed: int, prior: bool) -> int:
    """The trials that the tuner needs to come close to the optimum.

    Without `prior`, the cost model has no analytic estimate, as Heron's has none.
    """
    case = Case("replay", space.plan.task.problem)
    settings = space.restriction.narrowed(Settings(method=method, seed=seed, max_trials=len(space.seconds)))
    watch, features = _StopWhenClose(space.optimum), features_of if prior else variables_only
    with (
        tempfile.TemporaryDirectory() as out,
        contextlib.closing(CaseFolder(Path(out), case.name)) as folder,
        contextlib.suppress(_Reached),
    ):
        CaseTuner(case, settings, ReplayRunner(space), folder, watch, features).run(deadline=None)
    return watch.trials


@dataclass(frozen=True)
class LiveRun:
    needed: float  # trials to come close to the best time of any run; infinite if it never did
    ratio: float  # its best time, as a multiple of that one


def live_runs(
    case: Case, methods: Sequence[str], seeds: int, settings: Settings, runner: Runner, observer: Observer
) -> dict[str, list[LiveRun]]:
    """A run of each method for each seed. No optimum is known, so the best time of all stands in for it."""
    histories: dict[str, list[list[float]]] = {method: [] for method in methods}
    for seed in range(seeds):  # the methods take turns, so that a GPU that warms up slows them alike
        for method, runs in histories.items():
            chosen = dataclasses.replace(settings, method=method, seed=seed)
            # Each run has its own folder, or it would resume from another's records.
            with contextlib.closing(CaseFolder(settings.out / method / f"seed-{seed}", case.name)) as folder:
                (tuner := CaseTuner(case, chosen, runner, folder, observer)).run(deadline=None)
            runs.append([x.seconds or math.inf for x in tuner.records[: settings.max_trials]])
    best = min(min(history) for runs in histories.values() for history in runs)
    return {
        method: [LiveRun(_first_within(x, CLOSE * best), min(x) / best) for x in runs]
        for method, runs in histories.items()
    }


def _first_within(history: Sequence[float], goal: float) -> float:
    return next((trial for trial, seconds in enumerate(history, 1) if seconds <= goal), math.inf)


def replay(arguments: argparse.Namespace) -> None:
    seeds = arguments.seeds or REPLAY_SEEDS
    for name in EXHAUSTIVE:
        space = MeasuredSpace.load(arguments.data / f"{name}.json")
        task, close = space.plan.task, sum(x <= CLOSE * space.optimum for x in space.seconds.values() if x)
        print(f"\n{name}: {task.problem}, measured on the {task.hardware.name}; warm start off")
        print(f"{len(space.seconds)} points, {close} within 2% of the optimum, {duration(space.optimum)}")
        print(f"Trials to reach one, over {seeds} seeds: median (quartiles)")
        print(f"{'':8}{'with the analytic prior':>26}{'without it':>26}")
        for method in arguments.method or METHODS:
            cells = []
            for prior in (True, False):
                trials = [replayed_trials(space, method, seed, prior) for seed in range(seeds)]
                cells.append("{:g} ({:.0f} to {:.0f})".format(*np.percentile(trials, (50, 25, 75))))
            print(f"{method:8}{cells[0]:>26}{cells[1]:>26}", flush=True)


def measure(arguments: argparse.Namespace) -> None:
    with contextlib.closing(open_runner(Settings(runner="gpu"))) as runner, ProgressBar(False) as bar:
        for name, restriction in (EXHAUSTIVE | SAMPLED).items():
            if name in arguments.space:
                space = MeasuredSpace.measure(restriction, runner, arguments.out / f"{name}.txt", bar)
                space.save(arguments.data / f"{name}.json")


def live(arguments: argparse.Namespace) -> None:
    methods, seeds = arguments.method or LIVE_METHODS, arguments.seeds or LIVE_SEEDS
    settings = Settings(runner=arguments.runner, out_name=str(arguments.out), max_trials=arguments.trials)
    with contextlib.closing(open_runner(settings)) as runner:
        for shape in arguments.shape or LIVE_SHAPES:
            case = Case("x".join(map(str, shape)), Problem("gemm", tuple(shape)))
            with ProgressBar(False) as bar:
                runs = live_runs(case, methods, seeds, settings, runner, bar)
            how = f"{PROVENANCE[runner.source]} the {runner.hardware.name}"
            print(f"\n{case.problem}: every family's whole space, {how}; warm start off")
            _print_live(runs, arguments.trials)


def _print_live(runs: dict[str, list[LiveRun]], most: int) -> None:
    def shown(trials: float) -> str:
        return f"{trials:g}" if math.isfinite(trials) else f">{most}"

    print("Trials to within 2% of the best of all runs, and the median run's best as a multiple of it")
    print(f"{'':8}{'median':>8}{'best':>9}  each seed")
    for method, own in runs.items():
        median, each = statistics.median(x.needed for x in own), ", ".join(shown(x.needed) for x in own)
        ratio = statistics.median(x.ratio for x in own)
        print(f"{method:8}{shown(median):>8}{ratio:>8.3f}x  {each}", flush=True)


def main() -> int:
    jobs = {"replay": replay, "measure": measure, "live": live}
    parser = Parser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=jobs, default="replay", help="only replay needs no GPU")
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data", help="measured spaces")
    parser.add_argument("--out", type=Path, default=Path("out/search_study"), help="for the logs")
    parser.add_argument(
        "--method", nargs="+", type=str.upper, choices=METHODS, help="default: all; live: CGA GA CRANDS"
    )
    spaces = [*EXHAUSTIVE, *SAMPLED]
    parser.add_argument("--space", nargs="+", choices=spaces, default=spaces, help="measure: only these")
    parser.add_argument("--seeds", type=count, help=f"default: {REPLAY_SEEDS}; live: {LIVE_SEEDS}")
    parser.add_argument(
        "--shape", nargs=3, type=count, action="append", help="live: M, K and N; may be repeated"
    )
    parser.add_argument("--trials", type=count, default=256, help="live: of each run")
    parser.add_argument(
        "--runner", choices=("gpu", "estimate"), default="gpu", help="live: estimate is a dry run"
    )
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
