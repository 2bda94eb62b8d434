"""Turns each rank's prompts into responses, either in the rank itself or on engines."""

import itertools
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rlhf.data.chat import PromptFormat
from rlhf.protocols import ColocatedGenerator, Progress, Ranks, WeightProvider
from rlhf.rollout.engine_pool import EnginePool
from rlhf.rollout.worker import Generated, RolloutWorker, SeededPrompt, responses_of
from rlhf.seeds import derive_seed
from rlhf.shares import gather_all
from rlhf.types import Metrics, Prompt, Response

SeedPath = tuple[int | str, ...]  # names one rollout of a run, such as ("rollout", step)


@dataclass(frozen=True)
class Sampler(ABC):
    """Samples responses to the ranks' prompts. A prompt's responses are made together, so it is computed once."""

    has_own_weights: ClassVar[bool]  # as opposed to using the trainer's

    form: PromptFormat
    ranks: Ranks
    progress: Progress
    seed: int

    def sample(
        self, prompts: Mapping[Any, Prompt], samples: int, path: SeedPath, sampling: Mapping[str, Any]
    ) -> list[Response]:
        """Returns `samples` responses to each of this rank's prompts, in order. All ranks call this together.

        `sampling` holds the settings that differ from the training's.
        """
        if not any(self.ranks.gather(lambda: bool(prompts))):
            return []
        seeded = self.with_seeds(prompts, samples, path)
        return responses_of(seeded, self._complete(seeded, sampling), self.form.tokenizer)

    def with_seeds(self, prompts: Mapping[Any, Prompt], samples: int, path: SeedPath) -> list[SeededPrompt]:
        """Derives each response's seed from `path` and its prompt's key, so it is the same on whichever rank."""
        return [
            (prompt, [derive_seed(self.seed, *path, key, sample) for sample in range(samples)])
            for key, prompt in prompts.items()
        ]

    @abstractmethod
    def _complete(self, prompts: list[SeededPrompt], sampling: Mapping[str, Any]) -> list[Generated]: ...

    @abstractmethod
    def load_weights(self, policy: WeightProvider) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class ColocatedSampler(Sampler):
    """Each rank generates for its own prompts, with the trainer's own weights."""

    has_own_weights = False

    generator: ColocatedGenerator
    worker: RolloutWorker

    def _complete(self, prompts: list[SeededPrompt], sampling: Mapping[str, Any]) -> list[Generated]:
        tokens = sum(len(seeds) for _, seeds in prompts) * sampling.get("max_new_tokens", self.worker.max_new_tokens)
        with self.progress.phase("generate", tokens) as advance, self.generator.awake():
            return self.ranks.each(lambda: self.worker.complete(prompts, sampling, advance))

    def load_weights(self, policy: WeightProvider) -> None:
        self.generator.load_weights(policy)

    def close(self) -> None:
        self.worker.close()


@dataclass(frozen=True)
class EngineSampler(Sampler):
    """Engines generate, and each completion goes back to the rank that has its prompt."""

    has_own_weights = True

    pool: EnginePool

    def _complete(self, prompts: list[SeededPrompt], sampling: Mapping[str, Any]) -> list[Generated]:
        by_sender: dict[int, list[Generated]] = defaultdict(list)
        for task in self.pool.finish(self.pool.start("complete", prompts, sampling)):
            for sender, generated in zip(task.senders, task.future.result(), strict=True):
                by_sender[sender].append(generated)
        return list(itertools.chain.from_iterable(self.ranks.exchange(by_sender).values()))

    def load_weights(self, policy: WeightProvider) -> None:
        self.pool.load_weights(policy)

    def close(self) -> None:
        self.pool.close()


def response_metrics(responses: Sequence[Response], ranks: Ranks) -> Metrics:
    """Measures all ranks' responses and episodes together. Lengths count only the tokens that were sampled."""
    completions = [response.completion for response in responses]
    if not (facts := gather_all(ranks, [(len(each.logprobs), each.finished) for each in completions])):
        return {}
    tokens, finished = map(sum, zip(*facts, strict=True))
    metrics: Metrics = {
        "response_tokens": tokens,
        "response_length": tokens / len(facts),
        "finished": finished / len(facts),
    }
    own_episodes = [
        {**episode.metrics, "turns": sum(turn["role"] == "assistant" for turn in episode.turns)}
        for completion in completions
        if (episode := completion.episode)
    ]
    episodes = gather_all(ranks, own_episodes)
    for name in dict.fromkeys(itertools.chain(*episodes)):
        metrics[f"environment/{name}"] = statistics.fmean(episode[name] for episode in episodes if name in episode)
    return metrics


def episode_columns(response: Response) -> dict[str, Any]:
    """Returns what an episode adds to a response's line in samples.jsonl or outputs.jsonl."""
    if (episode := response.completion.episode) is None:
        return {}
    turns = {"turns": [turn | {"trained": turn["role"] == "assistant"} for turn in episode.turns]}
    return turns if episode.opening is None else {"prompt": response.prompt.content, **turns}
