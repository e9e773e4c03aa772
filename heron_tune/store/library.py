"""The best measured kernel of each task and device, kept between runs. Nothing here loads TVM.

A library is a folder with one file, an entry, for each task, device and cache mode. Writers take turns and
replace files whole, so readers need no lock.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import logging
import math
import os
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from heron_tune.config.settings import CACHE_MODES
from heron_tune.schedules.errors import InputError, JobError
from heron_tune.schedules.task import Task
from heron_tune.support.files import cache_folder, replace_files, writing

from .logs import Record
from .logs.parsing import parse_record
from .logs.record import NewerFormatError, problem_fields

logger = logging.getLogger("heron_tune")

FOLDER_NAME = "library"
LOCK_TIMEOUT = 10.0  # seconds to wait for the lock, which a writer holds for milliseconds

FORMAT = 1
MAX_ENTRY_BYTES = 2**20
PATTERN = "kernel-*.json"

_claiming = threading.Lock()  # byte-range locks belong to a process, so they do not keep its threads apart


@dataclass(frozen=True)
class Merged:
    """How many entries a merge added, improved, kept and skipped."""

    added: int = 0
    improved: int = 0
    kept: int = 0  # ours was at least as fast
    skipped: int = 0  # damaged, or of a newer format


class Library:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        """The default is the user's own, in the cache folder. Nothing is created until a record is added."""
        self.folder = cache_folder() / FOLDER_NAME if folder is None else Path(folder).expanduser()

    def best(self, task: Task, cache: str = "warm") -> Record | None:
        """The fastest kernel measured in that `cache` mode, or else in the other, on this model of device.

        Its knobs are data from a file: `Plan.lower` checks them against the space.
        """
        for mode in sorted(CACHE_MODES, key=lambda mode: mode != cache):
            record = _read_or_warn(self.folder / entry_name(task, mode))
            if record and record.is_for(task):
                return record
        return None

    def ranges(self, task: Task, cache: str = "warm") -> list[Record]:
        """The kernels that take M at run time and are otherwise for `task`, whatever its own M is.

        Of those that cover an M, the first is the one to use. Each was timed at the top of its range and
        is no slower below it, so they are in the order of their times, those of that `cache` mode first.
        """
        one_row = Task(task.problem.at_rows(1), task.hardware)
        paths = (x for mode in CACHE_MODES for x in self.folder.glob(_entry_name(one_row, mode, "-*")))
        found = [
            x
            for x in filter(None, map(_read_or_warn, sorted(paths)))
            if x.problem.rows
            and (x.problem.at_rows(1), x.hardware.model) == (one_row.problem, task.hardware.model)
        ]
        return sorted(found, key=lambda x: (x.cache != cache, x.seconds))

    def table(self, task: Task, cache: str = "warm") -> list[Record]:
        """The kernels that together serve every M of `task`, from the least M up. Empty if one is lacking."""
        if not (rows := task.problem.rows):
            return list(filter(None, [self.best(task, cache)]))
        known = [(x.problem.rows or range(0), x) for x in self.ranges(task, cache)]
        changes = {rows[0], *(x for own, _ in known for x in (own[0], own[-1] + 1) if x in rows)}
        chosen = [next((x for own, x in known if m in own), None) for m in sorted(changes)]
        return [x for x, _ in itertools.groupby(chosen) if x] if all(chosen) else []

    def records(self) -> list[Record]:
        """Entries that cannot be read stay where they are, and are skipped with a warning."""
        records = filter(None, map(_read_or_warn, _entries(self.folder)))
        return sorted(records, key=_listing_order)

    def add(self, record: Record, replacing: Record | None = None) -> bool:
        """Keep a measurement unless one as fast is known. Returns whether it was kept.

        The entry `replacing` is replaced however fast it was. Raises JobError if the folder
        cannot be written, and InputError if the entry there is of a newer format.
        """
        return is_result(record) and self._offer(record, replacing) != "kept"

    @contextlib.contextmanager
    def claim(self, tasks: Sequence[Task], retune: bool = False) -> Iterator[list[Task]]:
        """Wait until no other process has claimed any of `tasks`, and yield those that still need tuning.

        Tune them inside the `with` block. Processes that start together, as under torchrun, then tune each
        task once, and all find its winner here. With `retune`, only a kernel that was added during the wait
        counts. The system releases the claims of a process that is killed.
        """
        oldest = time.time() if retune else -math.inf
        with _claiming, contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # no winner can be shared through a read-only library
                self.folder.mkdir(parents=True, exist_ok=True)
                claims = stack.enter_context((self.folder / ".claims").open("ab"))
                _lock_problems(claims, tasks)
            tables = {task: self.table(task) for task in tasks}
            yield [x for x in tasks if not tables[x] or max(known.time for known in tables[x]) < oldest]

    def merge(self, *sources: str | os.PathLike[str]) -> Merged:
        """Add the entries of other libraries. A source is a library, a cache folder or one entry."""
        paths = [path for source in sources for path in _source_entries(Path(source).expanduser())]
        counts: Counter[str] = Counter()
        for path in paths:
            try:
                if record := read_entry(path):
                    counts[self._offer(record)] += 1
            except InputError as error:
                logger.warning("Not merged: %s", error)
                counts["skipped"] += 1
        return Merged(**counts)

    def _offer(self, record: Record, replacing: Record | None = None) -> Literal["added", "improved", "kept"]:
        path = self.folder / entry_name(record.candidate.task, record.cache)
        with writing(path), self._locked():
            known = _existing_entry(path)
            if known and known != replacing and (known.seconds or 0) <= (record.seconds or 0):
                return "kept"
            replace_files({path: entry_text(record)})
        return "improved" if known else "added"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The system frees the lock of a process that is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + LOCK_TIMEOUT
        with (self.folder / ".lock").open("ab") as lock:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise JobError(f"another process has kept {self.folder} locked for {LOCK_TIMEOUT:g} s")
                time.sleep(0.005)
            yield


