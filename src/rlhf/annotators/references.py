"""Annotators for preference losses: the log-probs of whole responses, and KTO's reference points."""

import hashlib
import statistics
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlhf.objectives.preferences import KTO_REFERENCE_POINT, REFERENCE_LOGPROB
from rlhf.protocols import Annotator
from rlhf.types import Branch, Group, Metrics, branches_of

LOGPROBS = "reference_logprobs"
_ENTRY = np.dtype([("key", "S16"), ("logprob", "<f8")])


@dataclass(frozen=True)
class Summed:
    """`annotate` stores each token's log-prob under `name`, and this their sum under `key`."""

    annotate: Annotator
    name: str = LOGPROBS
    key: str = REFERENCE_LOGPROB

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        metrics = self.annotate(groups)
        for branch in branches_of(groups):
            branch.numbers[self.key] = float(branch.per_token.pop(self.name).double().sum())
        return metrics


@dataclass
class CachedReference:
    """The reference's log-prob of each response, found by its tokens, so that none can be taken for another's."""

    _known: dict[bytes, float] = field(default_factory=dict)

    def fill(self, groups: Sequence[Group], reference: Callable[[], Annotator]) -> None:
        """The reference is asked for only if something is missing."""
        if missing := [group for group in groups if any(_key(group, b) not in self._known for b in group.branches)]:
            reference()(missing)
            self._known |= {_key(group, b): b.numbers[REFERENCE_LOGPROB] for group in missing for b in group.branches}

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        for group in groups:
            for branch in group.branches:
                branch.numbers[REFERENCE_LOGPROB] = self._known[_key(group, branch)]
        return {}

    def save(self, path: Path) -> None:
        with (draft := path.with_suffix(".partial")).open("wb") as file:
            np.save(file, np.array(list(self._known.items()), _ENTRY))
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> "CachedReference":
        """Whatever is missing or damaged is computed again."""
        with suppress(OSError, ValueError, EOFError):
            return CachedReference(dict(np.load(path).tolist()))
        return CachedReference()


def _key(group: Group, branch: Branch) -> bytes:
    tokens = array("q", [len(group.prompt_ids), len(branch.token_ids), *group.prompt_ids, *branch.token_ids])
    # NumPy drops zero bytes from a string's end.
    return hashlib.blake2b(tokens.tobytes() + bytes(branch.mask or []), digest_size=16).digest().rstrip(b"\0")


def mismatched(groups: Sequence[Group], limit: int | None) -> list[Group]:
    """Each prompt with the next row's response, cut to fit. One row alone has no other."""
    others = []
    for group, following in zip(groups, [*groups[1:], groups[0]], strict=True):
        (branch,), room = following.branches, None if limit is None else limit - len(group.prompt_ids)
        others.append(
            Group(group.prompt_ids, [Branch(branch.token_ids[:room], mask=branch.mask and branch.mask[:room])])
        )
    return others if len(groups) > 1 else []


@dataclass(frozen=True)
class UnpairedPoint:
    """An estimate of the policy's KL from the reference, over the whole step."""

    policy: Summed
    reference: Annotator
    limit: int | None

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        point = 0.0
        if others := mismatched(groups, self.limit):
            self.reference(others)
            self.policy(others)
            point = _point(branches_of(others), self.policy.key, average=False)
        for branch in branches_of(groups):
            branch.numbers[KTO_REFERENCE_POINT] = point
        return {"reference_point": point}


@dataclass(frozen=True)
class PairedPoints:
    """Each side of a pair is measured against the step's mean on the other side."""

    policy: Summed
    average: bool

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        self.policy(groups)
        sides = branches_of(groups)[::2], branches_of(groups)[1::2]
        for own, other in (sides, sides[::-1]) if groups else ():
            point = _point(other, self.policy.key, self.average)
            for branch in own:
                branch.numbers[KTO_REFERENCE_POINT] = point
        return {}


def _point(branches: Sequence[Branch], key: str, average: bool) -> float:
    ratios = ((b.numbers[key] - b.numbers[REFERENCE_LOGPROB]) / (len(b.targets) if average else 1) for b in branches)
    return max(0.0, statistics.fmean(ratios))
