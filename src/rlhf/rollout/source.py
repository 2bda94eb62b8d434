"""The source of online algorithms: prompts, then the generator, then the rewards."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlhf.data.order import RowOrder
from rlhf.data.prompts import PromptSets
from rlhf.models.passes import balanced
from rlhf.protocols import Generator, Learner, Progress, Ranks, Reward
from rlhf.rollout.advantages import is_constant
from rlhf.rollout.evaluation import EvalSettings
from rlhf.seeds import derive_seed
from rlhf.types import Branch, Clock, Completion, Group, Metrics, Prompt, Request, Response, Scores

log = logging.getLogger(__name__)


@dataclass
class RolloutSource:
    prompts: PromptSets
    order: RowOrder
    generator: Generator
    reward: Reward
    tokenizer: PreTrainedTokenizerBase
    ranks: Ranks
    progress: Progress
    group_size: int
    resample_rounds: int
    evaluation: EvalSettings
    max_new_tokens: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    @property
    def fingerprint(self) -> str:
        return self.prompts.fingerprint

    def publish(self, policy: Learner) -> None:
        self.generator.load_weights(policy)

    def collect(self, clock: Clock) -> tuple[list[Group], Metrics]:
        groups, metrics = self._draw(("rollout", clock.done), clock)
        return self._resampled(groups, metrics, clock) if self.resample_rounds else (groups, metrics)

    def _draw(self, place: tuple[int | str, ...], clock: Clock) -> tuple[list[Group], Metrics]:
        prompts = [self.prompts.train[row] for row in self.order.take()]
        responses, scores = self._roll_out(prompts, self.group_size, place, clock, {})
        branches = (_branch(response, scores, index) for index, response in enumerate(responses))
        groups = [Group(prompt.token_ids, [next(branches) for _ in range(self.group_size)]) for prompt in prompts]
        return groups, scores.metrics | _lengths(responses)

    def _resampled(self, first: list[Group], metrics: Metrics, clock: Clock) -> tuple[list[Group], Metrics]:
        """Replaces groups that teach nothing. The means stay those of the first batch, which no filter has skewed."""
        drawn, kept = len(first), [group for group in first if _teaches(group)]
        for attempt in range(self.resample_rounds):
            if len(kept) < len(first):
                groups, more = self._draw(("resampling", clock.done, attempt), clock)
                drawn, kept = drawn + len(groups), kept + [group for group in groups if _teaches(group)]
                metrics |= {name: (metrics.get(name) or 0) + n for name, n in more.items() if isinstance(n, int)}
        kept = kept[: len(first)]
        return kept or first, metrics | {"drawn_groups": drawn, "kept_groups": len(kept)}

    def evaluate(self, clock: Clock) -> Metrics:
        metrics: Metrics = {}
        for prefix, prompts in self.prompts.eval.items():
            # The same seeds at every evaluation, so that a change comes from the weights alone.
            responses, scores = self._roll_out(
                prompts, self.evaluation.samples, (prefix,), clock, self.evaluation.sampling
            )
            found = scores.metrics | self.evaluation.pass_rates(scores.values) | _lengths(responses)
            metrics |= {prefix + name: value for name, value in found.items()}
        return metrics

    def _roll_out(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        place: tuple[int | str, ...],
        clock: Clock,
        sampling: Mapping[str, Any],
    ) -> tuple[list[Response], Scores]:
        requests = [
            Request(prompt.token_ids, [derive_seed(self.seed, *place, row, sample) for sample in range(samples)])
            for row, prompt in enumerate(prompts)
        ]
        responses = [
            Response(prompt, completion, self._text(completion), self._verbatim)
            for prompt, group in zip(prompts, self._generate(requests, sampling), strict=True)
            for completion in group
        ]
        with self.progress.phase("reward", len(responses)) as advance:
            scores = self.reward.score(responses, clock)
            advance(len(responses))
        if unscored := scores.values.count(None):
            log.warning("Every reward gave None for %d of %d responses, which are left out.", unscored, len(responses))
        return responses, scores

    def _generate(self, requests: Sequence[Request], sampling: Mapping[str, Any]) -> list[list[Completion]]:
        """Each rank takes whole requests, so a prompt is still computed once."""
        budgets = [len(request.seeds) * sampling.get("max_new_tokens", self.max_new_tokens) for request in requests]
        costs = [len(request.prompt_ids) + budget for request, budget in zip(requests, budgets, strict=True)]
        shares = balanced(costs, self.ranks.size)
        mine = shares[self.ranks.index]
        with self.progress.phase("generate", sum(budgets[row] for row in mine)) as advance, self.generator.awake():
            done = self.ranks.gather(
                lambda: self.generator.generate([requests[row] for row in mine], advance, sampling)
            )
        by_row = dict(zip(itertools.chain(*shares), itertools.chain(*done), strict=True))
        return [by_row[row] for row in range(len(requests))]

    def _text(self, completion: Completion) -> str:
        token_ids = completion.token_ids[:-1] if completion.stop_reason == "eos" else completion.token_ids
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert isinstance(text, str)
        return text

    def _verbatim(self, token_ids: list[int]) -> str:
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def state(self) -> dict[str, Any]:
        return self.order.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)

    def close(self) -> None:
        self.reward.close()


def _teaches(group: Group) -> bool:
    return not is_constant([branch.reward for branch in group.branches])


def _branch(response: Response, scores: Scores, index: int) -> Branch:
    prompt, completion = response.prompt, response.completion
    record = {
        "prompt": prompt.content,
        "completion": response.text,
        "label": prompt.label,
        **{name: column[index] for name, column in scores.columns.items()},
        "finished": completion.finished,
    }
    return Branch(
        completion.token_ids, scores.values[index], {"sampler_logprobs": torch.tensor(completion.logprobs)}, record
    )


def _lengths(responses: Sequence[Response]) -> Metrics:
    tokens = sum(len(response.completion.token_ids) for response in responses)
    finished = sum(response.completion.finished for response in responses)
    return {
        "response_tokens": tokens,
        "response_length": tokens / len(responses),
        "finished": finished / len(responses),
    }
