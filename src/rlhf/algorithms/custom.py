"""`custom` and `custom_offline`: a loss of the user's own, on rollouts or on a data set."""

import inspect
from abc import abstractmethod
from functools import partial
from typing import Any, Generic, Literal

from pydantic import PositiveInt

from rlhf.algorithms.base import AlgorithmSettings, Demands, Method, SourceT, Start, Supplies
from rlhf.algorithms.companions import ReferenceSettings
from rlhf.algorithms.offline import OfflineSettings, expect_companion, shaped
from rlhf.algorithms.online import gap_check, rollout_source
from rlhf.annotators.advantages import ConstantGroups
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.data.shapes.preferences import Pairs
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.custom import CustomLoss
from rlhf.protocols import Annotator
from rlhf.rewards.user_code import load_callable
from rlhf.rollout.source import RolloutSource


class _OwnLoss(AlgorithmSettings[SourceT], Generic[SourceT]):
    path: str
    kwargs: dict[str, Any]
    needs_reference: bool
    reference: ReferenceSettings

    @property
    def roles(self) -> list[str]:
        return ["reference"] * self.needs_reference + ["reward"] * self.generates

    def demands(self, policy: Pretrained) -> Demands:
        return self.reference.demands(policy, self.needs_reference)

    @property
    @abstractmethod
    def _replies(self) -> int: ...

    def trial(self, supplies: Supplies) -> None:
        self._objective(supplies).trial(self.needs_reference, self.generates)

    def _objective(self, supplies: Supplies) -> CustomLoss:
        if not (self.needs_reference or self.reference.is_the_start):
            raise UserError("algorithm.reference would go unused. Set algorithm.needs_reference=true, or drop it.")
        function, title = load_callable("algorithm.path", self.path), f"algorithm.path ({self.path})"
        try:
            inspect.signature(function).bind([], **self.kwargs)
        except TypeError as error:
            raise UserError(f"{title} can't be called with the replies and algorithm.kwargs: {error}.") from error
        temperature = supplies.generator.temperature if self.generates else 1.0
        return CustomLoss(title, partial(function, **self.kwargs), self._replies, temperature)

    def _annotators(self, supplies: Supplies, start: Start[SourceT], temperature: float) -> list[Annotator]:
        return [self.reference.annotator(supplies, start.policy, temperature)] if self.needs_reference else []


class CustomSettings(_OwnLoss[RolloutSource]):
    group_size: PositiveInt

    @property
    def _replies(self) -> int:
        return self.group_size

    def source(self, supplies: Supplies) -> RolloutSource:
        self._objective(supplies)
        return rollout_source(supplies, self.demands(supplies.pretrained), self.group_size)

    def method(self, supplies: Supplies, start: Start[RolloutSource]) -> Method:
        objective = self._objective(supplies)
        annotators = self._annotators(supplies, start, objective.temperature)
        annotators += [ConstantGroups()] * (self.group_size > 1)
        return Method(annotators, objective, check=gap_check(supplies, runs_ahead=False))


class CustomOfflineSettings(_OwnLoss[ExampleSource], OfflineSettings):
    rows: Literal["pairs", "demonstrations"]

    @property
    def _replies(self) -> int:
        return 2 if self.rows == "pairs" else 1

    def shape(self, supplies: Supplies) -> Pairs | Demonstrations:
        self._objective(supplies)
        if self.needs_reference:
            expect_companion(self.reference, supplies)
        return shaped(Pairs, supplies) if self.rows == "pairs" else shaped(Demonstrations, supplies)

    def method(self, supplies: Supplies, start: Start[ExampleSource]) -> Method:
        return Method(self._annotators(supplies, start, 1.0), self._objective(supplies))
