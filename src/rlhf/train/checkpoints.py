"""Decides when a run saves a checkpoint, which one it resumes from, and which ones it keeps.

`rlhf.storage` has the formats of the files.
"""

import itertools
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from rlhf import durable
from rlhf.algorithms.base import Algorithm
from rlhf.errors import UserError
from rlhf.protocols import Learner, Ranks, Stateful
from rlhf.settings import Settings
from rlhf.storage import manifests
from rlhf.storage.background import BackgroundWrite
from rlhf.storage.manifests import DESCRIPTION, MANIFEST, STATE, find_damage
from rlhf.storage.run_folder import Evaluations
from rlhf.strategies.state import (
    RESUME_FROM_EARLIER,
    expect_finite_to_resume,
    expect_finite_to_save,
    load_tensors,
    save_tensors,
)
from rlhf.train.best_step import best_step, expect_metric
from rlhf.types import Metrics, ModelStats

log = logging.getLogger(__name__)

BEST = "best"
_DAMAGED = "damaged-"
_NAME = re.compile(r"step-(\d+)")


class CheckpointSettings(Settings):
    """The `checkpoint` keys."""

    every: PositiveInt | None
    every_minutes: PositiveFloat | None
    keep: PositiveInt | None
    keep_best: str | None
    lower_is_better: bool | None
    allow_changes: bool
    background: bool | Literal["auto"] = "auto"


@dataclass(frozen=True)
class Position:
    """Where a run stands after a finished step. The schedule and all randomness follow from `step`."""

    step: int
    planned_steps: int
    source: dict[str, Any]
    stalled_steps: int = 0  # the latest steps in a row without a finite gradient
    callbacks: dict[str, Any] = field(default_factory=dict)  # each callback's `state_dict()`, by its file.py:Name


@dataclass(frozen=True)
class _Draft:
    """A checkpoint that hasn't got its name yet. `tensors` is None unless they are written in the background."""

    folder: Path
    position: Position
    tensors: BackgroundWrite | None


