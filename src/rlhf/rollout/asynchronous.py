"""Asynchronous RL: the engines generate and score the next batches while the trainer works on this one."""

import copy
import statistics
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rlhf.data.order import RowOrder
from rlhf.rewards.weighted import WeightedRewards
from rlhf.rollout.engine_pool import PendingRollout
from rlhf.rollout.sampler import EngineSampler, SeedPath
from rlhf.rollout.source import RolloutSource, warn_of_unscored
from rlhf.rollout.worker import responses_of
from rlhf.shares import gather_all
from rlhf.types import Group, Metrics, Response, Scores, StepInfo, branches_of


@dataclass(frozen=True)
class _QueuedBatch:
    rollout: PendingRollout
    order_after: dict[str, Any]  # the position in the data once this batch is used


@dataclass(kw_only=True)
class AsyncRollouts(RolloutSource):
    """A source whose batches may have been sampled with weights that are up to `max_staleness` steps old.

    Whenever too few batches are queued for the next step, the engines get new weights and `max_staleness` steps' work.
    So which weights a batch gets doesn't depend on timing. `order` advances only when a batch is used, so a resumed run
    draws the queued ones again.
    """

    sampler: EngineSampler
    reward: WeightedRewards
    max_staleness: int
    _queue: deque[_QueuedBatch] = field(default_factory=deque)
    _batches_used: int = 0  # in the current step, which may take several under resampling

    @cached_property
    def _order_ahead(self) -> RowOrder:
        """The position after the last queued batch. It is first read after a checkpoint has been restored."""
        return copy.copy(self.order)

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        self._batches_used = 0
        groups, metrics = super().collect(step_info)
        if len(self._queue) < self._batches_used:
            steps_ahead = min(self.max_staleness, step_info.total - step_info.done - 1)
            while len(self._queue) < self._batches_used * steps_ahead:
                self._queue_batch(step_info)
        lags = [step_info.done - branch.record["version"] for branch in branches_of(groups)]
        return groups, metrics | {"staleness": statistics.fmean(gather_all(self.ranks, lags))}

    def _queue_batch(self, step_info: StepInfo) -> None:
        prompts = self._own_prompts(self.prompts.train, self._order_ahead.take())
        order_after = self._order_ahead.state()
        seeded = self.sampler.with_seeds(prompts, self.group_size, ("ahead", *order_after.values()))
        rollout = self.sampler.pool.start("complete_and_score", seeded, step_info, step_info.done)
        self._queue.append(_QueuedBatch(rollout, order_after))

    def _next_batch(self, path: SeedPath, step_info: StepInfo) -> tuple[list[Response], Scores]:
        """Takes the oldest queued batch. Each rank gets what its own engines made, and `collect` evens that out."""
        if not self._queue:
            self._queue_batch(step_info)
        batch, pool = self._queue.popleft(), self.sampler.pool
        rollout = batch.rollout
        oldest = min(gather_all(self.ranks, [task.version for task in rollout.tasks.values()]))
        if step_info.done - oldest > self.max_staleness:  # steps have used fewer batches than foreseen
            rollout = PendingRollout(rollout.method, step_info, rollout.tasks)
            pool.submit(rollout, rollout.tasks, step_info.done)
        responses, raw_scores, versions = [], [], []
        for task in pool.finish(rollout, step_info.done):
            generated, raw = task.future.result()
            responses += responses_of(task.prompts, generated, self.sampler.form.tokenizer)
            raw_scores.append(raw)
            versions += [task.version] * len(task.prompts) * self.group_size
        self.order.restore(batch.order_after)
        self._batches_used += 1
        scores = self.reward.combine(raw_scores, responses)
        warn_of_unscored(scores, self.ranks)
        scores.columns["version"] = versions
        return responses, scores
