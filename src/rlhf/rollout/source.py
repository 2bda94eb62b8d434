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
        prompts = [self.prompts.train[row] for row in self.order.take()]
        responses, scores = self._roll_out(prompts, self.group_size, ("rollout", clock.done), clock)
        branches = (_branch(response, scores, index) for index, response in enumerate(responses))
        groups = [Group(prompt.token_ids, [next(branches) for _ in range(self.group_size)]) for prompt in prompts]
        return groups, scores.metrics | _lengths(responses)

    def evaluate(self, clock: Clock) -> Metrics:
        metrics: Metrics = {}
        for prefix, prompts in self.prompts.eval.items():
            # The same seeds at every evaluation, so that a change comes from the weights alone.
            responses, scores = self._roll_out(prompts, 1, (prefix,), clock)
            metrics |= {prefix + name: value for name, value in (scores.metrics | _lengths(responses)).items()}
        return metrics

    def _roll_out(
        self, prompts: Sequence[Prompt], samples: int, place: tuple[int | str, ...], clock: Clock
    ) -> tuple[list[Response], Scores]:
        requests = [
            Request(prompt.token_ids, [derive_seed(self.seed, *place, row, sample) for sample in range(samples)])
            for row, prompt in enumerate(prompts)
        ]
        responses = [
            Response(prompt, completion, self._text(completion))
            for prompt, group in zip(prompts, self._generate(requests), strict=True)
            for completion in group
        ]
        with self.progress.phase("reward", len(responses)) as advance:
            scores = self.reward.score(responses, clock)
            advance(len(responses))
        if unscored := scores.values.count(None):
            log.warning("Every reward gave None for %d of %d responses, which are left out.", unscored, len(responses))
        return responses, scores

    def _generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Each rank takes whole requests, so a prompt is still computed once."""
        budgets = [len(request.seeds) * self.max_new_tokens for request in requests]
        costs = [len(request.prompt_ids) + budget for request, budget in zip(requests, budgets, strict=True)]
        shares = balanced(costs, self.ranks.size)
        mine = shares[self.ranks.index]
        with self.progress.phase("generate", sum(budgets[row] for row in mine)) as advance, self.generator.awake():
            done = self.ranks.gather(lambda: self.generator.generate([requests[row] for row in mine], advance))
        by_row = dict(zip(itertools.chain(*shares), itertools.chain(*done), strict=True))
        return [by_row[row] for row in range(len(requests))]

    def _text(self, completion: Completion) -> str:
        token_ids = completion.token_ids[:-1] if completion.stop_reason == "eos" else completion.token_ids
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert isinstance(text, str)
        return text

    def state(self) -> dict[str, Any]:
        return self.order.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.order.restore(state)

    def close(self) -> None:
        self.reward.close()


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