class TrainState:
    """All the tensors that a checkpoint holds. The policy's keys stand alone, and any other part's follow its name."""

    def __init__(self, policy: Learner, algorithm: Algorithm) -> None:
        self._policy = policy
        self.trained_models = algorithm.trained_models
        self._parts: dict[str, Stateful] = {**algorithm.trained_models, **algorithm.callbacks}

    def state(self) -> dict[str, Tensor]:
        state = self._policy.state()
        for name, part in self._parts.items():
            state |= {f"{name}/{key}": tensor for key, tensor in part.state().items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._policy.restore(state)
        for name, part in self._parts.items():
            part.restore({key.removeprefix(f"{name}/"): t for key, t in state.items() if key.startswith(f"{name}/")})


class Checkpoints:
    """A run's checkpoints/ folder, which has a folder step-N for each checkpoint.

    `identity` holds whatever must stay the same for a resumed run to be the same run.
    `describe` writes the model's files other than its weights, so that a checkpoint alone can be exported.
    """

    def __init__(
        self,
        folder: Path,
        settings: CheckpointSettings,
        identity: Mapping[str, Any],
        describe: Callable[[ModelStats, Path], None],
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        self._describe = describe
        self._folder = folder
        self._settings = settings
        self._identity = dict(identity)
        self._saved_at = time.monotonic()
        self._damaged: list[Path] = []
        self._draft: _Draft | None = None

    def _saved_steps(self) -> list[int]:
        found = (_NAME.fullmatch(manifest.parent.name) for manifest in self._folder.glob(f"step-*/{MANIFEST}"))
        return sorted(int(name[1]) for name in found if name)

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _names(self) -> list[str]:
        """Lists the folder. A glob would take a failed listing for an empty one, and the run would start afresh."""
        with durable.reading(self._folder):
            try:
                return sorted(path.name for path in self._folder.iterdir())
            except FileNotFoundError:
                return []

    def latest(self) -> Position | None:
        """Finds the newest sound checkpoint, and refuses it if it belongs to another run. All ranks must call this.

        No file is changed: `set_aside_damaged` moves the checkpoints that were passed over.
        """
        names = self.ranks.first(self._names)
        for step in sorted((int(found[1]) for name in names if (found := _NAME.fullmatch(name))), reverse=True):
            path = self.path(step)
            log.info("Verifying %s.", path)
            if (damage := find_damage(path, self.ranks)) is None:
                return self.ranks.first(partial(self._position_in, path))
            log.warning("Can't resume from %s: %s.", path, damage)
            self._damaged.append(path)
        if self._damaged or any(name.startswith(_DAMAGED) for name in names):
            self.ranks.first(self._refuse_to_start_afresh)
        return None

    def _position_in(self, path: Path) -> Position:
        position, identity = manifests.read(path / MANIFEST, Position, RESUME_FROM_EARLIER)
        manifests.expect_same_run(identity, self._identity, path, self._settings.allow_changes)
        if _optimizer_name(identity) != _optimizer_name(self._identity):
            raise UserError(
                f"optimizer.kind: {path} holds the state of {_optimizer_name(identity)}, which no other "
                f"optimizer can take over.\nTo go on from its weights, give model.path={path} and a new output_dir."
            )
        return position

    def _refuse_to_start_afresh(self) -> None:
        raise UserError(
            f"Every checkpoint in {self._folder} is damaged, so the run can't resume. Nothing was changed.\n"
            "Put back a sound copy of one, or give a new output_dir to start afresh."
        )

    def set_aside_damaged(self) -> None:
        """Renames the checkpoints that `latest` passed over, so that they are neither rotated nor overwritten."""
        for path in self._damaged:
            names = (f"{_DAMAGED}{path.name}" + f".{number}" * (number > 1) for number in itertools.count(1))
            aside = next(self._folder / name for name in names if not (self._folder / name).exists())
            with durable.writing(aside):
                if (best := self._folder / BEST).is_symlink() and best.resolve() == path.resolve():
                    best.unlink()
                path.rename(aside)
            log.warning("Moved %s to %s, which is kept until you delete it.", path, aside)

    def load(self, train_state: TrainState, position: Position) -> None:
        """Loads the checkpoint of this position into the models and optimizers. All ranks must call this."""
        state, path = train_state.state(), self.path(position.step)

        def state_folder(part: str) -> Path:
            """Returns the folder of a part's tensors. A model that was placed apart has its own, with the same keys."""
            return path / f"{STATE}-{part}" if (path / f"{STATE}-{part}").is_dir() else path / STATE

        def load() -> None:
            folders = {part: state_folder(part) for part in {key.partition("/")[0] for key in state}}
            for folder in set(folders.values()):
                load_tensors(
                    {k: tensor for k, tensor in state.items() if folders[k.partition("/")[0]] == folder}, folder
                )
            expect_finite_to_resume(state, path)

        self.ranks.each(load)
        train_state.restore(state)
        for name, model in train_state.trained_models.items():
            model.load_remote_state(state_folder(name))
        log.info("Resuming after step %d.", position.step)

    def is_due(self, step: int, evaluations: Evaluations) -> bool:
        """Tells whether to save after this step: by the count of steps, by the clock, or as the best so far."""

        def decide() -> bool:
            every, minutes = self._settings.every, self._settings.every_minutes
            by_time = minutes is not None and time.monotonic() - self._saved_at >= minutes * 60
            steps = [*self._saved_steps(), *([self._draft.position.step] if self._draft else []), step]
            is_best = step in evaluations and self._best(steps, evaluations) == step
            return by_time or is_best or (every is not None and step % every == 0)

        return self.ranks.first(decide)

    def expect_metric(self, evaluation: Metrics) -> None:
        """Refuses a `checkpoint.keep_best` that names no metric of the evaluation."""
        expect_metric("checkpoint.keep_best", self._settings.keep_best, evaluation)

    def _best(self, steps: Sequence[int], evaluations: Evaluations) -> int | None:
        metric, lower_is_better = self._settings.keep_best, self._settings.lower_is_better
        return None if metric is None else best_step(steps, evaluations, metric, lower_is_better)

    def save(
        self,
        train_state: TrainState,
        position: Position,
        evaluations: Evaluations,
        stats: Callable[[], ModelStats],
        in_background: bool = False,
    ) -> bool:
        """Saves a checkpoint unless its step has one, and only then deletes old ones. All ranks must call this.

        Returns whether the checkpoint is new. One that is written in the background needs `publish` later.
        """
        if self._draft is not None:
            self.publish(evaluations)
        if is_new := position.step not in self.ranks.first(self._saved_steps):
            self._draft = self._write(train_state, position, stats(), in_background)
        if not in_background:
            self.publish(evaluations)
        if is_new:
            self._saved_at = time.monotonic()
        return is_new

    def has_written_draft(self) -> bool:
        """Tells whether a checkpoint has been written in the background, and can be published without waiting."""
        return self._draft is not None and self._draft.tensors is not None and self._draft.tensors.is_done()

    def publish(self, evaluations: Evaluations) -> None:
        """Completes the checkpoint that is being written, if there is one, and deletes old ones."""
        self._finish_draft()
        self.ranks.first(lambda: self._rotate(evaluations))

    def _write(self, train_state: TrainState, position: Position, stats: ModelStats, in_background: bool) -> _Draft:
        """Writes into a draft folder. Only this rank's own tensors are left to the background."""
        path, state = self.path(position.step), train_state.state()
        self.ranks.each(lambda: expect_finite_to_save(state))

        @durable.writing(path)
        def begin() -> Path:
            for leftover in self._folder.glob(f"step-*{durable.PARTIAL}"):
                shutil.rmtree(leftover)
            return durable.draft_of(path)

        with _removed_on_failure(draft := self.ranks.first(begin)):
            if not in_background:
                self.ranks.each(durable.writing(path)(lambda: save_tensors(state, draft / STATE, self.ranks.size == 1)))
            for name, model in train_state.trained_models.items():
                model.save_remote_state(draft / f"{STATE}-{name}")
            self.ranks.first(durable.writing(path / DESCRIPTION)(lambda: self._describe(stats, draft / DESCRIPTION)))
            return _Draft(draft, position, BackgroundWrite(state, draft, path, self.ranks) if in_background else None)

    def _finish_draft(self) -> None:
        """Gives the draft, if there is one, the checkpoint's name, once every rank's files are in it."""
        if (draft := self._draft) is None:
            return
        self._draft, path = None, self.path(draft.position.step)

        def other_files() -> list[str]:
            names = (file.relative_to(draft.folder).as_posix() for file in draft.folder.rglob("*") if file.is_file())
            return [name for name in names if name not in checksums]

        @durable.writing(path)
        def finish() -> None:
            text = manifests.text_of(draft.position, self._identity, dict(sorted(checksums.items())))
            (draft.folder / MANIFEST).write_text(text, encoding="utf-8")
            durable.publish(draft.folder, path)

        with _removed_on_failure(draft.folder):
            checksums = draft.tensors.wait() if draft.tensors else {}
            checksums |= manifests.compute_checksums(draft.folder, self.ranks.first(other_files), self.ranks)
            self.ranks.first(finish)
        log.info("Saved %s.", path)

    def _rotate(self, evaluations: Evaluations) -> None:
        """Links `best` to the best checkpoint, and deletes all but that one and the newest `checkpoint.keep`."""
        steps = self._saved_steps()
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
def _removed_on_failure(draft: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _optimizer_name(identity: Mapping[str, Any]) -> str:
    """Returns the optimizer's name without its module or file, which may have moved."""
    return re.split("[.:]", str(identity.get("optimizer.kind", "adamw")))[-1]
