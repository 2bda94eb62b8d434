"""Annotators for preference losses: the log-probs of whole responses, their cache, and KTO's reference points."""

import hashlib
import statistics
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlhf.objectives.preferences import KTO_REFERENCE_POINT, REFERENCE_LOGPROB
from rlhf.protocols import Annotator, Ranks
from rlhf.shares import gather_all
from rlhf.types import Branch, Group, Metrics, branches_of

_CACHE_ENTRY = np.dtype([("key", "S16"), ("logprob", "<f8")])


@dataclass(frozen=True)
class SummedLogprobs:
    """Replaces the log-probs that another annotator stores in `per_token[name]` by their sum, in `numbers[key]`."""

    annotate: Annotator
    name: str = "reference_logprobs"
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

    def fill(self, groups: Sequence[Group], reference: Callable[[], Annotator], ranks: Ranks) -> None:
        """Computes what is missing for any rank's groups. `reference` loads the model, so it is called only then."""
        missing = [group for group in groups if any(_key(group, b) not in self._known for b in group.branches)]
        if any(ranks.gather(lambda: bool(missing))):
            reference()(missing)
            entries = [(_key(group, b), b.numbers[REFERENCE_LOGPROB]) for group in missing for b in group.branches]
            self._known.update(gather_all(ranks, entries))

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        for group in groups:
            for branch in group.branches:
                branch.numbers[REFERENCE_LOGPROB] = self._known[_key(group, branch)]
        return {}

    def save(self, path: Path) -> None:
        with (draft := path.with_suffix(".partial")).open("wb") as file:
            np.save(file, np.array(list(self._known.items()), _CACHE_ENTRY))
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> "CachedReference":
        """Reads a saved cache. A missing or damaged file gives an empty one, so its log-probs are computed again."""
        with suppress(OSError, ValueError, EOFError):
            return CachedReference(dict(np.load(path).tolist()))
        return CachedReference()


def _key(group: Group, branch: Branch) -> bytes:
    tokens = array("q", [len(group.prompt_ids), len(branch.token_ids), *group.sequence(branch)])
    mask = b"" if branch.mask is None else branch.mask.tobytes()
    # NumPy drops zero bytes from a string's end.
    return hashlib.blake2b(tokens.tobytes() + mask, digest_size=16).digest().rstrip(b"\0")


def mismatched(groups: Sequence[Group], limit: int | None, ranks: Ranks) -> list[Group]:
    """Pairs each prompt with the response of the step's next row, cut to `limit`. A step of one row has no such pair.

    The row that follows a rank's last is another rank's first, so all ranks call this together.
    """
    counts = ranks.gather(lambda: len(groups))
    if sum(counts) < 2:
        return []
    holders = [rank for rank, count in enumerate(counts) if count]
    responses = branches_of(groups)
    received = ranks.exchange({holders[holders.index(ranks.index) - 1]: responses[0]} if groups else {})
    pairs = []
    for group, response in zip(groups, [*responses[1:], *received.values()], strict=True):
        room = None if limit is None else limit - len(group.prompt_ids)
        mask = None if response.mask is None else response.mask[:room]
        images = [*group.branches[0].images, *response.images]
        pairs.append(Group(group.prompt_ids, [Branch(response.token_ids[:room], mask=mask, images=images)]))
    return pairs


@dataclass(frozen=True)
class UnpairedPoint:
    """Adds KTO's reference point, which estimates the policy's KL from the reference over the whole step."""

    policy: SummedLogprobs
    reference: Annotator
    limit: int | None
    ranks: Ranks

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        others = mismatched(groups, self.limit, self.ranks)
        self.reference(others)
        self.policy(others)
        point = _reference_point(branches_of(others), self.policy.key, False, self.ranks)
        for branch in branches_of(groups):
            branch.numbers[KTO_REFERENCE_POINT] = point
        return {"reference_point": point}


@dataclass(frozen=True)
class PairedPoints:
    """Adds the reference points of KTO on pairs: each side is measured against the step's mean on the other side."""

    policy: SummedLogprobs
    average: bool
    ranks: Ranks

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        self.policy(groups)
        chosen, rejected = branches_of(groups)[::2], branches_of(groups)[1::2]
        for own, other in ((chosen, rejected), (rejected, chosen)):
            point = _reference_point(other, self.policy.key, self.average, self.ranks)
            for branch in own:
                branch.numbers[KTO_REFERENCE_POINT] = point
        return {}


def _reference_point(branches: Sequence[Branch], key: str, average: bool, ranks: Ranks) -> float:
    """Returns the mean log-ratio of policy to reference over all ranks' branches, or 0 if that is more."""
    ratios = [(b.numbers[key] - b.numbers[REFERENCE_LOGPROB]) / (len(b.targets) if average else 1) for b in branches]
    return max(0.0, statistics.fmean(gather_all(ranks, ratios) or [0.0]))
