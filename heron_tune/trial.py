"""What search, measure and records hand each other."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, TypeAlias

from heron_tune.schedules.space import Config
from heron_tune.schedules.task import Task

Source: TypeAlias = Literal["measured", "estimated"]
# What to put before the name of the GPU that a time belongs to
PROVENANCE: dict[Source, str] = {"measured": "measured on", "estimated": "estimated for"}


class Cause(StrEnum):
    BUILD_ERROR = "build_error"
    BUILD_TIMEOUT = "build_timeout"
    BUILD_CRASH = "build_crash"
    CUDA_ERROR = "cuda_error"
    RUN_TIMEOUT = "run_timeout"
    RUN_CRASH = "run_crash"
    WRONG_RESULT = "wrong_result"


@dataclass(frozen=True)
class Failure:
    cause: str
    message: str

    @property
    def in_build(self) -> bool:
        return self.cause.startswith("build")


@dataclass(frozen=True)
class Candidate:
    task: Task
    family: str
    config: Config


@dataclass(frozen=True)
class VendorTime:
    """The vendor's kernel in the finalists' race."""

    note: str  # what its time covers, or else why it has none
    library: str | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Outcome:
    """A time, measured or estimated as its runner says, or else a failure."""

    seconds: float | None = None
    spread: float | None = None  # interquartile range of the timings, over their median
    failure: Failure | None = None
    build_seconds: float = 0.0  # that this trial cost
    run_seconds: float = 0.0
    source_code: str | None = None  # for finalists only
    vendor: VendorTime | None = None  # for finalists, if the vendor was invited to their race
    clock_mhz: float | None = None  # for finalists on a GPU: the SMs' mean clock while they were timed
    sustained: bool = False  # whether it was timed under its own load, rather than in turns with others
