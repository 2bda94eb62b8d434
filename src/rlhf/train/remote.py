"""Runs a reference, a critic or the rewards on workers of their own, apart from the policy's GPUs.

The workers run the same code as the trainer would. The classes here only carry each rank's share there and back.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic

import torch
from torch import Tensor

from rlhf import durable
from rlhf.algorithms.base import Algorithm
from rlhf.cluster.worker_group import WorkerGroup
from rlhf.data.chat import detokenize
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
from rlhf.types import Group, Response, SampledGroup, Scores, StepInfo, T, UpdateResult, responses_in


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


class _Inbox(Generic[T]):
    """The base of a worker that takes items from several of the trainer's ranks, and works on all of them at once.

    Each rank calls `receive`, the first then starts the work, and at last each calls `fetch` for its own results.
    """

    def __init__(self) -> None:
        self._received: dict[int, list[T]] = {}
        self._results: dict[int, Any] = {}

    def receive(self, items: list[T], sender: int) -> None:
        self._received[sender] = items

    def _take_received(self) -> list[tuple[int, T]]:
        """Returns the items in the step's order, each with its sender, and forgets them."""
        received, self._received = self._received, {}
        return [(sender, item) for sender in sorted(received) for item in received[sender]]

    def fetch(self, _: object, sender: int) -> Any:
        return self._results.pop(sender)


def _compute(workers: WorkerGroup, ranks: Ranks, items: Sequence[object], method: str, *args: Any) -> list[Any]:
    """Has the workers' `method` work on all ranks' items. Returns a result from each worker that got some of ours."""
    workers.scatter("receive", items, ranks.index)
    workers.broadcast(method, *args)()
    return workers.scatter("fetch", [None] * len(items), ranks.index)  # as many, so as to reach the same workers


class ModelWorker(_Inbox[Group]):
    """One rank of a reference or a critic that is placed apart."""

    def __init__(self, settings: ModelWorkerSettings, ranks: Ranks) -> None:
        super().__init__()
        self._role, self._ranks = settings.role, ranks
        self._lifetime = ExitStack()
        self._lifetime.enter_context(deterministic_algorithms(settings.deterministic))
        planner, spec = settings.train.planner(ranks, context_parallel=1), settings.spec
        strategy = settings.strategy.without_group_sizes().chosen(ranks.size).build(ranks, settings.optimizer)
        if settings.algorithm is None:
            self._runner = LocalRunner(strategy.freeze(spec), planner)
        else:
            learner, progress = strategy.train(spec), ProgressDisplay(lambda _: None, is_shown=False)
            self._runner = LocalRunner(learner, planner)
            self._trainer = Trainer(learner, settings.algorithm, settings.optimizer, planner, settings.seed, progress)

    def compute_outputs(self, temperature: float, names: Sequence[str]) -> None:
        received = self._take_received()
        outputs = self._runner.outputs([group for _, group in received], temperature, names, lambda _: None)
        senders = [sender for sender, group in received for _ in group.branches]
        for sender, tensors in zip(senders, outputs, strict=True):
            self._results.setdefault(sender, []).append(torch.stack(tensors).numpy())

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

    def outputs(
        self, groups: Sequence[Group], temperature: float, names: Sequence[str], advance: ProgressCallback
    ) -> list[list[Tensor]]:
        sent = list(map(without_records, groups))
        fetched = _compute(self.workers, self.ranks, sent, "compute_outputs", temperature, names)
        return [list(torch.tensor(table)) for tables in fetched for table in tables]

    def start_update(self, groups: Sequence[Group], step_info: StepInfo, epochs: int) -> Callable[[], UpdateResult]:
        self.workers.scatter("receive", list(map(without_records, groups)), self.ranks.index)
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


class RemoteRewardWorker(_Inbox[list[Response]]):
    """One process of the rewards that are placed apart. It scores all that it has received in one call of each."""

    def __init__(self, settings: RolloutSettings, ranks: Ranks) -> None:
        super().__init__()
        self._rewards = RewardWorker(settings.rewards, settings.reward_context(ranks.device))
        self._rewards.load()
        self._decode = partial(detokenize, settings.pretrained.tokenizer, keep_special_tokens=True)

    def score(self, step_info: StepInfo) -> None:
        received = self._take_received()
        groups = [SampledGroup([replace(each, decode=self._decode) for each in group]) for _, group in received]
        sizes = Counter(sender for sender, group in received for _ in group)
        parts = {
            name: scores.split([*sizes.values()]) for name, scores in self._rewards.score(groups, step_info).items()
        }
        for number, sender in enumerate(sizes):
            self._results[sender] = {name: each[number] for name, each in parts.items()}


class RemoteRewards(WeightedRewards):
    """Rewards that are computed by `RemoteRewardWorker`s. The ranks still check the data and sum the entries."""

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

    def score_groups(self, groups: Sequence[SampledGroup], step_info: StepInfo) -> Scores:
        groups = [group for group in groups if group.responses]
        if any(self._ranks.gather(lambda: any(group.scores for group in groups))):  # by engines that run ahead
            return self.combine([group.scores for group in groups], responses_in(groups))
        # `decode` would take the tokenizer along.
        sent = [[replace(response, decode=None) for response in group.responses] for group in groups]
        return self.combine(_compute(self._workers, self._ranks, sent, "score", step_info), responses_in(groups))
