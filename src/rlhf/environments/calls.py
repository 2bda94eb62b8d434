"""Calls the user's code for many episodes at once, and stops the run if it raises or hangs."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from rlhf.errors import UserError, user_code_error
from rlhf.rewards.alarm import Alarm, Overdue
from rlhf.rewards.guard import all_or_none
from rlhf.types import T

_USES_THREADS: ContextVar[bool] = ContextVar("uses_threads")
CLOSING_SECONDS = 10.0  # for closing when the run is told to stop, since a scheduler soon kills what hasn't


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function gets a thread, unless episodes go one at a time."""
    if _USES_THREADS.get() and not inspect.iscoroutinefunction(function):
        result = await _in_a_thread(lambda: function(*args, **kwargs))
    else:
        result = function(*args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def requested_by(function: Callable[..., Any], offered: Mapping[str, T]) -> dict[str, T]:
    """Returns the keywords that a method names after its first parameter. Taking `**kwargs` asks for none."""
    _, *names = inspect.signature(function).parameters or [""]
    return {name: offered[name] for name in names if name in offered}


async def _in_a_thread(work: Callable[[], T]) -> T:
    """Not an executor's: Python waits for those at exit, and this one may hang."""
    outcome: Future[tuple[Any, BaseException | None]] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result((work(), None))
            except BaseException as error:  # as a result, because a future can't carry StopIteration
                outcome.set_result((None, error))

    threading.Thread(target=run, daemon=True).start()
    result, error = await asyncio.wrap_future(outcome)
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


class Caller:
    def __init__(self, concurrency: int, timeout_seconds: float | None) -> None:
        self._concurrency = concurrency
        self._seconds = timeout_seconds
        # One loop for the whole run: a client is tied to the loop that it first ran on.
        self._runner = asyncio.Runner()

    def all(
        self, what: str, jobs: Sequence[tuple[str, Callable[[], Awaitable[None]]]], is_stopping: bool = False
    ) -> None:
        """Runs jobs, each of which comes with the row that it is for. The first failure cancels the others."""
        seconds = min(self._seconds or CLOSING_SECONDS, CLOSING_SECONDS) if is_stopping else self._seconds
        alarm, waiting, running = Alarm(seconds), enumerate(jobs), {}
        tasks: list[asyncio.Task[Any]] = []

        def expect_no_alarm() -> None:
            """What code returns or raises after swallowing the alarm is no answer."""
            if alarm.rings:
                raise Overdue

        async def work() -> None:
            _USES_THREADS.set(self._concurrency > 1)
            for number, (origin, job) in waiting:
                expect_no_alarm()
                running[number] = origin
                alarm.postpone()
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

        async def main() -> None:
            tasks.extend(filter(None, [asyncio.current_task()]))
            await all_or_none([work() for _ in jobs[: self._concurrency]])

        try:
            alarm.watch(lambda: self._runner.run(main()))
        except Overdue:
            raise UserError(
                f"The environment's {what} gave no answer within {seconds:g} s for "
                f"{next(iter(running.values()), 'a row')}.\nIf it is only slow, raise environment.timeout_seconds."
            ) from None
        finally:
            # A signal leaves the loop with jobs half done, which would go on beside the next call's.
            if unfinished := [task for task in tasks if task.cancel()]:
                self._runner.run(asyncio.wait(unfinished, timeout=1))

    def close(self) -> None:
        self._runner.close()
