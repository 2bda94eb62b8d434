"""Models beside the policy, which read its tokens."""

from collections.abc import Callable, Sequence

from rlhf.algorithms.base import Requirements, RunContext
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.errors import UserError
from rlhf.models.pretrained import ModelSettings, Pretrained
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import Annotator, Learner, ParallelModel
from rlhf.settings import Settings
from rlhf.types import Branch


class FrozenSettings(Settings):
    path: str | None
    revision: str | None

    def find(self, policy: Pretrained, key: str = "algorithm.reference") -> Pretrained:
        return companion(key, self.path, self.revision, policy, policy.settings.frozen())

    def spec(self, context: RunContext, key: str = "algorithm.reference") -> LanguageModelSpec:
        files = context.ranks.each(lambda: self.find(context.pretrained, key))
        return LanguageModelSpec(files, context_parallel=context.passes.context_parallel)


class ReferenceSettings(FrozenSettings):
    @property
    def is_the_start(self) -> bool:
        return self.path is None and self.revision is None

    def requirements(self, policy: Pretrained, is_held: bool) -> Requirements:
        frozen = {"reference": self.find(policy)} if is_held else {}
        return Requirements(frozen, is_reference_the_start=self.is_the_start)

    def annotator(self, context: RunContext, policy: Learner, temperature: float) -> Annotator:
        """Never from a copy of the policy, which may have been resumed from a checkpoint."""
        if context.hosts.is_apart("reference"):
            reference = context.elsewhere("reference", self.spec(context), None)
            return reference.annotator(temperature, reference_logprobs="logprobs")
        is_within = self.is_the_start and context.pretrained.settings.lora.rank
        model = policy.without_adapter() if is_within else context.strategy.freeze(self.spec(context))
        return outputs(context, model, temperature, reference_logprobs="logprobs")


def companion(
    key: str, path: str | None, revision: str | None, policy: Pretrained, settings: ModelSettings
) -> Pretrained:
    """Another model that reads the policy's tokens: by default the one that it started from."""
    if path is not None or revision is not None:
        settings = settings.model_copy(update={"path": path or settings.path, "revision": revision})
    other = Pretrained(settings, key)
    if other.tokenizer.get_vocab() != policy.tokenizer.get_vocab() or other.vocabulary_size < policy.vocabulary_size:
        raise UserError(
            f"{key}.path: {other.settings.path} has another vocabulary than the policy. Give a model that shares it."
        )
    return other


def outputs(
    context: RunContext,
    model: ParallelModel,
    temperature: float,
    chosen: Callable[[Sequence[Branch]], list[Branch]] = list,
    /,
    **stored: str,
) -> ModelOutputs:
    return ModelOutputs(model, stored, temperature, chosen, context.passes, context.progress)
