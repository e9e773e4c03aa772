"""Choose what runs each site: tune its problems, race them against Inductor, and keep the result."""

import contextlib
import dataclasses
import functools
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from heron_tune.config import Workload, load_workload
from heron_tune.export.stock import digest_of, tune_and_stock
from heron_tune.measure.worker import RemoteError, Worker, WorkerCrash, WorkerTimeout
from heron_tune.schedules.errors import HeronTuneError, JobError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.store.library import Library
from heron_tune.support.files import cache_folder, replace_files
from heron_tune.support.version import __version__
from heron_tune.trial import Candidate

from . import kernels
from .cases import cache_mode, cases_of, name_of
from .dispatch import by_rows
from .graph import Site
from .kernels import Kernel
from .outcomes import Outcome
from .racing import Race, race_in_range, raced_rows

logger = logging.getLogger("heron_tune")

FORMAT = 1  # of a race's file
MARGIN = 1.01  # by which our kernels must win, so that noise does not decide
LONGEST_OVERRUN = 3600.0  # seconds; every case gets one checked kernel, however short the budget
_DEFAULTS = {"max_trials": 10**6, "runner": "gpu", "vendor": False}  # the rival here is Inductor


@dataclass(frozen=True)
class Choice:
    outcomes: Sequence[Outcome]  # one; or for a range of rows, one for each of its kernels
    kernels: Sequence[Kernel] = ()  # none if the site is left to PyTorch


