"""Works out how much memory a Slurm job should ask for, since a cluster's default is often a few GB."""

import re
import subprocess

_USABLE = 0.9  # a site may keep some of a node's memory for the system
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)")


def gpus_in(resources: str) -> int:
    """Counts the GPUs in a text of Slurm's generic resources, such as `gpu:h100:8(S:0-1),tmp:1`."""
    return sum(map(int, _GPUS.findall(resources)))


def memory_share(partition: str | None, cpus: int, gpus: int) -> int:
    """Returns, in MB, the share of a node's memory that goes with the job's share of its GPUs, or else of its CPUs.

    The node that gives least decides, so that asking for memory rules no node out. It is 0 where Slurm doesn't say.
    """
    command = ["sinfo", "--noheader", "--exact", "--all", "--format=%P|%m|%c|%G"]
    shares = []
    for line in subprocess.run(command, capture_output=True, text=True).stdout.splitlines():
        name, megabytes, node_cpus, resources = line.split("|", 3)
        is_chosen = name.removesuffix("*") in partition.split(",") if partition else name.endswith("*")
        if is_chosen and int(node_cpus) >= max(1, cpus) and gpus_in(resources) >= gpus:
            shares.append(int(megabytes) * (gpus / gpus_in(resources) if gpus else cpus / int(node_cpus)))
    return int(_USABLE * min(shares, default=0))
