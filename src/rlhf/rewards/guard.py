"""Calls a reward that may hang, crash or answer nonsense. A failure stops the run, or takes the user's fallback."""

import asyncio
import itertools
import logging
import statistics
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field

from rlhf.errors import UserError
from rlhf.rewards.alarm import Alarm, Overdue
from rlhf.rewards.base import RewardSettings
from rlhf.rewards.verdicts import Batch, Failure, Outcome, PassingFailure, Verdict
from rlhf.types import Metrics, Scores, T

log = logging.getLogger(__name__)

FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60
# The alarm is for a coroutine that blocks the loop, so the loop's own time-outs must come first.
_GRACE_SECONDS = 1


class GuardedSettings(RewardSettings):
    operational = frozenset({"timeout_seconds", "fallback"})

    timeout_seconds: float | None = Field(None, gt=0, le=1e8)  # the system's timers overflow not far above
    fallback: float | Literal["skip"] | None = None


class Guard:
    def __init__(self, name: str, what: str, settings: GuardedSettings, concurrency: int, retries: int = 0) -> None:
        self.title = f"reward.{name} ({what})"
        self._name = name
        self._seconds = settings.timeout_seconds
        self._fallback = settings.fallback
        self._concurrency = concurrency
        self._retries = retries
        # One loop for the whole run: a client is tied to the loop that it first ran on.
        self._runner = asyncio.Runner()

    def call(self, attempt: Callable[[Batch], list[Outcome]], batches: Sequence[Batch]) -> Scores:
        """One batch after another, on this thread and outside any event loop."""
        outcomes = []
        for batch in batches:
            alarm = Alarm(self._seconds)
            try:
                result: list[Outcome] | Failure = alarm.watch(partial(attempt, batch))
            except Failure as failure:
                result = failure
            except Overdue:
                result = self._late()
            # What a function returns after swallowing the alarm is no score.
            outcomes += self._accepted(self._late() if alarm.rings else result, batch)
        return self._scores(outcomes)

    def gather(self, attempt: Callable[[Batch], Awaitable[list[Outcome]]], batches: Sequence[Batch]) -> Scores:
        """Several batches at a time."""
        alarm = Alarm(self._seconds and self._seconds + _GRACE_SECONDS)
        results: dict[int, list[Outcome]] = {}
        waiting = enumerate(batches)

        async def work() -> None:
            for index, batch in waiting:
                results[index] = self._accepted(await self._retried(partial(attempt, batch), alarm), batch)

        try:
            alarm.watch(lambda: self.run(all_or_none([work() for _ in batches[: self._concurrency]])))
        except Overdue:
            raise UserError(f"{self.title} {self._late()}\nIt also went on after it was cancelled.") from None
        return self._scores([each for index in range(len(batches)) for each in results[index]])

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._runner.run(coroutine)

    async def _retried(self, attempt: Callable[[], Awaitable[list[Outcome]]], alarm: Alarm) -> list[Outcome] | Failure:
        for retry in itertools.count():
            result = await self._in_time(attempt, alarm)
            if not isinstance(result, PassingFailure) or retry == self._retries:
                break
            wait = min(max(FIRST_WAIT_SECONDS * 2 ** min(retry, 10), result.wait_seconds), _LONGEST_WAIT_SECONDS)
            alarm.postpone(wait)
            await asyncio.sleep(wait)
        return (
            Failure(f"was tried {retry + 1} times, and {result}") if isinstance(result, Failure) and retry else result
        )

    async def _in_time(self, attempt: Callable[[], Awaitable[list[Outcome]]], alarm: Alarm) -> list[Outcome] | Failure:
        alarm.postpone()
        rings = alarm.rings
        try:
            async with asyncio.timeout(self._seconds) as limit:
                result: list[Outcome] | Failure = await attempt()
        except Failure as failure:
            result = failure
        except (TimeoutError, Overdue):
            result = self._late()
        alarm.postpone()
        return self._late() if limit.expired() or alarm.rings > rings else result

    def _late(self) -> Failure:
        return PassingFailure(
            f"gave no answer within {self._seconds:g} s. If it is only slow, raise reward.{self._name}.timeout_seconds."
        )

    def _accepted(self, result: list[Outcome] | Failure, batch: Batch) -> list[Outcome]:
        outcomes: list[Outcome] = [result] * len(batch) if isinstance(result, Failure) else result
        failure = next((each for each in outcomes if isinstance(each, Failure)), None)
        if failure is not None and self._fallback is None:
            raise UserError(
                f"{self.title} {failure}\nTo go on in spite of failures, set reward.{self._name}.fallback."
            ) from failure
        return outcomes

    def _scores(self, outcomes: Sequence[Outcome]) -> Scores:
        prefix = f"reward/{self._name}/"
        stand_in = Verdict(None if isinstance(self._fallback, str) else self._fallback, {"fallback": True})
        verdicts = [stand_in if isinstance(each, Failure) else each for each in outcomes]
        if failures := [each for each in outcomes if isinstance(each, Failure)]:
            log.warning(
                "%d of %d responses get the fallback, because %s %s",
                *(len(failures), len(outcomes), self.title, failures[0]),
            )
        columns = {
            prefix + name: [verdict.columns.get(name) for verdict in verdicts]
            for name in dict.fromkeys(name for verdict in verdicts for name in verdict.columns)
        }
        metrics: Metrics = {
            prefix + name: statistics.mean(verdict.metrics[name] for verdict in verdicts if name in verdict.metrics)
            for name in dict.fromkeys(name for verdict in verdicts for name in verdict.metrics)
        }
        counts = {} if self._fallback is None else {f"{prefix}fallbacks": len(failures)}
        return Scores([verdict.value for verdict in verdicts], columns, metrics, counts)

    def close(self) -> None:
        self._runner.close()


async def all_or_none(workers: Sequence[Coroutine[Any, Any, None]]) -> None:
    """The first exception ends the others, and is raised as it is and not in a group."""
    tasks = list(map(asyncio.create_task, workers))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
