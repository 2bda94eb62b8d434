"""Estimates the disk space that a run's checkpoints and exported model take, and checks that it is free."""

import itertools
import logging
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rlhf.algorithms.base import Requirements
from rlhf.errors import UserError
from rlhf.memory.advice import SAFE_SHARE
from rlhf.memory.hardware import in_gigabytes
from rlhf.models.pretrained import Pretrained, stated_dtype
from rlhf.models.settings import SaveDtype
from rlhf.strategies.whole_weights import StateBytes

log = logging.getLogger(__name__)

_FP32 = 4


@dataclass(frozen=True)
class DiskPlan:
    """All that decides how much more a run writes than its folder already holds. Sizes are in bytes."""

    checkpoint: float
    export: float
    existing: tuple[float, ...]  # the folder's checkpoints, oldest first
    steps_done: int
    steps: int
    every: int | None
    saves_by_time: bool
    keep: int | None
    keeps_best: bool

    @property
    def least(self) -> float:
        """The peak if only those checkpoints are written that must be, and the best one is among the newest."""
        by_steps = (self.steps - 1) // self.every - self.steps_done // self.every if self.every else 0
        return self._peak(by_steps + 1 if self.steps > self.steps_done else 0, self.keep)

    @property
    def most(self) -> float:
        """The peak if the clock or a new best calls for a checkpoint at every step."""
        if not (self.saves_by_time or self.keeps_best):
            return self.least
        return max(self.least, self._peak(self.steps - self.steps_done, self.keep and self.keep + self.keeps_best))

    def _peak(self, saves: int, keep: int | None) -> float:
        """Returns the most space that is needed at once, beyond what the existing checkpoints take.

        Older checkpoints are deleted only once a new one is whole, and the export comes after the last.
        """
        if keep is None:
            return max(0, saves) * self.checkpoint + self.export
        held, peak = list(self.existing), 0.0
        for _ in range(min(saves, keep + 1)):  # after so many, every save is like the one before
            peak = max(peak, sum(held) + self.checkpoint)
            held = [*held, self.checkpoint][-keep:]
        return max(0.0, max(peak, sum(held[-keep:]) + self.export) - sum(self.existing))


def checkpoint_bytes(policy: Pretrained, requirements: Requirements, is_scorer: bool, state: StateBytes) -> float:
    """A checkpoint holds what is trained, in fp32 and with its optimizer's state, any average, and frozen towers."""

    def with_state(model: Pretrained, is_scorer: bool) -> float:
        trained = _trained_parameters(model, is_scorer)
        return _FP32 * trained + state.total(trained, model.size.in_layers(trained))

    critics = sum(with_state(model, is_scorer=True) for model in requirements.trained.values())
    average = _FP32 * requirements.has_average * _trained_parameters(policy, is_scorer)
    itemsize = (stated_dtype(policy.config) or torch.float32).itemsize
    towers = 0 if policy.settings.lora.rank else itemsize * _frozen_towers(policy)
    return with_state(policy, is_scorer) + average + towers + critics


def export_bytes(policy: Pretrained, requirements: Requirements, is_scorer: bool, save_dtype: SaveDtype) -> float:
    """The export is the whole model and any adapter, and the same again for a moving average."""
    original = stated_dtype(policy.config)  # if only the weights' files tell it, the smaller size is assumed
    each = {"fp32": _FP32, "bf16": 2, "original": original.itemsize if original else 2}[save_dtype]
    return (1 + requirements.has_average) * (
        each * _model_parameters(policy, is_scorer) + _FP32 * _adapter_parameters(policy)
    )


def _trained_parameters(model: Pretrained, is_scorer: bool) -> float:
    return _adapter_parameters(model) or _model_parameters(model, is_scorer) - _frozen_towers(model)


def _frozen_towers(model: Pretrained) -> float:
    return 0 if model.settings.trains_vision else model.size.towers


def _adapter_parameters(model: Pretrained) -> float:
    return model.settings.lora.rank * model.size.adapter_per_rank


def _model_parameters(model: Pretrained, is_scorer: bool) -> float:
    """A critic or a reward model drops the language model's head, unless that is the embeddings' matrix too."""
    is_tied = any(
        getattr(part, "tie_word_embeddings", False) for part in (model.config, model.config.get_text_config())
    )
    return model.size.parameters - (model.size.head if is_scorer and not is_tied else 0)


@dataclass(frozen=True)
class Disk:
    """One file system, and what the run will write to it."""

    path: Path
    free: float
    plan: DiskPlan
    export_in_bf16: float


def free_bytes(path: Path) -> float:
    """Returns the free space, or infinity if the file system states no size, as some mounted object stores don't."""
    with suppress(OSError):
        if (usage := shutil.disk_usage(nearest_existing(path))).total:
            return usage.free
    return math.inf


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def bytes_in(folders: Iterable[Path]) -> int:
    total = 0
    for folder in folders:
        with suppress(OSError):  # another run may be at work there, which the folder's lock will show
            total += sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return total


def expect_disk_space(disks: Iterable[Disk], is_binding: bool) -> None:
    """Refuses a run that is sure to fill a disk, and warns of one that might."""
    for disk in disks:
        plan = disk.plan
        if plan.most <= SAFE_SHARE * disk.free:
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
    """Returns the mildest overrides with which even the greatest need fits, or none if no such overrides exist."""
    plan = disk.plan
    options: list[tuple[str, dict[str, Any]]] = [
        *((f"checkpoint.keep={keep}", {"keep": keep}) for keep in (2, 1) if keep < (plan.keep or math.inf)),
        ("model.save_dtype=bf16", {"export": disk.export_in_bf16}),
        ("checkpoint.keep_best=null", {"keeps_best": False}),
        ("checkpoint.every=null checkpoint.every_minutes=null", {"every": None, "saves_by_time": False}),
    ]
    for chosen in _subsets(options):
        changes = {key: value for _, change in chosen for key, value in change.items()}
        if replace(plan, **changes).most <= SAFE_SHARE * disk.free:
            return [override for override, _ in chosen]
    return []


def _subsets(options: list[tuple[str, dict[str, Any]]]) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """Yields every subset, in an order that uses an option only once all subsets of the earlier ones are tried."""
    for picks in itertools.product((False, True), repeat=len(options)):
        yield list(itertools.compress(options, reversed(picks)))
