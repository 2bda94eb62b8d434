"""Calls the user's code for many episodes at once, and stops the run if it raises or hangs."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from rlhf.errors import UserError, user_code_error
from rlhf.types import T
from rlhf.user_code.event_loop import EventLoop, ThreadCall, call_on_waiting_thread, gather_or_cancel
from rlhf.user_code.watchdog import Watchdog, WatchdogTimeout

_USES_THREADS: ContextVar[bool] = ContextVar("uses_threads")
CLOSING_SECONDS = 10.0  # for closing when the run is told to stop, since a scheduler soon kills what hasn't


async def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function gets a thread, unless episodes go one at a time."""
    work = partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        result = work()
    elif _USES_THREADS.get():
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


class EnvironmentRunner:
    def __init__(self, concurrency: int, timeout_seconds: float | None) -> None:
        self._concurrency = concurrency
        self._seconds = timeout_seconds
        self._loop = EventLoop()

    def run_all(
        self, what: str, jobs: Sequence[tuple[str, Callable[[], Awaitable[None]]]], is_stopping: bool = False
    ) -> None:
        """Runs jobs, each of which comes with the row that it is for. The first failure cancels the others."""
        seconds = min(self._seconds or CLOSING_SECONDS, CLOSING_SECONDS) if is_stopping else self._seconds
        watchdog, waiting, running = Watchdog(seconds), enumerate(jobs), {}

        def expect_no_alarm() -> None:
            """What code returns or raises after swallowing the alarm is no answer."""
            if watchdog.interruptions:
                raise WatchdogTimeout

        async def work() -> None:
            _USES_THREADS.set(self._concurrency > 1)
            for number, (origin, job) in waiting:
                expect_no_alarm()
                running[number] = origin
                watchdog.restart()
                try:
                    await job()
                except UserError:
                    raise
                except (Exception, SystemExit, asyncio.CancelledError) as error:
                    if (task := asyncio.current_task()) is not None and task.cancelling():
                        raise
                    expect_no_alarm()
                    raise user_code_error(f"The environment's {what} failed for {origin}", error) from error
                expect_no_alarm()
                del running[number]

        try:
            self._loop.run(gather_or_cancel([work() for _ in jobs[: self._concurrency]]), watchdog)
        except WatchdogTimeout:
            raise UserError(
                f"The environment's {what} gave no answer within {seconds:g} s for "
                f"{next(iter(running.values()), 'a row')}.\nIf it is only slow, raise environment.timeout_seconds."
            ) from None

    def close(self) -> None:
        self._loop.close()
