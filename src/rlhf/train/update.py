"""Turns a step's groups into optimizer steps."""

import logging
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rlhf.algorithms.base import Method, Trainee
from rlhf.models.packing import select
from rlhf.models.passes import Pass, Passes, tokens_in
from rlhf.protocols import Advance, Learner, Progress
from rlhf.seeds import derive_seed
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.types import Branch, Clock, Group, Metrics, branches_of

log = logging.getLogger(__name__)

_POLICY = ""  # its metrics have no prefix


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
        """Means over the step's updates, and whether each model that was trained took at least one of its own."""
        epochs = self.method.update_epochs
        early = {} if self.method.is_far_enough else self._start_apart(groups, clock, epochs)
        metrics, is_applied = self._update_here(groups, clock)
        pending = early or self._start_apart(groups, clock, epochs - int(metrics.get("skipped_epochs") or 0))
        for name, result in pending.items():
            with self.progress.phase("update", 0):
                theirs, is_theirs_applied = result()
            theirs.pop("skipped_epochs", None)
            metrics["skipped_updates"] = (metrics["skipped_updates"] or 0) + (theirs.pop("skipped_updates") or 0)
            metrics |= {f"{name}/{key}": value for key, value in theirs.items()}
            is_applied &= is_theirs_applied
        return metrics, is_applied

    def _start_apart(
        self, groups: Sequence[Group], clock: Clock, epochs: int
    ) -> dict[str, Callable[[], tuple[Metrics, bool]]]:
        """They learn at the same time as the policy, unless it may end the step early."""
        if self.method.apart:
            self.before_weights_change()
        return {name: model.update(groups, clock, epochs) for name, model in self.method.apart.items()}

    def _update_here(self, groups: Sequence[Group], clock: Clock) -> tuple[Metrics, bool]:
        method, trainees = self.method, self._trainees(clock)
        epochs = [
            {prefix: list(self._plan(trainee, groups, clock, epoch)) for prefix, trainee in trainees.items()}
            for epoch in range(method.update_epochs)
        ]
        tokens = sum(tokens_in(update.passes) for epoch in epochs for updates in epoch.values() for update in updates)
        results: dict[str, list[dict[str, float]]] = defaultdict(list)
        metrics: Metrics = {} if _POLICY in trainees else {"loss": 0.0, "lr": 0.0, "grad_norm": 0.0}
        with self.progress.phase("update", tokens) as advance:
            for number, epoch in enumerate(epochs, 1):
                latest = {p: [self._apply(trainees[p], update, advance) for update in epoch[p]] for p in epoch}
                for prefix, own in latest.items():
                    results[prefix] += own
                if (
                    number < len(epochs)
                    and method.is_far_enough
                    and method.is_far_enough(_means(latest.get(_POLICY, [])))
                ):
                    metrics["skipped_epochs"] = len(epochs) - number
                    break
        skipped = {p: sum(not math.isfinite(result["grad_norm"]) for result in own) for p, own in results.items()}
        if count := sum(skipped.values()):
            log.warning("Step %d: skipped %d updates whose gradient wasn't finite.", clock.done + 1, count)
        for prefix, own in results.items():
            metrics |= {prefix + name: value for name, value in (_means(own) | {"lr": own[-1]["lr"]}).items()}
        return metrics | {"skipped_updates": count}, all(skipped[prefix] < len(own) for prefix, own in results.items())

    def _trainees(self, clock: Clock) -> dict[str, Trainee]:
        others = {f"{name}/": trainee for name, trainee in self.method.others.items()}
        policy = Trainee(self.policy, self.method.objective, self.optimizer.lr)
        return others if clock.done < self.method.idle_steps else {_POLICY: policy, **others}

    def _plan(self, trainee: Trainee, groups: Sequence[Group], clock: Clock, epoch: int) -> Iterator[_Update]:
        objective, parts = trainee.objective, self.method.mini_batches
        per_step, schedule = self.method.update_epochs * parts, self.optimizer.model_copy(update={"lr": trainee.lr})
        worth_computing = dict.fromkeys(objective.computed(branches_of(groups)))
        for index, branches in enumerate(
            self._mini_batches(groups, clock, epoch), clock.done * per_step + epoch * parts
        ):
            if branches:
                computed = [branch for branch in branches if branch in worth_computing]
                passes = self.passes.plan(select(groups, computed or [next(iter(worth_computing))]))
                if not computed:  # Adam still steps, and DeepSpeed can't without a backward pass
                    passes = [replace(one, is_filler=True, is_reported=False) for one in passes]
                yield _Update(passes, objective.counts(branches, computed), schedule.rate(index, clock.total, per_step))

    def _mini_batches(self, groups: Sequence[Group], clock: Clock, epoch: int) -> Iterator[list[Branch]]:
        """Whole groups are shuffled, so that a prompt is repeated only where a mini-batch ends."""
        parts = self.method.mini_batches
        draw = random.Random(derive_seed(self.seed, "mini-batches", clock.done, epoch))
        branches = branches_of(draw.sample(groups, len(groups)))
        for part in range(parts):
            yield branches[len(branches) * part // parts : len(branches) * (part + 1) // parts]

    def _apply(self, trainee: Trainee, update: _Update, advance: Advance) -> dict[str, float]:
        shares: dict[str, torch.Tensor | float] = defaultdict(float, loss=0.0)
        for one, batch in self.passes.batches(update.passes, advance):
            sums = trainee.objective(trainee.learner, batch)
            loss = sums["loss"].value / update.counts[sums["loss"].per]
            trainee.learner.backward(loss * 0 if one.is_filler else loss)
            for name, total in sums.items() if one.is_reported else ():
                shares[name] += total.value.detach() / update.counts[total.per]
        own = {name: float(share) for name, share in shares.items()}
        means: dict[str, float] = defaultdict(float)
        for theirs in self.passes.ranks.gather(lambda: own):
            for name, share in theirs.items():
                means[name] += share
        self.passes.ranks.first(lambda: self.method.check(dict(means)))
        self.before_weights_change()
        return means | {"grad_norm": trainee.learner.step(update.lr), "lr": update.lr}


def _means(results: Sequence[dict[str, float]]) -> Metrics:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: statistics.mean(result[name] for result in results if name in result) for name in names}
