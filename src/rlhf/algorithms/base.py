"""What an algorithm is given, and what it gives the loop."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from rlhf.data.settings import DataSettings
from rlhf.environments.base import EnvironmentSettings, NoEnvironment
from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings
from rlhf.hub import ANSWERS
from rlhf.models.micro_batches import MicroBatchPlanner
from rlhf.models.pretrained import ModelSettings, Pretrained
from rlhf.models.spec import Heads, LanguageModelSpec
from rlhf.protocols import (
    Annotator,
    Apart,
    GroupSource,
    Hosts,
    Inference,
    Learner,
    Objective,
    Progress,
    Ranks,
    StepCallback,
    Strategy,
)
from rlhf.rewards.base import RewardSettings
from rlhf.rollout.evaluation import EvalSettings
from rlhf.settings import Settings
from rlhf.types import Group, Metrics, ModelStats

SourceT = TypeVar("SourceT", bound=GroupSource)

AVERAGE = "ema"  # the follower whose weights are exported beside the policy's


@dataclass(frozen=True)
class RolloutSettings:
    """All that a process needs in order to make rollouts."""

    model: ModelSettings
    data: DataSettings
    rewards: Mapping[str, RewardSettings]
    generator: GeneratorSettings
    environment: EnvironmentSettings | NoEnvironment

    def __getstate__(self) -> tuple[dict[str, Any], dict[Any, Any]]:
        """The Hub's answers travel with the settings, so that an engine uses the same commits as the ranks."""
        return vars(self), ANSWERS.known

    def __setstate__(self, state: tuple[dict[str, Any], dict[Any, Any]]) -> None:
        vars(self).update(state[0])
        ANSWERS.adopt(state[1])

    @property
    def has_episodes(self) -> bool:
        return isinstance(self.environment, EnvironmentSettings)

    @cached_property
    def pretrained(self) -> Pretrained:
        return Pretrained(self.model)

    @cached_property
    def eos_token_ids(self) -> list[int]:
        given = self.generator.eos_token_ids
        if given and max(given) >= self.pretrained.vocabulary_size:
            raise UserError(f"generator.eos_token_ids: the model's ids end at {self.pretrained.vocabulary_size - 1}.")
        return self.pretrained.eos_token_ids() if given is None else given


@dataclass(frozen=True)
class Training:
    """How a model that is placed apart learns."""

    objective: Objective
    lr: float
    epochs: int
    mini_batches: int


@dataclass(frozen=True)
class RunContext(RolloutSettings):
    evaluation: EvalSettings
    ranks: Ranks
    hosts: Hosts
    elsewhere: Callable[[str, LanguageModelSpec, Training | None], Apart]
    engines_are_apart: bool
    strategy: Strategy
    compute_dtype: torch.dtype
    progress: Progress
    batch_size: int
    passes: MicroBatchPlanner
    seed: int
    sample_groups: int
    keep_round: Callable[[int, Sequence[Mapping[str, Any]]], None]


@dataclass(frozen=True)
class TrainingStart(Generic[SourceT]):
    """In a run that resumes after `steps_done` the source is there already, but the policy has its first weights."""

    source: SourceT
    policy: Learner
    steps: int
    steps_done: int
    folder: Path


@dataclass(frozen=True)
class AuxiliaryLoss:
    """Another loss of the policy's. `groups` is given the number of an update, counted from 0."""

    objective: Objective
    coef: float
    groups: Callable[[int], list[Group]]


@dataclass(frozen=True)
class TrainedModel:
    learner: Learner
    objective: Objective
    lr: float


@dataclass(frozen=True)
class Algorithm:
    """`others` and those `apart` are trained on the policy's mini-batches, and alone in the first `idle_steps`.

    After each epoch over a rollout, `should_stop_early` is given the policy's metrics, and may end the step. `check` is
    given each update's before it is applied, and may raise. All ranks call `stats` before a checkpoint.
    """

    annotators: Sequence[Annotator]
    objective: Objective
    update_epochs: int = 1
    mini_batches: int = 1
    should_stop_early: Callable[[Metrics], bool] | None = None
    check: Callable[[Metrics], None] | None = None
    auxiliary_losses: Mapping[str, AuxiliaryLoss] = field(default_factory=dict)
    stats: Callable[[], ModelStats] = dict
    others: Mapping[str, TrainedModel] = field(default_factory=dict)
    apart: Mapping[str, Apart] = field(default_factory=dict)
    idle_steps: int = 0
    callbacks: Mapping[str, StepCallback] = field(default_factory=dict)


@dataclass(frozen=True)
class Requirements:
    """What an algorithm holds beside the policy, by role, and how it cuts a step up."""

    frozen: Mapping[str, Pretrained] = field(default_factory=dict)
    trained: Mapping[str, Pretrained] = field(default_factory=dict)
    is_reference_the_start: bool = False  # so that under LoRA it is the policy with its adapter off
    has_average: bool = False
    mini_batches: int = 1
    kept_responses: int | None = None  # of a prompt's, if only some are trained on
    splits_groups: bool = False
    documents: int = 0  # that are mixed into an update


class AlgorithmSettings(Settings, Generic[SourceT]):
    """The base of every algorithm that trains. `SourceT` is the kind of source that its steps come from."""

    generates: ClassVar[bool] = True

    @property
    def roles(self) -> list[str]:
        """The parts that could be placed apart."""
        return []

    @property
    def is_asynchronous(self) -> bool:
        return False

    @property
    def heads(self) -> Heads:
        return "tokens"

    def requirements(self, policy: Pretrained) -> Requirements:
        return Requirements()

    def trial(self, context: RunContext) -> None:
        """For a dry run: calls the user's own code once."""

    @abstractmethod
    def source(self, context: RunContext) -> SourceT:
        """Called before any weights load, so this is where mistakes are found."""

    @abstractmethod
    def method(self, context: RunContext, start: TrainingStart[SourceT]) -> Algorithm: ...

    def added_targets(self, context: RunContext, source: SourceT) -> dict[int, str]:
        """Returns the tokenizer's added tokens, by id, that the data teaches a LoRA run to write.

        A base model may never have learnt them, and LoRA alone then can't.
        """
        return {}

    def describe(self, context: RunContext, source: SourceT, stats: ModelStats, folder: Path) -> None:
        """Writes every file of the trained model but its weights."""
        context.pretrained.save_description(context.eos_token_ids, folder)


class InferenceSettings(Settings):
    @abstractmethod
    def inference(self, context: RunContext, resources: ExitStack) -> Inference:
        """Called before the policy's weights load. Every rank holds whole models."""
