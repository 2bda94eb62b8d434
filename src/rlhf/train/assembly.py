"""Puts a run together from its settings. Every check comes before the first weights load."""

import gc
import logging
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from rlhf.algorithms.base import AlgorithmSettings, InferenceSettings, TrainingStart
from rlhf.cluster.ranks import OneRank
from rlhf.cluster.watch import LOADING
from rlhf.errors import UserError
from rlhf.loggers.base import LoggedRun
from rlhf.loggers.threads import Loggers
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import Ranks
from rlhf.reporting.page import REPORT
from rlhf.reporting.writer import ReportWriter
from rlhf.storage.disk_space import expect_disk_space
from rlhf.storage.exporting import has_dtype, write_model
from rlhf.storage.manifests import differences
from rlhf.storage.run_folder import RunFolder
from rlhf.strategies.single import SingleSettings
from rlhf.train.checkpoints import Checkpoints, Position
from rlhf.train.inference import InferenceLoop, Outputs, steps_in_all
from rlhf.train.job import Job
from rlhf.train.loop import Loop
from rlhf.train.preflight import check_memory, plan_disks
from rlhf.train.preparation import build_context, resume_point, share_hub_answers
from rlhf.train.progress import ProgressDisplay
from rlhf.train.runtime import deterministic_algorithms, retain_freed_memory
from rlhf.train.state import TrainState
from rlhf.train.update import Updater
from rlhf.user_code.loading import forget_user_code

log = logging.getLogger(__name__)


def run(job: Job, config: str) -> None:
    """One rank's part of a job. `config` is the text of the run folder's config.yaml."""
    forget_user_code()
    with deterministic_algorithms(job.deterministic):
        ranks = job.cluster.ranks()
        if ranks.index or not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        with ranks.together(), ExitStack() as lock:
            # Under torchrun every rank has dated a folder of its own.
            path = ranks.first(lambda: Path(job.output_dir).expanduser())
            folder = ranks.each(lambda: RunFolder(path, has_adapter=job.model.lora.rank > 0))
            share_hub_answers(job, ranks)
            with retain_freed_memory(ranks.device), ExitStack() as resources:
                if isinstance(job.algorithm, InferenceSettings):
                    _infer(job, job.algorithm, config, ranks, folder, resources)
                    return
                checkpoint, step = _train(job, job.algorithm, config, ranks, folder, lock, resources)
            gc.collect()  # the model that is exported takes the place of the one that was trained
            ranks.note("the export")
            export = partial(write_model, checkpoint, save_dtype=job.model.save_dtype)
            is_of_type = partial(has_dtype, checkpoint, save_dtype=job.model.save_dtype)
            ranks.first(lambda: folder.save_model(step, export, is_of_type))
    log.info("Done. The trained model is in %s, and the report is %s.", folder.model, folder.path / REPORT)


