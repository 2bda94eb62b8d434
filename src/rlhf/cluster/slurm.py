"""Submits jobs to Slurm through submitit, with a task for each rank, and waits for them."""

import itertools
import logging
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from rlhf.cluster.base import ClusterSettings, Launch
from rlhf.cluster.ray import ApartSettings, RaySettings
from rlhf.cluster.seat import STORE
from rlhf.cluster.slurm_memory import memory_share
from rlhf.cluster.slurm_ray import run_on_ray
from rlhf.errors import UserError, require
from rlhf.messages import exit_status
from rlhf.protocols import Hosts, Ranks

log = logging.getLogger(__name__)

# submitit writes these into a shell script, where a line break would start a command.
Word = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
_TIME = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")
_ERROR = re.compile(r"^Error: (?!Stopped by SIGUSR2)(.*?)\n(?=srun|slurmstepd|submitit|\Z)", re.DOTALL | re.MULTILINE)
_RAYS_PREFIX = re.compile(r"^(?:\x1b\[\d+m)?\(\w+ pid=[^)]*\)(?:\x1b\[0m)? ", re.MULTILINE)
_OUT_OF_TIME = 128 + signal.SIGUSR2
_SECONDS_BETWEEN_LOOKS = (1.0, 30.0)


class SlurmSettings(ClusterSettings):
    nodes: PositiveInt
    spare_nodes: NonNegativeInt
    gpus_per_node: NonNegativeInt
    apart: ApartSettings
    cpus_per_process: PositiveInt | None
    partition: Word | None
    account: Word | None
    time: PositiveInt
    save_seconds: int = Field(gt=0, lt=1 << 16)
    max_requeues: NonNegativeInt
    options: dict[Word, bool | Word]

    @field_validator("time", mode="before")
    @classmethod
    def _in_minutes(cls, given: object) -> object:
        if isinstance(given, str) and not given.isdecimal():
            if (found := _TIME.fullmatch(given)) is None:
                raise ValueError("it should be minutes, or [DAYS-]HOURS:MINUTES:SECONDS")
            days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
            return (days * 24 + hours) * 60 + minutes + (seconds > 0)
        return given

    @property
    def ray(self) -> RaySettings | None:
        """Of a Ray inside the allocation, if the job needs one."""
        if not (self.spare_nodes or self.roles_apart):
            return None
        alike = {name: value for name, value in self if name in RaySettings.model_fields}
        return RaySettings(**alike, address=None, max_restarts=0, wait_minutes=1)

    def hosts(self, ranks: Ranks) -> Hosts:
        return super().hosts(ranks) if self.ray is None else self.ray.hosts(ranks)

    def size(self, default: Callable[[int], int], engines_are_apart: bool, visible_gpus: int) -> int:
        if self.save_seconds + 60 >= 60 * self.time:  # Slurm may signal a minute early
            raise UserError(f"cluster.time leaves no time before cluster.save_seconds={self.save_seconds}. Raise it.")
        size = self.nodes * self._on_a_node(self.gpus_per_node, default, engines_are_apart and not self.spare_nodes)
        wanted, asked = (
            size + sum(count for _, count in self.apart) + engines_are_apart,
            (self.nodes + self.spare_nodes) * self.gpus_per_node,
        )
        if 0 < asked < wanted:
            raise UserError(
                f"The trainer and what is apart need {wanted} GPUs or more, but the job would have {asked}. "
                "Raise cluster.spare_nodes, or lower cluster.processes."
            )
        return size

    def check(self) -> None:
        require("submitit", "slurm", "cluster=slurm")
        if self.ray is not None:
            require("ray", "ray", "cluster.spare_nodes or cluster.apart")
        if shutil.which("sbatch") is None:
            raise UserError("cluster=slurm: there is no sbatch here. Run this on the cluster's login node.")

    def run(self, launches: Sequence[Launch]) -> list[Launch]:
        self.check()
        if self.ray is not None:
            # Slurm hands the environment to every node, so they share a token that is in no file of the run.
            os.environ.setdefault("RAY_AUTH_MODE", "token")
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
        jobs = [
            job for _, alike in itertools.groupby(launches, lambda each: each.processes) for job in self._submit(alike)
        ]
        ids = [job.job_id for job in jobs]
        for job, launch in zip(jobs, launches, strict=True):
            log.info("Slurm job %s works in %s, and logs to %s.", job.job_id, launch.output_dir, _logs(job)[0])
        log.info("Waiting. Leaving doesn't cancel anything; this does: scancel %s", " ".join(ids))
        _wait(ids)
        return [launch for job, launch in zip(jobs, launches, strict=True) if not _has_succeeded(job)]

    def _submit(self, alike: Any) -> list[Any]:
        """Several go as one array."""
        import submitit

        launches: list[Launch] = list(alike)
        folder = Path(os.path.commonpath([Path(each.output_dir).expanduser().absolute() for each in launches]), "slurm")
        if re.search(r"[%\\\x00-\x1f]", str(folder)):
            raise UserError(f"output_dir: Slurm can't log to {folder}. Give a folder without % or \\ in its path.")
        processes = launches[0].processes // self.nodes
        cpus = self.cpus_per_process or (8 * self.gpus_per_node // processes or 1)
        tasks = processes if self.ray is None else 1
        options = {name.replace("-", "_"): value for name, value in self.options.items()}
        task_cpus = int(options.pop("cpus_per_task", 0) or cpus * processes // tasks)
        if not options.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"}:
            megabytes = memory_share(self.partition, task_cpus * tasks, self.gpus_per_node)
            options["mem"] = f"{megabytes}M" if megabytes else False
        executor = submitit.SlurmExecutor(folder, self.max_requeues)
        executor.update_parameters(
            **self.model_dump(include={"partition", "account", "time"}),
            job_name="rlhf",
            nodes=self.nodes + self.spare_nodes,
            ntasks_per_node=tasks,
            gpus_per_node=self.gpus_per_node or None,
            cpus_per_task=task_cpus,
            signal_delay_s=self.save_seconds,
            stderr_to_stdout=True,
            srun_args=[
                "--kill-on-bad-exit=1",
                f"--cpus-per-task={task_cpus}",
            ],  # Slurm 22.05 and 23.02 don't pass it on
            additional_parameters={"requeue": True} | {k: v for k, v in options.items() if v is not False},
        )
        try:
            return list(executor.submit_array([partial(_be_task, self, each) for each in launches]))
        except submitit.core.utils.FailedJobError as error:
            raise UserError(
                f"Slurm refused the job: {' '.join(str(error).split())}\nCheck the cluster keys."
            ) from error


def _be_task(settings: SlurmSettings, launch: Launch) -> None:
    """submitit would requeue at its signal, without saving. The run takes the signal instead, and requeues after."""
    import submitit

    job, restarts = submitit.JobEnvironment(), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    max_requeues, work = settings.max_requeues, launch.work
    ranks = submitit.helpers.TorchDistributedEnvironment()
    if settings.ray is not None:
        work = partial(run_on_ray, settings.ray, launch, job, ranks.master_port)
    else:
        ranks.export(set_cuda_visible_devices=False, overwrite=True)
        if job.num_nodes == 1:
            start = f"{job.job_id}-{restarts}-{job.paths.submitted_pickle.stat().st_mtime_ns}"
            os.environ[STORE] = str(Path(tempfile.gettempdir(), f"rlhf-{start}"))
    # srun repeats signals, and a late one mustn't bring submitit's handler back in. An early one ends the task.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    status = exit_status(work)
    if status == _OUT_OF_TIME and job.global_rank:
        return  # a failure would make srun end the first task before it has requeued
    if status == _OUT_OF_TIME and restarts < max_requeues:
        print(f"Requeueing, {restarts + 1} of at most {max_requeues} times.", flush=True)
        subprocess.run(["scontrol", "requeue", job.job_id], check=True)
    elif status == _OUT_OF_TIME:
        print(f"Error: Out of time, and cluster.max_requeues={max_requeues} is used up.", flush=True)
    if status:
        sys.exit(status)


def _wait(ids: Sequence[str]) -> None:
    """By squeue, since submitit asks sacct, which needs an accounting database."""
    pause, longest = _SECONDS_BETWEEN_LOOKS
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
    return [Path(job.task(task).paths.stdout) for task in range(job.num_tasks)]


def _has_succeeded(job: Any) -> bool:
    from submitit.core.utils import pickle_load

    result = job.task(0).paths.result_pickle
    with suppress(OSError):
        list(result.parent.iterdir())  # makes NFS forget that the file was missing
        if pickle_load(result)[0] == "success":
            return True
    texts = (_RAYS_PREFIX.sub("", path.read_text(errors="replace")) for path in _logs(job) if path.exists())
    errors = (found[1] for text in texts for found in _ERROR.finditer(text))
    log.error("Slurm job %s didn't finish: %s", job.job_id, next(errors, "see its log."))
    return False
