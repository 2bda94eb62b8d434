"""Finds and loads the models beside the policy that read its tokens: a reference, a teacher or a critic."""

from rlhf.algorithms.base import Requirements, RunContext
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.models.settings import ModelSettings
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import Annotator, Learner
from rlhf.settings import Settings

TEACHER = "algorithm.teacher"
REFERENCE_OUTPUTS = {"reference_logprobs": "logprobs"}


class FrozenSettings(Settings):
    """The keys that name a frozen model. With neither, it is the model that the policy started from."""

    path: str | None
    revision: str | None

    def find(self, policy: Pretrained, key: str = "algorithm.reference") -> Pretrained:
        return find_model(key, self.path, self.revision, policy, policy.settings.frozen())

    def spec(self, context: RunContext, key: str = "algorithm.reference") -> LanguageModelSpec:
        files = context.ranks.each(lambda: self.find(context.pretrained, key))
        return LanguageModelSpec(files)


class ReferenceSettings(FrozenSettings):
    """The `algorithm.reference` keys."""

    @property
    def is_the_start(self) -> bool:
        """Whether the reference is the model that the policy started from."""
        return self.path is None and self.revision is None

    def requirements(self, policy: Pretrained, is_held: bool) -> Requirements:
        frozen = {"reference": self.find(policy)} if is_held else {}
        return Requirements(frozen, is_reference_the_start=self.is_the_start)

    def annotator(self, context: RunContext, policy: Learner, temperature: float) -> Annotator:
        """Loads the reference, and returns what adds its log-probs to each branch.

        The reference is never a copy of the policy, whose weights may come from a checkpoint.
        """
        at_hand = policy.without_adapter() if self.is_the_start and context.pretrained.settings.lora.rank else None
        reference = context.frozen_model("reference", self.spec(context), at_hand)
        return ModelOutputs(reference, REFERENCE_OUTPUTS, context.progress, temperature)


def find_model(
    key: str, path: str | None, revision: str | None, policy: Pretrained, settings: ModelSettings
) -> Pretrained:
    """Returns the files of the model that `key` names, and refuses one whose vocabulary isn't the policy's."""
    if path is not None or revision is not None:
        own = {"path": path or settings.path, "revision": revision, "balance_loss_coef": 0}
        settings = settings.model_copy(update=own)
    other = Pretrained(settings, key)
    if other.tokenizer.get_vocab() != policy.tokenizer.get_vocab() or other.vocabulary_size < policy.vocabulary_size:
        raise UserError(
            f"{key}.path: {other.settings.path} has another vocabulary than the policy. Give a model that shares it."
        )
    if other.processor and policy.processor and not other.processor.tokenizes_like(policy.processor):
        raise UserError(
            f"{key}.path: {other.settings.path} turns an image into other tokens than the policy does. "
            "Give a model with the same processor."
        )
    if (other.location, other.base) == (policy.location, policy.base):  # the same frozen tower
        other.feature_cache = policy.feature_cache
    return other
