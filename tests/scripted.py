"""Runners that stand in for a GPU."""

import contextlib
from concurrent.futures import Future

import numpy as np

from heron_tune.schedules.hardware import preset
from heron_tune.trial import Cause, Failure, Outcome

WRONG = Outcome(failure=Failure(Cause.WRONG_RESULT, "7 outputs are wrong"))
BROKEN = Outcome(failure=Failure(Cause.BUILD_ERROR, "kernel.cu(1): error"))


class Scripted:
    """`first(n)` is the outcome of the nth trial, and `again(seconds)` that of a finalist."""

    source, appetite, finalists = "measured", 4, 3
    gpu_to_itself = contextlib.nullcontext
    admit = prepare = abandon = staticmethod(lambda *_: None)

    def __init__(self, first=lambda n: Outcome(1e-3 + n * 1e-5), again=Outcome, gpu="h100"):
        self.hardware, self._first, self._again = preset(gpu), first, again
        self.tried, self._seconds = [], {}

    def submit(self, candidates):
        futures = [Future() for _ in candidates]
        for candidate, future in zip(candidates, futures, strict=True):
            future.set_result(outcome := self._first(len(self.tried)))
            self.tried.append(candidate)
            self._seconds[str(candidate.config)] = outcome.seconds
        return futures

    def confirm(self, candidates):
        outcomes = [self._again(self._seconds.get(str(x.config), 1.0)) for x in candidates]
        return [Outcome(x.seconds, failure=x.failure, source_code="// kernel") for x in outcomes]


class Planted(Scripted):
    """Times are `seconds_of(config)` and a little noise. Where that gives None, the trial fails."""

    def __init__(self, seconds_of, noise=0.0, gpu="h100"):
        super().__init__(gpu=gpu)
        self._seconds_of, self._noise, self._rng = seconds_of, noise, np.random.default_rng(0)

    def submit(self, candidates):
        self.tried += candidates
        futures = [Future() for _ in candidates]
        for future, outcome in zip(futures, self.confirm(candidates), strict=True):
            future.set_result(outcome)
        return futures

    def confirm(self, candidates):
        times = (self._seconds_of(x.config) for x in candidates)
        noisy = (x and x * float(self._rng.lognormal(0, self._noise)) for x in times)
        return [Outcome(x, source_code="// kernel") if x else WRONG for x in noisy]
