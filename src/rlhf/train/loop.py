"""The one training loop. It knows no algorithm's name."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rlhf.errors import UserError
from rlhf.protocols import Annotator, Learner, Logger, Source
from rlhf.train.checkpoints import Checkpoints, Position
from rlhf.train.interruptions import Interruptions
from rlhf.train.progress import ProgressDisplay
from rlhf.train.run_folder import RunFolder
from rlhf.train.settings import TrainSettings
from rlhf.train.update import Updater
from rlhf.types import Clock, Metrics

log = logging.getLogger(__name__)

_MOST_STALLED_STEPS = 3


@dataclass
class Loop:
    settings: TrainSettings
    steps: int
    source: Source
    annotators: Sequence[Annotator]
    update: Updater
    policy: Learner
    folder: RunFolder
    checkpoints: Checkpoints
    loggers: Sequence[Logger]
    progress: ProgressDisplay
    interruptions: Interruptions
    position: Position
    _had_gradient: bool = False

    def run(self, evaluated: bool) -> None:
        has_steps_left = self.position.step < self.steps
        with self._saved_on_failure():
            self.source.publish(self.policy)
            if not evaluated:
                self._evaluate_if_due()
            while self.position.step < self.steps:
                self._step()
                self._evaluate_if_due()
                if self.checkpoints.is_due(self.position.step):
                    self._save()
                    self.interruptions.release()
            self._save()
            self.interruptions.release()
        if has_steps_left and not self._had_gradient:
            log.warning("Every gradient was 0, so nothing was learnt. samples.jsonl shows what the rewards were.")

    def _step(self) -> None:
        clock, step = Clock(self.position.step, self.steps), self.position.step + 1
        self.progress.begin(f"step {step}/{self.steps}")
        groups, metrics = self.source.collect(clock)
        for annotate in self.annotators:
            metrics |= annotate(groups)
        means, applied = self.update(groups, clock)  # holds interruptions once it changes the weights
        stalled_steps = 0 if applied else self.position.stalled_steps + 1
        if stalled_steps >= min(_MOST_STALLED_STEPS, self.steps):
            self.interruptions.release()
            raise UserError(
                f"Stopped at step {step}: the gradient was not finite in {stalled_steps} steps in a row, and none of "
                "it reached the weights.\nTry strategy.precision=fp32, or a lower optimizer.lr in a new output_dir."
            )
        self._had_gradient |= means["grad_norm"] != 0
        self.source.publish(self.policy)
        self.folder.log_samples(step, groups[: self.settings.sample_groups])
        self._log(step, metrics | means | self.progress.phase_times() | {"time/step": self.progress.elapsed()})
        self.position = Position(step, self.steps, self.source.state(), stalled_steps)
        self.interruptions.release()

    def _evaluate_if_due(self) -> None:
        step, every = self.position.step, self.settings.eval_every
        if step in (0, self.steps) or (every is not None and step % every == 0):
            self.progress.begin(f"evaluation at step {step}")
            if metrics := self.source.evaluate(Clock(step, self.steps)):
                self._log(step, metrics | {"time/eval": self.progress.elapsed()})

    def _log(self, step: int, metrics: Metrics) -> None:
        for logger in (self.folder, *self.loggers):
            logger.log(step, metrics)

    def _save(self) -> None:
        self.interruptions.hold()
        if self.position.step > 0:
            self.folder.sync()
            self.checkpoints.save(self.policy, self.position)

    @contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        """While interruptions are held, either the weights are between two steps or saving is what failed."""
        try:
            yield
        except BaseException:
            if not self.interruptions.held and self.position.step > 0:
                self._save()
                log.info("To go on, run the same command with output_dir=%s", self.folder.path)
            raise
