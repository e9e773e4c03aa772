"""The `library list` and `library merge` commands."""

import argparse
import dataclasses
import datetime
import json
import os
from pathlib import Path
from typing import Any

from heron_tune.schedules.errors import InputError
from heron_tune.store.library import Library
from heron_tune.store.logs import Record
from heron_tune.support.text import duration, printable

from .console import new_console, new_table
from .main import FAILED


def run(arguments: argparse.Namespace) -> int:
    library = Library(arguments.library)
    if arguments.action == "merge":
        return _merge(library, arguments.sources, arguments.json)
    if arguments.library is not None and not os.path.isdir(library.folder):
        raise InputError(f"there is no folder {library.folder}")
    _list(library, arguments.json)
    return 0


def _merge(library: Library, sources: list[Path], as_json: bool) -> int:
    counts = dataclasses.asdict(merged := library.merge(*sources))
    if as_json:
        print(json.dumps({"library": str(library.folder), **counts}))
    else:
        print(printable(f"{library.folder}: " + ", ".join(f"{n} {outcome}" for outcome, n in counts.items())))
    return FAILED if merged.skipped else 0


def _list(library: Library, as_json: bool) -> None:
    cases = [_described(record) for record in library.records()]
    if as_json:
        print(json.dumps({"library": str(library.folder), "cases": cases}))
    elif not cases:
        print(printable(f"{library.folder} has no kernels yet. Tuning adds the winners that it measures."))
    else:
        table = new_table(["Device", "Problem", "Cache", "Family", "Measured"], ["Latency"])
        for x in cases:
            words = x["device"], x["problem"], x["cache"], x["family"], _date(x["time"])
            table.add_row(*map(printable, words), duration(x["latency_ms"] / 1e3))
        new_console(stderr=False).print(table)
        print(printable(f"In {library.folder}"))


def _described(record: Record) -> dict[str, Any]:
    task = record.candidate.task
    return {
        "op": task.problem.op,
        "args": list(task.problem.args),
        **({"rows": [rows[0], rows[-1]]} if (rows := task.problem.rows) else {}),
        "problem": str(task.problem),
        "device": task.hardware.name,
        "cache": record.cache,
        "source": record.source,
        "latency_ms": (record.seconds or 0) * 1e3,
        "family": record.candidate.family,
        "knobs": dict(record.candidate.config),
        "time": record.time,
    }


def _date(unix_time: float) -> str:
    try:
        return datetime.date.fromtimestamp(unix_time).isoformat()
    except (OverflowError, OSError, ValueError):
        return "unknown"
