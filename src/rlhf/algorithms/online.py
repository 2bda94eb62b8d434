"""What online algorithms share: rollouts, and models beside the policy."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rlhf.algorithms.base import Supplies
from rlhf.algorithms.rollouts import rewards_of_tokens, sampler_and_format
from rlhf.data.order import RowOrder
from rlhf.data.prompts import load_prompts
from rlhf.errors import UserError
from rlhf.models.blueprint import LanguageBlueprint
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Learner, Scorer
from rlhf.rewards.length import LengthPenaltySettings
from rlhf.rollout.ahead import AheadSource
from rlhf.rollout.source import RolloutSource
from rlhf.settings import Settings
from rlhf.types import Prompt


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
    reward = rewards_of_tokens(supplies, entries, supplies.ranks.device, supplies.ranks)
    prompts = load_prompts(supplies.data, form, prompt_room(supplies))
    for prompt_set in (prompts.train, *prompts.eval.values()):
        reward.check(prompt_set)
        check_vocabulary(prompt_set, supplies.pretrained)
    supplies.evaluation.check(prompts.eval.values(), supplies.pretrained.context_length)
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

    def load(self, supplies: Supplies, policy: Learner) -> Scorer:
        """Never a copy of the policy, which may have been resumed from a checkpoint."""
        if self.path is None and self.revision is None and supplies.pretrained.settings.lora.rank:
            return policy.without_adapter()
        files = supplies.ranks.each(lambda: self.find(supplies.pretrained))
        return supplies.strategy.freeze(LanguageBlueprint(files, context_parallel=supplies.passes.context_parallel))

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
