"""The logs of trials, and the files that lie beside them."""

from .folder import CaseFolder, find_logs, folder_name
from .log import LogWriter, read_log, writing
from .record import Record

__all__ = ["CaseFolder", "LogWriter", "Record", "find_logs", "folder_name", "read_log", "writing"]
