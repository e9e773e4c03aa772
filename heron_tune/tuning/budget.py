"""How a network's time is divided: between first rounds, later rounds and finals, and among its cases."""

import math
import statistics
import time
from collections.abc import Sequence

from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.task import Task

from .case import FINALS_SECONDS, ROUND

CLOSING_SECONDS, CLOSING_SHARE = 1.5, 0.03  # the lesser is kept to stop the workers and report
FINALS_EFFORT = 2 / 3  # of a lone case's finals: the errors of many timings cancel in their sum
FINALS_SHARE = 0.12  # of the budget, at most
LEAST_EFFORT = 0.1
FIRST_ROUNDS_SHARE = 0.6  # of the time for trials, at most: the rest goes to the cases that matter most
SHORTEST_FIRST_ROUND = 12  # trials: a few for every family
FASTEST_PACE = 0.01  # seconds for a trial
BORROWED_ROUND, BORROWED_ROUND_SECONDS = 4, 0.1  # the trials of a case for which there is no time to search

MOMENTUM = 0.5  # the share of its recent rate of gain that a case is expected to keep up
HEADROOM, LAG = 0.1, 0.2  # of its distance from the roofline, and from similar cases, in a first round
DECAY = 1.5  # the chance of closing either falls with the rounds to this power
LEAST_LATENCY = 2e-6  # seconds of any kernel, without which a tiny one would seem to have most to gain
PATIENCE, NOTABLE_GAIN = 128, 0.01  # trials, at least, in which a case must gain this fraction to go on


class Budget:
    """Times are on the clock of `time.monotonic`. With no `seconds` they are infinite."""

    def __init__(self, started: float, seconds: float | None, cases: int) -> None:
        seconds = seconds or math.inf
        self.limited = math.isfinite(seconds)
        self.end = started + seconds
        self._finals_end = self.end - min(CLOSING_SECONDS, CLOSING_SHARE * seconds)
        self._trials_end = self._finals_end - min(
            FINALS_EFFORT * FINALS_SECONDS * cases, FINALS_SHARE * seconds
        )
        self._begun = time.monotonic()
        self._finals_seconds, self._finals_effort = FINALS_SECONDS, 1.0  # a guess, until some have been timed

    @property
    def left_for_trials(self) -> float:
        return self._trials_end - time.monotonic()

    def has_time_to_search(self, unopened: int) -> bool:
        """Whether, after one more search, the other cases can still be given borrowed schedules."""
        return self.left_for_trials > unopened * BORROWED_ROUND_SECONDS

    def first_round_size(self, unopened: int, new_trials: int) -> int:
        """The trials of a first round: as many as there is time to give every case, at the pace so far."""
        pace = (time.monotonic() - self._begun) / new_trials if new_trials else FASTEST_PACE
        affordable = FIRST_ROUNDS_SHARE * self.left_for_trials / (unopened * max(pace, FASTEST_PACE))
        return int(min(max(affordable, SHORTEST_FIRST_ROUND), ROUND))

    def finals_allowance(self, remaining: int) -> float:
        """The seconds that each of the remaining finals can have."""
        return max(self._finals_end - time.monotonic(), 0) / remaining

    def finals_effort(self, remaining: int) -> float:
        """The share of their full time that the next case's finals can have."""
        effort = self.finals_allowance(remaining) * self._finals_effort / self._finals_seconds
        return min(max(effort, LEAST_EFFORT), 1)

    def finals_took(self, seconds: float, effort: float) -> None:
        """The latest finals weigh most, as the first ones may have waited for abandoned builds."""
        self._finals_seconds = self._finals_seconds / 2 + seconds
        self._finals_effort = self._finals_effort / 2 + effort


def least_seconds(task: Task, cold: bool) -> float:
    """The roofline, and a launch."""
    return roofline_seconds(task, cold) + LEAST_LATENCY


def has_converged(seconds: Sequence[float]) -> bool:
    """Whether the later half of the trials, and at least `PATIENCE` of them, gained next to nothing."""
    earlier = seconds[: -max(len(seconds) // 2, PATIENCE)]
    return bool(earlier) and min(seconds) > (1 - NOTABLE_GAIN) * min(earlier)


def expected_gain(
    seconds: Sequence[float], in_flight: int, share: float, peer_shares: Sequence[float]
) -> float:
    """The fraction of its latency that a case is likely to lose in its next round.

    It is never 0, so a light case waits but does not starve.
    `seconds` are the trials' in order, infinite for a failure. A share is roofline / best latency.
    """
    best = min(seconds)
    rounds = max((len(seconds) + in_flight) / ROUND, 1)
    halfway = min(seconds[: max(len(seconds) // 2, 1)])
    rate = (1 - best / halfway) / (rounds / 2)
    headroom = max(1 - share, 0.05)
    lag = max(1 - share / statistics.median(peer_shares), 0) if peer_shares else 0
    return MOMENTUM * rate + (HEADROOM * headroom + LAG * lag) / math.pow(rounds, DECAY)
