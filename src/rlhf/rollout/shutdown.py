"""Ends engines' processes, after giving their environments and rewards a moment to close.

An engine takes its calls in order, so `close` would wait behind a rollout that nobody wants any more. The rank
therefore makes a stop file, which a thread of the engine watches for.
"""

import logging
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path

from rlhf.environments.runner import CLOSING_SECONDS
from rlhf.errors import Stopped, UserError, WorkerLostError
from rlhf.protocols import Handle
from rlhf.types import T

log = logging.getLogger(__name__)

_SIGNAL = signal.SIGURG  # ignored by default, so one that comes late does no harm
_POLL_SECONDS = 0.1


def unless_stopped(stop_file: Path, work: Callable[[], T]) -> T:
    """Does an engine's work on its main thread, and interrupts it as Ctrl-C would if the stop file appears."""
    done = threading.Event()

    def interrupt(*_: object) -> None:
        if not done.is_set() and stop_file.exists():
            done.set()  # only once, so that the closing which follows is left alone
            raise Stopped(signal.SIGTERM)

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if stop_file.exists():
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    try:
        signal.signal(_SIGNAL, interrupt)
        threading.Thread(target=watch, daemon=True).start()
        interrupt()
        return work()
    except Stopped:
        raise UserError("The run has ended.") from None
    finally:
        done.set()


def close_workers(handles: Sequence[Handle]) -> None:
    """Closes each worker, and waits for them only so long. The caller then kills the processes."""
    done, late = wait([handle.submit("close") for handle in handles], CLOSING_SECONDS)
    for error in map(Future.exception, done):
        if error is not None and not isinstance(error, WorkerLostError):  # a dead engine has nothing left to close
            log.warning("An engine's environments and rewards weren't all closed: %s", error)
    if late:
        log.warning(
            "%d engines didn't close their environments and rewards in %g s, and are killed.",
            len(late),
            CLOSING_SECONDS,
        )
