"""Asynchronous RL: the engines generate and score the next batches while the trainer works on this one."""

import copy
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rlhf.data.order import RowOrder
from rlhf.rollout.engine_pool import PendingRollout
from rlhf.rollout.orders import Rollout, SeededPrompt
from rlhf.rollout.sampler import EngineSampler, SeedPath
from rlhf.rollout.source import RolloutSource, ScoredBatch, score_groups
from rlhf.shares import gather_all
from rlhf.types import Group, Metrics, StepInfo, branches_of


@dataclass(frozen=True)
class _QueuedBatch:
    rows: list[int]
    rollout: PendingRollout
    order_after: dict[str, Any]  # the position in the data once this batch is used


@dataclass(kw_only=True)
class AsyncRollouts(RolloutSource):
    """A source whose batches may have been sampled with weights that are up to `max_staleness` steps old.

    Each step begins by sending its weights to the engines, whose unfinished responses go on with them, and by queueing
    batches for `max_staleness` steps beyond itself. `order` advances only when a batch is used, so a resumed run draws
    the queued ones again.
    """

    sampler: EngineSampler
    max_staleness: int
    _queue: deque[_QueuedBatch] = field(default_factory=deque)
    _batches_used: int = 1  # in the latest step, which may take several under resampling

    @cached_property
    def _order_ahead(self) -> RowOrder:
        """The position after the last queued batch. It is first read after a checkpoint has been restored."""
        return copy.copy(self.order)

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        steps_ahead = min(self.max_staleness, step_info.total - step_info.done - 1)
        self.sampler.pool.get_ready()
        self._fill_queue(self._batches_used * (1 + steps_ahead), step_info)
        self._batches_used = 0
        groups, metrics = super().collect(step_info)
        self._fill_queue(self._batches_used * steps_ahead, step_info)
        lags = gather_all(self.ranks, [step_info.done - branch.record["version"] for branch in branches_of(groups)])
        return groups, metrics | {"staleness": statistics.fmean(lags) if lags else None}

    def _fill_queue(self, batches: int, step_info: StepInfo) -> None:
        while len(self._queue) < batches:
            prompts = self._own_prompts(self.prompts.train, rows := self._take(self._order_ahead))
            order_after = self._order_ahead.state()
            seeded = self.sampler.with_seeds(prompts, self.group_size, ("ahead", *order_after.values()))
            self._queue.append(_QueuedBatch(rows, self._start(seeded, step_info), order_after))

    def _start(self, prompts: Sequence[SeededPrompt], step_info: StepInfo) -> PendingRollout:
        return self.sampler.pool.start(Rollout({}, step_info, is_ahead=True), prompts)

    def _next_batch(self, path: SeedPath, step_info: StepInfo) -> ScoredBatch:
        """Takes the oldest queued batch."""
        self._fill_queue(1, step_info)
        batch, pool = self._queue.popleft(), self.sampler.pool
        sampled = pool.finish(batch.rollout)
        if pool.version - min(gather_all(self.ranks, [group.version for group in sampled])) > self.max_staleness:
            sampled = pool.finish(
                self._start(batch.rollout.prompts, step_info)
            )  # steps used fewer batches than foreseen
        self.order.restore(batch.order_after)
        self._batches_used += 1
        scores = score_groups(self.sampler.checked(sampled), self.reward, step_info, self.ranks, self.sampler.progress)
        scores.columns["version"] = [
            step_info.done - pool.version + each.version for each in sampled for _ in each.responses
        ]
        return ScoredBatch(batch.rows, sampled, scores)
