"""Generates one share of a rollout. The same code runs in a rank and in an engine's process, and uses no collective."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import detokenize, reply_text
from rlhf.generators.base import EnginePlan
from rlhf.protocols import Generator, ProgressCallback
from rlhf.rewards.weighted import RawScores, RewardWorker
from rlhf.rollout.episodes import EpisodeRunner
from rlhf.rollout.settings import RolloutSettings
from rlhf.rollout.shutdown import unless_stopped
from rlhf.types import Completion, Prompt, Request, Response, StepInfo

SeededPrompt = tuple[Prompt, list[int]]  # with a seed for each response
Generated = tuple[list[int], list[Completion]]  # the ids that all of a prompt's responses follow, and those responses


@dataclass(frozen=True)
class RolloutWorker:
    """Turns prompts into completions, by playing episodes if there is an environment. In an engine it may score too."""

    generator: Generator
    episodes: EpisodeRunner | None
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    rewards: RewardWorker | None = None

    def complete(
        self, prompts: Sequence[SeededPrompt], sampling: Mapping[str, Any], advance: ProgressCallback = lambda _: None
    ) -> list[Generated]:
        """Generates for each prompt. `sampling` holds the settings that differ from the training's."""
        if self.episodes is not None:
            limit = sampling.get("max_new_tokens", self.max_new_tokens)
            return self.episodes.play(prompts, self.generator, sampling, limit, advance)
        requests = [Request(prompt.token_ids, seeds) for prompt, seeds in prompts]
        completions = self.generator.generate(requests, advance, sampling)
        return [(request.prompt_ids, group) for request, group in zip(requests, completions, strict=True)]

    def complete_and_score(
        self, prompts: Sequence[SeededPrompt], step_info: StepInfo
    ) -> tuple[list[Generated], RawScores]:
        """Also scores, so that in asynchronous RL a slow reward doesn't hold the trainer up."""
        assert self.rewards is not None
        generated = self.complete(prompts, {})
        return generated, self.rewards.score(responses_of(prompts, generated, self.tokenizer), step_info)

    def run(self, stop_file: Path, method: str, *args: Any) -> Any:
        """Calls one of the methods above in an engine's process, and gives it up if the run ends meanwhile."""
        return unless_stopped(stop_file, partial(getattr(self, method), *args))

    def call_generator(self, method: str, *args: Any) -> None:
        """Calls one of the `Engine` methods, with which the trainer sends weights."""
        getattr(self.generator, method)(*args)

    def ping(self) -> None:
        """Does nothing. Calls are taken in order, so its return shows that the worker is alive and idle."""

    def close(self) -> None:
        with ExitStack() as parts:
            for part in (self.rewards, self.episodes):
                if part is not None:
                    parts.callback(part.close)


def build_engine_worker(settings: RolloutSettings, plan: EnginePlan) -> RolloutWorker:
    """Builds an engine's worker. It is called in the engine's own process."""
    episodes, form = settings.episodes_and_format()
    engine = settings.generator.build_engine(plan, settings.pretrained, settings.eos_token_ids)
    rewards = RewardWorker(settings.rewards, settings.reward_context(torch.device("cuda" if plan.gpus else "cpu")))
    rewards.load()
    return RolloutWorker(engine, episodes, form.tokenizer, settings.generator.max_new_tokens, rewards)


def responses_of(
    prompts: Sequence[SeededPrompt], generated: Sequence[Generated], tokenizer: PreTrainedTokenizerBase
) -> list[Response]:
    """Decodes the completions, and returns them in one flat list in the form that rewards see."""

    def text(completion: Completion) -> str:
        if completion.episode is not None:
            return str(completion.episode.turns[-1]["content"])
        return reply_text(tokenizer, completion.spoken_ids)

    responses, verbatim = [], partial(detokenize, tokenizer, keep_special_tokens=True)
    for (given, _), (prompt_ids, completions) in zip(prompts, generated, strict=True):
        prompt = replace(given, token_ids=prompt_ids)
        responses += [Response(_as_seen(prompt, each), each, text(each), verbatim) for each in completions]
    return responses


def _as_seen(prompt: Prompt, completion: Completion) -> Prompt:
    """Returns the prompt that the model saw, which an environment's `reset` may have replaced."""
    opening = completion.episode and completion.episode.opening
    return replace(prompt, content=opening[0], text=opening[1]) if opening else prompt
