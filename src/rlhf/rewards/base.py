"""The settings that every entry under `reward` has, and the base class of the rewards that they build."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from pydantic import field_validator
from transformers import PreTrainedTokenizerBase

from rlhf.errors import UserError
from rlhf.protocols import Reward
from rlhf.settings import Settings
from rlhf.types import Prompt, Response, Scores, StepInfo


@dataclass(frozen=True)
class RewardContext:
    """What a reward may need to know of the run that it scores for."""

    max_new_tokens: int | None  # None where responses arrive as text, without their tokens
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    tokenizer: PreTrainedTokenizerBase | None = None  # the policy's
    has_episodes: bool = False
    sees_images: bool = False  # whether the policy does or, where there is none, the data is said to have them

    def require_token_limit(self, name: str) -> int:
        """Returns `max_new_tokens` for the entry `name`, which is refused where responses come without tokens."""
        if self.max_new_tokens is None:
            raise UserError(
                f"reward.{name} needs a response's tokens, but gets only text here. Use it in the run, or with "
                "algorithm=score set algorithm.tokenize=true and model.path."
            )
        return self.max_new_tokens


class RewardSettings(Settings):
    """The keys that all kinds of reward share. Each kind's subclass adds its own, and builds the reward."""

    # Keys that say how a score is obtained and not what it is, so that they may change when a run resumes.
    operational: ClassVar[frozenset[str]] = frozenset()
    # Whether a score other than 0 takes the place of the response's other rewards.
    replaces_others: ClassVar[bool] = False
    # Whether the reward needs no model, server or episode, so that a dry run can call it.
    is_cheap: ClassVar[bool] = True
    # Whether building the reward loads weights, which waits until the run is known to fit in memory.
    loads_model: ClassVar[bool] = False
    # Whether scoring is mostly waiting for a server or a subprocess, so that a thread can do it while we generate.
    waits: ClassVar[bool] = False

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
    def _is_ascending(cls, clip: tuple[float, float] | None) -> tuple[float, float] | None:
        if clip is not None and clip[0] >= clip[1]:
            raise ValueError("the lower bound should come first")
        return clip

    @abstractmethod
    def build(self, name: str, context: RewardContext) -> Reward:
        """Returns the reward. `name` is the entry's key under `reward`, which its metrics and errors carry."""


class NothingScoredError(UserError):
    """A reward has failed for every response so far, which points to its settings and not to the responses."""


class BaseReward(ABC):
    """A `Reward` that accepts any data and has nothing to close, unless a subclass says otherwise."""

    def check(self, prompts: Sequence[Prompt]) -> None:
        return None

    @abstractmethod
    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores: ...

    def close(self) -> None:
        return None


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a setting's regular expression, and raises the ValueError that pydantic reports if it is invalid."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"this is no regular expression: {error}") from error
