"""The `export` command."""

import argparse
import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Any

from heron_tune import __version__
from heron_tune.config import settings_and_cases
from heron_tune.export.manifest import MANIFEST
from heron_tune.export.names import export_names, identifiers
from heron_tune.export.writer import built, write_exports
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.task import Task
from heron_tune.store.history import LoggedCase
from heron_tune.store.logs import folder_name
from heron_tune.store.logs.paths import names_beside
from heron_tune.store.lookup import logged_cases, on_gpu, with_ranges_whole
from heron_tune.store.ranges import LoggedRange, bounds
from heron_tune.support.text import printable
from heron_tune.trial import Candidate

from .arguments import overrides

logger = logging.getLogger("heron_tune")


def run(arguments: argparse.Namespace) -> int:
    settings, wanted = settings_and_cases(arguments.config, overrides(arguments))
    cases = with_ranges_whole(logged_cases(arguments.log, settings.family, wanted))
    if wanted is None:  # a config's cases have been selected already
        cases = settings.selected(cases)
    out, several = arguments.out, len(cases) > 1
    if arguments.logged_gpu is not None:
        parts = [x for case in cases for x in (case.pieces if isinstance(case, LoggedRange) else [case])]
        cases = with_ranges_whole(on_gpu(parts, arguments.logged_gpu))
    if several and os.path.exists(out / MANIFEST):
        logger.warning("%s still holds an earlier export. The new ones go into folders inside it.", out)

    logged = [x.together if isinstance(x, LoggedRange) else x for x in cases]
    names = export_names(logged)
    # Cases that were tuned together may be exported one by one, and still meet in one C file.
    prefixes = identifiers([*names, *names_beside(log for case in logged for log in case.logs)])
    reports = []
    for case, name in zip(cases, names, strict=True):
        folder = out / folder_name(name) if several else out
        reports.append(report := _export(case, name, prefixes[name], settings.cache, folder))
        if not arguments.json:
            print(
                printable(f"Wrote {folder}: {case.problem}, for the {report['device']}, as {prefixes[name]}")
            )
    if arguments.json:
        print(json.dumps({"cases": reports}))
    return 0


def _export(
    case: LoggedCase | LoggedRange, name: str, prefix: str, cache: str, folder: Path
) -> dict[str, Any]:
    task = case.task
    rows = case.table(task, case.comparable(task, cache)) if isinstance(case, LoggedRange) else [case]
    candidates, origins = zip(*(_best_of(x, task.hardware, cache) for x in rows), strict=True)
    origin = {"name": name, "c_prefix": prefix, "device": task.hardware.name, **origins[-1]}
    if task.problem.rows:
        origin["table"] = [{"rows": bounds(x.problem), **y} for x, y in zip(rows, origins, strict=True)]
    origin["heron_tune"] = __version__
    exports = [dataclasses.replace(built(x), problem=str(case.problem)) for x in candidates]
    write_exports(folder, prefix, exports, origin)
    if not all(x["latency_ms"] for x in origins):
        subject = f"A kernel of {name}" if task.problem.rows else name
        logger.warning("%s was never checked or timed on the %s.", subject, task.hardware.name)
    return origin | {"op": case.problem.op, "args": list(case.problem.args), "folder": str(folder)}


def _best_of(case: LoggedCase, hardware: Hardware, cache: str) -> tuple[Candidate, dict[str, Any]]:
    task = Task(case.problem, hardware)
    candidate, record = case.best(task, case.comparable(task, cache, {}))
    latency = case.latency_of(record) if record.source == "measured" and record.is_for(task) else None
    return candidate, {
        "run": record.run_fields,
        "cache": record.cache,
        "latency_ms": latency and latency * 1e3,
        "family": candidate.family,
        "knobs": dict(candidate.config),
    }
