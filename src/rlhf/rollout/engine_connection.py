"""Keeps one engine at work, from a thread of the rank that owns it, while that rank trains or waits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from rlhf.protocols import Handle
from rlhf.rollout.orders import Order, Rollout, SeededPrompt, Share


@dataclass
class EngineTask:
    """One engine's part of a rollout: its `own` prompts, and then whichever `take_spare` gives it while it has room.

    Prompts are by their positions in the batch. Without `take_spare` the engine gets all at once, and only when idle,
    so that nothing depends on timing.
    """

    rollout: Rollout
    own: dict[int, SeededPrompt]
    take_spare: Callable[[], tuple[int, SeededPrompt] | None] | None
    sent: dict[int, SeededPrompt] = field(default_factory=dict)
    is_sent: bool = False
    future: Future[Share] = field(default_factory=Future)

    def next_order(self, room: int) -> Order:
        """Takes prompts until they have `room` responses, or none is left."""
        prompts = {}
        while not self.is_sent and (room > 0 or self.take_spare is None):
            first = next(iter(self.own), None)
            taken = (self.take_spare and self.take_spare()) if first is None else (first, self.own.pop(first))
            if taken is None:
                self.is_sent = True
            else:
                prompts[taken[0]], room = taken[1], room - len(taken[1][1])
        self.sent |= prompts
        return Order(self.rollout, prompts, self.is_sent)

    def again(self) -> "EngineTask":
        """Returns the same task for an engine that takes a lost one's place."""
        return EngineTask(self.rollout, self.sent | self.own, self.take_spare)


class EngineConnection:
    """Calls an engine's `work` over and over while it has tasks. It can be paused between calls, for new weights."""

    def __init__(self, handle: Handle, stop_file: Path) -> None:
        self.handle = handle
        self.room = 0  # for responses, as the engine last told
        self.failure: BaseException | None = None
        self._stop_file = stop_file
        self._tasks: dict[int, EngineTask] = {}
        self._version: int | None = None  # of the engine's weights; None while it is paused
        self._is_calling = False
        self._changed = threading.Condition()

    def assign(self, task: EngineTask) -> None:
        with self._changed:
            if self.failure is None:
                self._tasks[task.rollout.number] = task
                self._start_calling()
            else:
                task.future.set_exception(self.failure)

    def pause(self, when_idle: bool = False) -> None:
        """Returns once the engine is free for other calls. With `when_idle`, it first finishes its tasks."""
        with self._changed:
            self._version = self._version if when_idle else None
            self._changed.wait_for(lambda: not self._is_calling)
            self._version = None

    def resume(self, version: int) -> None:
        with self._changed:
            self._version = version
            self._start_calling()

    def fail(self, error: BaseException) -> None:
        """Ends all tasks with this error, and any that are assigned later."""
        with self._changed:
            self.failure = self.failure or error
            while self._tasks:
                self._tasks.popitem()[1].future.set_exception(error)

    def _start_calling(self) -> None:
        if self._tasks and self._version is not None and not self._is_calling:
            self._is_calling = True
            threading.Thread(target=self._keep_calling, daemon=True).start()

    def _keep_calling(self) -> None:
        while True:
            try:
                with self._changed:
                    if not self._tasks or self._version is None:
                        self._is_calling = False
                        self._changed.notify_all()
                        return
                    call = self.handle.submit("work", self._stop_file, self._orders(), self._version)
                shares, self.room = call.result()
                with self._changed:
                    for number in shares.keys() & self._tasks.keys():
                        self._tasks.pop(number).future.set_result(shares[number])
            except BaseException as error:
                self.fail(error)

    def _orders(self) -> list[Order]:
        """Returns what the engine has room for. It gets from one task a call, so that the oldest is first in line."""
        for _, task in sorted(self._tasks.items()):
            if not task.is_sent:
                order = task.next_order(self.room)
                return [order] if order.prompts or order.is_last else []
            if task.take_spare is None:
                break
        return []
