"""Puts a run together from its settings. Every check comes before the first weights load."""

import gc
import logging
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import transformers
from pydantic import model_validator

from rlhf.algorithms.base import AlgorithmSettings, InferenceSettings, Start, Supplies
from rlhf.cluster.base import ClusterSettings
from rlhf.cluster.ranks import OneRank
from rlhf.data.settings import DataSettings
from rlhf.environments.base import EnvironmentSettings, NoEnvironment
from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings, SamplingSettings
from rlhf.models.blueprint import LanguageBlueprint
from rlhf.models.pretrained import ModelSettings
from rlhf.protocols import Ranks
from rlhf.rewards.base import RewardSettings
from rlhf.rewards.user_code import forget_user_code
from rlhf.rollout.evaluation import EvalSettings
from rlhf.settings import Settings, leaves
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.single import SingleSettings
from rlhf.train.allocator import keeping_memory
from rlhf.train.apart import Common, Elsewhere
from rlhf.train.checkpoints import Checkpoints, CheckpointSettings, Position, differences
from rlhf.train.console import LoggerSettings
from rlhf.train.determinism import reproducible
from rlhf.train.exporting import write_model
from rlhf.train.inference import InferenceLoop, Outputs, steps_in_all
from rlhf.train.learnt import Learnt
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
    environment: EnvironmentSettings | NoEnvironment
    algorithm: AlgorithmSettings | InferenceSettings
    generator: GeneratorSettings
    eval: EvalSettings
    train: TrainSettings
    optimizer: OptimizerSettings
    strategy: StrategySettings
    cluster: ClusterSettings
    checkpoint: CheckpointSettings
    logger: dict[str, LoggerSettings]
    seed: int
    deterministic: bool
    output_dir: str

    @property
    def processes(self) -> int:
        return self.cluster.size(self.strategy.default_processes, self.engines_are_apart)

    @property
    def engines_are_apart(self) -> bool:
        return self._generates and (self.generator.placement == "own" or self._runs_ahead)

    @property
    def _generates(self) -> bool:
        return not isinstance(self.algorithm, AlgorithmSettings) or self.algorithm.generates

    @property
    def _runs_ahead(self) -> bool:
        return isinstance(self.algorithm, AlgorithmSettings) and self.algorithm.runs_ahead

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.strategy.chosen(self.processes).shards_weights and self.model.lora.quantize:
            raise UserError(
                "model.lora.quantize: 4-bit weights can't be sharded. Choose strategy=ddp, or ZeRO stage 1 or 2."
            )
        if self._runs_ahead and self.generator.placement == "shared":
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
        if self.checkpoint.keep_best is not None and not (self.data.eval or self.data.holdout):
            raise UserError("checkpoint.keep_best needs evaluations. Set data.eval or data.holdout.")
        if not self._generates:
            given = {"reward": self.reward, "environment": isinstance(self.environment, EnvironmentSettings)}
            if unused := [group for group, is_given in given.items() if is_given]:
                raise UserError(f"{unused[0]} would go unused: this algorithm learns from its data alone. Drop it.")
        return self

    def identity(self) -> dict[str, Any]:
        """The settings that decide what is learnt. The others may change when a run resumes."""
        shaping: dict[str, Any] = {
            "model": {"path", "revision", *(["lora"] if self.model.lora.rank else [])},
            "data": {name for name in DataSettings.model_fields if not name.startswith("eval")} - self.data.operational,
            "generator": set(SamplingSettings.model_fields if self._generates else ()),
            "train": {"batch_size"},
            "reward": {
                name: type(entry).model_fields.keys() - entry.operational for name, entry in self.reward.items()
            },
            "environment": type(self.environment).model_fields.keys() - {"concurrency", "timeout_seconds"},
            **dict.fromkeys(("algorithm", "optimizer", "seed"), True),
        }
        if isinstance(self.algorithm, InferenceSettings):
            del shaping["train"], shaping["optimizer"]
        values = self.model_dump(mode="json", include=shaping, exclude_defaults=True, serialize_as_any=True)
        return {key: value for key, value in leaves(values) if value != {}}


def run(job: Job, config: str) -> None:
    """One rank's part of a job. `config` is the text of the run folder's config.yaml."""
    forget_user_code()
    with reproducible(job.deterministic):
        ranks = job.cluster.ranks()
        if ranks.index or not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        with ranks.together(), ExitStack() as lock:
            # Under torchrun every rank has dated a folder of its own.
            path = ranks.first(lambda: Path(job.output_dir).expanduser())
            folder = ranks.each(lambda: RunFolder(path, has_adapter=job.model.lora.rank > 0))
            with keeping_memory(ranks.device), ExitStack() as resources:
                if isinstance(job.algorithm, InferenceSettings):
                    _infer(job, job.algorithm, config, ranks, folder, resources)
                    return
                checkpoint, step = _train(job, job.algorithm, config, ranks, folder, lock, resources)
            gc.collect()  # the model that is exported takes the place of the one that was trained
            ranks.note("the export")
            ranks.first(lambda: folder.save_model(step, partial(write_model, checkpoint)))
    log.info("Done. The trained model is in %s.", folder.model)


