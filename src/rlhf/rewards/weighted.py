"""Sums the run's rewards, and keeps each one's part for the logs."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from rlhf.protocols import Ranks
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rewards.environment import EnvironmentReward, earned
from rlhf.rewards.scaling import clipped, mean_of_present, normalized
from rlhf.types import Metrics, Prompt, Response, Scores, StepInfo

log = logging.getLogger(__name__)


class WeightedRewards:
    """A response to which no part applies has no reward, which is not a reward of 0."""

    def __init__(self, entries: Mapping[str, RewardSettings], ranks: Ranks | None, context: RewardContext) -> None:
        """Without ranks it gives only `parts`. Reward models wait for `load`, or for their first use."""
        self._ranks = ranks
        self._parts = {name: entry.build(name, context) for name, entry in entries.items() if not entry.has_weights}
        self._entries = entries
        self._context = context

    def load(self) -> None:
        for name, entry in self._entries.items():
            if name not in self._parts:
                self._parts[name] = entry.build(name, self._context)

    def trial(self, responses: Sequence[Response], step_info: StepInfo) -> dict[str, Scores]:
        cheap = [name for name, entry in self._entries.items() if entry.is_cheap]
        return {name: self._parts[name].score(responses, step_info) for name in cheap}

    def check(self, prompts: Sequence[Prompt]) -> None:
        for part in self._parts.values():
            part.check(prompts)

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        """Each rank scores a share of whole groups, and all get every score."""
        assert self._ranks is not None
        groups = [list(group) for _, group in itertools.groupby(responses, lambda each: id(each.prompt.token_ids))]
        start, stop = (-(-len(groups) * (self._ranks.index + n) // self._ranks.size) for n in (0, 1))
        share = [response for group in groups[start:stop] for response in group]
        return self.combined(self._ranks.gather(partial(self.parts, share, step_info)), responses)

    def parts(self, share: Sequence[Response], step_info: StepInfo) -> dict[str, Scores]:
        self.load()
        return {name: self._parts[name].score(share, step_info) for name in self._entries if share}

    def combined(self, shares: Sequence[Mapping[str, Scores]], responses: Sequence[Response]) -> Scores:
        """The metrics are from before normalising, which would make every step's mean 0, and every evaluation's."""
        is_paid = any(isinstance(part, EnvironmentReward) for part in self._parts.values())
        if not is_paid and any(earned(response) for response in responses):
            log.warning("The environment's rewards are left out. To count them, add environment to reward=[...].")
        given = {name: _joined([share[name] for share in shares if share]) for name in self._entries}
        parts = {name: clipped(name, part, self._entries[name].clip) for name, part in given.items()}
        trained = {
            name: normalized(name, part) if self._entries[name].normalize else part for name, part in parts.items()
        }
        totals = self._totals(trained, given)
        columns: dict[str, list[Any]] = {"reward": totals}
        metrics: Metrics = {"reward": mean_of_present(self._totals(parts, given))}
        for name, part in trained.items():
            columns |= {f"reward/{name}": part.values} | _beside(columns, part.columns, name)
            metrics |= {f"reward/{name}": mean_of_present(parts[name].values)} | _beside(metrics, part.metrics, name)
        counts = {key: count for part in trained.values() for key, count in part.counts.items()}
        if unscored := totals.count(None):
            counts["unscored"] = unscored
        return Scores(totals, columns, metrics | counts, counts, self._early(given, len(totals)))

    def _counted(self, given: Mapping[str, Scores], row: int) -> list[str]:
        ruling = [name for name, entry in self._entries.items() if entry.replaces_others and given[name].values[row]]
        return ruling or list(given)

    def _early(self, given: Mapping[str, Scores], rows: int) -> list[dict[int, float]]:
        sums: list[dict[int, float]] = [{} for _ in range(rows)]
        for row, own in enumerate(sums):
            for name in self._counted(given, row):
                for place, part in early[row].items() if (early := given[name].early) else ():
                    own[place] = own.get(place, 0.0) + self._entries[name].weight * part
        return sums

    def _totals(self, parts: Mapping[str, Scores], given: Mapping[str, Scores]) -> list[float | None]:
        def total(row: int) -> float | None:
            values = {name: parts[name].values[row] for name in self._counted(given, row)}
            terms = [self._entries[name].weight * value for name, value in values.items() if value is not None]
            return sum(terms) if terms else None

        return [total(row) for row in range(len(next(iter(parts.values())).values))]

    def close(self) -> None:
        with ExitStack() as parts:
            for part in self._parts.values():
                parts.callback(part.close)


def _joined(shares: Sequence[Scores]) -> Scores:
    if len(shares) == 1:
        return shares[0]

    def column(name: str) -> list[Any]:
        return [value for share in shares for value in share.columns.get(name, [None] * len(share.values))]

    def mean(name: str) -> float | None:
        return mean_of_present(share.metrics.get(name) for share in shares for _ in share.values)

    return Scores(
        [value for share in shares for value in share.values],
        {name: column(name) for share in shares for name in share.columns},
        {name: mean(name) for share in shares for name in share.metrics},
        {name: sum(other.counts.get(name, 0) for other in shares) for share in shares for name in share.counts},
        [early for share in shares for early in share.early or []] or None,
    )


def _beside(taken: Mapping[str, Any], details: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A detail that an earlier part gave too goes under its own part's name."""
    return {f"reward/{name}/{key}" if key in taken else key: value for key, value in details.items()}
