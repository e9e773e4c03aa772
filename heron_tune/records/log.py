"""records.txt: JSON Lines, appended one whole line at a time by one process at a time."""

import contextlib
import fcntl
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from heron_tune.schedules.errors import InputError, JobError
from heron_tune.text import encoding_of

from .record import NewerFormatError, Record, parse_record

logger = logging.getLogger("heron_tune")

LONGEST_LINE = 2**16
_LINE_START = b'{"format": '


def read_log(path: Path, quiet: bool = False) -> list[Record]:
    """The records in a file. Lines that are not records are passed over, with one warning."""
    records, skipped, first = [], 0, ""
    try:
        with path.open("rb") as raw:
            encoding = encoding_of(raw.read(4))
        with path.open(encoding=encoding, errors="replace") as file:
            for number, line in enumerate(file, 1):
                try:
                    records += [parse_record(line)] if line.strip() else []
                except NewerFormatError as error:
                    raise NewerFormatError(f"{path}: {error}") from None
                except ValueError as error:
                    skipped, first = skipped + 1, first or f"line {number}: {error}"
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if skipped and not quiet:
        logger.warning("%s: skipped %d of its lines (%s)", path, skipped, first)
    return records


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}") from None


class LogWriter:
    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        try:
            with writing(path):
                self._lock()
                self._mend_end()
        except BaseException:
            self.close()
            raise

    def append(self, record: Record) -> None:
        data = record.to_line().encode()
        with writing(self.path):
            end = self._file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:  # a full disk: take back the part of the line that fitted
                with contextlib.suppress(OSError):
                    self._file.truncate(end)
                raise

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(
                f"another run is writing {self.path}; wait for it, or choose another --out"
            ) from None

    def _mend_end(self) -> None:
        """A killed run may leave the start of a line, which the next record must not join."""
        descriptor, size = self._file.fileno(), self._file.seek(0, os.SEEK_END)
        if encoding_of(os.pread(descriptor, 4, 0)) != "utf-8-sig":
            raise InputError(
                f"cannot add to {self.path}: it has been saved as UTF-16 or UTF-32; save it as UTF-8"
            )
        tail = os.pread(descriptor, LONGEST_LINE, max(size - LONGEST_LINE, 0)).rpartition(b"\n")[2]
        if not tail:
            return
        if _is_torn(tail):
            self._file.truncate(size - len(tail))
            logger.warning("%s: dropped a torn last line, from a run that was cut off", self.path)
        else:
            self._file.write(b"\n")


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a record and no more. Anything else is not ours to remove."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line[: len(_LINE_START)] == _LINE_START[: len(line)] and b"\r" not in line
    return False
