"""Clips and normalises one entry's scores. They are the whole step's, so every rank gets the same result."""

import statistics
from collections.abc import Iterable

from rlhf.types import Metrics, Scores

_EPSILON = 1e-8


def mean_of_present(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def clipped(name: str, scores: Scores, bounds: tuple[float, float] | None) -> Scores:
    if bounds is None:
        return scores
    low, high = bounds
    values = [None if value is None else min(max(value, low), high) for value in scores.values]
    share = mean_of_present(None if value is None else not low <= value <= high for value in scores.values)
    return _rescaled(name, scores, values, {f"reward/{name}/clipped": share})


def normalized(name: str, scores: Scores) -> Scores:
    present = [value for value in scores.values if value is not None]
    mean = statistics.mean(present or [0.0])  # exact, so that equal scores all become 0
    std = statistics.stdev(present) if len(present) > 1 else 0.0
    values = [None if value is None else (value - mean) / (std + _EPSILON) for value in scores.values]
    return _rescaled(name, scores, values, {f"reward/{name}/std": std})


def _rescaled(name: str, scores: Scores, values: list[float | None], metrics: Metrics) -> Scores:
    columns = {f"reward/{name}/raw": scores.values} | scores.columns
    return Scores(values, columns, scores.metrics | metrics, scores.counts)
