"""Runs a reference, a critic or the rewards on workers of their own, apart from the policy's GPUs.

The workers run the same code as the trainer would. The classes here only carry each rank's share there and back.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf import durable
from rlhf.algorithms.base import Algorithm
from rlhf.cluster.worker_group import WorkerGroup
from rlhf.models.micro_batches import without_records
from rlhf.models.runner import LocalRunner
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import Progress, ProgressCallback, Ranks
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rewards.weighted import RewardWorker, WeightedRewards
from rlhf.rollout.settings import RolloutSettings
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.state import expect_finite_to_resume, expect_finite_to_save, load_tensors, save_tensors
from rlhf.train.progress import ProgressDisplay
from rlhf.train.runtime import deterministic_algorithms
from rlhf.train.settings import TrainSettings
from rlhf.train.update import Trainer
from rlhf.types import Group, Response, Scores, StepInfo, UpdateResult


@dataclass(frozen=True)
class ModelWorkerSettings:
    """All that a worker needs in order to load its model. Without an `algorithm`, the model is frozen."""

    role: str
    spec: LanguageModelSpec
    algorithm: Algorithm | None
    strategy: StrategySettings
    optimizer: OptimizerSettings
    train: TrainSettings
    seed: int
    deterministic: bool


class ModelWorker:
    """One rank of a reference or a critic that is placed apart.

    Several of the trainer's ranks may each send it groups, with `receive`. All workers then compute together on what
    they have received, and each sender fetches its own outputs.
    """

    def __init__(self, settings: ModelWorkerSettings, ranks: Ranks) -> None:
        self._role, self._ranks = settings.role, ranks
        self._lifetime = ExitStack()
        self._lifetime.enter_context(deterministic_algorithms(settings.deterministic))
        self._received: dict[int, list[Group]] = {}
        self._outputs: dict[int, list[NDArray[np.float32]]] = {}
        planner, spec = settings.train.planner(ranks, context_parallel=1), replace(settings.spec, context_parallel=1)
        strategy = settings.strategy.without_group_sizes().chosen(ranks.size).build(ranks, settings.optimizer)
        if settings.algorithm is None:
            self._runner = LocalRunner(strategy.freeze(spec), planner)
        else:
            learner, progress = strategy.train(spec), ProgressDisplay(lambda _: None, is_shown=False)
            self._runner = LocalRunner(learner, planner)
            self._trainer = Trainer(learner, settings.algorithm, settings.optimizer, planner, settings.seed, progress)

    def receive(self, groups: list[Group], sender: int) -> None:
        self._received[sender] = groups

    def _take_received(self) -> list[tuple[int, Group]]:
        """Returns the groups in the step's order, each with its sender, and forgets them."""
        received, self._received = self._received, {}
        return [(sender, group) for sender in sorted(received) for group in received[sender]]

    def compute_outputs(self, temperature: float, names: Sequence[str]) -> None:
        received = self._take_received()
        outputs = self._runner.outputs([group for _, group in received], temperature, names, lambda _: None)
        senders = [sender for sender, group in received for _ in group.branches]
        for sender, tensors in zip(senders, outputs, strict=True):
            self._outputs.setdefault(sender, []).append(torch.stack(tensors).numpy())

    def fetch_outputs(self, _: object, sender: int) -> list[NDArray[np.float32]]:
        return self._outputs.pop(sender)

    def update(self, step_info: StepInfo, epochs: int) -> UpdateResult:
        return self._trainer.update([group for _, group in self._take_received()], step_info, epochs)

    def save(self, folder: Path) -> None:
        state = self._with_role(self._trainer.learner.state())
        self._ranks.each(lambda: expect_finite_to_save(state))
        with durable.writing(folder):
            save_tensors(state, folder, self._ranks.size == 1)

    def load(self, folder: Path) -> None:
        state = self._trainer.learner.state()
        load_tensors(self._with_role(state), folder)
        self._ranks.each(lambda: expect_finite_to_resume(self._with_role(state), folder.parent))
        self._trainer.learner.restore(state)

    def _with_role(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Names the tensors as they are named when the model isn't apart, so a run can resume either way."""
        return {f"{self._role}/{key}": tensor for key, tensor in state.items()}


@dataclass(frozen=True)
class RemoteModel:
    """A `ModelRunner` and `TrainedModel` whose work is done by `ModelWorker`s."""

    workers: WorkerGroup
    ranks: Ranks
    progress: Progress

    def _send(self, groups: Sequence[Group]) -> None:
        self.workers.scatter("receive", list(map(without_records, groups)), self.ranks.index)

    def outputs(
        self, groups: Sequence[Group], temperature: float, names: Sequence[str], advance: ProgressCallback
    ) -> list[list[Tensor]]:
        self._send(groups)
        self.workers.broadcast("compute_outputs", temperature, names)()
        # As many items as there were groups, so that the calls reach the same workers.
        fetched = self.workers.scatter("fetch_outputs", [None] * len(groups), self.ranks.index)
        return [list(torch.tensor(table)) for tables in fetched for table in tables]

    def start_update(self, groups: Sequence[Group], step_info: StepInfo, epochs: int) -> Callable[[], UpdateResult]:
        self._send(groups)
        self.ranks.hold_interruptions()
        wait = self.workers.broadcast("update", step_info, epochs)

        def timed_wait() -> UpdateResult:
            with self.progress.phase("update", 0):
                result: UpdateResult = wait()
            return result

        return timed_wait

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Does nothing, since the workers read their own state."""

    def save_remote_state(self, folder: Path) -> None:
        self.workers.broadcast("save", folder.absolute())()

    def load_remote_state(self, folder: Path) -> None:
        self.workers.broadcast("load", folder.absolute())()


def build_reward_worker(settings: RolloutSettings, ranks: Ranks) -> RewardWorker:
    """Builds one worker of the rewards. It is called in the worker's own process."""
    return RewardWorker(settings.rewards, settings.reward_context(ranks.device))


class RemoteRewards(WeightedRewards):
    """Rewards that are computed by `RewardWorker`s. The ranks still check the data and sum the entries."""

    def __init__(
        self,
        entries: Mapping[str, RewardSettings],
        ranks: Ranks,
        context: RewardContext,
        start_workers: Callable[[], WorkerGroup],
    ) -> None:
        super().__init__(entries, ranks, context)
        self._start_workers = start_workers

    def load(self) -> None:
        self._workers = self._start_workers()
        self._workers.broadcast("load")()

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        groups = [list(group) for _, group in itertools.groupby(responses, lambda each: id(each.prompt.token_ids))]
        return self.combine(self._workers.scatter("score_groups", groups, step_info), responses)
