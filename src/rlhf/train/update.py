"""Turns a step's groups into optimizer steps.

A step has one or more epochs over its groups, an epoch has mini-batches, and each mini-batch is one update. An update
is computed in micro-batches, whose sums are divided by counts over the whole mini-batch on all ranks. That is why the
gradient is the same however the work is split.
"""

import logging
import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from rlhf.algorithms.base import Algorithm
from rlhf.errors import GradientOverflow
from rlhf.models.language_model import LanguageModel
from rlhf.models.micro_batches import MicroBatch, MicroBatchPlanner, branches_to_compute
from rlhf.models.packing import select
from rlhf.models.recovery import Passes
from rlhf.models.routing import Routing
from rlhf.protocols import Learner, Objective, ParallelModel, Progress, ProgressCallback, Ranks
from rlhf.seeds import derive_seed
from rlhf.shares import gather_all, locate, sum_over_ranks
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.train.expert_load import BALANCE_LOSS, ExpertLoad
from rlhf.types import Branch, Group, Metrics, StepInfo, UpdateResult, branches_of

log = logging.getLogger(__name__)

_TOKENS = "train_tokens"


@dataclass(frozen=True)
class _LossTerm:
    """One objective on one mini-batch. `counts` are its divisors, and `prefix` goes before its metrics' names."""

    objective: Objective
    micro_batches: list[MicroBatch]
    counts: dict[str, int]
    weight: float = 1.0
    prefix: str = ""


