"""Learning from preferences: DPO and its kin, each of which is a YAML file that picks a pair loss, and KTO."""

import gc
import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from rlhf.algorithms.base import Algorithm, Requirements, RunContext, TrainingStart
from rlhf.algorithms.extra_models import REFERENCE_OUTPUTS, ReferenceSettings
from rlhf.algorithms.offline import OfflineSettings, build_shape, expect_rows_to_fit, row_limit
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.annotators.references import CachedReference, PairedPoints, SummedLogprobs, UnpairedPoint, mismatched
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.preferences import LabelledReplies, Pairs
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.pair_losses import PAIR_LOSSES, PairLoss, PairOptions
from rlhf.objectives.preferences import PairPreference, UnpairedPreference
from rlhf.protocols import Annotator, ParallelModel
from rlhf.settings import NameIn, Settings
from rlhf.types import Group

log = logging.getLogger(__name__)

BatchExpansion = Callable[[Sequence[Group]], Sequence[Group]]


class CacheableReference(ReferenceSettings):
    """The `algorithm.reference` keys of an offline algorithm, whose reference can be computed once beforehand."""

    cache: bool

    def summed(
        self, context: RunContext, start: TrainingStart[ExampleSource], wanted: BatchExpansion = list
    ) -> Annotator:
        """Returns what adds the reference's log-prob of each whole response.

        With `cache`, those of the whole run are computed now, and no reference is held afterwards. `wanted` turns a
        batch into all the groups that will be asked for.
        """
        if not self.cache:
            return SummedLogprobs(self.annotator(context, start.policy, 1.0))
        cached = self._filled_cache(context, start, wanted)
        gc.collect()
        torch.cuda.empty_cache()
        return cached

    def _filled_cache(
        self, context: RunContext, start: TrainingStart[ExampleSource], wanted: BatchExpansion
    ) -> CachedReference:
        """Fills the cache. Only a resumed run reads an earlier one, since a model in a folder may have changed."""
        whose = context.model.path, context.model.revision, context.model.lora.quantize, self.path, self.revision
        name = hashlib.sha256(repr((whose, context.compute_dtype)).encode()).hexdigest()[:8]
        path = start.folder / f"reference-{name}.npy"
        cached = context.ranks.first(lambda: CachedReference.load(path) if start.steps_done else CachedReference())

        @cache
        def reference() -> SummedLogprobs:
            log.info("Computing the reference's log-probs for the whole run.")
            model = start.policy if self.is_the_start else context.strategy.freeze(self.spec(context))
            return SummedLogprobs(ModelOutputs(context.runner(model), REFERENCE_OUTPUTS, context.progress))

        for groups in start.source.batches_to_come(start.steps - start.steps_done, "reference"):
            cached.fill(wanted(groups), reference, context.ranks)
        context.ranks.first(lambda: cached.save(path))
        return cached


def _summed_policy(context: RunContext, policy: ParallelModel) -> SummedLogprobs:
    per_token = ModelOutputs(context.runner(policy), {"old_logprobs": "logprobs"}, context.progress)
    return SummedLogprobs(per_token, "old_logprobs", "policy")


class PairSettings(Settings):
    """The keys of a loss on pairs of a chosen and a rejected response, whether those come from data or rollouts."""

    loss: Annotated[str, NameIn(PAIR_LOSSES)]
    beta: PositiveFloat
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)]
    gamma: NonNegativeFloat
    average: bool
    sft_coef: NonNegativeFloat
    reference: ReferenceSettings

    @property
    def pair_loss(self) -> PairLoss:
        return PAIR_LOSSES[self.loss]

    @model_validator(mode="after")
    def _all_is_used(self) -> Self:
        unused = {
            "label_smoothing": self.label_smoothing and "label_smoothing" not in self.pair_loss.options,
            "gamma": self.gamma and "gamma" not in self.pair_loss.options,
            "reference.path": not self.reference.is_the_start and not self.pair_loss.needs_reference,
        }
        if keys := [key for key, is_unused in unused.items() if is_unused]:
            raise UserError(f"algorithm.{keys[0]} would go unused under algorithm.loss={self.loss}. Drop it.")
        if not self.pair_loss.needs_reference and not self.average:
            raise UserError(
                f"algorithm.loss={self.loss} is of mean log-probs. Set algorithm.average=true; "
                f"algorithm={self.loss} has that and its other usual settings."
            )
        return self

    def build_for_pairs(
        self, context: RunContext, policy: ParallelModel, reference: Callable[[], Annotator]
    ) -> Algorithm:
        """Builds the algorithm. `reference` loads the reference, and is called only if the loss has one."""
        annotators = [reference()] if self.pair_loss.needs_reference else []
        if self.pair_loss.needs_reference_points:
            annotators.append(PairedPoints(_summed_policy(context, policy), self.average, context.ranks))
        options = PairOptions(self.beta, self.label_smoothing, self.gamma)
        return Algorithm(annotators, PairPreference(self.pair_loss, options, self.average, self.sft_coef))


class DPOSettings(PairSettings, OfflineSettings):
    """The `algorithm` keys of DPO (arXiv:2305.18290) and its kin."""

    reference: CacheableReference

    @property
    def roles(self) -> list[str]:
        return ["reference"] * (self.pair_loss.needs_reference and not self.reference.cache)

    @model_validator(mode="after")
    def _cache_is_used(self) -> Self:
        if self.reference.cache and not self.pair_loss.needs_reference:
            raise UserError(f"algorithm.reference.cache would go unused under algorithm.loss={self.loss}. Drop it.")
        return self

    def requirements(self, policy: Pretrained) -> Requirements:
        return self.reference.requirements(policy, "reference" in self.roles)

    def shape(self, context: RunContext) -> Pairs:
        if self.pair_loss.needs_reference:
            expect_rows_to_fit(self.reference, context)
        return build_shape(Pairs, context, needs_rewards=self.pair_loss.needs_rewards)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return self.build_for_pairs(context, start.policy, lambda: self.reference.summed(context, start))


class KTOSettings(OfflineSettings):
    """The `algorithm` keys of KTO (arXiv:2402.01306), which learns from single responses marked good or bad."""

    beta: PositiveFloat
    desirable_weight: NonNegativeFloat
    undesirable_weight: NonNegativeFloat
    reference: CacheableReference

    @property
    def roles(self) -> list[str]:
        return ["reference"] * (not self.reference.cache)

    def requirements(self, policy: Pretrained) -> Requirements:
        return self.reference.requirements(policy, "reference" in self.roles)

    def shape(self, context: RunContext) -> LabelledReplies:
        if context.batch_size < 2:
            raise UserError(
                "train.batch_size: KTO sets each prompt before another row's reply, so it needs at least 2."
            )
        expect_rows_to_fit(self.reference, context)
        return build_shape(LabelledReplies, context)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        limit = row_limit(context)
        reference = self.reference.summed(
            context, start, lambda groups: [*groups, *mismatched(groups, limit, context.ranks)]
        )
        point = UnpairedPoint(_summed_policy(context, start.policy), reference, limit, context.ranks)
        return Algorithm(
            [reference, point], UnpairedPreference(self.beta, self.desirable_weight, self.undesirable_weight)
        )
