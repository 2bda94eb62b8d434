"""Models beside the policy, which read its tokens."""

from collections.abc import Callable, Sequence

from rlhf.algorithms.base import Demands, Supplies
from rlhf.annotators.model_outputs import Outputs
from rlhf.errors import UserError
from rlhf.models.blueprint import LanguageBlueprint
from rlhf.models.pretrained import ModelSettings, Pretrained
from rlhf.protocols import Annotator, Learner, Scorer
from rlhf.settings import Settings
from rlhf.types import Branch


class FrozenSettings(Settings):
    path: str | None
    revision: str | None

    def find(self, policy: Pretrained, key: str = "algorithm.reference") -> Pretrained:
        return companion(key, self.path, self.revision, policy, policy.settings.frozen())

    def blueprint(self, supplies: Supplies, key: str = "algorithm.reference") -> LanguageBlueprint:
        files = supplies.ranks.each(lambda: self.find(supplies.pretrained, key))
        return LanguageBlueprint(files, context_parallel=supplies.passes.context_parallel)


class ReferenceSettings(FrozenSettings):
    @property
    def is_the_start(self) -> bool:
        return self.path is None and self.revision is None

    def demands(self, policy: Pretrained, is_held: bool) -> Demands:
        frozen = {"reference": self.find(policy)} if is_held else {}
        return Demands(frozen, is_reference_the_start=self.is_the_start)

    def annotator(self, supplies: Supplies, policy: Learner, temperature: float) -> Annotator:
        """Never from a copy of the policy, which may have been resumed from a checkpoint."""
        if supplies.hosts.is_apart("reference"):
            reference = supplies.elsewhere("reference", self.blueprint(supplies), None)
            return reference.annotator(temperature, reference_logprobs="logprobs")
        is_within = self.is_the_start and supplies.pretrained.settings.lora.rank
        model = policy.without_adapter() if is_within else supplies.strategy.freeze(self.blueprint(supplies))
        return outputs(supplies, model, temperature, reference_logprobs="logprobs")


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
    supplies: Supplies,
    model: Scorer,
    temperature: float,
    chosen: Callable[[Sequence[Branch]], list[Branch]] = list,
    /,
    **stored: str,
) -> Outputs:
    return Outputs(model, stored, temperature, chosen, supplies.passes, supplies.progress)
