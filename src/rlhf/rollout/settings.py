"""The settings that a process needs in order to make rollouts, whether it is a rank or an engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from rlhf.data.chat import PromptFormat
from rlhf.data.settings import DataSettings
from rlhf.environments.agent import AgentPlayer
from rlhf.environments.base import AgentProgram, EnvironmentSettings, NoEnvironment
from rlhf.environments.chat_completions import ChatCompletions
from rlhf.environments.contexts import ContextBuilder
from rlhf.environments.message_parts import PartsReader
from rlhf.environments.observations import ObservationEncoder
from rlhf.environments.players import EnvironmentPlayer, Player
from rlhf.environments.runner import EnvironmentRunner
from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings
from rlhf.hub import ANSWERS
from rlhf.models.pretrained import Pretrained
from rlhf.models.settings import ModelSettings
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rollout.episodes import EpisodeRunner


@dataclass(frozen=True)
class RolloutSettings:
    """The groups of settings that rollouts depend on, with what follows from them. They can be sent to a worker."""

    model: ModelSettings
    data: DataSettings
    rewards: Mapping[str, RewardSettings]
    generator: GeneratorSettings
    environment: EnvironmentSettings | NoEnvironment
    deterministic: bool

    def __getstate__(self) -> tuple[dict[str, Any], dict[Any, Any]]:
        """Sends the Hub's answers along with the settings, so that a worker uses the same commits as the ranks."""
        return vars(self), ANSWERS.known

    def __setstate__(self, state: tuple[dict[str, Any], dict[Any, Any]]) -> None:
        vars(self).update(state[0])
        ANSWERS.adopt(state[1])

    @property
    def has_episodes(self) -> bool:
        return isinstance(self.environment, EnvironmentSettings)

    @cached_property
    def pretrained(self) -> Pretrained:
        """The files of the model that the policy starts from."""
        return Pretrained(self.model)

    @cached_property
    def eos_token_ids(self) -> list[int]:
        given = self.generator.eos_token_ids
        if given and max(given) >= self.pretrained.vocabulary_size:
            raise UserError(f"generator.eos_token_ids: the model's ids end at {self.pretrained.vocabulary_size - 1}.")
        return self.pretrained.eos_token_ids() if given is None else given

    def prompt_format(self) -> PromptFormat:
        data, files = self.data, self.pretrained
        return PromptFormat(files.tokenizer, data.chat_template, data.chat_template_kwargs, files.processor)

    def episodes_and_format(self) -> tuple[EpisodeRunner | None, PromptFormat]:
        """Returns what plays episodes if there is an environment, and the prompts' format, to which tools add."""
        form, environment = self.prompt_format(), self.environment
        if not isinstance(environment, EnvironmentSettings):
            return None, form
        built, runner = environment.build(form, self.generator), EnvironmentRunner(environment.timeout_seconds)
        eos_token_ids, context_length = self.eos_token_ids, self.pretrained.context_length
        reader = PartsReader(form.processor, self.data.max_image_pixels, self.data.allow_image_urls)
        player: Player
        if isinstance(built, AgentProgram):
            chats = ChatCompletions(environment, form, self.generator, eos_token_ids, context_length, reader)
            player = AgentPlayer(built, chats, runner)
        else:
            form = form.with_arguments(built.template_arguments)
            contexts = ContextBuilder(form, ObservationEncoder(form, eos_token_ids), context_length)
            player = EnvironmentPlayer(environment, built, contexts, reader, runner)
        return EpisodeRunner(environment, player, runner), form

    def reward_context(self, device: torch.device) -> RewardContext:
        limit, tokenizer = self.generator.max_new_tokens, self.pretrained.tokenizer
        return RewardContext(limit, device, tokenizer, self.has_episodes, self.model.sees_images)
