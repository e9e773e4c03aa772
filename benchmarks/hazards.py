"""Search the SASS of random hopper points for a use of a register that a wgmma in flight still owns.

ptxas can move such a use above the wait for the wgmma. The emulator runs the code before ptxas has seen it,
and on a GPU the wgmma often ends in time, so neither is sure to show it. This needs no GPU.
"""

import argparse
import contextlib
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple, TypeAlias

from heron_tune.measure.build.pool import Builders
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.kernel import Kernel
from heron_tune.trial import Candidate

from .validity import LANGUAGE, ORDINARY, random_points

_LINE = re.compile(r"^(?P<label>[\w.$]+):$|^ +/\*\w+\*/ +(?P<guard>@\S+ +)?(?P<text>.*?) *;", re.MULTILINE)
_WGMMA = re.compile(r"[HIQ]GMMA\.64x(?P<n>\d+)x\d+\.(?P<type>\w+)\S* R(?P<sums>\w+), (?:R(?P<x>\d+),)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (?P<pending>\w+)")
_BRANCH = re.compile(r"BRA\b.*`\((?P<label>.*)\)")
_NEVER_FALLS_THROUGH = re.compile(r"BRA `|EXIT$|RET")
_DESTINATION = re.compile(r"\S+ (?:P\w+, )?R(\d+)")
MOST_GROUPS = 3  # No wait leaves so many in flight, so all older groups may count as one.


class Register(NamedTuple):
    number: int
    may_be_read: bool  # as those of X may, and the accumulator's may not


InFlight: TypeAlias = tuple[frozenset[Register], ...]  # by group, oldest first; the last is not committed


def disassemble(cubin: bytes) -> str:
    package = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [str(package.locate_file("nvidia/cu13/bin/nvdisasm")), "-c", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def hazards(sass: str) -> list[str]:
    """The instructions that, on some path, use a wgmma's accumulator or overwrite its X too early."""
    lines = list(_LINE.finditer(sass))
    labels = {x["label"]: at for at, x in enumerate(lines) if x["label"]}
    ahead: list[tuple[int, InFlight]] = [
        (labels[x], (frozenset(),)) for x in labels if x.startswith(".text.")
    ]
    seen, found = set(), set()
    while ahead:
        if (state := ahead.pop()) in seen or state[0] == len(lines):
            continue
        seen.add(state)
        at, groups = state
        text = lines[at]["text"] or ""
        if wgmma := _WGMMA.match(text):
            groups = _after_wgmma(groups, wgmma)
        elif wait := _WAIT.match(text):
            groups = groups[-1 - int(wait["pending"], 16) :]
        elif any(_conflicts(text) & group for group in groups):
            found.add(at)
        if branch := _BRANCH.match(text):
            ahead.append((labels[branch["label"]], groups))
        if lines[at]["guard"] or not _NEVER_FALLS_THROUGH.match(text):
            ahead.append((at + 1, groups))
    return [lines[at]["text"] for at in sorted(found)]


def _after_wgmma(groups: InFlight, wgmma: re.Match[str]) -> InFlight:
    owned = set(groups[-1])
    if wgmma["sums"] != "Z":  # which is how an empty group is committed
        count = int(wgmma["n"]) // (4 if wgmma["type"] == "F16" else 2)
        owned |= {Register(int(wgmma["sums"]) + x, may_be_read=False) for x in range(count)}
    if wgmma["x"]:
        owned |= {Register(int(wgmma["x"]) + x, may_be_read=True) for x in range(4)}
    groups = *groups[:-1], frozenset(owned)
    if "gsb0" not in wgmma.string:  # which commits the group
        return groups
    return frozenset().union(*groups[:-MOST_GROUPS]), *groups[-MOST_GROUPS:], frozenset()


def _conflicts(instruction: str) -> set[Register]:
    """The registers that no wgmma may own when it runs."""
    named = {Register(int(x), may_be_read=False) for x in re.findall(r"\bR(\d+)", instruction)}
    written = _DESTINATION.match(instruction)
    return named | {Register(int(written[1]), may_be_read=True)} if written else named


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10, help="for each problem")
    parser.add_argument("--require", action="append", default=[], help="as for `heron-tune tune`")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    candidates = [
        candidate
        for problem in [*ORDINARY, *(x for problems in LANGUAGE.values() for x in problems)]
        for batch in random_points(
            preset("h100"), ["hopper"], arguments.points, arguments.seed, [problem], arguments.require
        )
        for candidate in batch
    ]

    def is_sound(candidate: Candidate) -> bool:
        kernel = builders.build(candidate).result
        assert isinstance(kernel, Kernel), kernel
        if found := hazards(disassemble(kernel.cubin)):
            print(candidate.task.problem, candidate.config, *found[:3], sep="\n  ", flush=True)
        return not found

    with contextlib.closing(Builders(timeout=120)) as builders:
        sound = sum(x.result() for x in [builders.spawn(is_sound, x) for x in candidates])
    print(f"{sound} of {len(candidates)} kernels have no hazard.")
    return int(sound < len(candidates))


if __name__ == "__main__":
    sys.exit(main())
