"""How a run reports to whoever watches it."""

from collections.abc import Sequence

from heron_tune.config import Case
from heron_tune.result import Result
from heron_tune.store.logs import Record


class Observer:
    """Is told of each step of a run. This base class does nothing."""

    def network_started(self, cases: Sequence[Case], deadline: float | None) -> None:
        """The cases' trials are interleaved, with no `case_started`, and all results come at the end."""

    def network_advanced(self, stage: str, trials: int, max_trials: int, total: float | None) -> None:
        """`total` is the weighted sum of the best seconds so far, once every case has a kernel."""

    def case_started(self, name: str, trials: int, max_trials: int, deadline: float | None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""

    def trial_finished(self, record: Record, trials: int, best: float | None) -> None:
        pass

    def case_finished(self, result: Result) -> None:
        """Also called with the best so far, if the run is interrupted."""


class AsOneCase(Observer):
    """Reports the pieces of a range, which are tuned as a network is, as the one case that they are."""

    def __init__(self, observer: Observer, case: Case, max_trials: int) -> None:
        self._observer, self._case, self._max_trials, self._trials = observer, case, max_trials, 0
        self._best: float | None = None  # at the most M

    def network_started(self, cases: Sequence[Case], deadline: float | None) -> None:
        self._observer.case_started(self._case.name, 0, self._max_trials, deadline)

    def network_advanced(self, stage: str, trials: int, max_trials: int, total: float | None) -> None:
        self._trials = trials

    def trial_finished(self, record: Record, trials: int, best: float | None) -> None:
        self._trials += 1
        if record.problem.args == self._case.problem.args:
            self._best = best
        self._observer.trial_finished(record, self._trials, self._best)

    def case_finished(self, result: Result) -> None:
        self._observer.case_finished(result)
