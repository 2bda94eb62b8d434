"""What online algorithms share: rollouts, and models beside the policy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlhf.algorithms.base import Supplies
from rlhf.algorithms.rollouts import rewards_apart, rewards_of_tokens, sampler_and_format
from rlhf.data.order import RowOrder
from rlhf.data.prompts import load_prompts
from rlhf.errors import UserError
from rlhf.models.blueprint import LanguageBlueprint
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Annotator, Learner, Reward, Scorer
from rlhf.rewards.length import LengthPenaltySettings
from rlhf.rollout.ahead import AheadSource
from rlhf.rollout.annotators import Outputs
from rlhf.rollout.source import RolloutSource
from rlhf.settings import Settings
from rlhf.types import Branch, Prompt


def rollout_source(
    supplies: Supplies, group_size: int, resample_rounds: int, penalize_overlong: bool, max_staleness: int
) -> RolloutSource:
    entries = dict(supplies.rewards)
    if not entries:
        raise UserError("reward: this algorithm needs at least one. Choose one, such as reward=math.")
    merits = [name for name, entry in entries.items() if not isinstance(entry, LengthPenaltySettings)]
    if penalize_overlong and len(merits) == len(entries):
        entries.setdefault("length_penalty", LengthPenaltySettings(kind="length_penalty", weight=1, buffer_tokens=None))
    sampler, form = sampler_and_format(supplies, entries if max_staleness else None)
    reward: Reward = rewards_of_tokens(supplies, entries, supplies.ranks.device, supplies.ranks)
    prompts = load_prompts(supplies.data, form, prompt_room(supplies))
    for prompt_set in (prompts.train, *prompts.eval.values()):
        reward.check(prompt_set)
        check_vocabulary(prompt_set, supplies.pretrained)
    supplies.evaluation.check(prompts.eval.values(), supplies.pretrained.context_length)
    if supplies.hosts.is_apart("reward"):
        reward.close()
        reward = rewards_apart(supplies, entries)
    kind: Any = partial(AheadSource, max_staleness=max_staleness) if max_staleness else RolloutSource
    source: RolloutSource = kind(
        prompts=prompts,
        order=RowOrder(len(prompts.train), supplies.batch_size, supplies.seed),
        sampler=sampler,
        reward=reward,
        group_size=group_size,
        resample_rounds=resample_rounds,
        merits=merits or list(entries),
        evaluation=supplies.evaluation,
    )
    return source


def prompt_room(supplies: Supplies) -> int | None:
    """What the model's context leaves for a prompt, if it has a limit."""
    context, max_new_tokens = supplies.pretrained.context_length, supplies.generator.max_new_tokens
    if context is not None and context <= max_new_tokens:
        raise UserError(
            f"generator.max_new_tokens: {max_new_tokens} leaves no room for a prompt in the model's context of "
            f"{context} tokens. Lower it."
        )
    return None if context is None else context - max_new_tokens


def check_vocabulary(prompts: Sequence[Prompt], pretrained: Pretrained) -> None:
    size = pretrained.vocabulary_size
    if odd := next((prompt for prompt in prompts if max(prompt.token_ids) >= size), None):
        raise UserError(
            f"{odd.origin}: the tokenizer gives id {max(odd.token_ids)}, but the model has only {size}. "
            "Use the model's own tokenizer, or resize its embeddings."
        )


class ReferenceSettings(Settings):
    path: str | None
    revision: str | None

    def annotator(self, supplies: Supplies, policy: Learner) -> Annotator:
        """Never from a copy of the policy, which may have been resumed from a checkpoint."""
        is_apart, is_the_start = supplies.hosts.is_apart("reference"), self.path is None and self.revision is None
        if is_the_start and supplies.pretrained.settings.lora.rank and not is_apart:
            return outputs(supplies, policy.without_adapter(), reference_logprobs="logprobs")
        files = supplies.ranks.each(lambda: self.find(supplies.pretrained))
        blueprint = LanguageBlueprint(files, context_parallel=supplies.passes.context_parallel)
        if is_apart:
            reference = supplies.elsewhere("reference", blueprint, None)
            return reference.annotator(supplies.generator.temperature, reference_logprobs="logprobs")
        return outputs(supplies, supplies.strategy.freeze(blueprint), reference_logprobs="logprobs")

    def find(self, policy: Pretrained) -> Pretrained:
        whole = policy.settings.lora.model_copy(update={"rank": 0, "quantize": False})
        return companion(
            "algorithm.reference", self.path, self.revision, policy, lora=whole, gradient_checkpointing=False
        )


def companion(key: str, path: str | None, revision: str | None, policy: Pretrained, **changes: object) -> Pretrained:
    """Another model that reads the policy's tokens: by default the one that it started from, with its settings."""
    if path is not None or revision is not None:
        changes |= {"path": path or policy.settings.path, "revision": revision}
    other = Pretrained(policy.settings.model_copy(update=changes), key)
    if other.tokenizer.get_vocab() != policy.tokenizer.get_vocab() or other.vocabulary_size < policy.vocabulary_size:
        raise UserError(
            f"{key}.path: {other.settings.path} has another vocabulary than the policy. Give a model that shares it."
        )
    return other


def outputs(
    supplies: Supplies, model: Scorer, chosen: Callable[[Sequence[Branch]], list[Branch]] = list, /, **stored: str
) -> Outputs:
    return Outputs(model, stored, supplies.generator.temperature, chosen, supplies.passes, supplies.progress)
