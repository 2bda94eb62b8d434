"""What online algorithms share: rollouts, and models beside the policy."""

from rlhf.algorithms.base import Supplies
from rlhf.data.chat import PromptFormat
from rlhf.data.order import RowOrder
from rlhf.data.prompts import load_prompts
from rlhf.errors import UserError
from rlhf.models.blueprint import LanguageBlueprint
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Learner, Scorer
from rlhf.rewards.base import RewardSupplies
from rlhf.rewards.weighted import WeightedRewards
from rlhf.rollout.source import RolloutSource
from rlhf.settings import Settings


def rollout_source(supplies: Supplies, group_size: int, resample_rounds: int) -> RolloutSource:
    pretrained, data, max_new_tokens = supplies.pretrained, supplies.data, supplies.generator.max_new_tokens
    if not supplies.rewards:
        raise UserError("reward: this algorithm needs at least one. Choose one, such as reward=math.")
    reward = WeightedRewards(supplies.rewards, supplies.ranks, RewardSupplies(max_new_tokens))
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
    supplies.evaluation.check(prompts.eval.values(), pretrained.context_length)
    return RolloutSource(
        prompts=prompts,
        order=RowOrder(len(prompts.train), supplies.batch_size, supplies.seed),
        generator=supplies.generator.build(pretrained.tokenizer, supplies.eos_token_ids),
        reward=reward,
        tokenizer=pretrained.tokenizer,
        ranks=supplies.ranks,
        progress=supplies.progress,
        group_size=group_size,
        resample_rounds=resample_rounds,
        evaluation=supplies.evaluation,
        max_new_tokens=max_new_tokens,
        seed=supplies.seed,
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
