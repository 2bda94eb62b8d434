"""Puts together what makes rollouts, in the ranks or in engines."""

from collections.abc import Mapping
from functools import partial

import torch

from rlhf.algorithms.base import RolloutSettings, RunContext
from rlhf.data.chat import PromptFormat
from rlhf.environments.base import EnvironmentSettings
from rlhf.generators.base import EnginePlan
from rlhf.protocols import Ranks
from rlhf.rewards.apart import RewardApart
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rewards.weighted import WeightedRewards
from rlhf.rollout.episodes import Episodes
from rlhf.rollout.pool import Pool
from rlhf.rollout.sampler import PooledSampler, RankSampler, Sampler
from rlhf.rollout.worker import Worker


def prompt_format(settings: RolloutSettings) -> PromptFormat:
    return PromptFormat(settings.pretrained.tokenizer, settings.data.chat_template, settings.data.chat_template_kwargs)


def _episodes_and_format(settings: RolloutSettings) -> tuple[Episodes | None, PromptFormat]:
    """An environment may add to the prompts, as tools do."""
    form, environment = prompt_format(settings), settings.environment
    if not isinstance(environment, EnvironmentSettings):
        return None, form
    stage = environment.build(form, settings.generator)
    form = form.with_arguments(stage.template_arguments)
    return Episodes(environment, stage, form, settings.eos_token_ids, settings.pretrained.context_length), form


def sampler_and_format(
    context: RunContext, engines_rewards: Mapping[str, RewardSettings] | None = None
) -> tuple[Sampler, PromptFormat]:
    """Engines that run ahead also score."""
    (episodes, form), settings = _episodes_and_format(context), context.generator
    common = (form.tokenizer, context.progress, context.seed)
    generator = settings.build_colocated(form.tokenizer, context.eos_token_ids)
    if generator is not None and not context.engines_are_apart:
        worker = Worker(generator, episodes, form.tokenizer, settings.max_new_tokens)
        return RankSampler(*common, generator, worker, context.ranks), form
    portable = _portable(context, engines_rewards or {})
    pool = Pool(
        *(settings, context.pretrained, context.compute_dtype, not context.engines_are_apart),
        *(partial(_engines_worker, portable), context.hosts, context.ranks, context.progress),
    )
    return PooledSampler(*common, pool), form


def _portable(context: RunContext, rewards: Mapping[str, RewardSettings]) -> RolloutSettings:
    return RolloutSettings(context.model, context.data, rewards, context.generator, context.environment)


def rewards_apart(context: RunContext, entries: Mapping[str, RewardSettings]) -> RewardApart:
    return RewardApart(context.hosts, partial(_teams_rewards, _portable(context, entries)))


def _teams_rewards(settings: RolloutSettings, ranks: Ranks) -> WeightedRewards:
    return rewards_of_tokens(settings, settings.rewards, ranks.device, ranks)


def _engines_worker(settings: RolloutSettings, plan: EnginePlan) -> Worker:
    episodes, form = _episodes_and_format(settings)
    engine = settings.generator.build_engine(plan, settings.pretrained, settings.eos_token_ids)
    reward = rewards_of_tokens(settings, settings.rewards, torch.device("cuda" if plan.gpus else "cpu"), None)
    reward.load()
    return Worker(engine, episodes, form.tokenizer, settings.generator.max_new_tokens, reward)


def rewards_of_tokens(
    settings: RolloutSettings, entries: Mapping[str, RewardSettings], device: torch.device, ranks: Ranks | None
) -> WeightedRewards:
    limit, tokenizer = settings.generator.max_new_tokens, settings.pretrained.tokenizer
    return WeightedRewards(entries, ranks, RewardContext(limit, device, tokenizer, settings.has_episodes))
