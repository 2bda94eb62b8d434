"""What online algorithms share: rollouts, and a frozen reference model."""

from rlhf.algorithms.base import Supplies
from rlhf.data.chat import PromptFormat
from rlhf.data.order import RowOrder
from rlhf.data.prompts import load_prompts
from rlhf.errors import UserError
from rlhf.models.pretrained import ModelSettings, Pretrained
from rlhf.rewards.weighted import WeightedRewards
from rlhf.rollout.source import RolloutSource
from rlhf.settings import Settings


def rollout_source(supplies: Supplies, group_size: int) -> RolloutSource:
    pretrained, data, max_new_tokens = supplies.pretrained, supplies.data, supplies.generator.max_new_tokens
    if not supplies.rewards:
        raise UserError("reward: this algorithm needs at least one. Choose one, such as reward=math.")
    reward = WeightedRewards(supplies.rewards)
    room = None if pretrained.context_length is None else pretrained.context_length - max_new_tokens
    if room is not None and room < 1:
        raise UserError(
            f"generator.max_new_tokens: {max_new_tokens} leaves no room for a prompt in the model's context of "
            f"{pretrained.context_length} tokens. Lower it."
        )
    prompts = load_prompts(
        data, PromptFormat(pretrained.tokenizer, data.chat_template, data.chat_template_kwargs), room
    )
    vocabulary_size = pretrained.vocabulary_size
    for prompt_set in (prompts.train, *prompts.eval.values()):
        reward.check(prompt_set)
        if odd := next((p for p in prompt_set if max(p.token_ids) >= vocabulary_size), None):
            raise UserError(
                f"{odd.origin}: the tokenizer gives id {max(odd.token_ids)}, but the model has only "
                f"{vocabulary_size}. Use the model's own tokenizer, or resize its embeddings."
            )
    return RolloutSource(
        prompts=prompts,
        order=RowOrder(len(prompts.train), supplies.batch_size, supplies.seed),
        generator=supplies.generator.build(pretrained.tokenizer, supplies.eos_token_ids),
        reward=reward,
        tokenizer=pretrained.tokenizer,
        progress=supplies.progress,
        group_size=group_size,
        max_new_tokens=max_new_tokens,
        seed=supplies.seed,
    )


class ReferenceSettings(Settings):
    path: str | None
    revision: str | None

    def find(self, policy: Pretrained) -> Pretrained:
        """Always a model's files, never a copy of the policy, which may have been resumed from a checkpoint."""
        if self.path is None and self.revision is None:
            return policy
        key = "algorithm.reference"
        path = self.path or policy.settings.path
        reference = Pretrained(ModelSettings(path=path, revision=self.revision, gradient_checkpointing=False), key)
        same_tokens = reference.tokenizer.get_vocab() == policy.tokenizer.get_vocab()
        if not same_tokens or reference.vocabulary_size < policy.vocabulary_size:
            raise UserError(f"{key}.path: {path} has another vocabulary than the policy. Give a model that shares it.")
        return reference
