"""What a run and its dry run both do before any weights load."""

import logging
from contextlib import ExitStack

from rlhf.algorithms.base import RunContext
from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings
from rlhf.protocols import Hosts, Ranks
from rlhf.strategies.base import StrategySettings
from rlhf.train.apart import Common, Elsewhere
from rlhf.train.checkpoints import Checkpoints, Position
from rlhf.train.job import Job
from rlhf.train.progress import ProgressDisplay
from rlhf.train.run_folder import RunFolder

log = logging.getLogger(__name__)


def build_context(
    job: Job,
    strategy: StrategySettings,
    ranks: Ranks,
    progress: ProgressDisplay,
    folder: RunFolder,
    resources: ExitStack,
    generator: GeneratorSettings | None = None,
    hosts: Hosts | None = None,
) -> RunContext:
    """A dry run gives the last two, since it isn't where the run will be."""
    hosts = hosts or job.cluster.hosts(ranks)
    common = Common(job.strategy, job.optimizer, job.train, job.seed, job.deterministic)
    return RunContext(
        model=job.model,
        data=job.data,
        rewards=job.reward,
        generator=generator or ranks.each(lambda: job.generator.chosen(ranks.device)),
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


def resume_point(job: Job, steps: int, folder: RunFolder, checkpoints: Checkpoints) -> Position | None:
    """Returns where the run goes on from, or None for a new run. All ranks must call it, and it changes no file."""
    position = checkpoints.latest()
    checkpoints.ranks.first(lambda: _expect_to_go_on(job, steps, folder, position))
    return position


def _expect_to_go_on(job: Job, steps: int, folder: RunFolder, position: Position | None) -> None:
    if folder.progress.exists() and folder.outputs.exists():
        raise UserError(f"output_dir: {folder.path} holds the outputs of generate or score. Give a new folder.")
    if position is None:
        if folder.model.exists():
            raise UserError(f"output_dir: {folder.path} holds a trained model, but no checkpoint. Give a new folder.")
        return
    if position.step > steps:
        raise UserError(
            f"{folder.path} is at step {position.step}, past {steps}. Raise train.steps, or give a new output_dir."
        )
    if steps != position.planned_steps and job.optimizer.schedule != "constant":
        log.warning(
            "The %s schedule is recomputed for %d steps, not %d.", job.optimizer.schedule, steps, position.planned_steps
        )
