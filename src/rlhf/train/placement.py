"""Decides where each part of a run lives: in the trainer's own processes, on engines, or on workers of its own.

No other code of a run reads `cluster.apart` or `generator.placement` to that end. An algorithm asks its `RunContext`
for a sampler, rewards or a model, and what it gets works the same wherever it is.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch import Tensor

from rlhf.algorithms.base import Algorithm, RunContext
from rlhf.cluster.worker_group import WorkerGroup
from rlhf.models.runner import LocalRunner
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import ModelRunner, ParallelModel, Ranks, Rewards, TrainedModel
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rewards.weighted import RewardWorker, WeightedRewards
from rlhf.rollout.engine_pool import EnginePool
from rlhf.rollout.sampler import ColocatedSampler, EngineSampler, Sampler
from rlhf.rollout.settings import RolloutSettings
from rlhf.rollout.worker import EngineWorker, RolloutWorker
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.train.job import Job
from rlhf.train.remote import ModelWorker, ModelWorkerSettings, RemoteModel, RemoteRewards, RemoteRewardWorker
from rlhf.train.update import Trainer
from rlhf.types import Group, StepInfo, UpdateResult


@dataclass(frozen=True)
class Placement(RunContext):
    """The `RunContext` of a job. Whatever it builds is closed with `cleanup`."""

    job: Job
    cleanup: ExitStack
    _built_rewards: list[Rewards] = field(default_factory=list)

    def build_sampler(self, rewards: Rewards | None, runs_ahead: bool = False) -> Sampler:
        episodes, form = self.episodes_and_format()
        generator = self.generator.build_colocated(form.tokenizer, self.eos_token_ids)
        scorer = RewardWorker({}, self.reward_context(self.ranks.device))
        if isinstance(rewards, WeightedRewards) and (runs_ahead or not isinstance(rewards, RemoteRewards)):
            scorer = rewards.worker
        sampler: Sampler
        if generator is not None and not self.job.engines_are_apart:
            worker = RolloutWorker(self, generator, episodes, scorer)
            sampler = ColocatedSampler(self, form, self.ranks, self.progress, self.seed, generator, worker)
        else:
            # Unless engines run ahead, users' functions and reward models stay in the trainer's processes.
            sent = {name: entry for name, entry in scorer.entries.items() if runs_ahead or entry.waits}
            pool = EnginePool(
                self.generator,
                self.pretrained,
                self.compute_dtype,
                is_shared=not self.job.engines_are_apart,
                is_deterministic=self.deterministic,
                has_episodes=self.has_episodes,
                build_worker=partial(EngineWorker, self._settings_to_send(sent)),
                resources=partial(self.job.cluster.resources, self.ranks),
                ranks=self.ranks,
                progress=self.progress,
            )
            sampler = EngineSampler(self, form, self.ranks, self.progress, self.seed, pool)
        return self.cleanup.enter_context(closing(sampler))

    def build_rewards(self, entries: Mapping[str, RewardSettings], has_tokens: bool = True) -> Rewards:
        device = self.ranks.device
        if has_tokens:
            context = self.reward_context(device)
        else:
            context = RewardContext(None, device, sees_images=self.model.sees_images or bool(self.data.columns.images))
        rewards: Rewards
        if "reward" in self.job.cluster.roles_apart:
            build = partial(RemoteRewardWorker, self._settings_to_send(entries))
            rewards = RemoteRewards(entries, self.ranks, context, partial(self._start_workers, "reward", build))
        else:
            rewards = WeightedRewards(entries, self.ranks, context)
        self._built_rewards.append(self.cleanup.enter_context(closing(rewards)))
        return rewards

    def load_rewards(self) -> None:
        """Loads the reward models, once it is known that the run fits in memory. All ranks call this together."""
        for rewards in self._built_rewards:
            rewards.load()

    def frozen_model(self, role: str, spec: LanguageModelSpec, at_hand: ParallelModel | None = None) -> ModelRunner:
        if role in self.job.cluster.roles_apart:
            return self._remote_model(role, spec, None, self.job.optimizer)
        return LocalRunner(self.strategy.freeze(spec) if at_hand is None else at_hand, self.planner)

    def trained_model(self, role: str, spec: LanguageModelSpec, algorithm: Algorithm, lr: float) -> TrainedModel:
        optimizer = self.job.optimizer.model_copy(update={"lr": lr})
        if role in self.job.cluster.roles_apart:
            return self._remote_model(role, spec, algorithm, optimizer)
        learner = self.cleanup.enter_context(closing(self.strategy.train(spec)))
        trainer = Trainer(learner, algorithm, optimizer, self.planner, self.seed, self.progress)
        return LocalTrainedModel(learner, self.planner, trainer)

    def _remote_model(
        self, role: str, spec: LanguageModelSpec, algorithm: Algorithm | None, optimizer: OptimizerSettings
    ) -> RemoteModel:
        job = self.job
        settings = ModelWorkerSettings(
            role, spec, algorithm, job.strategy, optimizer, job.train, job.seed, job.deterministic
        )
        return RemoteModel(self._start_workers(role, partial(ModelWorker, settings)), self.ranks, self.progress)

    def _start_workers(self, role: str, build: Callable[[Ranks], object]) -> WorkerGroup:
        handles = self.job.cluster.resources(self.ranks).start_workers(role, build)
        return self.cleanup.enter_context(closing(WorkerGroup(role, handles, self.ranks)))

    def _settings_to_send(self, rewards: Mapping[str, RewardSettings]) -> RolloutSettings:
        return RolloutSettings(self.model, self.data, rewards, self.generator, self.environment, self.deterministic)


@dataclass(frozen=True)
class LocalTrainedModel(LocalRunner):
    """A `TrainedModel` that shares the trainer's processes with the policy."""

    trainer: Trainer

    def start_update(self, groups: Sequence[Group], step_info: StepInfo, epochs: int) -> Callable[[], UpdateResult]:
        """Trains only when the result is asked for, so that a check on the policy can still stop the step unharmed."""
        return partial(self.trainer.update, groups, step_info, epochs)

    def state(self) -> dict[str, Tensor]:
        return self.trainer.learner.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.trainer.learner.restore(state)

    def save_remote_state(self, folder: Path) -> None:
        """Does nothing, since all of the state is in `state`."""

    def load_remote_state(self, folder: Path) -> None:
        """Does nothing, since all of the state is in `state`."""
