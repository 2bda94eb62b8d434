"""The one training loop. It knows no algorithm's name."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rlhf.cluster.ranks import OneRank
from rlhf.errors import UserError
from rlhf.loggers.threads import Loggers
from rlhf.protocols import Annotator, GroupSource, Learner, StepCallback
from rlhf.reporting.writer import ReportWriter
from rlhf.storage.run_folder import Evaluations, RunFolder
from rlhf.train.checkpoints import Checkpoints, Position
from rlhf.train.progress import ProgressDisplay
from rlhf.train.settings import TrainSettings
from rlhf.train.state import TrainState
from rlhf.train.update import Updater
from rlhf.types import Group, Metrics, StepInfo

log = logging.getLogger(__name__)

_MOST_STALLED_STEPS = 3


@dataclass
class Loop:
    settings: TrainSettings
    steps: int
    source: GroupSource
    annotators: Sequence[Annotator]
    update: Updater
    callbacks: Sequence[StepCallback]
    policy: Learner
    train_state: TrainState
    folder: RunFolder
    checkpoints: Checkpoints
    loggers: Loggers
    report: ReportWriter
    progress: ProgressDisplay
    ranks: OneRank
    position: Position
    evaluations: Evaluations
    _had_gradient: bool = False

    def run(self) -> None:
        has_steps_left = self.position.step < self.steps
        with self._saved_on_failure():
            self.source.publish(self.policy)
            while True:
                self._evaluate_if_due()
                step = self.position.step
                if step == self.steps or self.checkpoints.is_due(step, self.evaluations):
                    self._save()
                    self.ranks.release()
                if step == self.steps:
                    break
                self._step()
        if has_steps_left and not self._had_gradient:
            log.warning("Every gradient was 0, so nothing was learnt. samples.jsonl shows what the rewards were.")

    def _step(self) -> None:
        step_info, step = StepInfo(self.position.step, self.steps), self.position.step + 1
        self.progress.begin(f"step {step}/{self.steps}")
        groups, metrics = self.source.collect(step_info)
        for annotate in self.annotators:
            metrics |= annotate(groups)
        means, applied = self.update(groups, step_info)  # holds interruptions once it changes the weights
        stalled_steps = 0 if applied else self.position.stalled_steps + 1
        if stalled_steps >= min(_MOST_STALLED_STEPS, self.steps):
            if not (self.update.method.others or self.update.method.apart):  # else one of them may have learnt
                self.ranks.release()
            self.ranks.first(lambda: _give_up(step, stalled_steps))
        self._had_gradient |= any(value != 0 for name, value in means.items() if name.endswith("grad_norm"))
        for callback in self.callbacks:
            means |= callback.on_step_end(groups, metrics | means)
        self.source.publish(self.policy)
        times = self.progress.phase_times() | {"time/step": self.progress.elapsed()}
        self.ranks.first(lambda: self._log(step, metrics | means | times, groups[: self.settings.sample_groups]))
        self.position = Position(step, self.steps, self.source.state(), stalled_steps)
        self.ranks.release()

    def _evaluate_if_due(self) -> None:
        step, every = self.position.step, self.settings.eval_every
        if step not in self.evaluations and (step in (0, self.steps) or (every is not None and step % every == 0)):
            self.progress.begin(f"evaluation at step {step}")
            if metrics := self.source.evaluate(StepInfo(step, self.steps), self.update.assess):
                self.ranks.first(lambda: self._log(step, metrics | {"time/eval": self.progress.elapsed()}))
                self.evaluations[step] = metrics
                self.ranks.first(lambda: self.checkpoints.expect_metric(metrics))

    def _log(self, step: int, metrics: Metrics, samples: Sequence[Group] = ()) -> None:
        lines = self.folder.log_samples(step, samples)
        self.folder.log(step, metrics)
        self.loggers.log(step, metrics, lines)

    def _save(self, is_in_haste: bool = False) -> None:
        self.ranks.hold()
        if self.position.step > 0:
            self.ranks.note(f"saving step {self.position.step}")
            self.ranks.first(self.folder.sync)
            stats = dict if is_in_haste else self.update.method.stats
            self.checkpoints.save(self.train_state, self.position, self.evaluations, stats)
            self.ranks.first(self.report.refresh)

    @contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.ranks.recover_from(error) and self.position.step > 0:
                self._save(is_in_haste=self.position.step < self.steps)
                log.info("To go on, run the same command with output_dir=%s", self.folder.path)
            raise


def _give_up(step: int, stalled_steps: int) -> None:
    raise UserError(
        f"Stopped at step {step}: the gradient was not finite in {stalled_steps} steps in a row, and none of "
        "it reached the weights.\nTry strategy.precision=fp32, or a lower optimizer.lr in a new output_dir."
    )
