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
from rlhf.types import Group, Metrics, Response, Scores, StepInfo, branches_of


@dataclass
class _Batch:
    work: Work
    position: dict[str, Any]  # in the data, after it
    order: Order


@dataclass(kw_only=True)
class AsyncRollouts(RolloutSource):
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

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        self._used = 0
        groups, metrics = super().collect(step_info)
        if len(self._queue) < self._used:
            while len(self._queue) < self._used * min(self.max_staleness, step_info.total - step_info.done - 1):
                self._queue_one(step_info)
        lags = [step_info.done - branch.record["version"] for branch in branches_of(groups)]
        return groups, metrics | {"staleness": statistics.fmean(lags)}

    def _queue_one(self, step_info: StepInfo) -> None:
        prompts = dict(enumerate(self.prompts.train[row] for row in self.order.take()))
        position = self.order.state()
        work = self.sampler.work(prompts, self.group_size, ("ahead", *position.values()))
        self._queue.append(_Batch(work, position, self._started(work, step_info)))

    def _started(self, work: Work, step_info: StepInfo) -> Order:
        return self.sampler.pool.start("complete_and_score", work, step_info, step_info.done)

    def _next_batch(self, place: tuple[int | str, ...], step_info: StepInfo) -> tuple[list[Response], Scores]:
        if not self._queue:
            self._queue_one(step_info)
        batch = self._queue.popleft()
        if (
            step_info.done - min(batch.order.versions.values()) > self.max_staleness
        ):  # steps have used fewer than foreseen
            batch.order = self._started(batch.work, step_info)
        results = self.sampler.pool.finish(batch.order, step_info.done)
        self._position, self._used = batch.position, self._used + 1
        responses = responses_of(batch.work, [each for drawn, _ in results for each in drawn], self.sampler.tokenizer)
        scores = report_unscored(self.reward.combine([parts for _, parts in results], responses))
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
