"""A reference or a critic on processes of its own, which run the trainer's own code for it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlhf import durable
from rlhf.algorithms.base import Algorithm, Training
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import Annotator, Hosts, Learner, ParallelModel, Progress, Ranks, Team
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.state import expect_finite_to_resume, expect_finite_to_save, load_tensors, save_tensors
from rlhf.train.progress import ProgressDisplay
from rlhf.train.runtime import deterministic_algorithms
from rlhf.train.settings import TrainSettings
from rlhf.train.update import Updater
from rlhf.types import Group, Metrics, StepInfo, branches_of


@dataclass(frozen=True)
class Common:
    """The run's settings that hold for a model apart too."""

    strategy: StrategySettings
    optimizer: OptimizerSettings
    train: TrainSettings
    seed: int
    deterministic: bool


class _Member:
    _model: ParallelModel

    def __init__(
        self, role: str, spec: LanguageModelSpec, training: Training | None, common: Common, ranks: Ranks
    ) -> None:
        self._role, self._training, self._common, self._ranks = role, training, common, ranks
        self._resources = ExitStack()
        self._resources.enter_context(deterministic_algorithms(common.deterministic))
        self._passes = common.train.passes(ranks, context_parallel=1)
        self._progress = ProgressDisplay(lambda _: None, is_shown=False)
        strategy = common.strategy.without_group_sizes().chosen(ranks.size).build(ranks, common.optimizer)
        spec = replace(spec, context_parallel=1)
        if training is None:
            self._model = strategy.freeze(spec)
        else:
            self._learner: Learner = strategy.train(spec)
            self._model = self._learner

    def outputs(self, groups: list[Group], temperature: float, stored: Mapping[str, str]) -> list[dict[str, Any]]:
        ModelOutputs(self._model, stored, temperature, list, self._passes, self._progress)(groups)
        branches = [] if self._ranks.index else branches_of(groups)
        return [{key: branch.per_token[key].tolist() for key in stored} for branch in branches]

    def update(self, groups: list[Group], step_info: StepInfo, epochs: int) -> tuple[Metrics, bool]:
        training = self._training
        assert training is not None
        ended = itertools.count(1)
        method = Algorithm(
            [], training.objective, training.epochs, training.mini_batches, lambda _: next(ended) == epochs
        )
        optimizer, seed = self._common.optimizer.model_copy(update={"lr": training.lr}), self._common.seed
        return Updater(self._learner, method, optimizer, self._passes, seed, self._progress, lambda: None)(
            groups, step_info
        )

    def save(self, folder: Path) -> None:
        state = self._named(self._learner.state())
        self._ranks.each(lambda: expect_finite_to_save(state))
        with durable.writing(folder):
            save_tensors(state, folder, self._ranks.size == 1)

    def load(self, folder: Path) -> None:
        load_tensors(self._named(state := self._learner.state()), folder)
        self._ranks.each(lambda: expect_finite_to_resume(self._named(state), folder.parent))
        self._learner.restore(state)

    def _named(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {f"{self._role}/{key}": tensor for key, tensor in state.items()}


@dataclass(frozen=True)
class ModelApart:
    team: Team
    progress: Progress

    def annotator(self, temperature: float, **stored: str) -> Annotator:
        def annotate(groups: Sequence[Group]) -> Metrics:
            with self.progress.phase(next(iter(stored)), 0):
                found = self.team.submit("outputs", list(groups), temperature, stored)()
            for branch, outputs in zip(branches_of(groups), found, strict=True):
                branch.per_token |= {key: torch.tensor(values) for key, values in outputs.items()}
            return {}

        return annotate

    def update(self, groups: Sequence[Group], step_info: StepInfo, epochs: int) -> Callable[[], tuple[Metrics, bool]]:
        return self.team.submit("update", list(groups), step_info, epochs)

    def save(self, folder: Path) -> None:
        self.team.submit("save", folder.absolute())()

    def load(self, folder: Path) -> None:
        self.team.submit("load", folder.absolute())()


@dataclass(frozen=True)
class Elsewhere:
    common: Common
    hosts: Hosts
    progress: Progress
    resources: ExitStack

    def __call__(self, role: str, spec: LanguageModelSpec, training: Training | None) -> ModelApart:
        team = self.hosts.team(role, partial(_Member, role, spec, training, self.common))
        return ModelApart(self.resources.enter_context(closing(team)), self.progress)
