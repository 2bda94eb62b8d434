"""Turns a step's groups into optimizer steps."""

import logging
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rlhf.algorithms.base import Method
from rlhf.models.packing import select
from rlhf.models.passes import Pass, Passes, tokens_in
from rlhf.protocols import Advance, Learner, Progress
from rlhf.seeds import derive_seed
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.types import Branch, Clock, Group, Metrics, branches_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Update:
    passes: list[Pass]
    counts: dict[str, int]
    lr: float


@dataclass(frozen=True)
class Updater:
    policy: Learner
    method: Method
    optimizer: OptimizerSettings
    passes: Passes
    seed: int
    progress: Progress
    before_weights_change: Callable[[], None]

    def __call__(self, groups: Sequence[Group], clock: Clock) -> tuple[Metrics, bool]:
        """Means over the step's updates, and whether any of them was applied."""
        updates = list(self._plan(groups, clock))
        with self.progress.phase("update", sum(tokens_in(update.passes) for update in updates)) as advance:
            results = [self._apply(update, advance) for update in updates]
        skipped = sum(not math.isfinite(result["grad_norm"]) for result in results)
        if skipped:
            log.warning("Step %d: skipped %d updates whose gradient wasn't finite.", clock.done + 1, skipped)
        names = dict.fromkeys(name for result in results for name in result)
        means = {name: statistics.mean(result[name] for result in results if name in result) for name in names}
        return {**means, "lr": updates[-1].lr, "skipped_updates": skipped}, skipped < len(updates)

    def _plan(self, groups: Sequence[Group], clock: Clock) -> Iterator[_Update]:
        objective, per_step = self.method.objective, self.method.update_epochs * self.method.mini_batches
        worth_computing = dict.fromkeys(objective.computed(branches_of(groups)))
        for index, branches in enumerate(self._mini_batches(groups, clock), start=clock.done * per_step):
            if branches:
                computed = [branch for branch in branches if branch in worth_computing]
                passes = self.passes.plan(select(groups, computed or [next(iter(worth_computing))]))
                if not computed:  # Adam still steps, and DeepSpeed can't without a backward pass
                    passes = [replace(one, is_filler=True, is_reported=False) for one in passes]
                lr = self.optimizer.rate(index, clock.total, per_step)
                yield _Update(passes, objective.counts(branches, computed), lr)

    def _mini_batches(self, groups: Sequence[Group], clock: Clock) -> Iterator[list[Branch]]:
        """Whole groups are shuffled, so that a prompt is repeated only where a mini-batch ends."""
        parts = self.method.mini_batches
        for epoch in range(self.method.update_epochs):
            draw = random.Random(derive_seed(self.seed, "mini-batches", clock.done, epoch))
            branches = branches_of(draw.sample(groups, len(groups)))
            for part in range(parts):
                yield branches[len(branches) * part // parts : len(branches) * (part + 1) // parts]

    def _apply(self, update: _Update, advance: Advance) -> dict[str, float]:
        shares: dict[str, torch.Tensor | float] = defaultdict(float, loss=0.0)
        for one, batch in self.passes.batches(update.passes, advance):
            sums = self.method.objective(self.policy, batch)
            loss = sums["loss"].value / update.counts[sums["loss"].per]
            self.policy.backward(loss * 0 if one.is_filler else loss)
            for name, total in sums.items() if one.is_reported else ():
                shares[name] += total.value.detach() / update.counts[total.per]
        own = {name: float(share) for name, share in shares.items()}
        means: dict[str, float] = defaultdict(float)
        for theirs in self.passes.ranks.gather(lambda: own):
            for name, share in theirs.items():
                means[name] += share
        self.before_weights_change()
        return means | {"grad_norm": self.policy.step(update.lr)}
