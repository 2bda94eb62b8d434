"""From prompts to responses, with the work shared out among the ranks or among engines."""

import itertools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.models.micro_batches import balanced
from rlhf.protocols import ColocatedGenerator, Progress, Ranks, WeightProvider
from rlhf.rollout.pool import Pool
from rlhf.rollout.worker import Drawn, Work, Worker, responses_of
from rlhf.seeds import derive_seed
from rlhf.types import Metrics, Prompt, Response


@dataclass(frozen=True)
class Sampler(ABC):
    """Each share is of whole prompts, so that each is computed once."""

    tokenizer: PreTrainedTokenizerBase
    progress: Progress
    seed: int

    def __call__(
        self, prompts: Mapping[Any, Prompt], samples: int, place: tuple[int | str, ...], sampling: Mapping[str, Any]
    ) -> list[Response]:
        work = self.work(prompts, samples, place)
        return responses_of(work, self._complete(work, sampling), self.tokenizer) if work else []

    def work(self, prompts: Mapping[Any, Prompt], samples: int, place: tuple[int | str, ...]) -> Work:
        """Seeds follow from `place` and each prompt's key."""
        return [
            (prompt, [derive_seed(self.seed, *place, row, sample) for sample in range(samples)])
            for row, prompt in prompts.items()
        ]

    @abstractmethod
    def _complete(self, work: Work, sampling: Mapping[str, Any]) -> Drawn: ...

    @abstractmethod
    def load_weights(self, policy: WeightProvider) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class RankSampler(Sampler):
    generator: ColocatedGenerator
    worker: Worker
    ranks: Ranks

    def _complete(self, work: Work, sampling: Mapping[str, Any]) -> Drawn:
        budget = len(work[0][1]) * sampling.get("max_new_tokens", self.worker.max_new_tokens)
        shares = balanced([len(prompt.token_ids) + budget for prompt, _ in work], self.ranks.size)
        mine = [work[row] for row in shares[self.ranks.index]]
        with self.progress.phase("generate", budget * len(mine)) as advance, self.generator.awake():
            done = self.ranks.gather(lambda: self.worker.complete(mine, sampling, advance))
        by_row = dict(zip(itertools.chain(*shares), itertools.chain(*done), strict=True))
        return [by_row[row] for row in range(len(work))]

    def load_weights(self, policy: WeightProvider) -> None:
        self.generator.load_weights(policy)

    def close(self) -> None:
        self.worker.close()


@dataclass(frozen=True)
class PooledSampler(Sampler):
    pool: Pool

    def _complete(self, work: Work, sampling: Mapping[str, Any]) -> Drawn:
        order = self.pool.start("complete", work, sampling, version=0)
        return list(itertools.chain(*self.pool.finish(order, version=0)))

    def load_weights(self, policy: WeightProvider) -> None:
        self.pool.load_weights(policy)

    def close(self) -> None:
        self.pool.close()


def measures(responses: Sequence[Response]) -> Metrics:
    """Lengths count the tokens that were sampled."""
    tokens = sum(len(response.completion.logprobs) for response in responses)
    finished = sum(response.completion.finished for response in responses)
    metrics: Metrics = {
        "response_tokens": tokens,
        "response_length": tokens / len(responses),
        "finished": finished / len(responses),
    }
    episodes = [
        {**episode.metrics, "turns": sum(turn["role"] == "assistant" for turn in episode.turns)}
        for response in responses
        if (episode := response.completion.episode)
    ]
    for name in dict.fromkeys(itertools.chain(*episodes)):
        metrics[f"environment/{name}"] = statistics.fmean(episode[name] for episode in episodes if name in episode)
    return metrics


def turns_of(response: Response) -> dict[str, Any]:
    """An episode's columns in a line of samples or outputs."""
    if (episode := response.completion.episode) is None:
        return {}
    turns = {"turns": [turn | {"trained": turn["role"] == "assistant"} for turn in episode.turns]}
    return turns if episode.opening is None else {"prompt": response.prompt.content, **turns}
