"""All the settings of a run, and the checks that span its groups."""

from pathlib import Path
from typing import Any, Self

import torch
from pydantic import model_validator

from rlhf.algorithms.base import AlgorithmSettings, InferenceSettings
from rlhf.cluster.base import ClusterSettings
from rlhf.data.settings import DataSettings
from rlhf.environments.base import EnvironmentSettings, NoEnvironment
from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings, SamplingSettings
from rlhf.loggers.base import LoggerSettings
from rlhf.memory.hardware import MemorySettings
from rlhf.models.settings import ModelSettings
from rlhf.rewards.base import RewardSettings
from rlhf.rollout.evaluation import EvalSettings
from rlhf.settings import Settings, leaves
from rlhf.storage.publishing import HubSettings
from rlhf.storage.start_model import StartModel
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.train.checkpoints import CheckpointSettings
from rlhf.train.settings import TrainSettings


class Job(Settings):
    """One run's settings, validated. Each field is a Hydra group or a top-level key."""

    model: ModelSettings
    data: DataSettings
    reward: dict[str, RewardSettings]
    environment: EnvironmentSettings | NoEnvironment
    # With a type argument, pydantic would rebuild the algorithm as another class.
    algorithm: AlgorithmSettings | InferenceSettings  # type: ignore[type-arg]
    generator: GeneratorSettings
    eval: EvalSettings
    train: TrainSettings
    optimizer: OptimizerSettings
    strategy: StrategySettings
    cluster: ClusterSettings
    checkpoint: CheckpointSettings
    logger: dict[str, LoggerSettings]
    memory: MemorySettings
    hub: HubSettings = HubSettings()
    callbacks: tuple[str, ...] = ()
    seed: int
    deterministic: bool
    dry_run: bool
    sweep_metric: str | None = None
    output_dir: str
    _start: StartModel | None = None

    @property
    def processes(self) -> int:
        gpus = 0 if self.dry_run and self.memory.hardware else torch.cuda.device_count()
        return self.cluster.size(self.strategy.default_processes, self.engines_are_apart, gpus)

    @property
    def engines_are_apart(self) -> bool:
        """Whether engines have devices of their own, as opposed to being colocated with the trainer."""
        return self._generates and (self.generator.placement == "own" or self._is_asynchronous)

    @property
    def _generates(self) -> bool:
        return not isinstance(self.algorithm, AlgorithmSettings) or self.algorithm.generates

    @property
    def _is_asynchronous(self) -> bool:
        return isinstance(self.algorithm, AlgorithmSettings) and self.algorithm.is_asynchronous

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.strategy.chosen(self.processes).shards_weights and self.model.lora.quantize:
            raise UserError(
                "model.lora.quantize: 4-bit weights can't be sharded. Choose strategy=ddp, or ZeRO stage 1 or 2."
            )
        if self._is_asynchronous and self.generator.placement == "shared":
            raise UserError(
                "algorithm.max_staleness needs engines that run beside the trainer. Set generator.placement=own."
            )
        roles = self.algorithm.roles if isinstance(self.algorithm, AlgorithmSettings) else []
        if idle := [role for role in self.cluster.roles_apart if role not in roles]:
            raise UserError(
                f"cluster.apart.{idle[0]}: this run has no {idle[0]} that could be placed apart. Set it to 0."
            )
        normalized = [name for name, entry in self.reward.items() if entry.normalize]
        if normalized and isinstance(self.algorithm, InferenceSettings):
            raise UserError(f"reward.{normalized[0]}.normalize would make a row's reward depend on its batch. Drop it.")
        watched = {
            "checkpoint.keep_best": self.checkpoint.keep_best,
            "train.early_stopping": self.train.early_stopping.metric,
        }
        if (named := [key for key, metric in watched.items() if metric]) and not (self.data.eval or self.data.holdout):
            raise UserError(f"{named[0]} needs evaluations. Set data.eval or data.holdout.")
        if self.train.early_stopping.metric and self.train.eval_every is None:
            raise UserError("train.early_stopping needs evaluations on the way. Set train.eval_every.")
        if self.callbacks and isinstance(self.algorithm, InferenceSettings):
            raise UserError("callbacks would go unused: this algorithm trains nothing. Set callbacks=[].")
        if self.hub.repo and isinstance(self.algorithm, InferenceSettings):
            raise UserError("hub.repo would go unused: this algorithm trains nothing. Set hub.repo=null.")
        if self.hub.repo and self.hub.repo.lower() == self.model.path.lower() and not Path(self.model.path).exists():
            raise UserError("hub.repo would replace the model that this run starts from. Give another repository.")
        if not self._generates:
            given = {"reward": self.reward, "environment": isinstance(self.environment, EnvironmentSettings)}
            if unused := [group for group, is_given in given.items() if is_given]:
                raise UserError(f"{unused[0]} would go unused: this algorithm learns from its data alone. Drop it.")
        return self

    @property
    def given_model_path(self) -> str:
        """`model.path` as the user gave it. If that is a checkpoint, `model.path` has become its export."""
        return self._start.path if self._start else self.model.path

    def starting_from(self, start: StartModel) -> Self:
        job = self.model_copy(update={"model": self.model.model_copy(update={"path": str(start.folder)})})
        job._start = start
        return job

    def identity(self, fingerprint: str) -> dict[str, Any]:
        """Returns the settings that decide what is learnt, with the data's fingerprint. A resume may change others."""
        shaping: dict[str, Any] = {
            "model": {"path", "revision", "balance_loss_coef", *(["lora"] if self.model.lora.rank else [])},
            "data": {name for name in DataSettings.model_fields if not name.startswith("eval")} - self.data.operational,
            "generator": {*SamplingSettings.model_fields, "replay_routing"} if self._generates else set(),
            "train": {"batch_size"},
            "reward": {
                name: type(entry).model_fields.keys() - entry.operational for name, entry in self.reward.items()
            },
            "environment": type(self.environment).model_fields.keys() - self.environment.operational,
            **dict.fromkeys(("algorithm", "optimizer", "seed"), True),
        }
        if self.model.sees_images:
            shaping["model"] |= {"vision", "freeze_vision", "processor_kwargs"}
        if isinstance(self.algorithm, InferenceSettings):
            del shaping["train"], shaping["optimizer"]
            if self.algorithm.evaluates:
                shaping |= {"eval": True, "data": DataSettings.model_fields.keys() - self.data.operational}
        values = self.model_dump(mode="json", include=shaping, exclude_defaults=True, serialize_as_any=True)
        if self._start:
            values["model"] |= {"path": self._start.path, "checkpoint": self._start.checksum}
        data = {"content of data.train and chat template": fingerprint}
        return {key: value for key, value in leaves(values) if value != {}} | data
