"""The one number by which the jobs of a sweep are compared."""

import math
from collections.abc import Sequence

from rlhf.reporting.runs import Run

_DEFAULTS = ("eval/reward", "eval/loss", "reward", "loss")


def sweep_metric(run: Run) -> tuple[str, float] | None:
    """Returns the name and the last value of the run's `sweep_metric`, which is NaN if it wasn't finite."""
    chosen = run.settings.get("sweep_metric")
    name = next((each for each in ([chosen] if chosen else _DEFAULTS) if each in run.metrics), None)
    return None if name is None else (name, float(run.curve(name)[1][-1]))


def is_lower_better(name: str) -> bool:
    return name.endswith("loss")


def best_job(runs: Sequence[Run]) -> str | None:
    """Says which of several runs ended best, if they share their metric."""
    scored = [
        (run, *found) for run in runs if run.is_training and (found := sweep_metric(run)) and math.isfinite(found[1])
    ]
    if len(scored) < 2 or len({name for _, name, _ in scored}) > 1:
        return None
    direction = runs[0].sweep_direction
    is_lower = is_lower_better(scored[0][1]) if direction is None else direction == "minimize"
    run, name, value = (min if is_lower else max)(scored, key=lambda each: each[2])
    return f"{run.name}, with the {'lowest' if is_lower else 'highest'} last {name}: {value:.4g} at step {run.step:,}."
