"""`custom` and `custom_offline`: a loss of the user's own, on rollouts or on a data set."""

import inspect
from abc import abstractmethod
from functools import partial
from typing import Any, Generic, Literal

from pydantic import PositiveInt

from rlhf.algorithms.base import Algorithm, AlgorithmSettings, Requirements, RunContext, SourceT, TrainingStart
from rlhf.algorithms.extra_models import ReferenceSettings
from rlhf.algorithms.offline import OfflineSettings, build_shape, expect_rows_to_fit
from rlhf.algorithms.online import gap_check, rollout_source
from rlhf.annotators.advantages import ConstantGroups
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.data.shapes.preferences import Pairs
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.custom import CustomLoss
from rlhf.protocols import Annotator
from rlhf.rollout.source import RolloutSource
from rlhf.user_code.loading import load_callable


class _CustomLossSettings(AlgorithmSettings[SourceT], Generic[SourceT]):
    """The keys that name a user's loss function, and say whether it needs a reference."""

    path: str
    kwargs: dict[str, Any]
    needs_reference: bool
    reference: ReferenceSettings

    @property
    def roles(self) -> list[str]:
        return ["reference"] * self.needs_reference + ["reward"] * self.generates

    def requirements(self, policy: Pretrained) -> Requirements:
        return self.reference.requirements(policy, self.needs_reference)

    @property
    @abstractmethod
    def _replies(self) -> int:
        """The number of replies that each prompt has."""

    def trial(self, context: RunContext) -> None:
        self._objective(context).trial(self.needs_reference, self.generates)

    def _objective(self, context: RunContext) -> CustomLoss:
        if not (self.needs_reference or self.reference.is_the_start):
            raise UserError("algorithm.reference would go unused. Set algorithm.needs_reference=true, or drop it.")
        function, title = load_callable("algorithm.path", self.path), f"algorithm.path ({self.path})"
        try:
            inspect.signature(function).bind([], **self.kwargs)
        except TypeError as error:
            raise UserError(f"{title} can't be called with the replies and algorithm.kwargs: {error}.") from error
        temperature = context.generator.temperature if self.generates else 1.0
        return CustomLoss(title, partial(function, **self.kwargs), self._replies, temperature)

    def _annotators(self, context: RunContext, start: TrainingStart[SourceT], temperature: float) -> list[Annotator]:
        return [self.reference.annotator(context, start.policy, temperature)] if self.needs_reference else []


class CustomSettings(_CustomLossSettings[RolloutSource]):
    """`algorithm=custom` trains the user's loss on rollouts, with one update for each."""

    group_size: PositiveInt

    @property
    def _replies(self) -> int:
        return self.group_size

    def source(self, context: RunContext) -> RolloutSource:
        self._objective(context)
        return rollout_source(context, self.requirements(context.pretrained), self.group_size)

    def build(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        objective = self._objective(context)
        annotators = self._annotators(context, start, objective.temperature)
        annotators += [ConstantGroups(context.ranks)] * (self.group_size > 1)
        return Algorithm(annotators, objective, check=gap_check(context, start.source.sampler, is_asynchronous=False))


class CustomOfflineSettings(_CustomLossSettings[ExampleSource], OfflineSettings):
    """`algorithm=custom_offline` trains the user's loss on a data set of pairs or demonstrations."""

    rows: Literal["pairs", "demonstrations"]

    @property
    def _replies(self) -> int:
        return 2 if self.rows == "pairs" else 1

    def shape(self, context: RunContext) -> Pairs | Demonstrations:
        self._objective(context)
        if self.needs_reference:
            expect_rows_to_fit(self.reference, context)
        return build_shape(Pairs, context) if self.rows == "pairs" else build_shape(Demonstrations, context)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm(self._annotators(context, start, 1.0), self._objective(context))