def _train(
    job: Job,
    algorithm: AlgorithmSettings,
    config: str,
    ranks: OneRank,
    folder: RunFolder,
    lock: ExitStack,
    resources: ExitStack,
) -> tuple[Path, int]:
    """Returns the last checkpoint and its step."""
    progress = ProgressDisplay(ranks.note, is_shown=ranks.index == 0)
    strategy = job.strategy.chosen(ranks.size)
    supplies = _supplies(job, strategy, ranks, progress, folder, resources)
    source = ranks.each(lambda: resources.enter_context(closing(algorithm.source(supplies))))
    steps = job.train.steps or job.train.epochs * source.steps_per_epoch
    identity = job.identity() | {"content of data.train and chat template": source.fingerprint}
    _expect_agreement(ranks, identity | {"train.steps": steps, "strategy": strategy.model_dump(mode="json")})
    mark = ranks.first(lambda: lock.enter_context(folder.locked()))
    ranks.each(lambda: folder.expect_shared(mark) if ranks.index else None)
    describe = partial(algorithm.describe, supplies, source)
    checkpoints = Checkpoints(folder.checkpoints, job.checkpoint, identity, describe, ranks)
    resumed = ranks.first(lambda: _resume_point(job, steps, folder, checkpoints))
    log.info(
        "Training for %d steps in %s: strategy=%s%s%s.",
        steps,
        folder.path,
        strategy.name,
        f" generator={supplies.generator.name}" if algorithm.generates else "",
        f", {ranks.size} processes" if ranks.size > 1 else "",
    )
    ranks.note("loading the models")
    policy = supplies.strategy.train(
        LanguageBlueprint(supplies.pretrained, job.seed, strategy.ranks_per_sequence, algorithm.heads)
    )
    resources.callback(policy.close)
    if resumed is not None:
        source.restore(resumed.source)
    method = algorithm.method(supplies, Start(source, policy, steps, resumed.step if resumed else 0, folder.path))
    for trainee in method.others.values():
        resources.callback(trainee.learner.close)
    learnt = Learnt(policy, method)
    if resumed is not None:
        checkpoints.load(learnt, resumed)
    Loop(
        settings=job.train,
        steps=steps,
        source=source,
        annotators=method.annotators,
        update=Updater(policy, method, job.optimizer, supplies.passes, job.seed, progress, ranks.hold),
        followers=list(method.followers.values()),
        policy=policy,
        learnt=learnt,
        folder=folder,
        checkpoints=checkpoints,
        loggers=[logger.build(steps) for logger in job.logger.values() if ranks.index == 0],
        progress=progress,
        ranks=ranks,
        position=resumed or Position(0, steps, source.state()),
        evaluations=ranks.first(lambda: folder.open(config, None if resumed is None else resumed.step)),
    ).run()
    return checkpoints.path(steps), steps


def _infer(
    job: Job, algorithm: InferenceSettings, config: str, ranks: OneRank, folder: RunFolder, resources: ExitStack
) -> None:
    progress = ProgressDisplay(ranks.note, is_shown=ranks.index == 0)
    supplies = _supplies(job, SingleSettings(precision=job.strategy.precision), ranks, progress, folder, resources)
    work = ranks.each(lambda: algorithm.inference(supplies, resources))
    identity = job.identity() | {"content of data.train and chat template": work.fingerprint}
    _expect_agreement(ranks, identity | job.train.model_dump(include={"batch_size", "steps"}))
    ranks.first(lambda: resources.enter_context(folder.locked()))
    outputs = Outputs(folder, identity)
    mark = ranks.first(lambda: outputs.open(config, job.checkpoint.allow_changes))
    steps = steps_in_all(mark, len(work), job.train.batch_size, job.train.steps)
    loggers = [folder, *(logger.build(steps) for logger in job.logger.values() if ranks.index == 0)]
    loop = InferenceLoop(work, outputs, mark, steps, job.train.batch_size, loggers, progress, ranks)
    loop.run()
    log.info("Done. %s holds the results of %d of %d rows.", folder.outputs, loop.mark.rows, len(work))


def _supplies(
    job: Job,
    strategy: StrategySettings,
    ranks: Ranks,
    progress: ProgressDisplay,
    folder: RunFolder,
    resources: ExitStack,
) -> Supplies:
    hosts = job.cluster.hosts(ranks)
    common = Common(job.strategy, job.optimizer, job.train, job.seed, job.deterministic)
    return Supplies(
        model=job.model,
        data=job.data,
        rewards=job.reward,
        generator=ranks.each(lambda: job.generator.chosen(ranks.device)),
        environment=job.environment,
        evaluation=job.eval,
        ranks=ranks,
        hosts=hosts,
        elsewhere=Elsewhere(common, hosts, progress, resources),
        engines_are_apart=job.engines_are_apart,
        strategy=strategy.build(ranks, job.optimizer),
        compute_dtype=strategy.compute_dtype(ranks.device),
        progress=progress,
        batch_size=job.train.batch_size,
        passes=job.train.passes(ranks, strategy.ranks_per_sequence),
        seed=job.seed,
        sample_groups=job.train.sample_groups,
        keep_round=folder.keep_round,
    )


def _expect_agreement(ranks: Ranks, own: dict[str, Any]) -> None:
    first = ranks.first(lambda: own)

    def compare() -> None:
        if changes := differences(first, own):
            raise UserError(f"This rank differs from rank 0:{changes}\nGive every node the same command and files.")

    ranks.each(compare)


def _resume_point(job: Job, steps: int, folder: RunFolder, checkpoints: Checkpoints) -> Position | None:
    if folder.progress.exists() and folder.outputs.exists():
        raise UserError(f"output_dir: {folder.path} holds the outputs of generate or score. Give a new folder.")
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
    return position
