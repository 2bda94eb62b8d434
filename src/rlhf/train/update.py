"""Turns a step's groups into optimizer steps."""

import itertools
import logging
import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rlhf.algorithms.base import Algorithm, TrainedModel
from rlhf.models.micro_batches import MicroBatch, MicroBatchPlanner, tokens_in
from rlhf.models.packing import select
from rlhf.protocols import Learner, Objective, Progress, ProgressCallback
from rlhf.seeds import derive_seed
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.types import Branch, Group, Metrics, StepInfo, branches_of

log = logging.getLogger(__name__)

_POLICY = ""  # its metrics have no prefix


@dataclass(frozen=True)
class _Term:
    objective: Objective
    passes: list[MicroBatch]
    counts: dict[str, int]
    weight: float = 1.0


@dataclass(frozen=True)
class _Update:
    terms: dict[str, _Term]  # by the prefix of their metrics
    lr: float

    @property
    def tokens(self) -> int:
        return sum(tokens_in(term.passes) for term in self.terms.values())


@dataclass(frozen=True)
class Updater:
    policy: Learner
    method: Algorithm
    optimizer: OptimizerSettings
    passes: MicroBatchPlanner
    seed: int
    progress: Progress
    before_weights_change: Callable[[], None]

    def __call__(self, groups: Sequence[Group], step_info: StepInfo) -> tuple[Metrics, bool]:
        """Means over the step's updates, and whether each model that was trained took at least one of its own."""
        epochs = self.method.update_epochs
        early = {} if self.method.should_stop_early else self._start_apart(groups, step_info, epochs)
        metrics, is_applied = self._update_here(groups, step_info)
        pending = early or self._start_apart(groups, step_info, epochs - int(metrics.get("skipped_epochs") or 0))
        for name, result in pending.items():
            with self.progress.phase("update", 0):
                theirs, is_theirs_applied = result()
            theirs.pop("skipped_epochs", None)
            metrics["skipped_updates"] = (metrics["skipped_updates"] or 0) + (theirs.pop("skipped_updates") or 0)
            metrics |= {f"{name}/{key}": value for key, value in theirs.items()}
            is_applied &= is_theirs_applied
        return metrics, is_applied

    @torch.no_grad()
    def assess(self, batches: Iterable[Sequence[Group]]) -> Metrics:
        totals: dict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        divisors: dict[str, str] = {}
        for groups in batches:
            for annotate in self.method.annotators:
                annotate(groups)
            term = self._whole(self.method.objective, groups)
            counts.update(term.counts)
            for one, batch in self.passes.batches(term.passes, lambda _: None):
                for name, total in term.objective(self.policy, batch).items():
                    totals[name] += float(total.value) if one.is_reported else 0.0
                    divisors[name] = total.per
        return {name: total / counts[divisors[name]] for name, total in self._over_ranks(totals).items()}

    def _start_apart(
        self, groups: Sequence[Group], step_info: StepInfo, epochs: int
    ) -> dict[str, Callable[[], tuple[Metrics, bool]]]:
        """They learn at the same time as the policy, unless it may end the step early."""
        if self.method.apart:
            self.before_weights_change()
        return {name: model.update(groups, step_info, epochs) for name, model in self.method.apart.items()}

    def _update_here(self, groups: Sequence[Group], step_info: StepInfo) -> tuple[Metrics, bool]:
        method, trainees = self.method, self._trainees(step_info) if groups else {}
        epochs = [
            {prefix: list(self._plan(trainee, groups, step_info, epoch)) for prefix, trainee in trainees.items()}
            for epoch in range(method.update_epochs)
        ]
        tokens = sum(update.tokens for epoch in epochs for updates in epoch.values() for update in updates)
        results: dict[str, list[dict[str, float]]] = defaultdict(list)
        metrics: Metrics = {} if _POLICY in trainees else {"loss": 0.0, "lr": 0.0, "grad_norm": 0.0}
        with self.progress.phase("update", tokens) as advance:
            for number, epoch in enumerate(epochs, 1):
                latest = {p: [self._apply(trainees[p], update, advance) for update in epoch[p]] for p in epoch}
                for prefix, own in latest.items():
                    results[prefix] += own
                if (
                    number < len(epochs)
                    and method.should_stop_early
                    and method.should_stop_early(_means(latest.get(_POLICY, [])))
                ):
                    metrics["skipped_epochs"] = len(epochs) - number
                    break
        skipped = {p: sum(not math.isfinite(result["grad_norm"]) for result in own) for p, own in results.items()}
        if count := sum(skipped.values()):
            log.warning("Step %d: skipped %d updates whose gradient wasn't finite.", step_info.done + 1, count)
        for prefix, own in results.items():
            metrics |= {prefix + name: value for name, value in (_means(own) | {"lr": own[-1]["lr"]}).items()}
        return metrics | {"skipped_updates": count}, all(skipped[prefix] < len(own) for prefix, own in results.items())

    def _trainees(self, step_info: StepInfo) -> dict[str, TrainedModel]:
        others = {f"{name}/": trainee for name, trainee in self.method.others.items()}
        policy = TrainedModel(self.policy, self.method.objective, self.optimizer.lr)
        return others if step_info.done < self.method.idle_steps else {_POLICY: policy, **others}

    def _plan(
        self, trainee: TrainedModel, groups: Sequence[Group], step_info: StepInfo, epoch: int
    ) -> Iterator[_Update]:
        objective, parts = trainee.objective, self.method.mini_batches
        per_step, schedule = self.method.update_epochs * parts, self.optimizer.model_copy(update={"lr": trainee.lr})
        worth_computing = dict.fromkeys(objective.computed(branches_of(groups)))
        auxiliary_losses = self.method.auxiliary_losses if trainee.learner is self.policy else {}
        mini_batches = self._mini_batches(groups, objective, step_info, epoch)
        for index, branches in enumerate(mini_batches, step_info.done * per_step + epoch * parts):
            if branches:
                computed = [branch for branch in branches if branch in worth_computing]
                chosen = select(groups, computed or [next(iter(worth_computing))])
                passes = self.passes.plan(chosen, may_split=objective.unit == "response")
                if not computed:  # Adam still steps, and DeepSpeed can't without a backward pass
                    passes = [replace(one, is_filler=True, is_reported=False) for one in passes]
                terms = {"": _Term(objective, passes, objective.counts(branches, computed))}
                for name, other in auxiliary_losses.items():
                    terms[f"{name}/"] = replace(self._whole(other.objective, other.groups(index)), weight=other.coef)
                yield _Update(terms, schedule.rate(index, step_info.total, per_step))

    def _whole(self, objective: Objective, groups: Sequence[Group]) -> _Term:
        passes, branches = self.passes.plan(groups, may_split=objective.unit == "response"), branches_of(groups)
        return _Term(objective, passes, objective.counts(branches, branches))

    def _mini_batches(
        self, groups: Sequence[Group], objective: Objective, step_info: StepInfo, epoch: int
    ) -> Iterator[list[Branch]]:
        """Whole groups are shuffled, so that a prompt is repeated only where a mini-batch ends."""
        parts = self.method.mini_batches
        draw = random.Random(derive_seed(self.seed, "mini-batches", step_info.done, epoch))
        units = [group.branches for group in draw.sample(groups, len(groups))]
        if objective.unit == "response":
            units = [[branch] for unit in units for branch in unit]
        for part in range(parts):
            yield list(itertools.chain(*units[len(units) * part // parts : len(units) * (part + 1) // parts]))

    def _apply(self, trainee: TrainedModel, update: _Update, advance: ProgressCallback) -> dict[str, float]:
        shares: dict[str, torch.Tensor | float] = defaultdict(float, loss=0.0)
        for prefix, term in update.terms.items():
            for one, batch in self.passes.batches(term.passes, advance):
                sums = term.objective(trainee.learner, batch)
                loss = sums["loss"].value.float() / term.counts[sums["loss"].per]
                trainee.learner.backward(loss * (0 if one.is_filler else term.weight))
                for name, total in sums.items() if one.is_reported else ():
                    shares[prefix + name] += total.value.detach() / term.counts[total.per]
        means = self._over_ranks({name: float(share) for name, share in shares.items()})
        means["loss"] = sum(term.weight * means[f"{prefix}loss"] for prefix, term in update.terms.items())
        if (check := self.method.check) is not None:
            self.passes.ranks.first(lambda: check(dict(means)))
        self.before_weights_change()
        return means | {"grad_norm": trainee.learner.step(update.lr), "lr": update.lr}

    def _over_ranks(self, own: dict[str, float]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for theirs in self.passes.ranks.gather(lambda: own):
            for name, share in theirs.items():
                totals[name] += share
        return totals


def _means(results: Sequence[dict[str, float]]) -> Metrics:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: statistics.mean(result[name] for result in results if name in result) for name in names}
