"""The training loop, which is the same for every algorithm."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rlhf.algorithms.base import Algorithm
from rlhf.cluster.ranks import BaseRanks
from rlhf.errors import UserError
from rlhf.loggers.threads import Loggers
from rlhf.protocols import GroupSource
from rlhf.reporting.writer import ReportWriter
from rlhf.shares import gather_on_first
from rlhf.storage.run_folder import Evaluations, RunFolder
from rlhf.train.best_step import expect_metric
from rlhf.train.callbacks import Callbacks
from rlhf.train.checkpoints import Checkpoints, Position, TrainState
from rlhf.train.progress import ProgressDisplay
from rlhf.train.settings import TrainSettings
from rlhf.train.update import Trainer, update_models
from rlhf.types import Group, Metrics, StepInfo

log = logging.getLogger(__name__)

_MOST_STALLED_STEPS = 3


@dataclass
class TrainingLoop:
    """Runs on every rank: collects a step's groups, annotates them, trains on them, and logs, evaluates and saves."""

    settings: TrainSettings
    steps: int
    source: GroupSource
    algorithm: Algorithm
    trainer: Trainer
    folder: RunFolder
    checkpoints: Checkpoints
    loggers: Loggers
    report: ReportWriter
    progress: ProgressDisplay
    ranks: BaseRanks
    position: Position
    evaluations: Evaluations
    callbacks: Callbacks
    saves_in_background: bool = False
    _had_gradient: bool = False
    _is_ending_early: bool = False

    def run(self) -> None:
        """Trains until the last step, or until early stopping or a callback ends the run."""
        first_step = self.position.step
        self._is_ending_early = self.ranks.first(lambda: self.folder.was_ending_at(first_step))
        with self._saving_on_failure():
            self.source.sync_weights(self.trainer.learner)
            while True:
                self._publish_if_written()
                self._evaluate_if_due()
                self._stop_early_if_due()
                if self._is_at_the_end or self.checkpoints.is_due(self.position.step, self.evaluations):
                    self._save_and_tell()
                if self._is_at_the_end:
                    self._evaluate_if_due()  # `on_save` may only now have made this step the last
                    break
                self._step()
        if self.position.step > first_step and not self._had_gradient:
            log.warning("Every gradient was 0, so nothing was learnt. samples.jsonl shows what the rewards were.")

    @property
    def _is_at_the_end(self) -> bool:
        return self._is_ending_early or self.position.step == self.steps

    def _tell_callbacks(self, event: str, argument: object) -> None:
        def tell() -> bool:
            if ends := self.callbacks.call(event, self.position.step, argument):
                self.folder.mark_ending(self.position.step)
            return ends

        self._is_ending_early |= self.ranks.first(tell)

    def _stop_early_if_due(self) -> None:
        stopping, every, step = self.settings.early_stopping, self.settings.eval_every, self.position.step
        if not (stopping.metric and every and step in self.evaluations):
            return
        self.ranks.first(lambda: expect_metric("train.early_stopping.metric", stopping.metric, self.evaluations[step]))
        if not self._is_at_the_end and stopping.is_due(self.evaluations, every):
            log.info(
                "Stopping at step %d: %s hasn't improved in %d evaluations.", step, stopping.metric, stopping.patience
            )
            self._is_ending_early = True

    def _step(self) -> None:
        step_info, step = StepInfo(self.position.step, self.steps), self.position.step + 1
        self.progress.begin(f"step {step}/{self.steps}")
        groups, metrics = self.source.collect(step_info)
        for annotate in self.algorithm.annotators:
            metrics |= annotate(groups)
        self._publish_if_written()
        # From the first change of the weights to the end of the step, a request to stop has to wait.
        updates, was_finite = update_models(self.trainer, groups, step_info)
        stalled_steps = 0 if was_finite else self.position.stalled_steps + 1
        if stalled_steps >= min(_MOST_STALLED_STEPS, self.steps):
            self._give_up(step, stalled_steps)
        self._had_gradient |= any(value != 0 for name, value in updates.items() if name.endswith("grad_norm"))
        metrics |= updates
        for callback in self.algorithm.callbacks.values():
            metrics |= callback.on_step_end(groups, metrics)
        self.source.sync_weights(self.trainer.learner)
        metrics |= self.progress.phase_times() | {"time/step": self.progress.elapsed()}
        samples = gather_on_first(self.ranks, groups, self.settings.sample_groups)
        self.ranks.first(lambda: self._log(step, metrics, samples))
        self.position = Position(step, self.steps, self.source.order.state(), stalled_steps)
        try:
            self._tell_callbacks("on_step", metrics)
        finally:  # the step is saved if a callback fails
            self.ranks.release_interruptions()

    def _give_up(self, step: int, stalled_steps: int) -> None:
        """Ends a run whose gradient is never finite. The step before is saved, unless a critic has moved on from it."""

        def fail() -> None:
            raise UserError(
                f"Stopped at step {step}: the gradient was not finite in {stalled_steps} steps in a row, and none of "
                "it reached the weights.\nTry strategy.precision=fp32, or a lower optimizer.lr in a new output_dir."
            )

        if not self.algorithm.trained_models:
            self.ranks.release_interruptions()
        self.ranks.first(fail)

    def _evaluate_if_due(self) -> None:
        step, every = self.position.step, self.settings.eval_every
        if step not in self.evaluations and (
            step == 0 or self._is_at_the_end or (every is not None and step % every == 0)
        ):
            self.progress.begin(f"evaluation at step {step}")
            if metrics := self.source.evaluate(StepInfo(step, self.steps), self.trainer.evaluate):
                self.ranks.first(lambda: self._log(step, metrics | {"time/eval": self.progress.elapsed()}))
                self.evaluations[step] = metrics
                self.ranks.first(lambda: self.checkpoints.expect_metric(metrics))
                self._tell_callbacks("on_evaluate", metrics)

    def _log(self, step: int, metrics: Metrics, samples: Sequence[Group] = ()) -> None:
        lines = self.folder.log_samples(step, samples)
        self.folder.log(step, metrics)
        self.loggers.log(step, metrics, lines)

    def _publish_if_written(self) -> None:
        """Completes a checkpoint that has been written in the background, so that a crash can no longer lose it."""
        if self.checkpoints.has_written_draft():
            self.ranks.hold_interruptions()
            self.checkpoints.publish(self.evaluations)
            self.ranks.release_interruptions()

    def _save_and_tell(self) -> None:
        is_new = self._save()
        self.ranks.release_interruptions()
        if is_new:
            self._tell_callbacks("on_save", self.checkpoints.path(self.position.step))

    def _save(self, is_in_haste: bool = False) -> bool:
        """Saves the current step, and says if that is new. In haste, as after a signal, no statistics are taken."""
        self.ranks.hold_interruptions()
        if self.position.step == 0:
            return False
        self.ranks.note(f"saving step {self.position.step}")
        self.ranks.first(self.folder.sync)
        position = replace(self.position, callbacks=self.ranks.first(self.callbacks.states))
        stats = dict if is_in_haste else self.algorithm.stats
        train_state = TrainState(self.trainer.learner, self.algorithm)
        in_background = self.saves_in_background and not (is_in_haste or self._is_at_the_end)
        is_new = self.checkpoints.save(train_state, position, self.evaluations, stats, in_background)
        self.ranks.first(self.report.refresh)
        return is_new

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves the last finished step if the run fails or is stopped while the weights are still that step's."""
        try:
            yield
        except BaseException as error:
            if self.ranks.recover_from(error) and self.position.step > 0:
                self._save(is_in_haste=not self._is_at_the_end)
                log.info("To go on, run the same command with output_dir=%s", self.folder.path)
            raise
