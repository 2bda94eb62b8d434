"""Calls a reward that may hang, crash or answer nonsense. A failure stops the run, or takes the user's fallback."""

import asyncio
import logging
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field
from tenacity import AsyncRetrying, RetryCallState, retry_if_result, stop_after_attempt

from rlhf.errors import UserError
from rlhf.rewards.base import RewardSettings
from rlhf.rewards.external.results import Batch, Busy, Failure, Outcome, PassingFailure, Verdict
from rlhf.types import Metrics, Scores, T
from rlhf.user_code.event_loop import EventLoop
from rlhf.user_code.watchdog import Watchdog, WatchdogTimeout

log = logging.getLogger(__name__)

FIRST_WAIT_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 60
_LONGEST_RETRY_AFTER_SECONDS = 300
_LONGEST_SILENT_WAIT_SECONDS = 10
_JITTER = random.SystemRandom()  # unseeded, or all ranks would come back at the same moment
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
        self._quiet_until = 0.0
        self._has_scored = False
        self._loop = EventLoop()

    def call(self, attempt: Callable[[Batch], list[Outcome]], batches: Sequence[Batch]) -> Scores:
        """Scores one batch after another, on this thread and outside our event loop."""
        outcomes = []
        for batch in batches:
            alarm = Watchdog(self._seconds)
            try:
                result: list[Outcome] | Failure = alarm.watch(partial(attempt, batch))
            except Failure as failure:
                result = failure
            except WatchdogTimeout:
                result = self._late()
            # What a function returns after swallowing the alarm is no score.
            outcomes += self._accepted(self._late() if alarm.rings else result, batch)
        return self._scores(outcomes)

    def gather(self, attempt: Callable[[Batch], Awaitable[list[Outcome]]], batches: Sequence[Batch]) -> Scores:
        """Several batches at a time."""
        alarm = Watchdog(self._seconds and self._seconds + _GRACE_SECONDS)
        results: dict[int, list[Outcome]] = {}
        waiting = enumerate(batches)

        async def work() -> None:
            for index, batch in waiting:
                results[index] = self._accepted(await self._retried(partial(attempt, batch), alarm), batch)

        try:
            self._loop.run(all_or_none([work() for _ in batches[: self._concurrency]]), alarm)
        except WatchdogTimeout:
            raise UserError(f"{self.title} {self._late()}\nIt also went on after it was cancelled.") from None
        return self._scores([each for index in range(len(batches)) for each in results[index]])

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._loop.run(coroutine)

    async def _retried(
        self, attempt: Callable[[], Awaitable[list[Outcome]]], alarm: Watchdog
    ) -> list[Outcome] | Failure:
        def before_sleep(state: RetryCallState) -> None:
            alarm.postpone(state.upcoming_sleep)
            if state.upcoming_sleep > _LONGEST_SILENT_WAIT_SECONDS and time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + state.upcoming_sleep  # one line for all the requests that wait
                log.warning("Waiting %.0f s, because %s %s", state.upcoming_sleep, self.title, _failure(state))

        retrying = AsyncRetrying(
            stop=stop_after_attempt(1 + self._retries),
            wait=_wait_seconds,
            retry=retry_if_result(lambda result: isinstance(result, PassingFailure)),
            before_sleep=before_sleep,
            retry_error_callback=_failure,
        )
        result: list[Outcome] | Failure = await retrying(self._in_time, attempt, alarm)
        if isinstance(result, Failure) and (tries := retrying.statistics["attempt_number"]) > 1:
            result.args = (f"was tried {tries} times, and {result}",)
        return result

    async def _in_time(
        self, attempt: Callable[[], Awaitable[list[Outcome]]], alarm: Watchdog
    ) -> list[Outcome] | Failure:
        alarm.postpone()
        rings = alarm.rings
        try:
            async with asyncio.timeout(self._seconds) as limit:
                result: list[Outcome] | Failure = await attempt()
        except Failure as failure:
            result = failure
        except (TimeoutError, WatchdogTimeout):
            result = self._late()
        alarm.postpone()
        return self._late() if limit.expired() or alarm.rings > rings else result

    def _late(self) -> Failure:
        return PassingFailure(
            f"gave no answer within {self._seconds:g} s. If it is only slow, raise reward.{self._name}.timeout_seconds."
        )

    def _accepted(self, result: list[Outcome] | Failure, batch: Batch) -> list[Outcome]:
        outcomes: list[Outcome] = [result] * len(batch) if isinstance(result, Failure) else result
        if failure := next((each for each in outcomes if isinstance(each, Failure) and each.stops_the_run), None):
            self._expect_fallback(failure)
        return outcomes

    def _expect_fallback(self, failure: Failure) -> None:
        if self._fallback is None:
            raise UserError(
                f"{self.title} {failure}\nTo go on in spite of failures, set reward.{self._name}.fallback."
            ) from failure

    def _scores(self, outcomes: Sequence[Outcome]) -> Scores:
        prefix = f"reward/{self._name}/"
        stand_in = Verdict(None if isinstance(self._fallback, str) else self._fallback, {"fallback": True})
        verdicts = [stand_in if isinstance(each, Failure) else each for each in outcomes]
        failures = [each for each in outcomes if isinstance(each, Failure)]
        self._has_scored |= len(failures) < len(outcomes)
        if failures:
            if not self._has_scored:  # then the fault lies in the settings, and not in a few responses
                self._expect_fallback(failures[0])
            given = "no score" if self._fallback is None else "the fallback"
            log.warning(
                "%d of %d responses get %s, because %s %s", len(failures), len(outcomes), given, self.title, failures[0]
            )
        columns = {
            prefix + name: [verdict.columns.get(name) for verdict in verdicts]
            for name in dict.fromkeys(name for verdict in verdicts for name in verdict.columns)
        }
        metrics: Metrics = {
            prefix + name: statistics.mean(verdict.metrics[name] for verdict in verdicts if name in verdict.metrics)
            for name in dict.fromkeys(name for verdict in verdicts for name in verdict.metrics)
        }
        counts = {f"{prefix}fallbacks": len(failures)} if failures or self._fallback is not None else {}
        return Scores([verdict.value for verdict in verdicts], columns, metrics, counts)

    def close(self) -> None:
        self._loop.close()


def _failure(state: RetryCallState) -> Failure:
    assert state.outcome is not None
    failure: Failure = state.outcome.result()
    return failure


def _wait_seconds(state: RetryCallState) -> float:
    """The waits for a busy server grow faster, so that four retries outlast a rate limit's minute."""
    failure, earlier_waits = _failure(state), min(state.attempt_number - 1, 10)
    if isinstance(failure, Busy):
        backoff = 2 * FIRST_WAIT_SECONDS * 4.0**earlier_waits
        asked = min(failure.wait_seconds, _LONGEST_RETRY_AFTER_SECONDS)
    else:
        backoff, asked = FIRST_WAIT_SECONDS * 2.0**earlier_waits, 0
    return max(min(backoff, _LONGEST_BACKOFF_SECONDS), asked) * _JITTER.uniform(1, 1.25)


async def all_or_none(workers: Sequence[Coroutine[Any, Any, None]]) -> None:
    """The first exception ends the others, and is raised as it is and not in a group."""
    tasks = list(map(asyncio.create_task, workers))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
