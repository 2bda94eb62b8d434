"""Holds what a run will write against the free space of the disks that it writes to."""

import itertools
import logging
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhf.algorithms.base import AlgorithmSettings
from rlhf.errors import UserError
from rlhf.memory.advice import ROOMY
from rlhf.memory.disk import DiskPlan, checkpoint_bytes, export_bytes
from rlhf.memory.hardware import in_gigabytes
from rlhf.models.pretrained import Pretrained
from rlhf.train import durable
from rlhf.train.job import Job
from rlhf.train.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Disk:
    """One file system, and what the run will write to it."""

    path: Path
    free: float
    plan: DiskPlan
    export_in_bf16: float


def disks_of(
    job: Job, algorithm: AlgorithmSettings[Any], policy: Pretrained, folder: RunFolder, steps: int
) -> list[Disk]:
    """There are two where checkpoints/ is a link to another file system."""
    described = policy, algorithm.requirements(policy), algorithm.heads in ("scores", "steps")
    numbers = ((path.name.removeprefix("step-"), path) for path in folder.checkpoints.glob("step-*"))
    saved = dict(sorted((int(number), path) for number, path in numbers if number.isdecimal()))
    steps_done, settings = max(saved, default=0), job.checkpoint
    is_exported = steps_done >= steps and folder.model.exists()
    plan = DiskPlan(
        checkpoint=checkpoint_bytes(*described),
        export=0 if is_exported else export_bytes(*described, job.model.save_dtype),
        existing=tuple(_bytes_in([path]) for path in saved.values()),
        steps_done=steps_done,
        steps=steps,
        every=settings.every,
        saves_by_time=settings.every_minutes is not None,
        keep=settings.keep,
        keeps_best=settings.keep_best is not None,
    )
    in_bf16 = min(plan.export, export_bytes(*described, "bf16"))
    # What a killed run left half-written is deleted before its like is written again.
    leftovers = _bytes_in(folder.checkpoints.glob(f"step-*{durable.PARTIAL}"))
    model_leftovers = _bytes_in(folder.path.glob(f"{folder.model.name}{durable.PARTIAL}"))
    if _nearest(folder.checkpoints).stat().st_dev == _nearest(folder.path).stat().st_dev:
        return [Disk(folder.path, free_bytes(folder.path) + leftovers + model_leftovers, plan, in_bf16)]
    return [
        Disk(folder.checkpoints, free_bytes(folder.checkpoints) + leftovers, replace(plan, export=0), 0),
        Disk(folder.path, free_bytes(folder.path) + model_leftovers, replace(plan, checkpoint=0, existing=()), in_bf16),
    ]


def free_bytes(path: Path) -> float:
    """Infinite where a file system doesn't tell its size, as some mounted object stores don't."""
    with suppress(OSError):
        if (usage := shutil.disk_usage(_nearest(path))).total:
            return usage.free
    return math.inf


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def _bytes_in(folders: Iterable[Path]) -> int:
    total = 0
    for folder in folders:
        with suppress(OSError):  # another run may be at work there, which the folder's lock will show
            total += sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return total


def expect_disk_space(disks: Iterable[Disk], is_binding: bool) -> None:
    """Refuses a run that is sure to fill a disk, and warns of one that might."""
    for disk in disks:
        plan = disk.plan
        if plan.most <= ROOMY * disk.free:
            continue
        is_sure = plan.least > disk.free
        sizes = {"a checkpoint is": plan.checkpoint, "the exported model is": plan.export}
        parts = " and ".join(f"{name} {in_gigabytes(size)} GB" for name, size in sizes.items() if size)
        need = f"at least {in_gigabytes(plan.least)}" if is_sure else f"up to {in_gigabytes(plan.most)}"
        overrides = " ".join(_fitting_overrides(disk))
        message = f"it needs {need} GB in {disk.path}, where {in_gigabytes(disk.free)} GB are free ({parts}).\n"
        message += "Make room, or give another output_dir." + (f" This would fit: {overrides}" if overrides else "")
        if is_sure and is_binding:
            raise UserError(f"This run can't be saved: {message}\nTo try all the same: memory.check=false")
        log.warning("This run may fill its disk: %s", message)


def _fitting_overrides(disk: Disk) -> list[str]:
    """The mildest overrides with which even the greatest need fits."""
    plan = disk.plan
    options: list[tuple[str, dict[str, Any]]] = [
        *((f"checkpoint.keep={keep}", {"keep": keep}) for keep in (2, 1) if keep < (plan.keep or math.inf)),
        ("model.save_dtype=bf16", {"export": disk.export_in_bf16}),
        ("checkpoint.keep_best=null", {"keeps_best": False}),
        ("checkpoint.every=null checkpoint.every_minutes=null", {"every": None, "saves_by_time": False}),
    ]
    for chosen in _subsets(options):
        changes = {key: value for _, change in chosen for key, value in change.items()}
        if replace(plan, **changes).most <= ROOMY * disk.free:
            return [override for override, _ in chosen]
    return []


def _subsets(options: list[tuple[str, dict[str, Any]]]) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """In an order in which an option appears only once every subset of the earlier ones has been tried."""
    for picks in itertools.product((False, True), repeat=len(options)):
        yield list(itertools.compress(options, reversed(picks)))
