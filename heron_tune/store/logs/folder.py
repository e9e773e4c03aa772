"""A case's folder: its log, the statistics of each round, and the best kernel."""

import contextlib
import json
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.support.files import ForeignFileError, replace_files, writing
from heron_tune.support.text import parse_number

from .declaration import write_declaration
from .jsonl import Journal, lines_of, read_log
from .paths import BEST_NAME, LOG_NAME, case_path
from .record import FORMAT, Record

logger = logging.getLogger("heron_tune")

_ARGUMENTS = re.compile(r'args\s*"\s*:\s*\[((?:[^\[\]]++|\[[^\[\]]*+\])*+)\]', re.I)  # some are lists
_BEST_SIGNATURE = rb'"stopped_by"|\n  knob  '  # in best.json, or in constraints.txt
_CONDITIONS = ("problem", "device", "cache", "source")  # a result replaces one that shares all of these


class OutputFolder:
    """Opens the folders of a run's cases, and scans the logs that are already there at most once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._logs_by_shape: dict[tuple[object, ...], set[Path]] = {}
        self._scanned = False

    def open(self, names: Sequence[str], problem: Problem) -> "CaseFolder":
        """Open the first name's folder, and record that all the names now mean `problem`."""
        with contextlib.ExitStack() as on_error:
            folder = on_error.enter_context(contextlib.closing(CaseFolder(self.path, names[0], self)))
            for name in names:
                write_declaration(case_path(self.path, name), name, problem, trials_in=names[0])
            on_error.pop_all()
        self.expect(problem, folder.log_path)
        return folder

    def expect(self, problem: Problem, log: Path) -> None:
        """Note that `log` will hold trials of `problem`, as the scan may have been made already."""
        self._logs_by_shape.setdefault(tuple(problem.numbers), set()).add(log)

    def logs_with(self, problem: Problem) -> list[Path]:
        """The logs that may hold `problem`. Finding its sizes in their text is quicker than parsing them."""
        if not self._scanned:
            self._scanned = True
            for log in filter(os.path.isfile, self.path.glob(f"*/{LOG_NAME}")):
                with contextlib.suppress(InputError):
                    for sizes in {found[1] for line in lines_of(log) if (found := _ARGUMENTS.search(line))}:
                        shape = tuple(map(parse_number, re.sub(r'["\[\]]', "", sizes).split(",")))
                        self._logs_by_shape.setdefault(shape, set()).add(log)
        return sorted(self._logs_by_shape.get(tuple(problem.numbers), ()))


class CaseFolder:
    """Holds the log's lock while it is open."""

    def __init__(self, out: Path, case: str, parent: OutputFolder | None = None) -> None:
        self.path = case_path(out, case)
        self.log_path = self.path / LOG_NAME
        self.journal = Journal(self.log_path)
        self._parent = parent or OutputFolder(out)
        self._rounds: int | None = None

    def close(self) -> None:
        self.journal.close()

    def append(self, record: Record) -> None:
        self.journal.append(record)

    def history(self, task: Task, source: str, cache: str) -> list[Record]:
        """Earlier trials of `task`. If there are none here, any from other cases are copied in."""

        def relevant(records: list[Record]) -> list[Record]:
            return [x for x in records if (x.source, x.cache) == (source, cache) and x.is_for(task)]

        if own := relevant(read_log(self.log_path)):
            return own
        for log in self._parent.logs_with(task.problem):
            if log != self.log_path and (adopted := relevant(_records_if_readable(log))):
                for record in adopted:
                    self.append(record)
                return adopted
        return []

    def add_round(
        self, search: float, measure: float, train: float, elapsed: float, best: float | None
    ) -> None:
        """Append a row to stat.txt. `best` is a measured latency, or None."""
        path = self.path / "stat.txt"
        perf = f"{-math.log(best):.6f}" if best else ""
        with writing(path), path.open("a+", errors="replace") as file:
            if self._rounds is None:
                file.seek(0)
                self._rounds = sum(1 for _ in file)
            file.write(f"{self._rounds},{search:.3f},{measure:.3f},{train:.3f},{elapsed:.3f},{perf}\n")
        self._rounds += 1

    def keep_best(
        self, summary: Mapping[str, Any], source_file: str, source_code: str, equations: str
    ) -> None:
        best = {"format": FORMAT, **summary}
        # A final timing is in no log, so a run on another device, or with none, must not cost it.
        if others := [
            x
            for x in results_in(self.path)
            if x.get("source") == "measured" and any(x.get(key) != summary[key] for key in _CONDITIONS)
        ]:
            best["others"] = others
        contents = {
            self.path / BEST_NAME: json.dumps(best, indent=2) + "\n",
            self.path / "constraints.txt": equations + "\n",
            self.path / source_file: source_code,
        }
        try:
            replace_files(contents, _BEST_SIGNATURE)
        except ForeignFileError as error:  # the trials are in the log, so the run has still succeeded
            logger.warning("The best kernel's files were not saved: %s.", error)


def results_in(folder: Path) -> list[dict[str, Any]]:
    """Those in a case's best.json, the last run's first. A damaged file has none."""
    try:
        last = json.loads((folder / BEST_NAME).read_bytes())
        return [x for x in (last, *last.pop("others", ())) if isinstance(x, dict)]
    except (OSError, ValueError, RecursionError, AttributeError, TypeError):
        return []


def _records_if_readable(log: Path) -> list[Record]:
    """A fault in another case's log is no reason to stop this case."""
    try:
        return read_log(log, quiet=True)
    except InputError:
        return []
