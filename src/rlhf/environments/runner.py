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
    """Calls a plain or async function. A plain one gets a thread, unless episodes run one at a time."""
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
    """Runs the calls of up to `concurrency` environments at a time on one event loop, under a time limit."""

    def __init__(self, concurrency: int, timeout_seconds: float | None) -> None:
        self._concurrency = concurrency
        self._timeout_seconds = timeout_seconds
        self._loop = EventLoop()

    def run_all(
        self, method: str, jobs: Sequence[tuple[str, Callable[[], Awaitable[None]]]], is_stopping: bool = False
    ) -> None:
        """Runs jobs, each paired with the origin of its row. The first failure cancels the others.

        `method` is the environment's method that the jobs call, for errors. `is_stopping` shortens the time limit.
        """
        seconds = (
            min(self._timeout_seconds or CLOSING_SECONDS, CLOSING_SECONDS) if is_stopping else self._timeout_seconds
        )
        watchdog, waiting, running = Watchdog(seconds), enumerate(jobs), {}

        def raise_if_timed_out() -> None:
            """Discards whatever code returned or raised after it swallowed the watchdog's exception."""
            if watchdog.interruptions:
                raise WatchdogTimeout

        async def work() -> None:
            _USES_THREADS.set(self._concurrency > 1)
            for number, (origin, job) in waiting:
                raise_if_timed_out()
                running[number] = origin
                watchdog.restart()
                try:
                    await job()
                except UserError:
                    raise
                except (Exception, SystemExit, asyncio.CancelledError) as error:
                    if (task := asyncio.current_task()) is not None and task.cancelling():
                        raise
                    raise_if_timed_out()
                    raise user_code_error(f"The environment's {method} failed for {origin}", error) from error
                raise_if_timed_out()
                del running[number]

        try:
            self._loop.run(gather_or_cancel([work() for _ in jobs[: self._concurrency]]), watchdog)
        except WatchdogTimeout:
            raise UserError(
                f"The environment's {method} gave no answer within {seconds:g} s for "
                f"{next(iter(running.values()), 'a row')}.\nIf it is only slow, raise environment.timeout_seconds."
            ) from None

    def close(self) -> None:
        self._loop.close()
