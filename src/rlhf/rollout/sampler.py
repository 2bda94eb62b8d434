"""Turns each rank's prompts into responses, either in the rank itself or on engines."""

import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rlhf.data.chat import PromptFormat
from rlhf.environments.base import EnvironmentSettings
from rlhf.errors import UserError
from rlhf.images.illustrated import images_in
from rlhf.protocols import ColocatedGenerator, Progress, Ranks, WeightProvider
from rlhf.rollout.engine_pool import EnginePool
from rlhf.rollout.orders import Order, Rollout, SeededPrompt, log_time_spent
from rlhf.rollout.settings import RolloutSettings
from rlhf.rollout.worker import RolloutWorker
from rlhf.seeds import derive_seed
from rlhf.shares import gather_all
from rlhf.types import Metrics, Prompt, Response, SampledGroup, mean_of_present, responses_in

log = logging.getLogger(__name__)

FAILED = "environment/failed"
SeedPath = tuple[int | str, ...]  # names one rollout of a run, such as ("rollout", step)


@dataclass(frozen=True)
class Sampler(ABC):
    """Samples responses to the ranks' prompts. A prompt's responses are made together, so it is computed once."""

    has_own_weights: ClassVar[bool]  # as opposed to using the trainer's

    settings: RolloutSettings
    form: PromptFormat
    ranks: Ranks
    progress: Progress
    seed: int

    def sample(
        self, prompts: Mapping[Any, Prompt], samples: int, path: SeedPath, rollout: Rollout
    ) -> list[SampledGroup]:
        """Returns a group of `samples` responses for each of this rank's prompts. All ranks call this together."""
        if not any(self.ranks.gather(lambda: bool(prompts))):
            return []
        return self.checked(self._complete(self.with_seeds(prompts, samples, path), rollout))

    def checked(self, groups: list[SampledGroup]) -> list[SampledGroup]:
        """Warns of all ranks' failed episodes, and stops the run if they are too many."""
        environment = self.settings.environment
        if not isinstance(environment, EnvironmentSettings):
            return groups
        counts = gather_all(
            self.ranks, [(len(each.failures), len(each.responses), each.failures[:1]) for each in groups]
        )
        if failed := sum(count for count, _, _ in counts):
            total, first = failed + sum(count for _, count, _ in counts), next(why[0] for *_, why in counts if why)

            def judge() -> None:
                if failed / total > environment.max_failed_share:
                    raise UserError(
                        f"{failed} of {total} episodes failed, which is more than environment.max_failed_share="
                        f"{environment.max_failed_share:g} allows. The first: {first}"
                    )
                log.warning("%d of %d episodes failed, and are left out. The first: %s", failed, total, first)

            self.ranks.first(judge)
        return groups

    def metrics(self, groups: Sequence[SampledGroup]) -> Metrics:
        """Measures all ranks' groups together."""
        metrics = response_metrics(responses_in(groups), self.ranks)
        if self.settings.has_episodes:
            metrics[FAILED] = sum(gather_all(self.ranks, [len(group.failures) for group in groups]))
        return metrics

    def with_seeds(self, prompts: Mapping[Any, Prompt], samples: int, path: SeedPath) -> list[SeededPrompt]:
        """Derives each response's seed from `path` and its prompt's key, so it is the same on whichever rank."""
        return [
            (prompt, [derive_seed(self.seed, *path, key, sample) for sample in range(samples)])
            for key, prompt in prompts.items()
        ]

    @abstractmethod
    def _complete(self, prompts: list[SeededPrompt], rollout: Rollout) -> list[SampledGroup]: ...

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

    def _complete(self, prompts: list[SeededPrompt], rollout: Rollout) -> list[SampledGroup]:
        limit = rollout.sampling.get("max_new_tokens", self.settings.generator.max_new_tokens)
        order = Order(rollout, dict(enumerate(prompts)), is_last=True)
        with (
            self.progress.phase("generate", limit * sum(len(seeds) for _, seeds in prompts)) as advance,
            self.generator.awake(),
        ):
            started = time.perf_counter()
            share = self.ranks.each(lambda: self.worker.complete(order, advance))
            seconds = time.perf_counter() - started
        log_time_spent(self.progress, seconds, [share.time_spent])
        return list(share.groups.values())

    def load_weights(self, policy: WeightProvider) -> None:
        self.generator.load_weights(policy)

    def close(self) -> None:
        self.worker.close()


@dataclass(frozen=True)
class EngineSampler(Sampler):
    """Engines generate, and each completion goes back to the rank that has its prompt."""

    has_own_weights = True

    pool: EnginePool

    def _complete(self, prompts: list[SeededPrompt], rollout: Rollout) -> list[SampledGroup]:
        return self.pool.finish(self.pool.start(rollout, prompts))

    def load_weights(self, policy: WeightProvider) -> None:
        self.pool.load_weights(policy)

    def close(self) -> None:
        self.pool.close()


def response_terms(responses: Sequence[Response]) -> dict[str, list[float | None]]:
    """Returns each response's number for every mean that is logged of them. Lengths count only sampled tokens."""
    terms = defaultdict[str, list[float | None]](list)
    for completion in (response.completion for response in responses):
        terms["response_length"].append(len(completion.logprobs))
        terms["finished"].append(completion.finished)
        if episode := completion.episode:
            turns = sum(turn["role"] == "assistant" for turn in episode.turns)
            for name, value in {**episode.metrics, "turns": turns}.items():
                terms[f"environment/{name}"].append(value)
    return dict(terms)


def response_metrics(responses: Sequence[Response], ranks: Ranks) -> Metrics:
    """Measures all ranks' responses and episodes together."""
    by_rank = ranks.gather(lambda: response_terms(responses))
    terms = {name: [term for each in by_rank for term in each.get(name, ())] for name in itertools.chain(*by_rank)}
    if not terms:
        return {}
    means = {name: mean_of_present(each) for name, each in terms.items()}
    return {"response_tokens": sum(filter(None, terms["response_length"])), **means}


def episode_columns(response: Response) -> dict[str, Any]:
    """Returns what an episode adds to a response's line in samples.jsonl or outputs.jsonl.

    Images stay as they are, and get their files only if the line is written.
    """
    if (episode := response.completion.episode) is None:
        return {}
    turns = [
        turn | {"trained": turn["role"] == "assistant"} | ({"images": shown} if (shown := images_in([turn])) else {})
        for turn in episode.turns
    ]
    if episode.opening is None:
        return {"turns": turns}
    prompt = response.prompt
    images = {"images": list(prompt.images)} if prompt.images or "images" in prompt.columns else {}
    return {"prompt": prompt.content, **images, "turns": turns}
