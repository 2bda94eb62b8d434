"""How a process of a run speaks: its log on stderr, and its exit status."""

import logging
import os
import signal
from collections.abc import Callable

from rlhf.errors import Reported, Stopped, UserError
from rlhf.redaction import printable

log = logging.getLogger("rlhf")

_INTERRUPTED = 130


def show_log(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.setLevel(level)


def die(cause: str) -> None:
    """For a rank that has lost a part of itself. As after any other death, Ray restarts the run."""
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
    except Reported as end:
        return end.exit_status
    except KeyboardInterrupt:
        log.error("Interrupted.")
        return _INTERRUPTED
    finally:
        log.handlers = earlier


class _Formatter(logging.Formatter):
    """Every message passes through here, since any may quote a user's data, exception or server."""

    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return label + printable(super().format(record))
