"""Sums the run's rewards, and keeps each one's part for the logs."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlhf.rewards.base import RewardSettings
from rlhf.types import Clock, Metrics, Prompt, Response, Scores


def mean_of_present(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


class WeightedRewards:
    """A response to which no part applies has no reward, which is not a reward of 0."""

    def __init__(self, entries: Mapping[str, RewardSettings]) -> None:
        self._parts = {name: entry.build(name) for name, entry in entries.items()}
        self._weights = [entry.weight for entry in entries.values()]

    def check(self, prompts: Sequence[Prompt]) -> None:
        for part in self._parts.values():
            part.check(prompts)

    def score(self, responses: Sequence[Response], clock: Clock) -> Scores:
        parts = {name: part.score(responses, clock) for name, part in self._parts.items()}
        totals = [self._total(row) for row in zip(*(part.values for part in parts.values()), strict=True)]
        columns: dict[str, list[Any]] = {"reward": totals}
        metrics: Metrics = {"reward": mean_of_present(totals)}
        for name, part in parts.items():
            columns |= {f"reward/{name}": part.values} | _beside(columns, part.columns, name)
            metrics |= {f"reward/{name}": mean_of_present(part.values)} | _beside(metrics, part.metrics, name)
        if unscored := totals.count(None):
            metrics["unscored"] = unscored
        return Scores(totals, columns, metrics)

    def _total(self, values: Sequence[float | None]) -> float | None:
        terms = [weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None]
        return sum(terms) if terms else None

    def close(self) -> None:
        for part in self._parts.values():
            part.close()


def _beside(taken: Mapping[str, Any], details: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A detail that an earlier part gave too goes under its own part's name."""
    return {f"reward/{name}/{key}" if key in taken else key: value for key, value in details.items()}