def _train(
    job: Job,
    algorithm: AlgorithmSettings[Any],
    config: str,
    ranks: OneRank,
    folder: RunFolder,
    lock: ExitStack,
    resources: ExitStack,
) -> tuple[Path, int]:
    """Returns the last checkpoint and its step."""
    progress = ProgressDisplay(ranks.note, is_shown=ranks.index == 0)
    strategy = job.strategy.chosen(ranks.size)
    context = build_context(job, strategy, ranks, progress, folder, resources)
    source = ranks.each(lambda: resources.enter_context(closing(algorithm.source(context))))
    steps = job.train.length(source.steps_per_epoch)
    identity = job.identity(source.fingerprint)
    _expect_agreement(ranks, identity | {"train.steps": steps, "strategy": strategy.model_dump(mode="json")})
    ranks.first(lambda: check_memory(job, context, source.workload(steps)))
    if job.memory.check:
        ranks.first(lambda: expect_disk_space(plan_disks(job, algorithm, context.pretrained, folder, steps), True))
    if algorithm.generates:
        ranks.each(lambda: context.generator.check_transfer(ranks.device, is_shared=not job.engines_are_apart))
    ranks.each(source.load)
    mark = ranks.first(lambda: lock.enter_context(folder.locked()))
    ranks.each(lambda: folder.expect_shared(mark) if ranks.index else None)
    describe = partial(algorithm.describe, context, source)
    checkpoints = Checkpoints(folder.checkpoints, job.checkpoint, identity, describe, ranks)
    ranks.note("verifying the checkpoint")
    resumed = resume_point(job, steps, folder, checkpoints)
    log.info(
        "Training for %d steps in %s: strategy=%s%s%s.",
        steps,
        folder.path,
        strategy.name,
        f" generator={context.generator.name}" if algorithm.generates else "",
        f", {ranks.size} processes" if ranks.size > 1 else "",
    )
    ranks.note(LOADING)
    added_targets = ranks.first(lambda: algorithm.added_targets(context, source))
    policy = context.strategy.train(
        LanguageModelSpec(context.pretrained, job.seed, strategy.ranks_per_sequence, algorithm.heads, added_targets)
    )
    resources.callback(policy.close)
    if resumed is not None:
        source.restore(resumed.source)
    method = algorithm.method(
        context, TrainingStart(source, policy, steps, resumed.step if resumed else 0, folder.path)
    )
    for trainee in method.others.values():
        resources.callback(trainee.learner.close)
    train_state = TrainState(policy, method)
    if resumed is not None:
        checkpoints.load(train_state, resumed)
    resumed_step = None if resumed is None else resumed.step
    ranks.first(checkpoints.set_aside_damaged)
    evaluations = ranks.first(lambda: folder.open(config, resumed_step))
    loggers, report = _monitors(job, LoggedRun(folder.path, config, steps, resumed_step), ranks, lock)
    Loop(
        settings=job.train,
        steps=steps,
        source=source,
        annotators=method.annotators,
        update=Updater(policy, method, job.optimizer, context.passes, job.seed, progress, ranks.hold),
        callbacks=list(method.callbacks.values()),
        policy=policy,
        train_state=train_state,
        folder=folder,
        checkpoints=checkpoints,
        loggers=loggers,
        report=report,
        progress=progress,
        ranks=ranks,
        position=resumed or Position(0, steps, source.state()),
        evaluations=evaluations,
    ).run()
    return checkpoints.path(steps), steps


def _infer(
    job: Job, algorithm: InferenceSettings, config: str, ranks: OneRank, folder: RunFolder, resources: ExitStack
) -> None:
    progress = ProgressDisplay(ranks.note, is_shown=ranks.index == 0)
    context = build_context(job, SingleSettings(precision=job.strategy.precision), ranks, progress, folder, resources)
    work = ranks.each(lambda: algorithm.inference(context, resources))
    identity = job.identity(work.fingerprint)
    _expect_agreement(ranks, identity | job.train.model_dump(include={"batch_size", "steps"}))
    ranks.first(lambda: check_memory(job, context, work.workload()))
    ranks.first(lambda: resources.enter_context(folder.locked()))
    outputs = Outputs(folder, identity)
    mark = ranks.first(lambda: outputs.open(config, job.checkpoint.allow_changes))
    steps = steps_in_all(mark, len(work), job.train.batch_size, job.train.steps)
    loggers, _ = _monitors(job, LoggedRun(folder.path, config, steps, mark.step or None), ranks, resources)
    loop = InferenceLoop(work, outputs, mark, steps, job.train.batch_size, loggers, progress, ranks)
    loop.run()
    log.info("Done. %s holds the results of %d of %d rows.", folder.outputs, loop.mark.rows, len(work))


def _monitors(job: Job, logged: LoggedRun, ranks: Ranks, ending: ExitStack) -> tuple[Loggers, ReportWriter]:
    """However the run ends, the first rank brings the report up to date and then closes the loggers."""
    loggers = ending.enter_context(Loggers({} if ranks.index else job.logger, logged))
    report = ReportWriter(logged.folder)
    if ranks.index == 0:
        ending.callback(report.refresh)
    return loggers, report


def _expect_agreement(ranks: Ranks, own: dict[str, Any]) -> None:
    first = ranks.first(lambda: own)

    def compare() -> None:
        if changes := differences(first, own):
            raise UserError(f"This rank differs from rank 0:{changes}\nGive every node the same command and files.")

    ranks.each(compare)
