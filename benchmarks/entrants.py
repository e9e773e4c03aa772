"""What the races of job_race.py and row_race.py share. They run in processes of their own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from heron_tune.schedules.ops.problem import Tensor

OURS = "heron_tune"


class Absences(dict[str, str]):
    """Why each contender that has no time could not enter."""

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever a peer raises, the others still race
            self[name] = f"{type(error).__name__}: {error}"[:500]


def zeros(torch: Any, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """For a peer to compile on."""
    return {
        x.name: torch.zeros(x.shape, dtype=getattr(torch, x.dtype.storage), device="cuda") for x in tensors
    }
