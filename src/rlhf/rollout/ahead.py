"""Asynchronous RL: the engines generate and score the next batches while the trainer works on this one."""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlhf.rewards.weighted import WeightedRewards
from rlhf.rollout.pool import Order
from rlhf.rollout.sampler import PooledSampler
from rlhf.rollout.source import RolloutSource, report_unscored
from rlhf.rollout.worker import Work, responses_of
from rlhf.types import Clock, Group, Metrics, Response, Scores, branches_of


@dataclass
class _Batch:
    work: Work
    position: dict[str, Any]  # in the data, after it
    order: Order


@dataclass(kw_only=True)
class AheadSource(RolloutSource):
    """Whenever too few batches are left for the next step, the engines get new weights and `max_staleness` steps' work.

    So which weights a batch gets doesn't depend on timing. A checkpoint has the position after the last batch that was
    used, and a resumed run draws the others again.
    """

    sampler: PooledSampler
    reward: WeightedRewards
    max_staleness: int
    _queue: deque[_Batch] = field(default_factory=deque)
    _used: int = 0

    def __post_init__(self) -> None:
        self._position = self.order.state()

    def collect(self, clock: Clock) -> tuple[list[Group], Metrics]:
        self._used = 0
        groups, metrics = super().collect(clock)
        if len(self._queue) < self._used:
            while len(self._queue) < self._used * min(self.max_staleness, clock.total - clock.done - 1):
                self._queue_one(clock)
        lags = [clock.done - branch.record["version"] for branch in branches_of(groups)]
        return groups, metrics | {"staleness": statistics.fmean(lags)}

    def _queue_one(self, clock: Clock) -> None:
        prompts = dict(enumerate(self.prompts.train[row] for row in self.order.take()))
        position = self.order.state()
        work = self.sampler.work(prompts, self.group_size, ("ahead", *position.values()))
        self._queue.append(_Batch(work, position, self._started(work, clock)))

    def _started(self, work: Work, clock: Clock) -> Order:
        return self.sampler.pool.start("complete_and_score", work, clock, clock.done)

    def _next_batch(self, place: tuple[int | str, ...], clock: Clock) -> tuple[list[Response], Scores]:
        if not self._queue:
            self._queue_one(clock)
        batch = self._queue.popleft()
        if clock.done - min(batch.order.versions.values()) > self.max_staleness:  # steps have used fewer than foreseen
            batch.order = self._started(batch.work, clock)
        results = self.sampler.pool.finish(batch.order, clock.done)
        self._position, self._used = batch.position, self._used + 1
        responses = responses_of(batch.work, [each for drawn, _ in results for each in drawn], self.sampler.tokenizer)
        scores = report_unscored(self.reward.combined([parts for _, parts in results], responses))
        versions = [
            batch.order.versions[n] for n, share in batch.order.shares.items() for _, seeds in share for _ in seeds
        ]
        scores.columns["version"] = versions
        return responses, scores

    def state(self) -> dict[str, Any]:
        return self._position

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._position = self.order.state()
