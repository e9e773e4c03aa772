"""What tuning or replaying found, for one case and for a network."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from heron_tune.trial import Source


@dataclass(frozen=True, kw_only=True)
class TableRow:
    """One of the kernels that cover a range of M. Its figures are those at the most M that it serves."""

    rows: tuple[int, int]  # the least and the most
    family: str
    knobs: dict[str, int]
    latency_ms: float | None  # None unless measured
    estimate_ms: float
    tflops: float
    roofline_share: float


@dataclass(frozen=True, kw_only=True)
class Result:
    """If M is a range, `table` has its kernels, and the other fields describe the last, at the most M."""

    name: str
    op: str
    args: tuple[int, ...]
    count: int | None = None  # how often the case occurs, if it is part of a network
    problem: str  # the operator, arguments, types, layout and epilogue, in words
    device: str
    cache: str
    source: Source
    latency_ms: float | None  # None unless measured
    estimate_ms: float  # by the analytic model; if nothing was measured, with a warm start's corrections
    tflops: float  # from the latency, or else from the estimate
    roofline_share: float
    clock_mhz: float | None = None  # the SMs' mean clock while the latency was measured, on a GPU
    sustained: bool = False  # whether that was under the kernel's own load, rather than in turns with others
    vendor: str | None = None  # cuBLASLt or PyTorch, if one of them was timed in the finalists' race
    vendor_ms: float | None = None
    vendor_ratio: float | None = None  # its time over ours, so above 1 ours is faster
    vendor_note: str | None = None  # what its time covers, or why it has none; None if it was not invited
    family: str
    knobs: dict[str, int]
    table: list[TableRow] = field(default_factory=list)
    changes: list[str] = field(
        default_factory=list
    )  # that pins, requirements or a Heron schedule's repair made
    trials: int  # in the log, for this task
    new_trials: int = 0
    failed: dict[str, int] = field(default_factory=dict)  # trials, by cause
    records: Path
    run: dict[str, Any] | None = None  # the id, method and seed of the run that found the kernel
    stopped_by: str  # max_trials, time_budget, converged, exhausted, interrupted or replay
    warm_start: str = "off"  # or what it started from: model, seeds or model+seeds
    cost_model: str | None = None  # what steered the search, if a user's code had a part in it
    cost_model_device: str | None = None  # where XGBoost really trained, if it did
    seconds: dict[str, float] = field(default_factory=dict)  # where the time went

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        if table := fields.pop("table"):
            fields["table"] = [row | {"rows": list(row["rows"])} for row in table]
        return fields | {"args": list(self.args), "records": str(self.records)}


@dataclass(frozen=True)
class Total:
    """The sum of each case's time, multiplied by its count."""

    source: Source
    latency_ms: float | None  # None unless measured
    estimate_ms: float
    count: int
    vendor_ms: float | None = None  # None unless every case has one
    vendor_ratio: float | None = None

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Total":
        counted = [(x.count or 1, x) for x in results]
        source = results[0].source
        latency = sum(count * (x.latency_ms or 0) for count, x in counted) if source == "measured" else None
        estimate = sum(count * x.estimate_ms for count, x in counted)
        total = cls(source, latency, estimate, sum(count for count, _ in counted))
        if not (latency and all(x.vendor_ms for x in results)):
            return total
        vendor = sum(count * (x.vendor_ms or 0) for count, x in counted)
        return dataclasses.replace(total, vendor_ms=vendor, vendor_ratio=vendor / latency)
