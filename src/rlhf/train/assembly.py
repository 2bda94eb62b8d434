"""Puts a run together from its settings. Every check comes before the first weights load."""

import gc
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from rlhf import durable
from rlhf.algorithms.base import AlgorithmSettings, InferenceSettings, TrainingStart
from rlhf.cluster.ranks import BaseRanks
from rlhf.cluster.watch import LOADING
from rlhf.errors import UserError
from rlhf.loggers.base import LoggedRun
from rlhf.loggers.threads import Loggers
from rlhf.models.spec import LanguageModelSpec
from rlhf.out_of_memory import Fallback, Fallbacks, is_out_of_memory
from rlhf.protocols import Ranks
from rlhf.reporting.page import REPORT
from rlhf.reporting.writer import ReportWriter
from rlhf.storage.disk_space import expect_disk_space
from rlhf.storage.exporting import has_dtype, write_model
from rlhf.storage.manifests import differences
from rlhf.storage.run_folder import RunFolder
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy
from rlhf.strategies.single import SingleSettings
from rlhf.strategies.whole_weights import measure_state
from rlhf.train.callbacks import Callbacks
from rlhf.train.checkpoints import Checkpoints, Position, TrainState
from rlhf.train.inference import InferenceLoop, Outputs, steps_in_all
from rlhf.train.job import Job
from rlhf.train.loop import TrainingLoop
from rlhf.train.preflight import check_memory, plan_disks
from rlhf.train.preparation import build_context, resume_point, share_hub_answers, with_resolved_model
from rlhf.train.progress import ProgressDisplay
from rlhf.train.runtime import deterministic_algorithms, retain_freed_memory
from rlhf.train.update import Trainer
from rlhf.user_code.loading import forget_user_code

log = logging.getLogger(__name__)


def run(job: Job, config: str) -> None:
    """Does one rank's part of a job. `config` is the text of the run folder's config.yaml."""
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
            job = with_resolved_model(job, folder, ranks)
            with retain_freed_memory(ranks.device), ExitStack() as cleanup:
                if isinstance(job.algorithm, InferenceSettings):
                    _infer(job, job.algorithm, config, ranks, folder, cleanup)
                    return
                checkpoint, step = _train(job, job.algorithm, config, ranks, folder, lock, cleanup)
            if step == 0:
                log.info("The run has ended before its first step, so there is no model.")
                return
            gc.collect()  # the model that is exported takes the place of the one that was trained
            ranks.note("the export")
            export = partial(write_model, checkpoint, save_dtype=job.model.save_dtype)
            is_of_type = partial(has_dtype, checkpoint, save_dtype=job.model.save_dtype)
            ranks.first(lambda: folder.save_model(step, export, is_of_type))
            if job.hub.repo:
                ranks.note("the upload")
                ranks.first(partial(job.hub.push, folder, config, job.given_model_path))
            ranks.first(folder.forget_ending)
    log.info("Done. The trained model is in %s, and the report is %s.", folder.model, folder.path / REPORT)


def _train(
    job: Job,
    settings: AlgorithmSettings[Any],
    config: str,
    ranks: BaseRanks,
    folder: RunFolder,
    lock: ExitStack,
    cleanup: ExitStack,
) -> tuple[Path, int]:
    """Trains to the end, and returns the last step's checkpoint and number."""
    progress = ProgressDisplay(ranks.note, is_shown=ranks.index == 0)
    strategy = job.strategy.chosen(ranks.size)
    earlier = ranks.first((fallbacks := Fallbacks(folder.path)).read)
    job, fewest_tokens = _after_fallbacks(job, earlier, fallbacks.path)
    context = build_context(job, strategy, ranks, progress, folder, cleanup)
    context.planner.fallbacks = fallbacks
    context.planner.limit(fewest_tokens or context.planner.max_tokens)

    # The data, and every check that needs no weights.
    callbacks = ranks.each(lambda: Callbacks([] if ranks.index else job.callbacks))
    ranks.each(lambda: measure_state(job.optimizer))
    source = ranks.each(lambda: settings.source(context))
    steps = job.train.length(source.order.steps_per_epoch)
    identity = job.identity(source.fingerprint)
    _expect_agreement(ranks, identity | {"train.steps": steps, "strategy": strategy.model_dump(mode="json")})
    tuned, in_background = ranks.first(lambda: check_memory(job, context, source.workload(steps), may_tune=not earlier))
    if (
        isinstance(context.strategy, DistributedStrategy)
        and isinstance(tuned, DistributedSettings)
        and tuned != strategy
    ):
        context.strategy.settings = tuned
        cleanup.enter_context(_untuning_if_out_of_memory(fallbacks, context.planner.max_tokens))
    if job.memory.check:
        ranks.first(lambda: expect_disk_space(plan_disks(job, settings, context.pretrained, folder, steps), True))
    if settings.generates:
        ranks.each(lambda: context.generator.check_transfer(ranks.device, is_shared=not job.engines_are_apart))
    if job.hub.repo:
        ranks.first(job.hub.prepare)
    context.load_rewards()

    # The run folder, and the checkpoint to resume from.
    mark = ranks.first(lambda: lock.enter_context(folder.locked()))
    ranks.each(lambda: folder.expect_shared(mark) if ranks.index else None)
    describe = partial(settings.describe, context, source)
    checkpoints = Checkpoints(folder.checkpoints, job.checkpoint, identity, describe, ranks)
    ranks.note("verifying the checkpoint")
    resumed = resume_point(job, steps, folder, checkpoints)
    resumed_step = None if resumed is None else resumed.step
    log.info(
        "Training for %d steps in %s: strategy=%s%s%s.",
        steps,
        folder.path,
        strategy.name,
        f" generator={context.generator.name}" if settings.generates else "",
        f", {ranks.size} processes" if ranks.size > 1 else "",
    )

    # The models.
    ranks.note(LOADING)
    added_targets = ranks.first(lambda: settings.added_targets(context, source))
    spec = LanguageModelSpec(
        context.pretrained,
        job.seed,
        settings.heads,
        added_targets,
        job.generator.replay_routing,
    )
    policy = cleanup.enter_context(closing(context.strategy.train(spec)))
    ranks.first(context.pretrained.hold_files)
    if resumed is not None:
        source.order.restore(resumed.source)
        ranks.first(partial(callbacks.restore, resumed.callbacks))
    algorithm = settings.build(context, TrainingStart(source, policy, steps, resumed_step or 0, folder.path))
    if resumed is not None:
        checkpoints.load(TrainState(policy, algorithm), resumed)

    ranks.first(checkpoints.set_aside_damaged)
    evaluations = ranks.first(lambda: folder.open(config, resumed_step))
    loggers, report = _open_loggers(job, LoggedRun(folder.path, config, steps, resumed_step), ranks, lock)
    loop = TrainingLoop(
        settings=job.train,
        steps=steps,
        source=source,
        algorithm=algorithm,
        trainer=Trainer(
            policy, algorithm, job.optimizer, context.planner, job.seed, progress, job.model.balance_loss_coef
        ),
        folder=folder,
        checkpoints=checkpoints,
        loggers=loggers,
        report=report,
        progress=progress,
        ranks=ranks,
        position=resumed or Position(0, steps, source.order.state()),
        evaluations=evaluations,
        callbacks=callbacks,
        # `on_save` is told of a checkpoint that is whole, and may end the run at its step.
        saves_in_background=in_background and not ranks.first(lambda: callbacks.listens_to("on_save")),
    )
    loop.run()
    return checkpoints.path(loop.position.step), loop.position.step


