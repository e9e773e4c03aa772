"""The logs of trials, and the files that lie beside them."""

from .folder import CaseFolder, find_logs
from .log import read_log
from .record import Record

__all__ = ["CaseFolder", "Record", "find_logs", "read_log"]
