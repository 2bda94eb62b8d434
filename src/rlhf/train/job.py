"""Puts a run together from its settings. Every check comes before the first weights load."""

import logging
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from rlhf.algorithms.base import AlgorithmSettings, Supplies
from rlhf.cluster.local import LocalSettings
from rlhf.data.settings import DataSettings
from rlhf.errors import UserError, first_line
from rlhf.generators.base import GeneratorSettings
from rlhf.generators.sampling import SamplingSettings
from rlhf.models.language_model import LanguageModel
from rlhf.models.pretrained import ModelSettings, Pretrained
from rlhf.protocols import Source
from rlhf.rewards.base import RewardSettings
from rlhf.settings import Settings, leaves
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.train.checkpoints import Checkpoints, CheckpointSettings, Position
from rlhf.train.console import LoggerSettings
from rlhf.train.interruptions import catching_signals
from rlhf.train.loop import Loop
from rlhf.train.progress import ProgressDisplay
from rlhf.train.run_folder import RunFolder
from rlhf.train.settings import TrainSettings
from rlhf.train.update import Updater

log = logging.getLogger(__name__)


class Job(Settings):
    model: ModelSettings
    data: DataSettings
    reward: dict[str, RewardSettings]
    algorithm: AlgorithmSettings
    generator: GeneratorSettings
    train: TrainSettings
    optimizer: OptimizerSettings
    strategy: StrategySettings
    cluster: LocalSettings
    checkpoint: CheckpointSettings
    logger: dict[str, LoggerSettings]
    seed: int
    output_dir: str

    def identity(self) -> dict[str, Any]:
        """The settings that decide what is learnt. The others may change when a run resumes."""
        shaping: dict[str, Any] = {
            "model": {"path", "revision"},
            "data": {name for name in DataSettings.model_fields if not name.startswith("eval")},
            "generator": set(SamplingSettings.model_fields),
            "train": {"batch_size"},
            **dict.fromkeys(("reward", "algorithm", "optimizer", "seed"), True),
        }
        values = self.model_dump(mode="json", include=shaping, serialize_as_any=True)
        return {key: value for key, value in leaves(values) if value != {}}


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{first_line(error)}\nLower train.micro_batch_tokens for the update, or generator.max_cache_tokens for "
            "generation. Neither changes the result. The model itself takes 16 bytes a parameter."
        ) from error


@_memory_explained()
def run(job: Job, config: str) -> None:
    """`config` is the text of the run folder's config.yaml."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    folder = RunFolder(Path(job.output_dir).expanduser())
    progress = ProgressDisplay()
    supplies = _supplies(job, progress)
    pretrained, strategy = supplies.pretrained, supplies.strategy
    with closing(job.algorithm.source(supplies)) as source, folder.locked(), catching_signals() as interruptions:
        steps = job.train.steps or job.train.epochs * source.steps_per_epoch
        identity = job.identity() | {"content of data.train and chat template": source.fingerprint}
        checkpoints = Checkpoints(
            folder.checkpoints, job.checkpoint, identity, partial(pretrained.describe, supplies.eos_token_ids)
        )
        resumed = _resume_point(job, steps, folder, checkpoints, source)
        log.info(
            "Training for %d steps in %s: strategy=%s generator=%s.",
            steps,
            folder.path,
            job.strategy.name,
            job.generator.name,
        )
        policy = strategy.train(pretrained.load(strategy.device, strategy.compute_dtype))
        if resumed is not None:
            checkpoints.load(policy, resumed)
        method = job.algorithm.method(supplies, policy)
        evaluated = folder.open(config, None if resumed is None else resumed.step)
        Loop(
            settings=job.train,
            steps=steps,
            source=source,
            annotators=method.annotators,
            update=Updater(
                policy, method, job.optimizer, supplies.micro_batches, job.seed, progress, interruptions.hold
            ),
            policy=policy,
            folder=folder,
            checkpoints=checkpoints,
            loggers=[logger.build(steps) for logger in job.logger.values()],
            progress=progress,
            interruptions=interruptions,
            position=resumed or Position(0, steps, source.state()),
        ).run(evaluated)
        model = policy.whole_model()
        assert isinstance(model, LanguageModel)
        folder.save_model(steps, partial(pretrained.export, model, supplies.eos_token_ids))
    log.info("Done. The trained model is in %s.", folder.model)


def _supplies(job: Job, progress: ProgressDisplay) -> Supplies:
    device = job.cluster.device()
    pretrained = Pretrained(job.model)
    eos_token_ids = pretrained.eos_token_ids() if job.generator.eos_token_ids is None else job.generator.eos_token_ids
    if job.generator.eos_token_ids and max(eos_token_ids) >= pretrained.vocabulary_size:
        raise UserError(f"generator.eos_token_ids: the model's ids end at {pretrained.vocabulary_size - 1}.")
    return Supplies(
        pretrained=pretrained,
        eos_token_ids=eos_token_ids,
        data=job.data,
        rewards=job.reward,
        generator=job.generator,
        strategy=job.strategy.build(device, job.optimizer),
        progress=progress,
        batch_size=job.train.batch_size,
        micro_batches=job.train.micro_batches(device),
        seed=job.seed,
    )


def _resume_point(job: Job, steps: int, folder: RunFolder, checkpoints: Checkpoints, source: Source) -> Position | None:
    position = checkpoints.latest()
    if position is None:
        if folder.model.exists():
            raise UserError(f"output_dir: {folder.path} holds a trained model, but no checkpoint. Give a new folder.")
        return None
    if position.step > steps:
        raise UserError(
            f"{folder.path} is at step {position.step}, past {steps}. Raise train.steps, or give a new output_dir."
        )
    if steps != position.planned_steps and job.optimizer.schedule != "constant":
        log.warning(
            "The %s schedule is recomputed for %d steps, not %d.", job.optimizer.schedule, steps, position.planned_steps
        )
    source.restore(position.source)
    return position
