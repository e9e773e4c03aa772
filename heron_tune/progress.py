"""How a run reports to whoever watches it."""

from heron_tune.records import Record
from heron_tune.result import Result


class Observer:
    """Hears of each step. This one ignores them all."""

    def case_started(self, name: str, trials: int, max_trials: int, deadline: float | None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""

    def trial_finished(self, record: Record, trials: int, best: float | None) -> None:
        pass

    def case_finished(self, result: Result) -> None:
        """Also called with the best so far, if the run is interrupted."""