def _lock_problems(claims: BinaryIO, tasks: Sequence[Task]) -> None:
    """Lock one byte of the file for each problem, whatever its device, since devices share a problem's log.

    Every process locks its bytes in ascending order, so none can deadlock.
    """
    for offset, problem in sorted((zlib.crc32(str(x.problem).encode()), str(x.problem)) for x in tasks):
        try:
            fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            logger.warning("Waiting for another process, which is tuning %s.", problem)
            fcntl.lockf(claims, fcntl.LOCK_EX, 1, offset)


def _read_or_warn(path: Path) -> Record | None:
    try:
        return read_entry(path)
    except InputError as error:
        logger.warning("Skipped in the kernel library: %s", error)
        return None


def _existing_entry(path: Path) -> Record | None:
    """A damaged entry is renamed, so that it can still be repaired by hand."""
    try:
        return read_entry(path)
    except DamagedEntryError as error:
        aside = path.rename(path.with_suffix(f".damaged-{time.time_ns()}"))
        logger.warning("%s. It is kept as %s.", error, aside.name)
        return None


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.glob(PATTERN))


def _source_entries(source: Path) -> list[Path]:
    if os.path.isfile(source):
        return [source]
    if not os.path.isdir(source):
        raise InputError(f"there is no file or folder {source}")
    if entries := _entries(source) or _entries(source / FOLDER_NAME):
        return entries
    raise InputError(f"{source} is not a kernel library: it has no {PATTERN}")


def _listing_order(record: Record) -> tuple[object, ...]:
    task = record.candidate.task
    return task.hardware.name, task.problem.op, task.problem.numbers, str(task.problem), record.cache


class DamagedEntryError(InputError):
    pass


def entry_name(task: Task, cache: str) -> str:
    """The name is the same on every machine with this model of device, whatever its clocks are.

    The names of a problem's ranges differ only in their ends, so that one pattern finds them all.
    """
    if rows := task.problem.rows:
        return _entry_name(Task(task.problem.at_rows(1), task.hardware), cache, f"-{rows[0]}-{rows[-1]}")
    return _entry_name(task, cache)


def _entry_name(task: Task, cache: str, suffix: str = "") -> str:
    key = json.dumps([problem_fields(task.problem), task.hardware.model, cache], sort_keys=True)
    return PATTERN.replace("*", hashlib.sha256(key.encode()).hexdigest()[:24] + suffix)


def entry_text(record: Record) -> str:
    return json.dumps({"format": FORMAT, "record": json.loads(record.to_line())}, indent=1) + "\n"


def read_entry(path: Path) -> Record | None:
    """Return None if there is no such file, and raise InputError for one that cannot be used."""
    try:
        with path.open("rb") as file:
            return _parsed(file.read(MAX_ENTRY_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except NewerFormatError as error:
        raise NewerFormatError(f"{path}: {error}") from None
    except ValueError as error:
        raise DamagedEntryError(f"{path} is damaged: {error}") from None


def _parsed(data: bytes) -> Record:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(fields, dict) or type(version := fields.get("format")) is not int:
        raise ValueError("it has no format version")
    if version > FORMAT:
        raise NewerFormatError(
            f"the entry has format version {version}, and this release reads up to {FORMAT}; "
            "upgrade heron-tune"
        )
    if not isinstance(fields.get("record"), dict):
        raise ValueError("it holds no record")
    record = parse_record(json.dumps(fields["record"]))
    if not is_result(record):
        raise ValueError("its record is not a measurement")
    return record


def is_result(record: Record) -> bool:
    return record.source == "measured" and record.seconds is not None
