"""What online algorithms share: prompts, and their rollouts."""

import logging
from collections.abc import Callable
from functools import partial

from rlhf.algorithms.base import Requirements, RunContext
from rlhf.algorithms.rollouts import rewards_apart, rewards_of_tokens, sampler_and_format
from rlhf.data.loading import load_datasets
from rlhf.data.shapes.prompts import Prompts
from rlhf.errors import UserError
from rlhf.protocols import Rewards
from rlhf.rewards.length import LengthPenaltySettings
from rlhf.rollout.asynchronous import AsyncRollouts
from rlhf.rollout.source import RolloutSource
from rlhf.types import Metrics

log = logging.getLogger(__name__)

# Rows that a reward is shown beforehand, so that a start stays quick. It still raises at any that it can't score.
MOST_CHECKED = 20_000
_GAP_AHEAD = 0.5


def rollout_source(
    context: RunContext,
    requirements: Requirements,
    group_size: int,
    resample_rounds: int = 0,
    penalize_overlong: bool = False,
    max_staleness: int = 0,
    kind: Callable[..., RolloutSource] = RolloutSource,
    added_tokens: int = 0,
) -> RolloutSource:
    """The source may lengthen each prompt by `added_tokens`."""
    entries = dict(context.rewards)
    if not entries:
        raise UserError("reward: this algorithm needs at least one. Choose one, such as reward=math.")
    merits = [name for name, entry in entries.items() if not isinstance(entry, LengthPenaltySettings)]
    if penalize_overlong and len(merits) == len(entries):
        entries.setdefault("length_penalty", LengthPenaltySettings(kind="length_penalty", weight=1, buffer_tokens=None))
    sampler, form = sampler_and_format(context, entries if max_staleness else None)
    reward: Rewards = rewards_of_tokens(context, entries, context.ranks.device, context.ranks)
    shape = Prompts(form, context.data, prompt_limit(context, added_tokens), context.pretrained.vocabulary_size)
    prompts = load_datasets(shape, context.progress)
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
    if context.hosts.is_apart("reward"):
        reward.close()
        reward = rewards_apart(context, entries)
    return (partial(AsyncRollouts, max_staleness=max_staleness) if max_staleness else kind)(
        prompts=prompts,
        order=prompts.order(context.batch_size, context.seed),
        sampler=sampler,
        reward=reward,
        group_size=group_size,
        resample_rounds=resample_rounds,
        merits=merits or list(entries),
        evaluation=context.evaluation,
    )


def prompt_limit(context: RunContext, added_tokens: int = 0) -> int | None:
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


def gap_check(context: RunContext, is_asynchronous: bool) -> Callable[[Metrics], None] | None:
    """Only an engine has weights of its own. One that runs ahead differs by the steps between, too."""
    has_engines = context.engines_are_apart or context.generator.name != "hf"
    is_loosened = is_asynchronous and context.generator.max_gap == "auto"
    limit = _GAP_AHEAD if is_loosened else context.generator.gap_limit(context.compute_dtype)
    return partial(_check_gap, limit) if has_engines and limit is not None else None


def _check_gap(limit: float, update: Metrics) -> None:
    if (gap := update.get("sampler_gap") or 0) > limit:
        raise UserError(
            f"The sampler's log-probs differ from the trainer's by {gap:.3g} a token, more than {limit:g}, "
            "so its weights are stale or wrong.\nTry generator.transfer=host or generator=hf. If rounding or "
            "algorithm.max_staleness explains it, raise generator.max_gap."
        )
