"""Hydra's task function: runs one job in the process that a launcher has given it, and returns its `sweep_metric`."""

import logging
import multiprocessing
import os
import signal
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rlhf.cluster.slurm import SlurmSettings
from rlhf.cluster.slurm_jobs import OUT_OF_TIME, become_rank, take_over_signals
from rlhf.config.composition import Composition, resolve_config, with_output_dir
from rlhf.config.starting import make_launch, start
from rlhf.config.sweeps import is_basic
from rlhf.config.validation import validate
from rlhf.errors import AlreadyReportedError, JobFailed, UserError
from rlhf.process_log import outcome_of
from rlhf.reporting.runs import Run
from rlhf.reporting.sweep_metric import is_lower_better, sweep_metric

log = logging.getLogger(__name__)

failed: list[str] = []  # the folders of the jobs whose failure this process has shown


def run_task(config: DictConfig) -> float | None:
    """Runs the job. A failure is an exception, which callbacks and sweepers see, but a signal ends the whole sweep."""
    hydra: Any = HydraConfig.get()
    GlobalHydra.instance().clear()  # a user's reward may compose configs of its own
    composition = with_output_dir(resolve_config(config, hydra), hydra)
    requeue = _adapt_to_launcher(hydra, composition)
    metric: list[float | None] = []

    def work() -> None:
        composition.check_complete()
        _run(composition)
        metric.append(read_sweep_metric(composition, hydra))

    try:
        outcome = outcome_of(work)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # Hydra keeps the error, and with it the models, while others run
        raise
    if outcome.status == OUT_OF_TIME and requeue is not None:
        requeue()
    if outcome.status == 0:
        return metric[0]
    # For a lone job, Hydra would only add a line to the error.
    if outcome.status > 128 or not (hydra.mode.name == "MULTIRUN" or hydra.callbacks):
        raise AlreadyReportedError(outcome.status)
    failed.append(composition.values["output_dir"])
    raise JobFailed(failed[-1], outcome.error or "The cause is in the log of the rank that met it.")


def _run(composition: Composition) -> None:
    job = validate(composition)
    if isinstance(job.cluster, SlurmSettings) and not job.dry_run:  # our launcher has made this one of its ranks
        make_launch(composition, job).work()
    else:
        start(composition)


def _adapt_to_launcher(hydra: DictConfig, composition: Composition) -> Any:
    """Prepares a process of joblib or of submitit's local executor. Returns what requeues the latter's job."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # which our ranks and engines wouldn't know
        multiprocessing.set_start_method("spawn", force=True)
    is_task = "submitit" in hydra.launcher._target_ and "SUBMITIT_EXECUTOR" in os.environ
    if not is_task or composition.choices["cluster"] == "slurm":
        return None
    if hydra.launcher.get("tasks_per_node", 1) * hydra.launcher.get("nodes", 1) > 1:
        become_rank()
    return partial(take_over_signals(), signal.SIGUSR2, None)


def read_sweep_metric(composition: Composition, hydra: DictConfig) -> float | None:
    """Reads a finished job's `sweep_metric` from its folder. Only the first rank's counts."""
    folder = Path(composition.values["output_dir"]).expanduser()
    if composition.values["dry_run"] or os.environ.get("RANK", "0") != "0":
        return None
    run = Run(folder, folder.name)
    run.read_new_lines()
    if (found := sweep_metric(run)) is None:
        if composition.values["sweep_metric"] is not None or not is_basic(hydra.sweeper):
            raise UserError(
                f"sweep_metric: the run has logged no {composition.values['sweep_metric'] or 'reward or loss'}. "
                f"Choose one of {', '.join(run.metrics)}. Its results are kept."
            )
        return None
    name, value = found
    direction = str(hydra.sweeper.get("direction", ""))
    if direction.endswith("minimize") and name.endswith(("reward", "accuracy")):
        log.warning("The sweeper looks for the lowest %s. For the highest: hydra.sweeper.direction=maximize", name)
    elif direction.endswith("maximize") and is_lower_better(name):
        log.warning("The sweeper looks for the highest %s. For the lowest: hydra.sweeper.direction=minimize", name)
    return value
