"""The keys of `cluster=slurm`, and what they ask sbatch for. Each rank is one of the job's tasks."""

import re
import shutil
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from rlhf.cluster.base import ClusterSettings, Launch
from rlhf.cluster.ray import ApartSettings, RaySettings
from rlhf.cluster.slurm_jobs import SlurmJob, run_on_slurm
from rlhf.cluster.slurm_memory import gpus_in, memory_share
from rlhf.errors import AlreadyReportedError, UserError, require
from rlhf.protocols import Ranks, ResourcePool

# submitit writes these into a shell script, where a line break would start a command.
SingleLine = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
_TIME = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")
_CPUS_PER_GPU = 8


class SlurmSettings(ClusterSettings):
    """The settings of `cluster=slurm`, which submits the run as a Slurm job and waits for it."""

    nodes: PositiveInt
    spare_nodes: NonNegativeInt
    gpus_per_node: NonNegativeInt
    apart: ApartSettings
    cpus_per_process: PositiveInt | None
    partition: SingleLine | None
    account: SingleLine | None
    time: PositiveInt
    save_seconds: int = Field(gt=0, lt=1 << 16)
    max_requeues: NonNegativeInt
    options: dict[SingleLine, bool | SingleLine]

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
        """The settings of a Ray inside the allocation, or None if every node runs only the trainer's ranks."""
        if not (self.spare_nodes or self.roles_apart):
            return None
        common = {name: value for name, value in self if name in RaySettings.model_fields}
        return RaySettings(**common, address=None, max_restarts=0, wait_minutes=1)

    def resources(self, ranks: Ranks) -> ResourcePool:
        return super().resources(ranks) if self.ray is None else self.ray.resources(ranks)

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

    def run(self, launch: Launch) -> None:
        ((_, has_succeeded),) = run_on_slurm([self.job(launch)])
        if not has_succeeded:
            raise AlreadyReportedError

    def job(self, launch: Launch) -> SlurmJob:
        """Describes the job for submitit. With a Ray inside the allocation, a task is a whole node."""
        self.check()
        processes = launch.processes // self.nodes
        tasks = processes if self.ray is None else 1
        options: dict[str, Any] = {name.replace("-", "_"): value for name, value in self.options.items()}
        node_cpus = int(options.pop("cpus_per_gpu", 0) or _CPUS_PER_GPU) * self.gpus_per_node
        process_cpus = self.cpus_per_process or node_cpus // processes or 1
        task_cpus = int(options.pop("cpus_per_task", 0) or process_cpus * processes // tasks)
        if not options.keys() & {"mem", "mem_per_cpu", "mem_per_gpu"}:
            megabytes = memory_share(self.partition, task_cpus * tasks, self.gpus_per_node)
            options["mem"] = f"{megabytes}M" if megabytes else False
        parameters = self.model_dump(include={"partition", "account", "time"}) | {
            "job_name": "rlhf",
            "nodes": self.nodes + self.spare_nodes,
            "ntasks_per_node": tasks,
            "gpus_per_node": None if gpus_in(str(options.get("gres"))) else self.gpus_per_node or None,
            "cpus_per_task": task_cpus,
            "signal_delay_s": self.save_seconds,
            # Slurm 22.05 and 23.02 don't hand sbatch's CPUs on to srun.
            "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={task_cpus}"],
            "additional_parameters": {k: v for k, v in ({"requeue": True} | options).items() if v is not False},
        }
        return SlurmJob(launch, parameters, self.max_requeues, self.ray)
