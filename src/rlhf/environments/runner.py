"""Calls the user's code for many episodes at once, and reports what raises or hangs."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

from rlhf.errors import UserError, user_code_error
from rlhf.types import T
from rlhf.user_code.event_loop import ThreadCall, call_on_waiting_thread
from rlhf.user_code.watchdog import Watchdog, WatchdogTimeout

USES_THREADS: ContextVar[bool] = ContextVar("uses_threads", default=True)
CLOSING_SECONDS = 10.0  # for closing when the run is told to stop, since a scheduler soon kills what hasn't
_GRACE_SECONDS = 1  # the watchdog is for code that blocks the loop, so the loop's own time-outs must come first
_LAST_CHANCE = 0.05  # seconds


async def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a plain or async function. A plain one gets a thread, unless episodes run one at a time."""
    work = partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        result = work()
    elif USES_THREADS.get():
        call = ThreadCall(work).start_thread()
        await asyncio.wrap_future(call.future)
        result = call.result()
    else:
        result = call_on_waiting_thread(work)
    return await result if inspect.isawaitable(result) else result


def requested_keywords(function: Callable[..., Any], offered: Mapping[str, T]) -> dict[str, T]:
    """Returns the keywords that a method names after its first parameter. Taking `**kwargs` asks for none."""
    _, *names = inspect.signature(function).parameters or [""]
    return {name: offered[name] for name in names if name in offered}


class TimeLimit:
    """Cancels the block of an `async with` after `seconds`, and raises TimeoutError there. None is no limit.

    `stalled` gives a running total of the seconds that don't count.
    """

    def __init__(self, seconds: float | None, stalled: Callable[[], float]) -> None:
        self._seconds = seconds
        self._stalled = stalled
        self._timeout = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._suspensions = 1  # outside the block too

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._resume()
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._suspend()
        await self._timeout.__aexit__(*error)

    @property
    def has_expired(self) -> bool:
        return self._timeout.expired()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lifts the limit within the block. Afterwards the whole time is allowed again."""
        self._suspend()
        try:
            yield
        finally:
            self._resume()

    def _suspend(self) -> None:
        if self._timer is not None and not self._suspensions and not self.has_expired:
            self._timer.cancel()
            self._timeout.reschedule(None)
        self._suspensions += 1

    def _resume(self) -> None:
        self._suspensions -= 1
        if self._seconds is not None and not self._suspensions and not self.has_expired:
            self._expire_at(asyncio.get_running_loop().time() - self._stalled() + self._seconds)

    def _expire_at(self, deadline: float) -> None:
        """Waits for a deadline on a clock that leaves out the stalls."""
        loop = asyncio.get_running_loop()
        if (left := deadline + self._stalled() - loop.time()) > 0:
            self._timer = loop.call_later(left, self._expire_at, deadline)
        else:  # the loop stands still while we generate, so an answer that came in time may not have been seen yet
            self._timeout.reschedule(loop.time() + _LAST_CHANCE)


class EnvironmentRunner:
    """Puts a time limit on each call of the user's code, and turns what it raises into an error that names the row.

    Whoever runs the event loop does so under `watchdog`, which interrupts a call that blocks the loop. They add to
    `stalled_seconds` when they have kept the loop standing for long, since async code could do nothing meanwhile.
    """

    def __init__(self, timeout_seconds: float | None) -> None:
        self.timeout_seconds = timeout_seconds
        self.stalled_seconds = 0.0
        self.watchdog = Watchdog(timeout_seconds and timeout_seconds + _GRACE_SECONDS)

    async def call(self, what: str, origin: str, work: Callable[[TimeLimit], Awaitable[T]]) -> T:
        """Returns what `work` does. `what` is the subject of any error, such as "The environment's step"."""
        limit = TimeLimit(self.timeout_seconds, lambda: self.stalled_seconds)
        task, watchdog = asyncio.current_task(), self.watchdog
        assert task is not None
        watchdog.restart()
        try:
            async with limit:
                result = await work(limit)
        except (Exception, SystemExit, asyncio.CancelledError, WatchdogTimeout) as error:
            if task.cancelling():
                raise asyncio.CancelledError from error
            if not (limit.has_expired or watchdog.interrupted is task or isinstance(error, WatchdogTimeout)):
                if isinstance(error, UserError):
                    raise
                raise user_code_error(f"{what} failed for {origin}", error) from error
        else:
            # What code returns after it has swallowed a time-out counts for nothing.
            if not (limit.has_expired or watchdog.interrupted is task):
                return result
        watchdog.restart()
        raise self.timeout_error(what, origin)

    def timeout_error(self, what: str, origin: str) -> UserError:
        return UserError(
            f"{what} gave no answer within {self.timeout_seconds:g} s for {origin}.\n"
            "If it is only slow, raise environment.timeout_seconds."
        )
