"""Builds the source of an online algorithm from the prompts, the sampler and the rewards."""

import logging
from collections.abc import Callable
from functools import partial

from rlhf.algorithms.base import Requirements, RunContext
from rlhf.data.loading import load_datasets
from rlhf.data.shapes.prompts import Prompts
from rlhf.errors import UserError
from rlhf.rewards.length import LengthPenaltySettings
from rlhf.rollout.asynchronous import AsyncRollouts
from rlhf.rollout.sampler import Sampler
from rlhf.rollout.source import RolloutSource
from rlhf.types import Metrics

log = logging.getLogger(__name__)

# Rows that a reward is shown beforehand, so that a start stays quick. It still raises at any that it can't score.
MOST_CHECKED = 20_000
_ASYNCHRONOUS_GAP = 0.5


def rollout_source(
    context: RunContext,
    requirements: Requirements,
    group_size: int,
    resample_rounds: int = 0,
    penalize_overlong: bool = False,
    max_staleness: int = 0,
    kind: Callable[..., RolloutSource] = RolloutSource,
    added_tokens: int = 0,
    needs_reward: bool = True,
) -> RolloutSource:
    """Prepares the prompts, and checks them against every reward and model.

    `kind` is the class of the source, which may lengthen each prompt by `added_tokens`.
    """
    entries = dict(context.rewards)
    if needs_reward and not entries:
        raise UserError("reward: this algorithm needs at least one. Choose one, such as reward=math.")
    not_of_length = [name for name, entry in entries.items() if not isinstance(entry, LengthPenaltySettings)]
    if penalize_overlong and len(not_of_length) == len(entries):
        entries.setdefault("length_penalty", LengthPenaltySettings(kind="length_penalty", weight=1, buffer_tokens=None))
    reward = context.build_rewards(entries)
    sampler = context.build_sampler(reward, runs_ahead=max_staleness > 0)
    shape = Prompts(sampler.form, context.data, prompt_limit(context, added_tokens), context.pretrained.vocabulary_size)
    prompts = load_datasets(shape, context.progress, environment=context.environment)
    for prompt_set in (prompts.train, *prompts.eval.values()):
        reward.check(list(prompt_set.evenly_spaced(MOST_CHECKED)))
    longest = int(prompts.train.lengths.max()) + added_tokens + context.generator.max_new_tokens
    for other in (*requirements.frozen.values(), *requirements.trained.values()):
        if longest > (other.context_length or longest):
            raise UserError(
                f"{other.key}.path: this model reads at most {other.context_length} tokens, and a prompt with its "
                f"response may have {longest}. Lower data.max_prompt_tokens or generator.max_new_tokens."
            )
    context.evaluation.check(prompts.eval.values(), context.pretrained.context_length)
    return (partial(AsyncRollouts, max_staleness=max_staleness) if max_staleness else kind)(
        prompts=prompts,
        order=prompts.order(context.batch_size, context.seed),
        sampler=sampler,
        reward=reward,
        group_size=group_size,
        resample_rounds=resample_rounds,
        resample_by=not_of_length or list(entries),
        evaluation=context.evaluation,
        ranks=context.ranks,
    )


def prompt_limit(context: RunContext, added_tokens: int = 0) -> int | None:
    """Returns the most tokens that a prompt may have, so that its response still fits in the model's context."""
    if context.data.max_tokens is not None:
        log.warning("data.max_tokens limits nothing here. Set data.max_prompt_tokens and generator.max_new_tokens.")
    context_length, max_new_tokens = context.pretrained.context_length, context.generator.max_new_tokens
    if context_length is not None and context_length <= max_new_tokens + added_tokens:
        raise UserError(
            f"generator.max_new_tokens: {max_new_tokens} leaves no room for a prompt in the model's context of "
            f"{context_length} tokens. Lower it."
        )
    room = None if context_length is None else context_length - max_new_tokens - added_tokens
    return min(filter(None, (context.data.max_prompt_tokens, room)), default=None)


def gap_check(context: RunContext, sampler: Sampler, is_asynchronous: bool) -> Callable[[Metrics], None] | None:
    """Returns a check that the sampler's log-probs agree with the trainer's, if it has weights that could be wrong.

    In asynchronous RL the weights are stale on purpose, so the default limit is wider.
    """
    is_loosened = is_asynchronous and context.generator.max_gap == "auto"
    limit = _ASYNCHRONOUS_GAP if is_loosened else context.generator.gap_limit(context.compute_dtype)
    return partial(_check_gap, limit) if sampler.has_own_weights and limit is not None else None


def _check_gap(limit: float, update: Metrics) -> None:
    if (gap := update.get("sampler_gap") or 0) > limit:
        raise UserError(
            f"The sampler's log-probs differ from the trainer's by {gap:.3g} a token, more than {limit:g}, "
            "so its weights are stale or wrong.\nTry generator.transfer=host or generator=hf. If rounding or "
            "algorithm.max_staleness explains it, raise generator.max_gap."
        )
