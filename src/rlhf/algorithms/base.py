"""What an algorithm is given (`RunContext`), and what it gives the training loop (`Algorithm`)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from rlhf.models.micro_batches import MicroBatchPlanner
from rlhf.models.pretrained import Pretrained
from rlhf.models.runner import LocalRunner
from rlhf.models.spec import Heads, LanguageModelSpec
from rlhf.protocols import (
    Annotator,
    GroupSource,
    Inference,
    Learner,
    ModelRunner,
    Objective,
    ParallelModel,
    Progress,
    Ranks,
    Rewards,
    StepCallback,
    Strategy,
    TrainedModel,
)
from rlhf.rewards.base import RewardSettings
from rlhf.rollout.evaluation import EvalSettings
from rlhf.rollout.sampler import Sampler
from rlhf.rollout.settings import RolloutSettings
from rlhf.settings import Settings
from rlhf.types import Group, Metrics, ModelStats

SourceT = TypeVar("SourceT", bound=GroupSource)

AVERAGE = "ema"  # the name of the callback whose weights are exported beside the policy's


@dataclass(frozen=True)
class AuxiliaryLoss:
    """A further loss on the policy. `groups` gives this rank's share of its data for an update, counted from 0."""

    objective: Objective
    coef: float
    groups: Callable[[int], list[Group]]


@dataclass(frozen=True)
class Algorithm:
    """All that the training loop needs to know of an algorithm, once its models are loaded."""

    annotators: Sequence[Annotator]
    objective: Objective
    update_epochs: int = 1
    mini_batches: int = 1
    should_stop_early: Callable[[Metrics], bool] | None = None  # is given each epoch's metrics, and may end the step
    check: Callable[[Metrics], None] | None = None  # is given each update's metrics before it is applied, and may raise
    auxiliary_losses: Mapping[str, AuxiliaryLoss] = field(default_factory=dict)
    stats: Callable[[], ModelStats] = dict  # is called on all ranks before a checkpoint
    trained_models: Mapping[str, TrainedModel] = field(default_factory=dict)  # such as a critic, by role
    idle_steps: int = 0  # at the start, in which only the `trained_models` learn
    callbacks: Mapping[str, StepCallback] = field(default_factory=dict)
    models_in_objective: Sequence[ParallelModel] = ()  # those that it runs beside the policy, such as a teacher


@dataclass(frozen=True)
class RunContext(RolloutSettings, ABC):
    """The settings and services from which an algorithm builds its parts.

    The methods hide where a part lives, which `train/placement.py` decides. The run closes whatever they build.
    """

    evaluation: EvalSettings
    ranks: Ranks
    strategy: Strategy
    compute_dtype: torch.dtype
    progress: Progress
    batch_size: int
    planner: MicroBatchPlanner
    seed: int
    sample_groups: int
    keep_round: Callable[[int, Sequence[Mapping[str, Any]]], None]  # writes a round's selection to the run folder

    @abstractmethod
    def build_sampler(self, rewards: Rewards | None, runs_ahead: bool = False) -> Sampler:
        """Builds what generates responses. It begins to score them with `rewards`, and finishes if it `runs_ahead`."""

    @abstractmethod
    def build_rewards(self, entries: Mapping[str, RewardSettings], has_tokens: bool = True) -> Rewards:
        """Builds the weighted sum of these rewards. Without `has_tokens`, they will get responses only as text."""

    @abstractmethod
    def frozen_model(self, role: str, spec: LanguageModelSpec, at_hand: ParallelModel | None = None) -> ModelRunner:
        """Loads a model that isn't trained. `at_hand` is the same model, if the trainer holds it already."""

    @abstractmethod
    def trained_model(self, role: str, spec: LanguageModelSpec, algorithm: Algorithm, lr: float) -> TrainedModel:
        """Loads a model that learns beside the policy, by the objective and the mini-batches of its own `algorithm`."""

    def runner(self, model: ParallelModel) -> ModelRunner:
        """Wraps a model that the trainer holds, such as the policy, for a pass without gradients."""
        return LocalRunner(model, self.planner)


@dataclass(frozen=True)
class TrainingStart(Generic[SourceT]):
    """What exists when an algorithm is built.

    In a run that resumes, `source` already stands after `steps_done`, but `policy` still has its first weights.
    """

    source: SourceT
    policy: Learner
    steps: int
    steps_done: int
    folder: Path


@dataclass(frozen=True)
class Requirements:
    """What the estimates of memory and disk must know of an algorithm: its other models, and how it cuts a step up."""

    frozen: Mapping[str, Pretrained] = field(default_factory=dict)
    trained: Mapping[str, Pretrained] = field(default_factory=dict)
    is_reference_the_start: bool = False  # so that under LoRA it is the policy with its adapter off
    has_average: bool = False
    mini_batches: int = 1
    kept_responses: int | None = None  # for each prompt, if only some are trained on
    splits_groups: bool = False
    documents: int = 0  # that are mixed into an update


class AlgorithmSettings(Settings, Generic[SourceT]):
    """The base of every algorithm that trains. `SourceT` is the kind of source that its steps come from."""

    generates: ClassVar[bool] = True

    @property
    def roles(self) -> list[str]:
        """The parts that `cluster.apart` may name: any of "reference", "teacher", "critic" and "reward"."""
        return []

    @property
    def is_asynchronous(self) -> bool:
        return False

    @property
    def heads(self) -> Heads:
        """What the policy predicts."""
        return "tokens"

    def requirements(self, policy: Pretrained) -> Requirements:
        return Requirements()

    def trial(self, context: RunContext) -> None:
        """Calls the user's own code once, for a dry run."""

    @abstractmethod
    def source(self, context: RunContext) -> SourceT:
        """Prepares the data. It is called before any weights load, so this is the place to refuse mistakes."""

    @abstractmethod
    def build(self, context: RunContext, start: TrainingStart[SourceT]) -> Algorithm:
        """Loads any other models, and returns the annotators and the objective. All ranks call this together."""

    def added_targets(self, context: RunContext, source: SourceT) -> dict[int, str]:
        """Returns the tokenizer's added tokens, by id, that the data teaches a LoRA run to write.

        A base model may never have learnt them, and LoRA alone then can't.
        """
        return {}

    def describe(self, context: RunContext, source: SourceT, stats: ModelStats, folder: Path) -> None:
        """Writes every file of the trained model but its weights."""
        context.pretrained.save_description(context.eos_token_ids, folder)


class InferenceSettings(Settings):
    """The base of every algorithm that trains nothing, such as `generate`. Each rank holds whole models."""

    evaluates: ClassVar[bool] = False  # whether it reads the held-out sets, in one step, and not `data.train`

    def rows_per_step(self, batch_size: int, rows: int) -> int:
        return rows if self.evaluates else batch_size

    @abstractmethod
    def inference(self, context: RunContext) -> Inference:
        """Prepares the data. It is called before any weights load, so this is the place to refuse mistakes."""
