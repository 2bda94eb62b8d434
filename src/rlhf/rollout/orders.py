"""What a rank asks of a rollout worker, and what it gets back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import detokenize
from rlhf.images.image import Image
from rlhf.protocols import Progress
from rlhf.types import Prompt, Response, SampledGroup, StepInfo

SeededPrompt = tuple[Prompt, list[int]]  # with a seed for each response


@dataclass(frozen=True)
class Rollout:
    """Says how a batch of prompts is to be sampled. Without a `step_info`, nothing is scored meanwhile."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # the settings that differ from the training's
    step_info: StepInfo | None = None
    is_ahead: bool = False  # of the trainer, which therefore leaves all scoring to the worker
    number: int = 0  # tells apart the rollouts that an engine works on at once


@dataclass(frozen=True)
class Order:
    """Some prompts of a rollout for one worker, by their positions. `is_last` says that it will get no more."""

    rollout: Rollout
    prompts: dict[int, SeededPrompt]
    is_last: bool


@dataclass(frozen=True)
class Share:
    """A worker's finished part of a rollout, and the fractions of its time that it spent other than on decoding."""

    groups: dict[int, SampledGroup]
    time_spent: dict[str, float]

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves an engine without its prompts' images, whose bytes would travel back to a rank that has them."""
        groups = {position: with_prompt_images(group, ()) for position, group in self.groups.items()}
        return Share, (groups, self.time_spent)


def with_prompt_images(group: SampledGroup, images: Sequence[Image]) -> SampledGroup:
    """Returns the group with these images in its prompt. An environment's opening, which replaces it, keeps its own."""

    def changed(response: Response) -> Response:
        episode = response.completion.episode
        if episode is not None and episode.opening is not None:
            return response
        return replace(response, prompt=replace(response.prompt, images=images))

    return replace(group, responses=list(map(changed, group.responses)))


def set_decoder(groups: Iterable[SampledGroup], tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Gives the responses a tokenizer to decode their ids with, or takes it away."""
    decode = None if tokenizer is None else partial(detokenize, tokenizer, keep_special_tokens=True)
    for group in groups:
        group.responses = [replace(response, decode=decode) for response in group.responses]


def log_time_spent(progress: Progress, seconds: float, fractions: Sequence[Mapping[str, float]]) -> None:
    """Splits the seconds that were spent waiting for workers as the workers spent their own time, on average."""
    for name in {name for each in fractions for name in each}:
        progress.reassign(seconds * sum(each.get(name, 0) for each in fractions) / len(fractions), "generate", name)