@contextmanager
def _untuning_if_out_of_memory(fallbacks: Fallbacks, micro_batch_tokens: int) -> Iterator[None]:
    """Has a run that spent spare memory on speed start again without that, wherever it runs out."""
    try:
        yield
    except Exception as error:
        untuned = Fallback(micro_batch_tokens, needs_restart=True)  # which another rank may have noted already
        if not is_out_of_memory(error) or set(fallbacks.read()) - {untuned}:
            raise
        fallbacks.add(untuned)
        raise UserError(
            "The run is out of memory. When it starts again in this output_dir, it no longer chooses "
            "strategy.shard_size or strategy.sync_gradients for speed."
        ) from error


def _after_fallbacks(job: Job, earlier: Sequence[Fallback], path: Path) -> tuple[Job, int | None]:
    """Returns the job, and any limit on a pass's tokens, as they are after this run has run out of memory before."""
    if not (sizes := {each.micro_batch_tokens for each in earlier}):
        return job, None
    log.info("Keeping the changes in %s. To try the given settings again, delete that file.", path)
    if None in sizes:
        job = job.model_copy(update={"model": job.model.model_copy(update={"gradient_checkpointing": True})})
    return job, min(filter(None, sizes), default=None)


def _infer(
    job: Job, algorithm: InferenceSettings, config: str, ranks: BaseRanks, folder: RunFolder, cleanup: ExitStack
) -> None:
    """Runs a job that trains nothing, such as `generate` or `score`."""
    progress = ProgressDisplay(ranks.note, is_shown=ranks.index == 0)
    context = build_context(job, SingleSettings(precision=job.strategy.precision), ranks, progress, folder, cleanup)
    work = ranks.each(lambda: algorithm.inference(context))
    identity = job.identity(work.fingerprint)
    _expect_agreement(ranks, identity | job.train.model_dump(include={"batch_size", "steps"}))
    ranks.first(lambda: check_memory(job, context, work.workload(), may_tune=False))
    ranks.first(lambda: cleanup.enter_context(folder.locked()))
    outputs = Outputs(folder, identity)
    written = ranks.first(lambda: outputs.open(config, job.checkpoint.allow_changes))
    batch_size = algorithm.rows_per_step(job.train.batch_size, len(work))
    steps = steps_in_all(written, len(work), batch_size, job.train.steps)
    loggers, _ = _open_loggers(job, LoggedRun(folder.path, config, steps, written.step or None), ranks, cleanup)
    loop = InferenceLoop(work, outputs, written, steps, batch_size, loggers, progress, ranks)
    loop.run()
    if job.model.path != job.given_model_path and loop.written.rows == len(work):
        ranks.first(partial(durable.remove, folder.start))  # or each evaluation would leave a copy of the model
    log.info("Done. %s holds the results of %d of %d rows.", folder.outputs, loop.written.rows, len(work))


def _open_loggers(job: Job, logged: LoggedRun, ranks: Ranks, ending: ExitStack) -> tuple[Loggers, ReportWriter]:
    """Opens the loggers on the first rank. However the run ends, the report is refreshed and they are closed."""
    loggers = ending.enter_context(Loggers({} if ranks.index else job.logger, logged))
    report = ReportWriter(logged.folder)
    if ranks.index == 0:
        ending.callback(report.refresh)
    return loggers, report


def _expect_agreement(ranks: Ranks, own: dict[str, Any]) -> None:
    """Refuses a rank whose settings or data differ from the first rank's."""
    first = ranks.first(lambda: own)

    def compare() -> None:
        if changes := differences(first, own):
            raise UserError(f"This rank differs from rank 0:{changes}\nGive every node the same command and files.")

    ranks.each(compare)
