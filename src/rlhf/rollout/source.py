"""The source of training groups for online algorithms: it takes prompts, samples responses and scores them."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rlhf.data.loading import Datasets
from rlhf.data.order import RowOrder
from rlhf.data.records import Records
from rlhf.images.image import image_columns
from rlhf.models.packing import ROUTES
from rlhf.objectives.advantages import is_constant
from rlhf.protocols import Annotator, Learner, LossEvaluator, Progress, Ranks, Rewards, Rows, Workload
from rlhf.rollout.curriculum import Curriculum
from rlhf.rollout.evaluation import EvalSettings
from rlhf.rollout.orders import Rollout
from rlhf.rollout.sampler import FAILED, Sampler, SeedPath, episode_columns
from rlhf.shares import even_out, gather_all, locate, redistribute, share_range
from rlhf.types import Branch, Example, Group, Metrics, Prompt, Response, RolloutSize, SampledGroup, Scores, StepInfo

log = logging.getLogger(__name__)

RollOut = Callable[[dict[int, Prompt], int, SeedPath, StepInfo, Mapping[str, Any]], tuple[list[SampledGroup], Scores]]


class ScoredBatch(NamedTuple):
    """The indices of a whole batch's rows, with this rank's share of their responses and scores."""

    rows: list[int]
    sampled: list[SampledGroup]
    scores: Scores


@dataclass
class RolloutSource:
    """Makes each step's groups with the current policy. Each rank takes its share of the prompts.

    With `resample_rounds`, groups that teach nothing are replaced by new ones, as in DAPO (arXiv:2503.14476). A group
    teaches something if one of the rewards named in `resample_by` differs within it.
    """

    prompts: Datasets[Prompt]
    order: RowOrder
    sampler: Sampler
    reward: Rewards
    group_size: int
    resample_rounds: int
    resample_by: Sequence[str]
    evaluation: EvalSettings
    ranks: Ranks
    documents: Datasets[Example] | None = field(default=None, kw_only=True)  # of an auxiliary pretraining loss
    eval_annotators: Sequence[Annotator] = field(default=(), kw_only=True)  # whose metrics evaluations give too
    curriculum: Curriculum | None = field(default=None, kw_only=True)

    @property
    def fingerprint(self) -> str:
        return "; ".join(sets.fingerprint for sets in (self.prompts, self.documents) if sets)

    def workload(self, steps: int) -> Workload:
        rows, settings = self.prompts.longest_taken(self.order, steps), self.evaluation
        rollouts = [rollout_size(rows[: len(self.order.at(0))], self.group_size)]
        rollouts += [
            rollout_size(each, settings.samples, settings.max_new_tokens) for each in self.prompts.eval.values()
        ]
        if self.documents is None:
            return Workload(self.prompts.by_name, rows, rollouts, self.reward)
        sets: dict[str, Rows] = {**self.prompts.by_name, "pretrain": self.documents.train}
        return Workload(sets, rows, rollouts, self.reward, self.documents.train.longest_first())

    def sync_weights(self, policy: Learner) -> None:
        self.sampler.load_weights(policy)

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        groups, batch = self._next_groups(("rollout", step_info.done), step_info)
        metrics = batch.scores.metrics | self.sampler.metrics(batch.sampled)
        if self.resample_rounds:
            return self._resample(groups, len(batch.rows), metrics, step_info)
        return even_out(self.ranks, groups), metrics

    def _next_groups(self, path: SeedPath, step_info: StepInfo) -> tuple[list[Group], ScoredBatch]:
        """Returns this rank's groups of the next batch, after showing them to any curriculum, and the batch."""
        batch = self._next_batch(path, step_info)
        groups = _groups_of(batch.sampled, batch.scores)
        if self.curriculum is not None:
            own = zip(share_range(len(batch.rows), self.ranks.index, self.ranks.size), batch.sampled, strict=True)
            rows = [batch.rows[position] for position, sampled in own if sampled.responses]
            self.curriculum.observe({row: not self._teaches(group) for row, group in zip(rows, groups, strict=True)})
        return groups, batch

    def _next_batch(self, path: SeedPath, step_info: StepInfo) -> ScoredBatch:
        """Samples and scores the next batch of the training data."""
        prompts = self._own_prompts(self.prompts.train, rows := self._take(self.order))
        return ScoredBatch(rows, *self._roll_out(prompts, self.group_size, path, step_info, {}))

    def _take(self, order: RowOrder) -> list[int]:
        return order.take() if self.curriculum is None else self.curriculum.take(order)

    def _own_prompts(self, records: Records[Prompt], rows: Sequence[int]) -> dict[int, Prompt]:
        """Reads this rank's share of a batch's rows. The keys are the positions in the batch, which seed them."""
        own = share_range(len(rows), self.ranks.index, self.ranks.size)
        return {position: records[rows[position]] for position in own}

    def _roll_out(
        self, prompts: dict[int, Prompt], samples: int, path: SeedPath, step_info: StepInfo, sampling: Mapping[str, Any]
    ) -> tuple[list[SampledGroup], Scores]:
        return roll_out(self.sampler, self.reward, prompts, samples, path, step_info, sampling)

    def _resample(
        self, first: list[Group], wanted: int, metrics: Metrics, step_info: StepInfo
    ) -> tuple[list[Group], Metrics]:
        """Draws further batches until enough groups teach something, and keeps the earliest of those.

        Totals such as `response_tokens` cover all batches. Means stay those of the first, which no filter has skewed.
        """
        groups = first
        kept: dict[int, Group] = {}  # by their positions in the step
        kept_count = drawn_count = 0
        for attempt in range(self.resample_rounds + 1):
            useful = list(filter(self._teaches, groups))
            start, count = locate(self.ranks, len(useful))
            kept |= dict(zip(range(kept_count + start, wanted), useful, strict=False))
            kept_count = min(wanted, kept_count + count)
            drawn_count += locate(self.ranks, len(groups))[1]
            if kept_count == wanted or attempt == self.resample_rounds:
                break
            groups, (_, sampled, scores) = self._next_groups(("resampling", step_info.done, attempt), step_info)
            more = scores.metrics | self.sampler.metrics(sampled)
            totals = [name for name in (*scores.counts, "response_tokens", FAILED) if name in more]
            metrics |= {name: (metrics.get(name) or 0) + (more[name] or 0) for name in totals}
        own = redistribute(self.ranks, kept, kept_count) if kept_count else even_out(self.ranks, first)
        return own, metrics | {"drawn_groups": drawn_count, "kept_groups": kept_count}

    def _teaches(self, group: Group) -> bool:
        def varies(column: str) -> bool:
            return not is_constant([branch.record[column] for branch in group.branches])

        return varies("reward") and any(varies(f"reward/{name}") for name in self.resample_by)

    def evaluate(self, step_info: StepInfo, evaluate_loss: LossEvaluator) -> Metrics:
        metrics: Metrics = {}
        for prefix, records in self.prompts.eval.items():
            found = evaluate_set(prefix, records, self.evaluation, self.sampler, self._roll_out, step_info)
            own, groups = dict(found.metrics), _groups_of(found.groups, found.scores) if self.eval_annotators else []
            for annotate in self.eval_annotators:
                own |= annotate(groups)
            metrics |= {prefix + name: value for name, value in own.items()}
        return metrics


