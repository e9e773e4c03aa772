"""What became of each product of a model."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """Of one product, in one graph."""

    problem: str
    flops: int | None = None  # None for a product that could not be stated as a problem
    us: float | None = None
    pytorch_us: float | None = None
    reason: str | None = None  # why it was left to PyTorch, if it was

    def left(self, reason: str) -> "Outcome":
        return dataclasses.replace(self, reason=reason)


class Report(list[Row]):
    """A list with a dictionary for each distinct product. It prints as a table."""

    @classmethod
    def of(cls, outcomes: Iterable[Outcome]) -> "Report":
        counts = Counter(outcomes)
        times = {x: count * ((x.pytorch_us if x.reason else x.us) or 0) for x, count in counts.items()}
        return cls(
            {
                "problem": x.problem,
                "count": counts[x],
                "us": x.us,
                "pytorch_us": x.pytorch_us,
                "swapped": not x.reason,
                "flops": x.flops,
                "share": time / sum(times.values()) if time else None,
                "gain": x.pytorch_us / x.us if x.us and x.pytorch_us else None,
                "reason": x.reason,
            }
            for x, time in times.items()
        )

    def __str__(self) -> str:
        if not self:
            return "The backend has seen no products."
        heads = "Product", "Count", "Share", "Ours (us)", "PyTorch (us)", "Gain", "Left to PyTorch because"
        forms = {"count": "{}", "share": "{:.1%}", "us": "{:.1f}", "pytorch_us": "{:.1f}", "gain": "{:.2f}x"}
        lines = [heads] + [
            (
                x["problem"],
                *("" if x[key] is None else form.format(x[key]) for key, form in forms.items()),
                x["reason"] or "",
            )
            for x in sorted(self, key=lambda x: -(x["share"] or 0))
        ]
        first, *widths, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, figures, widths), reason]).rstrip()
            for name, *figures, reason in lines
        )