class Selection:
    """For the sites of one graph that are on one GPU."""

    def __init__(self, sites: Sequence[Site], hardware: Hardware, settings: Mapping[str, Any]) -> None:
        self._sites, self._hardware = sites, hardware
        self._device = sites[0].device
        self._settings = {
            "cache": cache_mode(sites, hardware),
            **settings,
            "device_id": self._device.index or 0,
        }
        self._cache = self._settings["cache"]
        static = (x for x in reversed(sites) if not any(x.problems[0].most))
        self._races = {x.problems: Race(x) for x in static if _needs_a_race(x)}
        self._thread = ThreadPoolExecutor(1, "heron-tune-race")
        self._refusals: dict[Problem, str] = {}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def untuned(self, retune: bool) -> list[Problem]:
        problems = dict.fromkeys(x for site in self._sites for x in site.problems)
        return [x for x in problems if retune or not (self._known(x) or self._is_refused(x))]

    def tune(self, problems: Sequence[Problem], seconds: float, retune: bool) -> None:
        """In other processes, on their own tensors, while this one compiles the rivals."""
        with Library().claim([Task(x, self._hardware) for x in problems], retune) as tasks:
            if not (wanted := {x.problem for x in tasks}):
                return
            settings = (
                _DEFAULTS
                | {"out_name": str(cache_folder() / "logs")}
                | self._settings
                | {"time_budget": seconds}
            )
            workload = load_workload({"cases": cases_of(self._sites, wanted)}, settings)
            for key, race in self._races.items():
                if not wanted.isdisjoint(key):
                    self._thread.submit(race.compile_rival)
            logger.info("Tuning %d problems for up to %.0f s.", len(wanted), seconds)
            try:
                refusals = tune_in_a_worker(workload)
            except (HeronTuneError, RemoteError, WorkerCrash, WorkerTimeout) as error:
                logger.warning("Some products are left to PyTorch: %s", error)
                self._refusals |= dict.fromkeys(wanted, f"tuning failed: {error}")
                return
        self._refusals |= refusals
        for problem, refusal in refusals.items():  # so that later processes need not ask again
            _write(self._path(problem), {"refusal": refusal}, str(problem))

    def choices(self) -> list[Choice]:
        """One for each site."""
        chosen: dict[tuple[Problem, ...], Choice] = {}
        for site in self._sites:
            if site.problems not in chosen:
                chosen[site.problems] = self._choose(site)
        return [chosen[x.problems] for x in self._sites]

    def _known(self, problem: Problem) -> list[Candidate]:
        """The library's kernel, or its kernels for a range."""
        if problem.rows:
            return kernels.known_table(problem, self._hardware, self._cache)
        return [*filter(None, [kernels.best_known(problem, self._hardware, self._cache)])]

    def _choose(self, site: Site) -> Choice:
        outcome, known = Outcome(name_of(site), site.flops), {x: self._known(x) for x in site.problems}
        if missing := [x for x, found in known.items() if not found]:
            reason = self._refusals.get(
                missing[0], "the library has no kernel, and there was no time to tune one"
            )
            return Choice([outcome.left(reason)])
        candidates = [x for problem in site.problems for x in known[problem]]
        if rows := site.problems[0].rows:
            return self._choose_by_rows(site, rows, candidates)
        if (problem := site.problems[0]).keys:
            choice, queries = (
                self._judged(outcome, candidates, functools.partial(race_in_range, site, 0)),
                problem.args[3],
            )
            served = {range(queries, queries + 1): x for x in choice.kernels}
            return Choice(choice.outcomes, [by_rows(problem, served)] if served else ())
        race = self._races.get(site.problems)
        return self._judged(outcome, candidates, race.run if race else None)

    def _choose_by_rows(self, site: Site, rows: range, table: Sequence[Candidate]) -> Choice:
        """Each kernel has a race of its own, and PyTorch takes the rows of those that lose."""
        outcomes, winners = list[Outcome](), {}
        for candidate in {x.task.problem: x for x in table}.values():
            own = candidate.task.problem.rows or rows
            served = range(max(own.start, rows.start), min(own.stop, rows.stop))
            part, middle = site.problems[0].with_rows(served[0], served[-1]), raced_rows(served)
            race = functools.partial(race_in_range, site, middle) if _needs_a_race(site) else None
            choice = self._judged(
                Outcome(str(part), site.flops // rows[-1] * middle), [candidate], race, middle
            )
            outcomes += choice.outcomes
            if choice.kernels:
                (winners[served],) = choice.kernels
        return Choice(outcomes, [by_rows(site.problems[0], winners)] if winners else ())

    def _judged(
        self,
        outcome: Outcome,
        candidates: Sequence[Candidate],
        race: Callable[[Sequence[Kernel], bool], tuple[float, float]] | None,
        *conditions: object,
    ) -> Choice:
        path = self._path(candidates, self._cache, torch.__version__, *conditions)
        try:
            loaded = [kernels.kernel_of(x, self._device) for x in candidates]
            if not race:
                return Choice([outcome], loaded)
            if not (times := _read(path, us=float, pytorch_us=float)):
                ours, theirs = self._thread.submit(race, loaded, self._cache == "cold").result()
                _write(path, times := {"us": ours * 1e6, "pytorch_us": theirs * 1e6}, outcome.problem)
        except Exception as error:  # PyTorch raises many kinds, and none may stop the user's model
            logger.warning("PyTorch runs %s: %s", outcome.problem, error)
            return Choice([outcome.left(str(error).strip().partition("\n")[0] or repr(error))])
        outcome = dataclasses.replace(outcome, **times)
        if times["us"] * MARGIN < times["pytorch_us"]:
            return Choice([outcome], loaded)
        return Choice([outcome.left("its kernel was no faster")])

    def _is_refused(self, problem: Problem) -> bool:
        if found := _read(self._path(problem), refusal=str):
            self._refusals[problem] = found["refusal"]
        return bool(found)

    def _path(self, *subject: object) -> Path:
        return Library().folder / "races" / f"{digest_of(self._hardware.model, __version__, *subject)}.json"


def _needs_a_race(site: Site) -> bool:
    """Without a kernel of ours, quantised weights would be unpacked whole on every call."""
    return not site.problems[0].weight_dtype


def tune_in_a_worker(workload: Workload) -> dict[Problem, str]:
    with contextlib.closing(Worker(tune_and_stock.__module__)) as worker:
        patience = (workload.settings.time_budget or 0) + LONGEST_OVERRUN
        return worker.call(patience, tune_and_stock, workload, time.monotonic())


def _read(path: Path, **kinds: type) -> dict[str, Any] | None:
    """None if it is missing, damaged or of a newer format. All that it costs is another race."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        fields = json.loads(path.read_bytes())
        if fields["format"] == FORMAT and all(type(fields[key]) is kind for key, kind in kinds.items()):
            return {key: fields[key] for key in kinds}
    return None


def _write(path: Path, fields: Mapping[str, Any], problem: str) -> None:
    with contextlib.suppress(JobError):  # a read-only library costs only time
        replace_files({path: json.dumps({"format": FORMAT, "problem": problem, **fields}, indent=1) + "\n"})
