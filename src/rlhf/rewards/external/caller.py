"""Calls a reward that may hang, crash or return nonsense. A failure stops the run, or takes the user's fallback."""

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
from rlhf.rewards.base import NothingScoredError, RewardSettings
from rlhf.rewards.external.results import Batch, ResponseScore, Result, RetryableFailure, RewardFailure, ServerBusy
from rlhf.types import Metrics, Scores, T
from rlhf.user_code.event_loop import EventLoop, gather_or_cancel
from rlhf.user_code.watchdog import MAX_TIMEOUT_SECONDS, Watchdog, WatchdogTimeout

log = logging.getLogger(__name__)

FIRST_WAIT_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 60
_MAX_RETRY_AFTER_SECONDS = 300
_MAX_SILENT_WAIT_SECONDS = 10
_JITTER = random.SystemRandom()  # unseeded, or all ranks would come back at the same moment
# The watchdog is for a coroutine that blocks the loop, so the loop's own time-outs must come first.
_GRACE_SECONDS = 1


class ExternalRewardSettings(RewardSettings):
    """The keys of the rewards that call a user's function or a server."""

    operational = frozenset({"timeout_seconds", "fallback"})

    timeout_seconds: float | None = Field(None, gt=0, le=MAX_TIMEOUT_SECONDS)
    fallback: float | Literal["skip"] | None = None


