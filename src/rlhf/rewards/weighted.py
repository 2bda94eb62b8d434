"""Combines the entries under `reward` into one reward: each is clipped, normalised and weighted, and then summed."""

import logging
import statistics
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from rlhf.protocols import Ranks
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rewards.environment import EnvironmentReward, episode_reward
from rlhf.shares import gather_all, locate
from rlhf.types import (
    Metrics,
    Prompt,
    RawScores,
    Response,
    SampledGroup,
    Scores,
    StepInfo,
    by_prompt,
    mean_of_present,
    responses_in,
)

log = logging.getLogger(__name__)

_STD_EPSILON = 1e-8


class RewardWorker:
    """Holds a run's rewards and calls each of them. It uses no collective, so it can live in any process."""

    def __init__(self, entries: Mapping[str, RewardSettings], context: RewardContext) -> None:
        """Builds the entries that need no model. Reward models wait for `load`, or for their first use."""
        self.rewards = {name: entry.build(name, context) for name, entry in entries.items() if not entry.loads_model}
        self.entries = entries
        self._context = context
        self._in_use = {name: threading.Lock() for name in entries}

    def load(self) -> None:
        """Loads the reward models that aren't loaded yet."""
        for name, entry in self.entries.items():
            if name not in self.rewards:
                self.rewards[name] = entry.build(name, self._context)

    def score(self, groups: Sequence[SampledGroup], step_info: StepInfo) -> RawScores:
        """Returns every entry's scores for all the responses. An entry is called once, for the groups that lack it."""
        self.load()
        groups, raw = [group for group in groups if group.responses], {}
        for name in self.entries if groups else ():
            if any(name in group.scores for group in groups):
                self.fill_in(name, groups, step_info)
                raw[name] = _concatenate([group.scores[name] for group in groups])
            else:
                raw[name] = self._call(name, groups, step_info)
        return raw

    def fill_in(self, name: str, groups: Sequence[SampledGroup], step_info: StepInfo) -> None:
        """Gives one entry's scores to each of the groups that lacks them."""
        if lacking := [group for group in groups if group.responses and name not in group.scores]:
            parts = self._call(name, lacking, step_info).split([len(group.responses) for group in lacking])
            for group, part in zip(lacking, parts, strict=True):
                group.scores[name] = part

    def _call(self, name: str, groups: Sequence[SampledGroup], step_info: StepInfo) -> Scores:
        with self._in_use[name]:
            return self.rewards[name].score(responses_in(groups), step_info)

    def close(self) -> None:
        """Closes every reward, even if closing one of them fails."""
        with ExitStack() as stack:
            for reward in self.rewards.values():
                stack.callback(reward.close)


class WeightedRewards:
    """The weighted sum of a run's rewards, which keeps each entry's own scores for the logs.

    A response to which no entry applies gets None, which is not the same as a reward of 0.
    """

    def __init__(self, entries: Mapping[str, RewardSettings], ranks: Ranks, context: RewardContext) -> None:
        self._entries = entries
        self._ranks = ranks
        self.worker = RewardWorker(entries, context)

    def load(self) -> None:
        self._ranks.each(self.worker.load)

    def trial(self, responses: Sequence[Response], step_info: StepInfo) -> dict[str, Scores]:
        """Returns, for a dry run, the scores of each entry that needs no model, server or episode."""
        cheap = [name for name, entry in self._entries.items() if entry.is_cheap]
        return {name: self.worker.rewards[name].score(responses, step_info) for name in cheap}

    def check(self, prompts: Sequence[Prompt]) -> None:
        for reward in self.worker.rewards.values():
            reward.check(prompts)

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        """Scores responses that weren't sampled here."""
        return self.score_groups(by_prompt(responses), step_info)

    def score_groups(self, groups: Sequence[SampledGroup], step_info: StepInfo) -> Scores:
        return self.combine([self._ranks.each(lambda: self.worker.score(groups, step_info))], responses_in(groups))

    def combine(self, parts: Sequence[RawScores], responses: Sequence[Response]) -> Scores:
        """Sums the entries for this rank's responses, which `parts` cover in order. All ranks call this together.

        Clipping and normalising see the whole step, so the ranks exchange their numbers, but not the details.
        """
        self._warn_of_unused_episode_rewards(responses)
        start, total = locate(self._ranks, len(responses))
        if not (total and self._entries):
            return Scores([None] * len(responses))
        by_rank = self._ranks.gather(lambda: [_without_details(part) for part in parts])
        by_rank[self._ranks.index] = list(parts)
        return self._sum([part for theirs in by_rank for part in theirs if part]).part(start, start + len(responses))

    def _warn_of_unused_episode_rewards(self, responses: Sequence[Response]) -> None:
        is_counted = any(isinstance(reward, EnvironmentReward) for reward in self.worker.rewards.values())
        if not is_counted and any(gather_all(self._ranks, [any(map(episode_reward, responses))])):
            log.warning("The environment's rewards are left out. To count them, add environment to reward=[...].")

    def _sum(self, parts: Sequence[RawScores]) -> Scores:
        """Sums the entries for a whole step. The metrics are taken before normalising, which makes every mean 0."""
        raw = {name: _concatenate([part[name] for part in parts]) for name in self._entries}
        clipped = {name: _clip(name, scores, self._entries[name].clip) for name, scores in raw.items()}
        trained = {
            name: _normalize(name, scores) if self._entries[name].normalize else scores
            for name, scores in clipped.items()
        }
        totals = self._weighted_sums(trained, raw)
        columns: dict[str, list[Any]] = {"reward": totals}
        terms = {"reward": self._weighted_sums(clipped, raw)}
        metrics: Metrics = {"reward": mean_of_present(terms["reward"])}
        for name, scores in trained.items():
            values = clipped[name].values
            columns |= {f"reward/{name}": scores.values} | _prefix_clashes(scores.columns, columns, name)
            terms |= {f"reward/{name}": values} | _prefix_clashes(scores.terms, metrics, name)
            metrics |= {f"reward/{name}": mean_of_present(values)} | _prefix_clashes(scores.metrics, metrics, name)
        counts = {key: count for scores in trained.values() for key, count in scores.counts.items()}
        if unscored := totals.count(None):
            counts["unscored"] = unscored
        return Scores(totals, columns, metrics | counts, counts, self._early_rewards(raw, len(totals)), terms)

    def _entries_counted(self, raw: Mapping[str, Scores], row: int) -> list[str]:
        """Returns the entries in a response's sum: all of them, unless one such as `bad_ending` replaces the others."""
        replacing = [name for name, entry in self._entries.items() if entry.replaces_others and raw[name].values[row]]
        return replacing or list(raw)

    def _weighted_sums(self, scaled: Mapping[str, Scores], raw: Mapping[str, Scores]) -> list[float | None]:
        """Returns each response's sum of the `scaled` scores. The `raw` ones decide which entries count."""

        def total(row: int) -> float | None:
            values = {name: scaled[name].values[row] for name in self._entries_counted(raw, row)}
            terms = [self._entries[name].weight * value for name, value in values.items() if value is not None]
            return sum(terms) if terms else None

        return [total(row) for row in range(len(next(iter(scaled.values())).values))]

    def _early_rewards(self, raw: Mapping[str, Scores], rows: int) -> list[dict[int, float]]:
        """Returns, for each response, the weighted rewards that fall on tokens before its last, by position."""
        by_response: list[dict[int, float]] = [{} for _ in range(rows)]
        for row, by_position in enumerate(by_response):
            for name in self._entries_counted(raw, row):
                if early := raw[name].early:
                    for position, value in early[row].items():
                        by_position[position] = by_position.get(position, 0.0) + self._entries[name].weight * value
        return by_response

    def close(self) -> None:
        self.worker.close()


