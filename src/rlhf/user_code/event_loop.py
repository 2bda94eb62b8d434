"""Runs users' coroutines from plain code, also where an event loop is running already, as in a notebook's cell.

A thread can run only one loop at a time, so there ours goes to a helper thread. Signals reach only the main thread,
which waits for the helper and passes on a time-out or Ctrl-C by cancelling the coroutine.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Generic

from rlhf.types import T
from rlhf.user_code.watchdog import Watchdog

_CANCELLING_SECONDS = 1


class EventLoop:
    """One loop for a whole run, because a client is tied to the loop that it first ran on."""

    def __init__(self) -> None:
        self._runner = _new_runner()
        self._helper: _Helper | None = None

    def run(self, coroutine: Coroutine[Any, Any, T], alarm: Watchdog | None = None) -> T:
        """Returns the coroutine's result. If the alarm or another signal raises first, the coroutine is cancelled."""
        loop = self._runner.get_loop()
        task = loop.create_task(coroutine)
        work = partial(self._outside_any_loop, partial(loop.run_until_complete, task))
        try:
            result: T = alarm.watch(work) if alarm else work()
            return result
        finally:
            if not task.done():
                self._cancel(task)

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        loop = task.get_loop()
        loop.call_soon_threadsafe(task.cancel)
        try:
            with suppress(queue.Empty):
                self._outside_any_loop(
                    lambda: loop.run_until_complete(asyncio.wait([task], timeout=_CANCELLING_SECONDS)),
                    seconds=2 * _CANCELLING_SECONDS,
                )
        finally:
            if loop.is_running():  # the coroutine holds up the helper, so what comes next needs another
                self._runner, self._helper = _new_runner(), None

    def close(self) -> None:
        self._outside_any_loop(self._runner.close)
        if self._helper is not None:
            self._helper.jobs.put(None)
            self._helper = None

    def _outside_any_loop(self, work: Callable[[], T], seconds: float | None = None) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            self._helper = self._helper or _Helper()
            return self._helper.do(work, seconds)
        return work()


def _new_runner() -> asyncio.Runner:
    """Given a factory, a runner leaves the thread's current loop alone."""
    return asyncio.Runner(loop_factory=asyncio.new_event_loop)


class Job(Generic[T]):
    """A call that one thread makes for another."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        # The exception travels as a result, because asyncio's futures can't carry StopIteration.
        self.outcome: Future[tuple[Any, BaseException | None]] = Future()

    def __call__(self) -> None:
        if self.outcome.set_running_or_notify_cancel():
            try:
                self.outcome.set_result((self._work(), None))
            except BaseException as error:
                self.outcome.set_result((None, error))

    def start_thread(self) -> "Job[T]":
        """The thread is no executor's, since Python waits for those at exit, and this one may hang."""
        threading.Thread(target=self, daemon=True).start()
        return self

    def result(self) -> T:
        result, error = self.outcome.result()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]


class _Helper(threading.Thread):
    """Does jobs for a thread that waits for them, and may hand calls back to that thread meanwhile."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self.handed_back: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while job := self.jobs.get():
            job()

    def do(self, work: Callable[[], T], seconds: float | None) -> T:
        """Raises `queue.Empty` if the helper shows no sign of life for that many seconds."""
        job = Job(work)
        job.outcome.add_done_callback(lambda _: self.handed_back.put(None))
        self.jobs.put(job)
        while not job.outcome.done():
            if call := self.handed_back.get(timeout=seconds):
                call()
        return job.result()


def on_the_calling_thread(work: Callable[[], T]) -> T:
    """From a coroutine, calls plain code on the thread that called `EventLoop.run`, where signals can reach it."""
    thread = threading.current_thread()
    if not isinstance(thread, _Helper):
        return work()
    thread.handed_back.put(job := Job(work))
    return job.result()
