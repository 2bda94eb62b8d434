"""Shows a process's log on stderr, and turns the errors that end it into a message and an exit status."""

import logging
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

from rlhf.errors import AlreadyReportedError, Stopped, UserError
from rlhf.redaction import printable

log = logging.getLogger("rlhf")

_INTERRUPTED = 130


def show_log(level: int) -> None:
    """Prints rlhf's messages of this level and above on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler, *(each for each in log.handlers if isinstance(each, _FirstError))]
    log.setLevel(level)


def die(cause: str) -> None:
    """Logs the cause and kills this process, for a rank that has lost a worker that it can't do without.

    On Ray, the run then restarts from its last checkpoint, as it does after any other death.
    """
    log.error("%s", cause)
    os.kill(os.getpid(), signal.SIGKILL)


def exit_status(work: Callable[[], int | None]) -> int:
    """Does the work with the log shown, and turns the ways that it can end into a message and a status."""
    earlier = log.handlers
    show_log(logging.INFO)
    try:
        return work() or 0
    except (UserError, OSError) as error:
        log.error("%s", error)
        return 1
    except Stopped as stop:
        log.error("%s", stop)
        return stop.exit_status
    except AlreadyReportedError as end:
        return end.exit_status
    except KeyboardInterrupt:
        log.error("Interrupted.")
        return _INTERRUPTED
    finally:
        log.handlers = earlier


@dataclass(frozen=True)
class Outcome:
    """How some work ended: its exit status, and the first error that this process showed, if it showed one."""

    status: int
    error: str


def outcome_of(work: Callable[[], int | None]) -> Outcome:
    """Does the work as `exit_status` does, for a caller that has to pass its error on."""
    errors = _FirstError()
    log.addHandler(errors)
    try:
        return Outcome(exit_status(work), errors.text)
    finally:
        log.removeHandler(errors)


class _FirstError(logging.Handler):
    """A log handler that remembers the first error message."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            self.text = self.text or printable(record.getMessage())


class _Formatter(logging.Formatter):
    """Labels warnings and errors, and redacts every message, since any may quote a user's data or a server."""

    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        record.msg, record.args = printable(record.getMessage()), None  # for later handlers, such as Hydra's log file
        return label + printable(super().format(record))
