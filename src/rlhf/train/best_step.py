"""Finds a run's best evaluation, by which a checkpoint is kept or the run is stopped early."""

import math
from collections.abc import Iterable

from pydantic import PositiveInt

from rlhf.errors import UserError, did_you_mean
from rlhf.reporting.sweep_metric import is_lower_better
from rlhf.settings import Settings
from rlhf.storage.run_folder import Evaluations
from rlhf.types import Metrics


def best_step(steps: Iterable[int], evaluations: Evaluations, metric: str, lower_is_better: bool | None) -> int | None:
    """Returns the step with the best value of a metric, and of equal ones the earliest."""
    sign = -1 if (is_lower_better(metric) if lower_is_better is None else lower_is_better) else 1
    values = {step: evaluations.get(step, {}).get(metric) for step in steps}
    scores = {step: sign * value for step, value in values.items() if value is not None and math.isfinite(value)}
    return max(scores, key=scores.__getitem__, default=None)


def expect_metric(key: str, metric: str | None, evaluation: Metrics) -> None:
    """Refuses a setting that names no metric of the evaluation."""
    if metric is not None and metric not in evaluation:
        raise UserError(
            f"{key}: evaluations have no {metric}.{did_you_mean(metric, evaluation)} They give {', '.join(evaluation)}."
        )


class EarlyStopping(Settings):
    """The `train.early_stopping` keys."""

    metric: str | None = None
    patience: PositiveInt = 3
    lower_is_better: bool | None = None

    def is_due(self, evaluations: Evaluations, every: int) -> bool:
        """Tells whether `patience` evaluations have followed the best. It keeps no state, so a resume agrees.

        Only those at multiples of `every` count, since a run that is cut into pieces also evaluates at each end.
        """
        if self.metric is None:
            return False
        steps = sorted(step for step in evaluations if step % every == 0)
        best = best_step(steps, evaluations, self.metric, self.lower_is_better)
        return sum(step > (best or 0) for step in steps) >= self.patience
