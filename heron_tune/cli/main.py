"""Run one command, and turn whatever stops it into a line of text and an exit status.

Ctrl-C prints a traceback until this module has been imported, so it imports nothing slow.
"""

import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from heron_tune import HeronTuneError, InputError
from heron_tune.support.process import import_without_gc, keep_freed_memory, keep_torch_out
from heron_tune.support.text import printable

FAILED, BAD_INPUT = 1, 2  # exit statuses


class _Terminated(KeyboardInterrupt):
    """SIGTERM, handled like Ctrl-C."""


def _terminate(_signal: int, _frame: FrameType | None) -> None:
    raise _Terminated


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)  # as it is now: the bar redirects it


def main(argv: list[str] | None = None) -> int:
    def command() -> int:
        with _exiting_on_signals():
            arguments = import_without_gc(f"{__package__}.arguments").parse_arguments(argv)
            name = "tune" if arguments.command == "replay" else arguments.command
            module = import_without_gc(f"{__package__}.{name}")
        return int(module.run(arguments))

    return guarded(command)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """An import may swallow a KeyboardInterrupt, or turn it into another error. No work is at stake yet."""

    def leave(number: int, _frame: FrameType | None) -> None:
        os.write(2, b"Interrupted.\n")
        os._exit(128 + number)

    heeded = [x for x in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(x) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, leave) for number in heeded}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def guarded(command: Callable[[], int]) -> int:
    keep_torch_out()
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a case's name may be beyond the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _terminate)
    logging.getLogger("heron_tune").handlers = [_Notes()]
    logging.getLogger("heron_tune").setLevel(logging.INFO)
    logging.getLogger("heron_tune").propagate = False
    try:
        status = command()
        sys.stdout.flush()
    except HeronTuneError as error:
        lines = [str(error)] if isinstance(error, InputError) else str(error).splitlines()
        print("error:", "\n".join(map(printable, lines)), file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except ModuleNotFoundError as error:
        print(f"error: {error}. `heron-tune doctor` says how to install it.", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt as stop:
        print("Interrupted. Finished trials are in the log; the same command resumes.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # as in `heron-tune space | head`
        _end_output()
        return 128 + signal.SIGPIPE
    except OSError as error:  # such as a full disk under the output, or no room for another process
        reason = ": ".join(map(str, filter(None, (error.filename, error.strerror or error))))
        print("error:", printable(reason), file=sys.stderr)
        _end_output()
        return FAILED
    except MemoryError:
        print("error: out of memory. Finished trials are in the log.", file=sys.stderr)
        return FAILED
    return status


def _end_output() -> None:
    """Drop what cannot be written, or Python would try again as it exits and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
