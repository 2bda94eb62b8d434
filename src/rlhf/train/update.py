"""Turns a step's groups into optimizer steps."""

import logging
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from rlhf.algorithms.base import Method
from rlhf.models.packing import pack, row_length, select
from rlhf.protocols import Advance, Learner, MicroBatches, Progress
from rlhf.seeds import derive_seed
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.types import Branch, Clock, Group, Metrics, branches_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Update:
    rows: list[list[Group]]
    counts: dict[str, int]
    lr: float


@dataclass(frozen=True)
class Updater:
    policy: Learner
    method: Method
    optimizer: OptimizerSettings
    micro_batches: MicroBatches
    seed: int
    progress: Progress
    before_weights_change: Callable[[], None]

    def __call__(self, groups: Sequence[Group], clock: Clock) -> tuple[Metrics, bool]:
        """Means over the step's updates, and whether any of them was applied."""
        updates = list(self._plan(groups, clock))
        with self.progress.phase("update", sum(row_length(row) for u in updates for row in u.rows)) as advance:
            results = [self._apply(update, advance) for update in updates]
        skipped = sum(not math.isfinite(result["grad_norm"]) for result in results)
        if skipped:
            log.warning("Step %d: skipped %d updates whose gradient wasn't finite.", clock.done + 1, skipped)
        names = dict.fromkeys(name for result in results for name in result)
        means = {name: statistics.mean(result[name] for result in results if name in result) for name in names}
        return {**means, "lr": updates[-1].lr, "skipped_updates": skipped}, skipped < len(updates)

    def _plan(self, groups: Sequence[Group], clock: Clock) -> Iterator[_Update]:
        objective, per_step = self.method.objective, self.method.update_epochs * self.method.mini_batches
        worth_computing = set(objective.computed(branches_of(groups)))
        for index, branches in enumerate(self._mini_batches(groups, clock), start=clock.done * per_step):
            if branches:
                computed = [branch for branch in branches if branch in worth_computing]
                rows = self.micro_batches(select(groups, computed))
                lr = self.optimizer.rate(index, clock.total, per_step)
                yield _Update(rows, objective.counts(branches, computed), lr)

    def _mini_batches(self, groups: Sequence[Group], clock: Clock) -> Iterator[list[Branch]]:
        """Whole groups are shuffled, so that a prompt is repeated only where a mini-batch ends."""
        parts = self.method.mini_batches
        for epoch in range(self.method.update_epochs):
            draw = random.Random(derive_seed(self.seed, "mini-batches", clock.done, epoch))
            branches = branches_of(draw.sample(groups, len(groups)))
            for part in range(parts):
                yield branches[len(branches) * part // parts : len(branches) * (part + 1) // parts]

    def _apply(self, update: _Update, advance: Advance) -> dict[str, float]:
        means: dict[str, torch.Tensor | float] = defaultdict(float, loss=0.0)
        for row in update.rows:
            sums = self.method.objective(self.policy, pack(row, self.policy.device))
            self.policy.backward(sums["loss"].value / update.counts[sums["loss"].per])
            for name, total in sums.items():
                means[name] += total.value.detach() / update.counts[total.per]
            advance(row_length(row))
        self.before_weights_change()
        return {name: float(mean) for name, mean in means.items()} | {"grad_norm": self.policy.step(update.lr)}
