"""Saves, finds and rotates checkpoints."""

import logging
import math
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from rlhf.errors import UserError, did_you_mean, first_line
from rlhf.protocols import Ranks
from rlhf.settings import Settings
from rlhf.strategies.state import load_tensors, save_tensors
from rlhf.train import durable, manifests
from rlhf.train.learnt import Learnt
from rlhf.types import Facts, Metrics

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
STATE = "state"
DESCRIPTION = "description"
BEST = "best"
_NAME = re.compile(r"step-(\d+)")

Evaluations = dict[int, Metrics]  # by step


class CheckpointSettings(Settings):
    every: PositiveInt | None
    every_minutes: PositiveFloat | None
    keep: PositiveInt | None
    keep_best: str | None
    lower_is_better: bool | None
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
    fix = "Move that checkpoint away to resume from an earlier one, or give a new output_dir."
    return manifests.read(checkpoint / MANIFEST, Position, fix)


class Checkpoints:
    """`identity` holds whatever must stay the same for a resumed run to be the same run.

    `describe` writes the model's files other than its weights, so that a checkpoint alone can be exported.
    """

    def __init__(
        self,
        folder: Path,
        settings: CheckpointSettings,
        identity: Mapping[str, Any],
        describe: Callable[[Facts, Path], None],
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self._describe = describe
        self._folder = folder
        self._settings = settings
        self._identity = dict(identity)
        self._saved_at = time.monotonic()

    def _steps(self) -> list[int]:
        found = (_NAME.fullmatch(manifest.parent.name) for manifest in self._folder.glob(f"step-*/{MANIFEST}"))
        return sorted(int(name[1]) for name in found if name)

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def latest(self) -> Position | None:
        """Refuses a checkpoint that belongs to another run."""
        if not (steps := self._steps()):
            return None
        path = self.path(steps[-1])
        position, identity = read_manifest(path)
        manifests.expect_same_run(identity, self._identity, path, self._settings.allow_changes)
        return position

    def load(self, learnt: Learnt, position: Position) -> None:
        state, path = learnt.state(), self.path(position.step)

        def holder(part: str) -> Path:
            """A model that was placed apart has a folder of its own, with the same keys."""
            return path / f"{STATE}-{part}" if (path / f"{STATE}-{part}").is_dir() else path / STATE

        def load() -> None:
            holders = {part: holder(part) for part in {key.partition("/")[0] for key in state}}
            for folder in set(holders.values()):
                load_tensors(
                    {k: tensor for k, tensor in state.items() if holders[k.partition("/")[0]] == folder}, folder
                )

        self._ranks.each(load)
        learnt.restore(state)
        for name, model in learnt.apart.items():
            model.load(holder(name))
        log.info("Resuming after step %d.", position.step)

    def is_due(self, step: int, evaluations: Evaluations) -> bool:
        def decide() -> bool:
            every, minutes = self._settings.every, self._settings.every_minutes
            by_time = minutes is not None and time.monotonic() - self._saved_at >= minutes * 60
            is_best = step in evaluations and self._best([*self._steps(), step], evaluations) == step
            return by_time or is_best or (every is not None and step % every == 0)

        return self._ranks.first(decide)

    def expect_metric(self, evaluation: Metrics) -> None:
        if (name := self._settings.keep_best) is not None and name not in evaluation:
            raise UserError(
                f"checkpoint.keep_best: evaluations have no {name}.{did_you_mean(name, evaluation)} "
                f"They give {', '.join(evaluation)}."
            )

    def _best(self, steps: Sequence[int], evaluations: Evaluations) -> int | None:
        """The earliest wins a tie."""
        if (name := self._settings.keep_best) is None:
            return None
        lower = self._settings.lower_is_better
        sign = -1 if (name.endswith("loss") if lower is None else lower) else 1
        values = {step: evaluations.get(step, {}).get(name) for step in steps}
        scores = {step: sign * value for step, value in values.items() if value is not None and math.isfinite(value)}
        return max(scores, key=scores.__getitem__, default=None)

    def save(self, learnt: Learnt, position: Position, evaluations: Evaluations, facts: Callable[[], Facts]) -> None:
        """A step that is saved already stays as it is. Older checkpoints go only once the new one is whole."""
        if position.step not in self._ranks.first(self._steps):
            self._write(learnt, position, facts())
        self._ranks.first(lambda: self._rotate(evaluations))

    def _write(self, learnt: Learnt, position: Position, facts: Facts) -> None:
        path, state = self.path(position.step), learnt.state()

        @_explained(path)
        def begin() -> Path:
            for leftover in self._folder.glob(f"step-*{durable.PARTIAL}"):
                shutil.rmtree(leftover)
            return durable.draft_of(path)

        @_explained(path)
        def finish() -> None:
            self._describe(facts, draft / DESCRIPTION)
            (draft / MANIFEST).write_text(manifests.text_of(position, self._identity), encoding="utf-8")
            durable.publish(draft, path)

        draft = self._ranks.first(begin)
        try:
            self._ranks.each(_explained(path)(lambda: save_tensors(state, draft / STATE, self._ranks.size == 1)))
            for name, model in learnt.apart.items():
                model.save(draft / f"{STATE}-{name}")
            self._ranks.first(finish)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        log.info("Saved %s.", path)
        self._saved_at = time.monotonic()

    def _rotate(self, evaluations: Evaluations) -> None:
        steps = self._steps()
        if (best := self._best(steps, evaluations)) is not None:
            try:
                durable.link(self._folder / BEST, self.path(best).name)
            except OSError as error:
                log.warning(
                    "The best is step %d, but %s can't link to it: %s.", best, self._folder / BEST, error.strerror
                )
        elif (self._folder / BEST).is_symlink():  # an earlier run's choice stays until another is made
            best = next((step for step in steps if self.path(step).resolve() == (self._folder / BEST).resolve()), None)
        for step in steps[: -self._settings.keep] if self._settings.keep else []:
            if step != best:
                durable.remove(self.path(step))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Can't write {path}: {first_line(error)}\n"
            "Earlier checkpoints are untouched. Make room, then run the same command again."
        ) from error