def _without_details(part: RawScores) -> RawScores:
    """Blanks what only the rank that holds a response needs, such as a judge's verdict."""

    def blanked(scores: Scores) -> Scores:
        columns = {name: [None] * len(scores.values) for name in scores.columns}
        return replace(scores, columns=columns, early=scores.early and [{}] * len(scores.values))

    return {name: blanked(scores) for name, scores in part.items()}


def _concatenate(shares: Sequence[Scores]) -> Scores:
    """Joins one entry's scores for several shares. A metric without terms counts once for each response."""
    if len(shares) == 1:
        return shares[0]

    def column(name: str) -> list[Any]:
        return [value for share in shares for value in share.columns.get(name, [None] * len(share.values))]

    def terms(name: str) -> list[float | None]:
        return [
            term for share in shares for term in share.terms.get(name) or [share.metrics.get(name)] * len(share.values)
        ]

    def names(field: str) -> Iterable[str]:
        return dict.fromkeys(name for share in shares for name in getattr(share, field))

    by_metric = {name: terms(name) for name in names("metrics")}
    return Scores(
        [value for share in shares for value in share.values],
        {name: column(name) for name in names("columns")},
        {name: _exact_mean(each) for name, each in by_metric.items()},
        {name: sum(share.counts.get(name, 0) for share in shares) for name in names("counts")},
        [early for share in shares for early in share.early or []] or None,
        {name: by_metric[name] for name in names("terms")},
    )


def _exact_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(statistics.mean(present)) if present else None


def _clip(name: str, scores: Scores, bounds: tuple[float, float] | None) -> Scores:
    if bounds is None:
        return scores
    low, high = bounds
    values = [None if value is None else min(max(value, low), high) for value in scores.values]
    is_clipped: list[float | None] = [None if each is None else not low <= each <= high for each in scores.values]
    scores = replace(scores, terms=scores.terms | {f"reward/{name}/clipped": is_clipped})
    return _with_values(name, scores, values, {f"reward/{name}/clipped": mean_of_present(is_clipped)})


def _normalize(name: str, scores: Scores) -> Scores:
    present = [value for value in scores.values if value is not None]
    mean = statistics.mean(present or [0.0])  # exact, so that equal scores all become 0
    std = statistics.stdev(present) if len(present) > 1 else 0.0
    values = [None if value is None else (value - mean) / (std + _STD_EPSILON) for value in scores.values]
    return _with_values(name, scores, values, {f"reward/{name}/std": std})


def _with_values(name: str, scores: Scores, values: list[float | None], metrics: Metrics) -> Scores:
    """Replaces an entry's values, and keeps the ones that it first gave in the column `raw`."""
    columns = {f"reward/{name}/raw": scores.values} | scores.columns
    return Scores(values, columns, scores.metrics | metrics, scores.counts, terms=scores.terms)


def _prefix_clashes(details: Mapping[str, Any], taken: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Moves a column or metric under the entry's own name if an earlier entry has taken its key."""
    return {f"reward/{name}/{key}" if key in taken else key: value for key, value in details.items()}
