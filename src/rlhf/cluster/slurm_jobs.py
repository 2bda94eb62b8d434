"""Submits jobs to Slurm through submitit, runs a rank in each of their tasks, and waits for them."""

import itertools
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.cluster.base import Launch
from rlhf.cluster.rank_info import STORE
from rlhf.cluster.ray import RaySettings
from rlhf.cluster.slurm_ray import run_on_ray
from rlhf.errors import UserError
from rlhf.process_log import exit_status

log = logging.getLogger(__name__)

OUT_OF_TIME = 128 + signal.SIGUSR2  # the status of a run that has saved at the warning signal
_ERROR = re.compile(r"^Error: (?!Stopped by SIGUSR2)(.*?)\n(?=srun|slurmstepd|submitit|\Z)", re.DOTALL | re.MULTILINE)
_RAY_LOG_PREFIX = re.compile(r"^(?:\x1b\[\d+m)?\(\w+ pid=[^)]*\)(?:\x1b\[0m)? ", re.MULTILINE)
_POLL_SECONDS = (1.0, 30.0)  # at first, and at most


@dataclass(frozen=True)
class SlurmJob:
    """A job that is ready to submit.

    `parameters` are those of submitit's SlurmExecutor, and `ray` describes a Ray inside the allocation, if there is
    one.
    """

    launch: Launch
    parameters: dict[str, Any]
    max_requeues: int
    ray: RaySettings | None


def run_on_slurm(jobs: Sequence[SlurmJob], plugin: Mapping[str, Any] | None = None) -> list[tuple[str, bool]]:
    """Submits all jobs and waits for them. Returns each one's id in Slurm, and whether it succeeded.

    `plugin` holds the keys of Hydra's launcher that `cluster` has none for.
    """
    if any(job.ray for job in jobs):
        # Slurm hands the environment to every node, so they share a token that is in no file of the run.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    submitted = []
    for _, alike in itertools.groupby(jobs, lambda job: job.parameters):
        for job, handle in _submit(list(alike), dict(plugin or {})):
            folder = job.launch.output_dir.replace("%j", handle.job_id)
            log.info("Slurm job %s works in %s, and logs to %s.", handle.job_id, folder, handle.paths.folder)
            submitted.append(handle)
    ids = [handle.job_id for handle in submitted]
    log.info("Waiting. Leaving doesn't cancel anything; this does: scancel %s", " ".join(ids))
    _wait(ids)
    return [(handle.job_id, _has_succeeded(handle)) for handle in submitted]


def _submit(jobs: Sequence[SlurmJob], plugin: dict[str, Any]) -> list[tuple[SlurmJob, Any]]:
    """Submits jobs that need the same resources as one job array, and returns each with submitit's handle for it."""
    import submitit

    shared = os.path.commonpath([Path(job.launch.output_dir).expanduser().absolute() for job in jobs])
    folder = str(plugin.pop("submitit_folder", "")) or str(Path(shared, "slurm"))
    if re.search(r"%(?!j$)|[\\\x00-\x1f]", folder):
        raise UserError(f"output_dir: Slurm can't log to {folder}. Give a folder without % or \\ in its path.")
    parameters = jobs[0].parameters | {"stderr_to_stdout": True} | plugin
    parameters["srun_args"] = [*jobs[0].parameters["srun_args"], *(plugin.get("srun_args") or ())]
    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(**parameters)
    try:
        return list(zip(jobs, executor.submit_array([partial(_run_task, job) for job in jobs]), strict=True))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {' '.join(str(error).split())}\nCheck the cluster keys.") from error


def become_rank() -> None:
    """Gives a task of submitit the environment variables of a rank."""
    import submitit

    job = submitit.JobEnvironment()
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    if job.num_nodes == 1:
        start = f"{job.job_id}-{_restarts()}-{job.paths.submitted_pickle.stat().st_mtime_ns}"
        os.environ[STORE] = str(Path(tempfile.gettempdir(), f"rlhf-{start}"))


def take_over_signals() -> Any:
    """Leaves the signals to the run, which saves at them. Returns submitit's handler, which requeues without saving.

    srun repeats signals, and a late one mustn't bring that handler back in. An early SIGTERM ends the task.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _run_task(job: SlurmJob) -> None:
    """Runs in each task. After a save at the warning signal, the first task requeues the job."""
    import submitit

    task, work = submitit.JobEnvironment(), job.launch.work
    if job.ray is None:
        become_rank()
    else:
        work = partial(
            run_on_ray, job.ray, job.launch, task, submitit.helpers.TorchDistributedEnvironment().master_port
        )
    take_over_signals()
    status = exit_status(work)
    if status == OUT_OF_TIME and task.global_rank:
        return  # a failure would make srun end the first task before it has requeued
    if status == OUT_OF_TIME and _restarts() < job.max_requeues:
        print(f"Requeueing, {_restarts() + 1} of at most {job.max_requeues} times.", flush=True)
        subprocess.run(["scontrol", "requeue", task.job_id], check=True)
    elif status == OUT_OF_TIME:
        print(f"Error: Out of time, and cluster.max_requeues={job.max_requeues} is used up.", flush=True)
    if status:
        sys.exit(status)


def _wait(ids: Sequence[str]) -> None:
    """Waits until the jobs have left the queue. It asks squeue, since submitit's sacct needs an accounting database."""
    pause, longest = _POLL_SECONDS
    arrays = ",".join({job.partition("_")[0] for job in ids})
    while True:
        queue = subprocess.run(
            ["squeue", "--noheader", "--format=%i", "--jobs", arrays], capture_output=True, text=True
        )
        if "Invalid job id" in queue.stderr or not (queue.returncode or queue.stdout.strip()):
            return
        time.sleep(pause)
        pause = min(longest, pause * 1.05)


def _logs(job: Any) -> list[Path]:
    """Lists each task's log of errors. There is none where errors go to its output, and then that is listed."""
    paths = [job.task(task).paths for task in range(job.num_tasks)]
    return [Path(each.stderr if each.stderr.exists() else each.stdout) for each in paths]


def _has_succeeded(job: Any) -> bool:
    """Says whether a finished job succeeded. If it didn't, this logs the first error in its tasks' output."""
    from submitit.core.utils import pickle_load

    result = job.task(0).paths.result_pickle
    with suppress(OSError):
        list(result.parent.iterdir())  # makes NFS forget that the file was missing
        if pickle_load(result)[0] == "success":
            return True
    texts = (_RAY_LOG_PREFIX.sub("", path.read_text(errors="replace")) for path in _logs(job) if path.exists())
    errors = (found[1] for text in texts for found in _ERROR.finditer(text))
    log.error("Slurm job %s didn't finish: %s", job.job_id, next(errors, "see its log."))
    return False
