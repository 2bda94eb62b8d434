"""The source of online algorithms: prompts, then the generator, then the rewards."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch

from rlhf.data.loading import Datasets
from rlhf.data.order import RowOrder
from rlhf.data.records import Records
from rlhf.objectives.advantages import is_constant
from rlhf.protocols import Learner, LossEvaluator, Progress, Reward, Rewards, Rows, Workload
from rlhf.rollout.evaluation import EvalSettings
from rlhf.rollout.sampler import Sampler, measures, turns_of
from rlhf.types import Branch, Example, Group, Metrics, Prompt, Response, RolloutSize, Scores, StepInfo

log = logging.getLogger(__name__)


def scored(responses: Sequence[Response], reward: Reward, step_info: StepInfo, progress: Progress) -> Scores:
    with progress.phase("reward", len(responses)) as advance:
        scores = reward.score(responses, step_info)
        advance(len(responses))
    return report_unscored(scores)


def rollout_size(prompts: Records[Any], samples: int, new_tokens: int | None = None) -> RolloutSize:
    return RolloutSize(len(prompts), samples, int(prompts.lengths.max()), new_tokens)


def report_unscored(scores: Scores) -> Scores:
    if unscored := scores.values.count(None):
        log.warning("Every reward gave None for %d of %d responses, which are left out.", unscored, len(scores.values))
    return scores


@dataclass
class RolloutSource:
    """Resampling keeps a group if one of `merits`, the names of rewards, differs within it."""

    prompts: Datasets[Prompt]
    order: RowOrder
    sampler: Sampler
    reward: Rewards
    group_size: int
    resample_rounds: int
    merits: Sequence[str]
    evaluation: EvalSettings
    documents: Datasets[Example] | None = field(default=None, kw_only=True)  # whose loss is mixed in

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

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

    def load(self) -> None:
        self.reward.load()

    def publish(self, policy: Learner) -> None:
        self.sampler.load_weights(policy)

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        """Under resampling the means stay those of the first batch, which no filter has skewed."""
        first, metrics, _ = self._draw(("rollout", step_info.done), step_info)
        if not self.resample_rounds:
            return first, metrics
        drawn, kept = len(first), list(filter(self._teaches, first))
        for attempt in range(self.resample_rounds):
            if len(kept) < len(first):
                groups, more, totals = self._draw(("resampling", step_info.done, attempt), step_info)
                drawn, kept = drawn + len(groups), [*kept, *filter(self._teaches, groups)]
                metrics |= {name: (metrics.get(name) or 0) + (more[name] or 0) for name in totals}
        kept = kept[: len(first)]
        return kept or first, metrics | {"drawn_groups": drawn, "kept_groups": len(kept)}

    def _draw(self, place: tuple[int | str, ...], step_info: StepInfo) -> tuple[list[Group], Metrics, list[str]]:
        """Also names the metrics that are totals."""
        (responses, scores), size = self._next_batch(place, step_info), self.group_size
        branches = (_branch(response, scores, index) for index, response in enumerate(responses))
        groups = [Group(first.prompt.token_ids, [next(branches) for _ in range(size)]) for first in responses[::size]]
        return groups, scores.metrics | measures(responses), [*scores.counts, "response_tokens"]

    def _next_batch(self, place: tuple[int | str, ...], step_info: StepInfo) -> tuple[list[Response], Scores]:
        return self._roll_out(
            [self.prompts.train[row] for row in self.order.take()], self.group_size, place, step_info, {}
        )

    def _teaches(self, group: Group) -> bool:
        def varies(column: str) -> bool:
            return not is_constant([branch.record[column] for branch in group.branches])

        return varies("reward") and any(varies(f"reward/{name}") for name in self.merits)

    def evaluate(self, step_info: StepInfo, assess: LossEvaluator) -> Metrics:
        metrics: Metrics = {}
        for prefix, prompts in self.prompts.eval.items():
            # The same seeds at every evaluation, so that a change comes from the weights alone.
            responses, scores = self._roll_out(
                prompts, self.evaluation.samples, (prefix,), step_info, self.evaluation.sampling
            )
            found = scores.metrics | self.evaluation.pass_rates(scores.values) | measures(responses)
            metrics |= {prefix + name: value for name, value in found.items()}
        return metrics

    def _roll_out(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        place: tuple[int | str, ...],
        step_info: StepInfo,
        sampling: Mapping[str, Any],
    ) -> tuple[list[Response], Scores]:
        responses = self.sampler(dict(enumerate(prompts)), samples, place, sampling)
        return responses, scored(responses, self.reward, step_info, self.sampler.progress)

    def state(self) -> dict[str, Any]:
        return self.order.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)

    def close(self) -> None:
        with closing(self.sampler):
            self.reward.close()


def _branch(response: Response, scores: Scores, index: int) -> Branch:
    prompt, completion = response.prompt, response.completion
    record = {
        "prompt": prompt.content,
        "completion": response.text,
        "label": prompt.label,
        **{name: column[index] for name, column in scores.columns.items()},
        "finished": completion.finished,
        **turns_of(response),
    }
    return Branch(
        completion.token_ids,
        scores.values[index],
        {"sampler_logprobs": torch.tensor(completion.logprobs)},
        record,
        None if completion.episode is None else completion.episode.mask,
        scores.early[index] if scores.early else {},
    )
