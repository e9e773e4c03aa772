"""A family's words for what its kernels do, from which `explain` prints their loop nests."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeAlias

from .plan import Plan

# The stages that an entry can name. `{operand}` is whichever operand the statement touches.
OUTPUT, PARTIAL = "{output}", "{output}.partial"
ACCUMULATOR, STAGING = "{accumulator}", "{accumulator}.shared"
SHARED_TILE, FRAGMENTS = "{operand}.shared", "{operand}.shared.*"
SQUARES = "*.shared.squares"
WAVE = "wave"  # counts a persistent block's tiles. Unlike other guards, a test of it alone is shown.


@dataclass(frozen=True)
class Entry:
    target: str  # a shell pattern for the device helper that is called, or the buffer that is written
    text: str  # {0} stands for the helper's first template argument
    stage: str = ""  # a wait belongs to none
    reads: str = ""  # a pattern for a buffer that the statement must also read


Glossary: TypeAlias = Sequence[Entry]  # the first entry that matches counts

# For the helpers that every GPU kernel may call
COMMON: Glossary = (
    Entry("syncthreads", "__syncthreads"),
    Entry("load_vector", "load {0} bytes", ACCUMULATOR),
    Entry("load_coherent", "load {0} bytes of the output, and look for NaN", OUTPUT),
    Entry("totals", "add a term, unless it is masked", OUTPUT, reads="totals"),
    Entry("store_vector", "store {0} bytes", OUTPUT),
)


def look_up(glossary: Glossary, plan: Plan, target: str, reads: Collection[str]) -> tuple[str, str] | None:
    """The text and the stage of a statement, or None if it is only bookkeeping."""
    for entry in glossary:
        is_read = not entry.reads or any(fnmatchcase(name, entry.reads) for name in reads)
        if fnmatchcase(target, entry.target) and is_read:
            return entry.text, _stage(entry.stage, plan, [target, *reads])
    return None


def _stage(template: str, plan: Plan, buffers: Sequence[str]) -> str:
    loaded = (
        [x.name for x in plan.product.operands] if plan.product else [x.name for x in plan.task.tensors[:-1]]
    )
    operands = sorted(loaded, key=len, reverse=True)
    operand = next((x for name in buffers for x in operands if f"{name}_".startswith(f"{x}_")), "")
    pattern = template.format(output=plan.output, accumulator=plan.accumulator, operand=operand)
    return next((stage for stage in plan.space.stages if fnmatchcase(stage, pattern)), pattern)
