"""Saves, finds and rotates checkpoints."""

import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from rlhf.errors import UserError, first_line
from rlhf.protocols import Learner
from rlhf.settings import Settings
from rlhf.train import durable

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE = "state"
DESCRIPTION = "description"
_NAME = re.compile(r"step-(\d+)")


class CheckpointSettings(Settings):
    every: PositiveInt | None
    every_minutes: PositiveFloat | None
    keep: PositiveInt | None
    allow_changes: bool


@dataclass(frozen=True)
class Position:
    """Where a run stands after a finished step. The schedule and all randomness follow from `step`."""

    step: int
    planned_steps: int
    source: dict[str, Any]
    stalled_steps: int = 0  # the latest steps in a row without a finite gradient


def read_manifest(checkpoint: Path) -> tuple[Position, dict[str, Any]]:
    if not (checkpoint / MANIFEST).is_file():
        raise UserError(f"{checkpoint} is no checkpoint: it has no {MANIFEST}. Give a run's checkpoints/step-N.")
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{checkpoint} has format version {manifest['format_version']}. Upgrade rlhf to read it.")
        return Position(**manifest["position"]), dict(manifest["identity"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{checkpoint / MANIFEST} is damaged: {first_line(error)}\n"
            "Move that checkpoint away to resume from an earlier one, or give a new output_dir."
        ) from error


class Checkpoints:
    """`identity` holds whatever must stay the same for a resumed run to be the same run.

    `describe` writes the model's files other than its weights, so that a checkpoint alone can be exported.
    """

    def __init__(
        self, folder: Path, settings: CheckpointSettings, identity: Mapping[str, Any], describe: Callable[[Path], None]
    ) -> None:
        self._describe = describe
        self._folder = folder
        self._settings = settings
        self._identity = dict(identity)
        self._saved_at = time.monotonic()

    def _steps(self) -> list[int]:
        found = (_NAME.fullmatch(manifest.parent.name) for manifest in self._folder.glob(f"step-*/{MANIFEST}"))
        return sorted(int(name[1]) for name in found if name)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def latest(self) -> Position | None:
        """Refuses a checkpoint that belongs to another run."""
        if not (steps := self._steps()):
            return None
        path = self._path(steps[-1])
        position, identity = read_manifest(path)
        self._compare(identity, path)
        return position

    def _compare(self, saved: Mapping[str, Any], path: Path) -> None:
        def shown(settings: Mapping[str, Any], key: str) -> str:
            return json.dumps(settings[key], ensure_ascii=False) if key in settings else "unset"

        changes = "".join(
            f"\n  {key}: {shown(saved, key)} -> {shown(self._identity, key)}"
            for key in {**saved, **self._identity}
            if shown(saved, key) != shown(self._identity, key)
        )
        if changes and not self._settings.allow_changes:
            raise UserError(
                f"{path} belongs to a run that differs from this one:{changes}\n"
                "Give a new output_dir to start afresh, or checkpoint.allow_changes=true to resume all the same."
            )
        if changes:
            log.warning("Resuming with changes:%s", changes)

    def load(self, policy: Learner, position: Position) -> None:
        policy.load(self._path(position.step) / STATE)
        log.info("Resuming after step %d.", position.step)

    def is_due(self, step: int) -> bool:
        every, minutes = self._settings.every, self._settings.every_minutes
        by_time = minutes is not None and time.monotonic() - self._saved_at >= minutes * 60
        return by_time or (every is not None and step % every == 0)

    def save(self, policy: Learner, position: Position) -> None:
        """Does nothing for a step that is saved already. Older checkpoints go only once the new one is whole."""
        if position.step in self._steps():
            return
        for leftover in self._folder.glob(f"step-*{durable.PARTIAL}"):
            shutil.rmtree(leftover)
        manifest = {"format_version": FORMAT_VERSION, "position": asdict(position), "identity": self._identity}
        path = self._path(position.step)
        try:
            with durable.new_folder(path) as draft:
                policy.save(draft / STATE)
                self._describe(draft / DESCRIPTION)
                (draft / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        except OSError as error:
            raise UserError(
                f"Can't write {path}: {first_line(error)}\n"
                "Earlier checkpoints are untouched. Make room, then run the same command again."
            ) from error
        log.info("Saved %s.", path)
        self._saved_at = time.monotonic()
        if self._settings.keep is not None:
            for step in self._steps()[: -self._settings.keep]:
                durable.remove(self._path(step))
