"""Time CUDA-graph replays with events. A launch from Python takes longer than a small kernel."""

import random
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from .driver import checked, cu


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median, for one call
    spread: float  # the interquartile range, over the median
    clock_mhz: float | None = None  # the SMs' mean clock meanwhile, in a race


def mean_of(timings: Sequence[Timing]) -> Timing:
    clocks = [x.clock_mhz for x in timings if x.clock_mhz]
    seconds, spread = fmean(x.seconds for x in timings), fmean(x.spread for x in timings)
    return Timing(seconds, spread, fmean(clocks) if clocks else None)


class Graph:
    """The work that `enqueue` puts on `stream`, captured so that one call replays it there."""

    def __init__(self, stream: Any, enqueue: Callable[[], None]) -> None:
        checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            enqueue()
        finally:
            captured = cu.cuStreamEndCapture(stream)
        graph = checked(captured)
        self._stream, self._executable = stream, checked(cu.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, cu.cuGraphExecDestroy, self._executable)
        checked(cu.cuGraphDestroy(graph))

    def __call__(self) -> None:
        checked(cu.cuGraphLaunch(self._executable, self._stream))


class Stopwatch:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._events: list[Any] = []
        self._order = random.Random(0)
        weakref.finalize(self, lambda events: [cu.cuEventDestroy(x) for x in events], self._events)

    def time(
        self,
        replays: Sequence[Callable[[], None]],
        calls: int,
        rounds: int,
        before: Callable[[], None] | None = None,
    ) -> list[Timing]:
        """Each replay makes `calls` calls. The replays are interleaved at random, as the clock drifts."""
        schedule = [x for _ in range(rounds) for x in self._order.sample(range(len(replays)), len(replays))]
        while len(self._events) < 2 * len(schedule):
            self._events.append(checked(cu.cuEventCreate(0)))
        intervals = list(zip(schedule, self._events[::2], self._events[1::2], strict=False))
        for index, start, stop in intervals:
            if before:
                before()
            checked(cu.cuEventRecord(start, self._stream))
            replays[index]()
            checked(cu.cuEventRecord(stop, self._stream))
        checked(cu.cuStreamSynchronize(self._stream))

        samples: list[list[float]] = [[] for _ in replays]
        for index, start, stop in intervals:
            samples[index].append(checked(cu.cuEventElapsedTime(start, stop)) / 1e3 / calls)
        quartiles = (np.percentile(times, (25, 50, 75)) for times in samples)
        return [Timing(float(median), float((high - low) / median)) for low, median, high in quartiles]
