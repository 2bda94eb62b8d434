"""The Hydra launcher behind both `cluster=slurm` and `hydra/launcher=submitit_slurm`.

It takes the submitit plugin's keys, but not its class. That gives all jobs of a sweep the same resources, stops waiting
at the first job that is killed, and waits for ever for one where Slurm keeps no accounts.
"""

import os
import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from rlhf.cluster.slurm import SlurmSettings
from rlhf.cluster.slurm_jobs import SlurmJob, run_on_slurm
from rlhf.config import task
from rlhf.config.composition import JOB_ID, Composition, as_launched, resolve_config, with_output_dir
from rlhf.config.starting import make_launch
from rlhf.config.submitit_keys import PASSTHROUGH_KEYS
from rlhf.config.validation import validate
from rlhf.errors import AlreadyReportedError, JobFailed


class SlurmLauncher(Launcher):
    """Submits each job with the resources of its own `cluster` keys. A job for another cluster runs in this process."""

    def __init__(self, **keys: Any) -> None:
        self._passthrough: Any = OmegaConf.to_object(
            DictConfig({key: keys[key] for key in PASSTHROUGH_KEYS if key in keys})
        )

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        results: dict[int, JobReturn] = {}
        queued: dict[int, SlurmJob] = {}
        overrides = dict(enumerate(job_overrides, initial_job_idx))
        for number, lines in overrides.items():
            config, composition = self._compose(lines, number, JOB_ID)
            composition.check_complete()
            job = validate(composition)
            if isinstance(job.cluster, SlurmSettings) and not job.dry_run:
                import cloudpickle

                work = partial(
                    _run_in_task, cloudpickle.dumps((self._context, self._task, config, Singleton.get_state()))
                )
                queued[number] = job.cluster.job(replace(make_launch(composition, job), work=work))
            else:
                results[number] = _run(self._context, self._task, config, str(number))
        ends = run_on_slurm(list(queued.values()), self._passthrough) if queued else []
        for number, (job_id, has_succeeded) in zip(queued, ends, strict=True):
            results[number] = self._result(overrides[number], number, job_id, has_succeeded)
        return [results[number] for number in overrides]

    def _compose(self, lines: Sequence[str], number: int, job_id: str) -> tuple[DictConfig, Composition]:
        config = self._context.config_loader.load_sweep_config(self._config, list(lines))
        with as_launched(config, number, job_id) as hydra:
            return config, with_output_dir(resolve_config(config, hydra), hydra)

    def _result(self, lines: Sequence[str], number: int, job_id: str, has_succeeded: bool) -> JobReturn:
        config, composition = self._compose(lines, number, job_id)
        result = JobReturn(list(lines), config, status=JobStatus.COMPLETED if has_succeeded else JobStatus.FAILED)
        if has_succeeded:
            result.return_value = task.read_sweep_metric(composition, config.hydra)
        else:
            task.failed.append(composition.values["output_dir"])
            result.return_value = JobFailed(task.failed[-1], "")
        return result


def _run(context: HydraContext, function: TaskFunction, config: DictConfig, job_id: str) -> JobReturn:
    config.hydra.job.id = job_id
    return run_job(function, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)


def _run_in_task(pickled: bytes) -> None:
    """Runs as each rank. The config was composed at submission, so it is the same on every rank and after a requeue."""
    context, function, config, singletons = pickle.loads(pickled)
    Singleton.set_state(singletons)
    setup_globals()
    array = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    result = _run(context, function, config, "_".join(array) if all(array) else os.environ["SLURM_JOB_ID"])
    if result.status == JobStatus.FAILED:
        try:
            result.return_value  # noqa: B018
        except JobFailed:
            raise AlreadyReportedError from None
