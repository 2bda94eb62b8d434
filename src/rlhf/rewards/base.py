"""What every entry under `reward` provides."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from pydantic import field_validator
from transformers import PreTrainedTokenizerBase

from rlhf.errors import UserError
from rlhf.protocols import Reward
from rlhf.settings import Settings


@dataclass(frozen=True)
class RewardContext:
    max_new_tokens: int | None  # None where responses arrive as text, without their tokens
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tokenizer: PreTrainedTokenizerBase | None = None  # the policy's
    has_episodes: bool = False

    def require_token_limit(self, name: str) -> int:
        """For an entry that can't do without the tokens."""
        if self.max_new_tokens is None:
            raise UserError(
                f"reward.{name} needs a response's tokens, but gets only text here. Use it in the run, or with "
                "algorithm=score set algorithm.tokenize=true and model.path."
            )
        return self.max_new_tokens


class RewardSettings(Settings):
    # Keys that say how a score is obtained and not what it is, so that they may change when a run resumes.
    operational: ClassVar[frozenset[str]] = frozenset()
    # Where such a reward isn't 0, the others don't count.
    replaces_others: ClassVar[bool] = False
    # A dry run calls only those that need no model, server or episode.
    is_cheap: ClassVar[bool] = True
    loads_model: ClassVar[bool] = False

    kind: str
    weight: float
    clip: tuple[float, float] | None = None
    normalize: bool = False

    @field_validator("clip", mode="before")
    @classmethod
    def _is_a_pair(cls, clip: object) -> object:
        if clip is not None and not (isinstance(clip, list | tuple) and len(clip) == 2):
            raise ValueError("it should be [lowest,highest]")
        return clip

    @field_validator("clip")
    @classmethod
    def _rises(cls, clip: tuple[float, float] | None) -> tuple[float, float] | None:
        if clip is not None and clip[0] >= clip[1]:
            raise ValueError("the lower bound should come first")
        return clip

    @abstractmethod
    def build(self, name: str, context: RewardContext) -> Reward:
        """`name` is the entry's key under `reward`."""
