"""One line of a log: a trial and its outcome."""

import dataclasses
import json
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from heron_tune.schedules.dtypes import FLOAT32, DType
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Cpu, Hardware
from heron_tune.schedules.ops.problem import ATTENTION_KEYS, ROW_OPERATORS, Problem
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate, Failure, Outcome, Source

FORMAT = 1
CPU_FORMAT = 2  # its device is a CPU. Lines of GPUs stay in format 1, which every release reads.
FREEZE_FORMAT = 3  # its weights are frozen, so its time leaves their packing out
CONVOLUTION_FORMAT = 4  # its task has groups, or an argument that differs by axis
ACCUMULATE_FORMAT = 5  # its kernel sums in fp16
LANGUAGE_MODEL_FORMAT = NEWEST_FORMAT = 6  # a range of M, quantised weights, finer scales or a new product
_SINCE_FORMAT_6 = (
    *("least_rows", "weight_dtype", "group_size", "zero_points", "scales", "activation"),
    *("epsilon", "residual", "norm", *ATTENTION_KEYS),
)
_UNSET = (
    ("platform", "tensorcore"),
    ("weight_format", ""),
    ("definition", ""),
    ("freeze", False),
    ("groups", 1),
    ("accumulate", FLOAT32),
    *((key, getattr(Problem, key)) for key in _SINCE_FORMAT_6),
)


class NewerFormatError(InputError):
    pass


@dataclass(frozen=True)
class Run:
    """One search of one case. Resuming with the same method and seed continues the run."""

    id: str
    method: str
    seed: int

    @classmethod
    def after(cls, earlier: Sequence["Record"], method: str, seed: int) -> "Run":
        """The run to which trials belong if they follow the `earlier` ones."""
        last = earlier[-1].run if earlier else None
        if last and (last.method, last.seed) == (method, seed):
            return last
        return cls(os.urandom(6).hex(), method, seed)

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed} ({self.id})"


@dataclass(frozen=True, slots=True)
class Record:
    candidate: Candidate
    space: str  # the fingerprint of the space that the knobs came from
    cache: str
    source: Source
    seconds: float | None  # a measurement or an estimate, as `source` says; None for a failure
    spread: float | None
    failure: Failure | None
    time: float
    run: Run | None = None  # None in older logs, and for a trial that no search proposed

    @classmethod
    def of(
        cls,
        candidate: Candidate,
        outcome: Outcome,
        space: str,
        cache: str,
        source: Source,
        run: Run | None = None,
    ) -> Self:
        seconds, spread, failure = outcome.seconds, outcome.spread, outcome.failure
        return cls(candidate, space, cache, source, seconds, spread, failure, time.time(), run)

    @property
    def hardware(self) -> Hardware:
        return self.candidate.task.hardware

    @property
    def problem(self) -> Problem:
        return self.candidate.task.problem

    @property
    def run_fields(self) -> dict[str, Any] | None:
        return dict(vars(self.run)) if self.run else None

    def is_for(self, task: Task) -> bool:
        """Whether it has the task's problem and model of device. Clock speeds may differ."""
        return self.problem == task.problem and self.hardware.model == task.hardware.model

    def to_line(self) -> str:
        task, failure = self.candidate.task, self.failure
        latency = self.seconds if self.source == "measured" else None
        fields = {
            "format": _format_of(task),
            "status": "failed" if failure else "ok",
            "source": self.source,
            "latency": latency,
            "perf": -math.log(latency) if latency else None,
            "spread": self.spread,
            "estimate": self.seconds if self.source == "estimated" else None,
            "cause": failure and failure.cause,
            "message": failure and failure.message,
            "time": self.time,
            "family": self.candidate.family,
            "param": dict(self.candidate.config),
            "task": problem_fields(task.problem),
            "device": _device_fields(task.hardware),
            "space": self.space,
            "cache": self.cache,
        }
        if self.run:
            fields["run"] = self.run_fields
        return json.dumps(fields, allow_nan=False) + "\n"


def _format_of(task: Task) -> int:
    """The oldest that can hold it."""
    if (
        task.problem.op in ("dual_gemm", "grouped_gemm", "attention", *ROW_OPERATORS)
        or problem_fields(task.problem).keys() & _SINCE_FORMAT_6
    ):
        return LANGUAGE_MODEL_FORMAT
    if task.problem.sums_in_fp16:
        return ACCUMULATE_FORMAT
    if task.problem.groups > 1 or any(isinstance(x, tuple) for x in task.problem.args):
        return CONVOLUTION_FORMAT
    if task.problem.freeze:
        return FREEZE_FORMAT
    return CPU_FORMAT if isinstance(task.hardware, Cpu) else FORMAT


def problem_fields(problem: Problem) -> dict[str, Any]:
    """Fields that few problems use are written only where they are set."""
    fields = {key: x for key, x in vars(problem).items() if (key, x) not in _UNSET}
    return {key: x.name if isinstance(x, DType) else x for key, x in fields.items()}


def _device_fields(hardware: Hardware) -> dict[str, Any]:
    return {x.name: getattr(hardware, x.name) for x in dataclasses.fields(hardware) if x.init}