class EvaluatedSet(NamedTuple):
    """This rank's share of a held-out set, with the metrics of the whole set."""

    prompts: list[Prompt]
    groups: list[SampledGroup]
    scores: Scores
    scores_by_group: list[Scores]
    metrics: Metrics


def evaluate_set(
    prefix: str,
    records: Records[Prompt],
    settings: EvalSettings,
    sampler: Sampler,
    sample_and_score: RollOut,
    step: StepInfo,
) -> EvaluatedSet:
    """Samples and scores one held-out set. The seeds are always the same, so a change comes from the weights alone."""
    ranks = sampler.ranks
    prompts = {row: records[row] for row in share_range(len(records), ranks.index, ranks.size)}
    sampled, scores = sample_and_score(prompts, settings.samples, (prefix,), step, settings.sampling)
    by_group = scores.split([len(group.responses) for group in sampled])
    passes = settings.pass_rates(gather_all(ranks, [each.values for each in by_group]))
    metrics = scores.metrics | (passes if sampler.settings.rewards else {}) | sampler.metrics(sampled)
    return EvaluatedSet(list(prompts.values()), sampled, scores, by_group, metrics)


def roll_out(
    sampler: Sampler,
    reward: Rewards,
    prompts: dict[int, Prompt],
    samples: int,
    path: SeedPath,
    step_info: StepInfo,
    sampling: Mapping[str, Any],
) -> tuple[list[SampledGroup], Scores]:
    """Samples and scores responses to this rank's prompts. All ranks call this together."""
    sampled = sampler.sample(prompts, samples, path, Rollout(sampling, step_info))
    return sampled, score_groups(sampled, reward, step_info, sampler.ranks, sampler.progress)


def score_groups(
    groups: Sequence[SampledGroup], reward: Rewards, step_info: StepInfo, ranks: Ranks, progress: Progress
) -> Scores:
    """Scores this rank's responses under a progress bar. All ranks call this together."""
    with progress.phase("reward", 1) as advance:
        scores = reward.score_groups(groups, step_info)
        advance(1)
    if unscored := scores.counts.get("unscored"):
        _, total = locate(ranks, len(scores.values))
        log.warning("Every reward gave None for %d of %d responses, which are left out.", unscored, total)
    return scores


def rollout_size(prompts: Records[Any], samples: int, new_tokens: int | None = None) -> RolloutSize:
    return RolloutSize(len(prompts), samples, int(prompts.lengths.max()), new_tokens)


def _groups_of(sampled: Sequence[SampledGroup], scores: Scores) -> list[Group]:
    """Returns the groups to train on. One whose episodes have all failed is left out."""
    indices = itertools.count()
    return [
        Group(
            group.responses[0].prompt.token_ids, [_branch_of(each, scores, next(indices)) for each in group.responses]
        )
        for group in sampled
        if group.responses
    ]


def _branch_of(response: Response, scores: Scores, index: int) -> Branch:
    prompt, completion = response.prompt, response.completion
    record = {
        "prompt": prompt.content,
        **image_columns(prompt.images),
        "completion": response.text,
        "label": prompt.label,
        **{name: column[index] for name, column in scores.columns.items()},
        "finished": completion.finished,
        **episode_columns(response),
    }
    per_token = {"sampler_logprobs": completion.logprobs, ROUTES: completion.routes}
    return Branch(
        completion.token_ids,
        reward=scores.values[index],
        per_token={name: torch.tensor(each) for name, each in per_token.items() if each is not None},
        record=record,
        mask=None if completion.episode is None else completion.episode.mask,
        early_rewards=scores.early[index] if scores.early else None,
        sequences=() if completion.episode is None else completion.episode.sequences,
        images=response.images,
        columns=prompt.columns,
        reward_parts={
            name.removeprefix("reward/"): math.nan if column[index] is None else column[index]
            for name, column in scores.columns.items()
            if name.startswith("reward/") and name.count("/") == 1
        },
    )
