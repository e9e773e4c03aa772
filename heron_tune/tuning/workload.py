"""Tune a workload: its cases one after another, or together if they are a network."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from heron_tune.config import Workload
from heron_tune.config.loader import is_network
from heron_tune.config.values import located
from heron_tune.measure.runner import Runner
from heron_tune.result import Result
from heron_tune.schedules.task import Task
from heron_tune.store.library import Library
from heron_tune.store.logs import OutputFolder

from .progress import AsOneCase, Observer
from .target import open_runner

if TYPE_CHECKING:
    from .seeds import WarmStart

logger = logging.getLogger("heron_tune")

SHORTEST_BUDGET = 1e-3  # seconds; 0 would mean no limit


def run_tuning(workload: Workload, observer: Observer, started: float) -> list[Result]:
    """`started` is when the time budget began, on the clock of `time.monotonic`."""
    with contextlib.closing(open_runner(workload.settings)) as runner:
        return tune_workload(workload, runner, observer, started)


def tune_workload(workload: Workload, runner: Runner, observer: Observer, started: float) -> list[Result]:
    # Imported only now, so that this process and the runner's workers load TVM at the same time.
    from heron_tune.cost_model.device import require_device

    from .models import check_user_code, steering
    from .network import NetworkTuner
    from .seeds import WarmStart, given_seeds

    settings = workload.settings
    require_device(settings.cost_model_device, settings.device_id)
    check_user_code(settings)
    for case in workload.cases:  # refuse a bad last case now, not after tuning the others
        with located(f"case {case.name!r:.80}"):
            settings.plans(task := Task(case.problem, runner.hardware))
            runner.admit(task)
    warm = WarmStart.open(settings, runner)
    warm.given = given_seeds(workload, runner.hardware)
    if settings.has_own_model:  # even a warm start that was asked for gives only its seeds
        warm.model = None
    if is_network(workload.cases):
        results = NetworkTuner(workload, runner, observer, started, warm).run()
    else:
        results = _tune_in_turn(workload, runner, observer, started, warm)
    if settings.user_code:
        _say_what_steered(steering(settings), results)
    return results


def _say_what_steered(model: str, results: Sequence[Result]) -> None:
    """A log does not say which model chose its trials, so a resumed run may owe its result to another."""
    if any(x.new_trials for x in results):
        logger.info("The search was steered by %s.", model)
    for result in results:
        if result.seconds and (earlier := result.trials - result.new_trials):
            logger.warning(
                "Case %r resumed from %d trials that another model may have chosen. To compare models, give "
                "each its own --out.",
                *(result.name, earlier),
            )


def _tune_in_turn(
    workload: Workload, runner: Runner, observer: Observer, started: float, warm: "WarmStart"
) -> list[Result]:
    from .case import CaseTuner
    from .network import NetworkTuner
    from .ranges import pieces_of

    settings = workload.settings
    results, out = [], OutputFolder(settings.out)
    for number, case in enumerate(workload.cases):
        now, deadline = time.monotonic(), None
        if settings.time_budget:
            deadline = now + (started + settings.time_budget - now) / (len(workload.cases) - number)
        if case.problem.rows:
            own = dataclasses.replace(settings, time_budget=deadline and max(deadline - now, SHORTEST_BUDGET))
            pieces = pieces_of(Task(case.problem, runner.hardware), settings)
            watcher = AsOneCase(observer, case, len(pieces) * settings.max_trials)
            results += NetworkTuner(Workload(own, [case]), runner, watcher, now, warm).run()
            continue
        with contextlib.closing(out.open([case.name], case.problem)) as folder:
            tuner = CaseTuner(case, settings, runner, folder, observer, library=Library(), warm=warm)
            results.append(tuner.run(deadline))
    return results