@dataclass(frozen=True)
class Trainer:
    """Trains one model, such as the policy or a critic. All ranks call it together, with their share of the groups."""

    learner: Learner
    algorithm: Algorithm
    optimizer: OptimizerSettings
    planner: MicroBatchPlanner
    seed: int
    progress: Progress
    balance_loss_coef: float = 0.0

    @property
    def ranks(self) -> Ranks:
        return self.planner.ranks

    @cached_property
    def _routing(self) -> Routing:
        model, _ = self.learner.parts()
        return model.routing if isinstance(model, LanguageModel) else Routing(model)

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self.planner, self._models, would_recompute=self.learner.parts()[0].recomputation is not True)

    @property
    def _models(self) -> list[ParallelModel]:
        return [self.learner, *self.algorithm.models_in_objective]

    def update(self, groups: Sequence[Group], step_info: StepInfo, epochs: int) -> UpdateResult:
        """Makes the step's updates, for `epochs` epochs unless the algorithm stops early."""
        algorithm, results = self.algorithm, list[dict[str, float]]()
        per_step = algorithm.update_epochs * algorithm.mini_batches
        needed = branches_of(groups)
        if not self.balance_loss_coef:
            needed = branches_to_compute(algorithm.objective, self.ranks, needed)
        terms_in_all = epochs * algorithm.mini_batches * (1 + len(algorithm.auxiliary_losses))
        with self.progress.phase("update", terms_in_all) as advance:
            for epoch in range(epochs):
                this_epoch = []
                for number, branches in self._mini_batches(groups, step_info, epoch):
                    accumulate = partial(self._accumulate, groups, branches, needed, number, advance)
                    this_epoch.append(
                        self._one_update(accumulate, self.optimizer.rate(number, step_info.total, per_step))
                    )
                results += this_epoch
                if algorithm.should_stop_early and algorithm.should_stop_early(_means(this_epoch)):
                    break
        skipped = sum(not math.isfinite(result["grad_norm"]) for result in results)
        metrics = _means(results) | {"lr": results[-1]["lr"]} if results else {}
        if results:
            metrics[_TOKENS] = round(sum(result[_TOKENS] for result in results))
        return UpdateResult(metrics, len(results) - skipped, skipped, epoch + 1)

    def _one_update(self, accumulate: Callable[[], dict[str, float]], lr: float) -> dict[str, float]:
        """Computes and applies one gradient, beginning again if memory runs out or fp16 overflows."""
        while True:
            with suppress(GradientOverflow):
                return self._step(self._passes.retrying(accumulate, undo=self.learner.discard_gradient), lr)

    def _mini_batches(
        self, groups: Sequence[Group], step_info: StepInfo, epoch: int
    ) -> Iterator[tuple[int, list[Branch]]]:
        """Yields each update's number in the run, and this rank's part of its mini-batch.

        All ranks shuffle the whole step alike, for which they need only the groups' sizes. Whole groups are shuffled,
        so that a prompt is computed twice only where a mini-batch ends.
        """
        start, _ = locate(self.ranks, len(groups))
        sizes = gather_all(self.ranks, [len(group.branches) for group in groups])
        shuffle = random.Random(derive_seed(self.seed, "mini-batches", step_info.done, epoch))
        units: list[list[Branch]] = []  # what must not be split; it is empty where another rank holds it
        for position in shuffle.sample(range(len(sizes)), len(sizes)):
            own = groups[position - start].branches if 0 <= position - start < len(groups) else []
            if self.algorithm.objective.unit == "group":
                units.append(own)
            else:
                units += [own[index : index + 1] for index in range(sizes[position])]
        count = self.algorithm.mini_batches
        first_number = (step_info.done * self.algorithm.update_epochs + epoch) * count
        for index in range(count):
            if mini_batch := units[len(units) * index // count : len(units) * (index + 1) // count]:
                yield first_number + index, [branch for unit in mini_batch for branch in unit]

    def _main_term(self, groups: Sequence[Group], branches: list[Branch], needed: list[Branch]) -> _LossTerm:
        """Plans the algorithm's objective on a mini-batch. Only the `needed` branches are computed, but all count."""
        objective, is_needed = self.algorithm.objective, set(needed).__contains__
        computed = list(filter(is_needed, branches))
        counts = sum_over_ranks(self.ranks, objective.counts(branches, computed))
        if any(self.ranks.gather(lambda: bool(computed))):
            return _LossTerm(objective, self._plan(objective, select(groups, computed)), counts)
        # Adam still steps on a gradient of 0, and DeepSpeed can't step without a backward pass.
        planned = self._plan(objective, select(groups, needed[:1]))
        return _LossTerm(objective, [replace(each, is_filler=True, is_reported=False) for each in planned], counts)

    def _auxiliary_terms(self, number: int) -> list[_LossTerm]:
        return [
            replace(self._whole_term(loss.objective, loss.groups(number)), weight=loss.coef, prefix=f"{name}/")
            for name, loss in self.algorithm.auxiliary_losses.items()
        ]

    def _whole_term(self, objective: Objective, groups: Sequence[Group]) -> _LossTerm:
        """Plans an objective on every branch of the groups."""
        branches = branches_of(groups)
        counts = sum_over_ranks(self.ranks, objective.counts(branches, branches))
        return _LossTerm(objective, self._plan(objective, groups), counts)

    def _plan(self, objective: Objective, groups: Sequence[Group]) -> list[MicroBatch]:
        return self.planner.plan(groups, may_split=objective.unit == "response")

    def _accumulate(
        self,
        groups: Sequence[Group],
        branches: list[Branch],
        needed: list[Branch],
        number: int,
        advance: ProgressCallback,
    ) -> dict[str, float]:
        """Runs forward and backward over the micro-batches of the update `number`, and returns its metrics."""
        terms = [self._main_term(groups, branches, needed), *self._auxiliary_terms(number)]
        own: dict[str, torch.Tensor | float] = defaultdict(float, {"loss": 0.0, _TOKENS: 0})
        load, balance_weights = ExpertLoad(), self._balance_weights(terms[0])
        passes_left = sum(len(term.micro_batches) for term in terms)
        for term in terms:
            for micro_batch, batch in self._passes.batches(term.micro_batches, advance):
                passes_left -= 1
                with self._routing.recording() as passes:
                    sums = term.objective(self.learner, batch)
                loss = sums["loss"].value.float() / term.counts[sums["loss"].per]
                if term is terms[0] and not micro_batch.is_filler:
                    load.add(passes)
                    if balance_weights is not None:
                        loss = loss + sum((balance_weights * each.probability_sums).sum() for each in passes)
                self.learner.backward(loss * (0 if micro_batch.is_filler else term.weight), not passes_left)
                if micro_batch.is_reported:
                    own[_TOKENS] += self.learner.parts()[0].tokens_computed(batch)
                    for name, total in sums.items():
                        own[term.prefix + name] += total.value.detach() / term.counts[total.per]
        means = sum_over_ranks(self.ranks, {name: float(value) for name, value in own.items()})
        means["loss"] = sum(term.weight * means[f"{term.prefix}loss"] for term in terms)
        if self._routing.layers:
            means |= load.metrics(self.ranks)
            means["loss"] += self.balance_loss_coef * means.get(BALANCE_LOSS, 0)
        return means

    def _step(self, means: dict[str, float], lr: float) -> dict[str, float]:
        """Applies the gradient, unless the algorithm's check of the update's metrics fails."""
        if (check := self.algorithm.check) is not None:
            self.ranks.first(lambda: check(dict(means)))
        self.ranks.hold_interruptions()
        return means | {"grad_norm": self.learner.step(lr), "lr": lr}

    @torch.no_grad()
    def _balance_weights(self, term: _LossTerm) -> torch.Tensor | None:
        """Returns the balance loss's weights on the routers' probabilities, which take a forward pass of their own."""
        if not self.balance_loss_coef:
            return None
        load = ExpertLoad()
        for micro_batch, batch in self._passes.batches(term.micro_batches, lambda _: None):
            with self._routing.recording() as passes:
                self.learner(batch, 1.0)
            load.add([] if micro_batch.is_filler else passes)
        weights = load.loss_weights(self.ranks)
        return None if weights is None else self.balance_loss_coef * weights

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Sequence[Group]]) -> Metrics:
        """Returns the means of the objective's sums over all the batches, without training."""
        totals: dict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        divisors: dict[str, str] = {}
        passes = Passes(self.planner, self._models)
        for groups in batches:
            for annotate in self.algorithm.annotators:
                annotate(groups)
            batch_counts, sums = passes.retrying(partial(self._sums, groups, passes))
            counts.update(batch_counts)
            for name, value, per in sums:
                totals[name] += value
                divisors[name] = per
        divisors = dict(
            gather_all(self.ranks, list(divisors.items()))
        )  # a user's loss may give a name on one rank only
        return {name: total / counts[divisors[name]] for name, total in sum_over_ranks(self.ranks, totals).items()}

    def _sums(self, groups: Sequence[Group], passes: Passes) -> tuple[dict[str, int], list[tuple[str, float, str]]]:
        """Returns the objective's divisors for the groups, and each pass's sums as (name, value, divisor)."""
        term = self._whole_term(self.algorithm.objective, groups)
        return term.counts, [
            (name, float(total.value) if micro_batch.is_reported else 0.0, total.per)
            for micro_batch, batch in passes.batches(term.micro_batches, lambda _: None)
            for name, total in term.objective(self.learner, batch).items()
        ]


