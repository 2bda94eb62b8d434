"""Runs users' coroutines from plain code, also where an event loop is running already, as in a notebook's cell.

A thread can run only one loop, so in a notebook ours goes to a helper thread. Signals reach only the main thread,
which waits for the helper and passes on a time-out or Ctrl-C by cancelling the coroutine.
"""

import asyncio
import queue
import selectors
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Generic

from rlhf.types import T
from rlhf.user_code.watchdog import Watchdog

_CANCELLING_SECONDS = 1
# The main thread wakes this often, because a signal that comes just as a wait begins is handled only once it ends.
_WAKING_SECONDS = 0.1


class EventLoop:
    """An event loop that lasts a whole run, because an async client is tied to the loop that it first ran on."""

    def __init__(self) -> None:
        self._runner = _new_runner()
        self._helper: _HelperThread | None = None
        self._in_use = threading.Lock()
        self._task: asyncio.Task[Any] | None = None

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Returns a task that goes on whenever `run` is running something."""
        return self._runner.get_loop().create_task(coroutine)

    def run(self, coroutine: Coroutine[Any, Any, T], watchdog: Watchdog | None = None) -> T:
        """Returns the coroutine's result. If the watchdog or a signal raises first, the coroutine is cancelled."""
        with self._taken_over():
            task = self._task = self.start(coroutine)
            work = partial(self._outside_any_loop, partial(task.get_loop().run_until_complete, task))
            try:
                result: T = watchdog.watch(work) if watchdog else work()
                return result
            finally:
                if not task.done():
                    self._cancel(task)

    def _taken_over(self) -> AbstractContextManager[object]:
        """Returns the loop's lock, after cancelling what another thread runs on it. That happens only as a run ends."""
        if self._in_use.locked() and self._task is not None:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        return self._in_use

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        """Cancels a task, and gives it a moment to clean up."""
        loop = task.get_loop()
        loop.call_soon_threadsafe(task.cancel)
        try:
            with suppress(queue.Empty):
                self._outside_any_loop(
                    lambda: loop.run_until_complete(asyncio.wait([task], timeout=_CANCELLING_SECONDS)),
                    seconds=2 * _CANCELLING_SECONDS,
                )
        finally:
            if loop.is_running():  # the coroutine holds up the helper, so later calls need a new one
                self._runner, self._helper = _new_runner(), None

    def close(self) -> None:
        with self._taken_over():
            self._outside_any_loop(self._runner.close)
        if self._helper is not None:
            self._helper.calls.put(None)
            self._helper = None

    def _outside_any_loop(self, work: Callable[[], T], seconds: float | None = None) -> T:
        """Calls `work` on this thread, or on the helper thread if this one is running an event loop."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            self._helper = self._helper or _HelperThread()
            return self._helper.run_and_wait(work, seconds)
        return work()


def _new_runner() -> asyncio.Runner:
    """Returns a runner that leaves the thread's current loop alone, as one does when it is given a factory."""
    return asyncio.Runner(loop_factory=_Loop)


class _Selector(selectors.DefaultSelector):
    """A selector that sets `idle` in place of waiting. A loop asks its selector to wait only if nothing is ready."""

    idle: asyncio.Future[None] | None = None

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 or self.idle is None or self.idle.done():
            return super().select(timeout)
        if not (events := super().select(0)):
            self.idle.set_result(None)
        return events


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that can tell when it is idle, and that passes on what a signal's handler raises in a callback."""

    def __init__(self) -> None:
        self.selector = _Selector()
        super().__init__(self.selector)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if "handle" in context and error is not None and not isinstance(error, Exception | asyncio.CancelledError):
            raise error
        super().call_exception_handler(context)


async def until_idle(seconds: float | None) -> None:
    """Waits until every task of an `EventLoop` is waiting for something, but no longer than `seconds`."""
    loop = asyncio.get_running_loop()
    assert isinstance(loop, _Loop)
    loop.selector.idle = loop.create_future()
    try:
        await asyncio.wait([loop.selector.idle], timeout=seconds)
    finally:
        loop.selector.idle = None


class ThreadCall(Generic[T]):
    """A call that one thread makes for another, which waits for `result`."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        # The exception travels as a result, because asyncio's futures can't carry StopIteration.
        self.future: Future[tuple[Any, BaseException | None]] = Future()

    def __call__(self) -> None:
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result((self._work(), None))
            except BaseException as error:
                self.future.set_result((None, error))

    def start_thread(self) -> "ThreadCall[T]":
        """Makes the call on a daemon thread. Python joins an executor's threads at exit, and users' code may hang."""
        threading.Thread(target=self, daemon=True).start()
        return self

    def result(self) -> T:
        """Waits for the call, and returns or raises what it did."""
        result, error = self.future.result()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]


class _HelperThread(threading.Thread):
    """Makes calls for a thread that waits for them, and may hand calls back to that thread meanwhile."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.calls: queue.SimpleQueue[ThreadCall[Any] | None] = queue.SimpleQueue()
        self.for_waiting_thread: queue.SimpleQueue[ThreadCall[Any] | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while call := self.calls.get():
            call()

    def run_and_wait(self, work: Callable[[], T], seconds: float | None) -> T:
        """Runs `work` on the helper. Raises `queue.Empty` if the helper shows no sign of life for `seconds`."""
        call = ThreadCall(work)
        call.future.add_done_callback(lambda _: self.for_waiting_thread.put(None))
        self.calls.put(call)
        while not call.future.done():
            try:
                returned = self.for_waiting_thread.get(timeout=seconds or _WAKING_SECONDS)
            except queue.Empty:
                if seconds is not None:
                    raise
                continue
            if returned:
                returned()
        return call.result()


def call_on_waiting_thread(work: Callable[[], T]) -> T:
    """From a coroutine, calls plain code on the thread that called `EventLoop.run`, where signals can reach it."""
    thread = threading.current_thread()
    if not isinstance(thread, _HelperThread):
        return work()
    thread.for_waiting_thread.put(call := ThreadCall(work))
    return call.result()


async def gather_or_cancel(coroutines: Sequence[Coroutine[Any, Any, None]]) -> None:
    """Runs coroutines together. The first exception cancels the rest and, unlike in a TaskGroup, is raised bare."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