class RewardCaller:
    """Adds time limits, retries and the fallback to the calls of one reward, and collects their results.

    It is given an `attempt`, which tries once to score a batch and may raise `RewardFailure`. `target` is the
    function's path or the server's URL, for messages.
    """

    def __init__(
        self, name: str, target: str, settings: ExternalRewardSettings, concurrency: int, retries: int = 0
    ) -> None:
        self.title = f"reward.{name} ({target})"
        self._name = name
        self._timeout_seconds = settings.timeout_seconds
        self._fallback = settings.fallback
        self._concurrency = concurrency
        self._retries = retries
        self._quiet_until = 0.0
        self._has_scored = False
        self._loop = EventLoop()

    def score_serially(self, attempt: Callable[[Batch], list[Result]], batches: Sequence[Batch]) -> Scores:
        """Scores one batch after another, on this thread and outside our event loop."""
        results = []
        for batch in batches:
            watchdog = Watchdog(self._timeout_seconds)
            try:
                result: list[Result] | RewardFailure = watchdog.watch(partial(attempt, batch))
            except RewardFailure as failure:
                result = failure
            except WatchdogTimeout:
                result = self._timeout_failure()
            # What a function returns after swallowing the watchdog's exception is no score.
            results += self._per_response(self._timeout_failure() if watchdog.interruptions else result, batch)
        return self._to_scores(results)

    def score_concurrently(
        self, attempt: Callable[[Batch], Awaitable[list[Result]]], batches: Sequence[Batch]
    ) -> Scores:
        """Scores up to `concurrency` batches at a time on our event loop, with retries."""
        watchdog = Watchdog(self._timeout_seconds and self._timeout_seconds + _GRACE_SECONDS)
        results: dict[int, list[Result]] = {}
        waiting = enumerate(batches)

        async def work() -> None:
            for index, batch in waiting:
                results[index] = self._per_response(
                    await self._attempt_with_retries(partial(attempt, batch), watchdog), batch
                )

        try:
            self._loop.run(gather_or_cancel([work() for _ in batches[: self._concurrency]]), watchdog)
        except WatchdogTimeout:
            raise UserError(
                f"{self.title} {self._timeout_failure()}\nIt also went on after it was cancelled."
            ) from None
        return self._to_scores([each for index in range(len(batches)) for each in results[index]])

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the event loop that the attempts use."""
        return self._loop.run(coroutine)

    async def _attempt_with_retries(
        self, attempt: Callable[[], Awaitable[list[Result]]], watchdog: Watchdog
    ) -> list[Result] | RewardFailure:
        """Returns the batch's results, or the failure of its last try."""

        def before_sleep(state: RetryCallState) -> None:
            watchdog.restart(state.upcoming_sleep)
            if state.upcoming_sleep > _MAX_SILENT_WAIT_SECONDS and time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + state.upcoming_sleep  # one line for all the requests that wait
                log.warning("Waiting %.0f s, because %s %s", state.upcoming_sleep, self.title, _last_failure(state))

        retrying = AsyncRetrying(
            stop=stop_after_attempt(1 + self._retries),
            wait=_wait_seconds,
            retry=retry_if_result(lambda result: isinstance(result, RetryableFailure)),
            before_sleep=before_sleep,
            retry_error_callback=_last_failure,
        )
        result: list[Result] | RewardFailure = await retrying(self._attempt_in_time, attempt, watchdog)
        if isinstance(result, RewardFailure) and (tries := retrying.statistics["attempt_number"]) > 1:
            result.args = (f"was tried {tries} times, and {result}",)
        return result

    async def _attempt_in_time(
        self, attempt: Callable[[], Awaitable[list[Result]]], watchdog: Watchdog
    ) -> list[Result] | RewardFailure:
        """Makes one try, which has failed if its time ran out, whatever it went on to return."""
        watchdog.restart()
        interruptions = watchdog.interruptions
        try:
            async with asyncio.timeout(self._timeout_seconds) as limit:
                result: list[Result] | RewardFailure = await attempt()
        except RewardFailure as failure:
            result = failure
        except (TimeoutError, WatchdogTimeout):
            result = self._timeout_failure()
        watchdog.restart()
        return self._timeout_failure() if limit.expired() or watchdog.interruptions > interruptions else result

    def _timeout_failure(self) -> RewardFailure:
        return RetryableFailure(
            f"gave no answer within {self._timeout_seconds:g} s. "
            f"If it is only slow, raise reward.{self._name}.timeout_seconds."
        )

    def _per_response(self, result: list[Result] | RewardFailure, batch: Batch) -> list[Result]:
        """Gives a whole call's failure to each of its responses, and stops the run if there is no fallback."""
        results: list[Result] = [result] * len(batch) if isinstance(result, RewardFailure) else result
        if failure := next((each for each in results if isinstance(each, RewardFailure) and each.stops_the_run), None):
            self._raise_unless_fallback(failure)
        return results

    def _raise_unless_fallback(self, failure: RewardFailure, kind: type[UserError] = UserError) -> None:
        if self._fallback is None:
            raise kind(
                f"{self.title} {failure}\nTo go on in spite of failures, set reward.{self._name}.fallback."
            ) from failure

    def _to_scores(self, results: Sequence[Result]) -> Scores:
        """Replaces failures with the fallback, warns of them, and puts details under the entry's name."""
        prefix = f"reward/{self._name}/"
        fallback = ResponseScore(None if isinstance(self._fallback, str) else self._fallback, {"fallback": True})
        scores = [fallback if isinstance(each, RewardFailure) else each for each in results]
        failures = [each for each in results if isinstance(each, RewardFailure)]
        self._has_scored |= len(failures) < len(results)
        if failures:
            if not self._has_scored:
                self._raise_unless_fallback(failures[0], NothingScoredError)
            substitute = "no score" if self._fallback is None else "the fallback"
            log.warning(
                "%d of %d responses get %s, because %s %s",
                len(failures),
                len(results),
                substitute,
                self.title,
                failures[0],
            )
        columns = {
            prefix + name: [score.columns.get(name) for score in scores]
            for name in dict.fromkeys(name for score in scores for name in score.columns)
        }
        terms = {
            prefix + name: [score.metrics.get(name) for score in scores]
            for name in dict.fromkeys(name for score in scores for name in score.metrics)
        }
        metrics: Metrics = {name: statistics.mean(x for x in each if x is not None) for name, each in terms.items()}
        counts = {f"{prefix}fallbacks": len(failures)} if failures or self._fallback is not None else {}
        return Scores([score.value for score in scores], columns, metrics, counts, terms=terms)

    def close(self) -> None:
        self._loop.close()


def _last_failure(state: RetryCallState) -> RewardFailure:
    assert state.outcome is not None
    failure: RewardFailure = state.outcome.result()
    return failure


def _wait_seconds(state: RetryCallState) -> float:
    """Returns the backoff. It grows faster for a busy server, so that four retries outlast a rate limit's minute."""
    failure, earlier_waits = _last_failure(state), min(state.attempt_number - 1, 10)
    if isinstance(failure, ServerBusy):
        backoff = 2 * FIRST_WAIT_SECONDS * 4.0**earlier_waits
        retry_after = min(failure.wait_seconds, _MAX_RETRY_AFTER_SECONDS)
    else:
        backoff, retry_after = FIRST_WAIT_SECONDS * 2.0**earlier_waits, 0
    return max(min(backoff, _MAX_BACKOFF_SECONDS), retry_after) * _JITTER.uniform(1, 1.25)
