"""What is decided about a job on Ray before Ray itself is imported."""

import os
from dataclasses import dataclass

OWN_CPUS = 256  # a Ray of our own shares its nodes with nobody, and its CPUs are only a count


def prepare_for_ray(is_one_machine: bool) -> None:
    """Sets variables that Ray reads when it is imported. On one machine, they keep it listening on loopback."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    for name in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
        os.environ.setdefault(name, "0")  # or a Ray of our own would start a process for each CPU
    if shown := os.environ.get("ROCR_VISIBLE_DEVICES"):  # as Slurm sets it; Ray won't start without HIP's, within it
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(len(shown.split(","))))))
    if is_one_machine:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


@dataclass(frozen=True)
class TrainerNodes:
    """The nodes that the trainer asks Ray for, from the `cluster` keys of the same names."""

    count: int
    gpus: int | None  # of each. None if no number was given, and this machine has no GPU to go by
    wait_minutes: float
    max_restarts: int
    variables: tuple[str, ...]