def update_models(policy: Trainer, groups: Sequence[Group], step_info: StepInfo) -> tuple[Metrics, bool]:
    """Trains the policy and the algorithm's other models on one step.

    Returns the metrics, and whether every model that was trained had at least one finite gradient.
    """
    algorithm, others = policy.algorithm, policy.algorithm.trained_models
    epochs, pending = algorithm.update_epochs, {}
    if algorithm.should_stop_early is None:  # the number of epochs is known, so a model elsewhere can start at once
        pending = {name: model.start_update(groups, step_info, epochs) for name, model in others.items()}
    is_idle = step_info.done < algorithm.idle_steps
    result = UpdateResult(epochs=epochs) if is_idle else policy.update(groups, step_info, epochs)
    pending = pending or {name: model.start_update(groups, step_info, result.epochs) for name, model in others.items()}
    results = {"": result} | {f"{name}/": wait() for name, wait in pending.items()}

    metrics: Metrics = {} if result.metrics else {"loss": 0.0, "lr": 0.0, "grad_norm": 0.0, _TOKENS: 0}
    if result.epochs < epochs:
        metrics["skipped_epochs"] = epochs - result.epochs
    metrics |= {prefix + name: value for prefix, each in results.items() for name, value in each.metrics.items()}
    if skipped := sum(each.skipped for each in results.values()):
        log.warning("Step %d: skipped %d updates whose gradient wasn't finite.", step_info.done + 1, skipped)
    return metrics | {"skipped_updates": skipped}, all(each.applied or not each.skipped for each in results.values())


def _means(results: Sequence[dict[str, float]]) -> Metrics:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: statistics.mean(result[name] for result in results if name in result) for name in names}
