"""What travels between components."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from rlhf.kernels.attention import AttentionOptions, Segments, segment_attention
from rlhf.kernels.head import Head
from rlhf.reasoning import Split, split_reasoning, tag_left_open

Chat = list[dict[str, Any]]
Metrics = dict[str, float | None]
ModelStats = dict[str, float]  # measured on a model as it is saved, and stored in its configuration
StopReason = Literal["eos", "stop", "length"]
Recomputation = bool | Literal["selective", "long"]  # "long": as True, but only in a long pass
# Weights as names, types, shapes and NumPy arrays of bytes, which pickle and Ray move with the fewest copies.
WeightBucket = list[tuple[str, torch.dtype, torch.Size, Any]]
T = TypeVar("T")


@dataclass(frozen=True)
class StepInfo:
    """Steps finished, out of the run's total."""

    done: int
    total: int


@dataclass(frozen=True)
class Prompt:
    """A row of a data set, ready to generate from."""

    origin: str
    content: str | Chat  # as the data has it
    text: str  # as the model sees it
    token_ids: list[int]
    label: Any
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """Asks a generator for one completion a seed. It may lower the limit on tokens, and replace the stop texts."""

    prompt_ids: list[int]
    seeds: list[int]
    max_tokens: int | None = None
    stop: Sequence[str] | None = None


@dataclass(frozen=True)
class RolloutSize:
    """The most that is generated in one call. Without `new_tokens`, the generator's own limit holds."""

    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int | None = None


@dataclass(frozen=True)
class Episode:
    """What an environment made of a completion. `mask` marks the sampled tokens, and `logprobs` are of those alone."""

    mask: list[bool]
    turns: Chat
    reward: float
    metrics: Mapping[str, float]
    opening: tuple[str | Chat, str] | None = None  # the content and text that took the prompt's place
    open_tag: str | None = None  # of the reasoning that the last turn began in. None leaves it to the prompt


@dataclass(frozen=True)
class Completion:
    """Sampled ids, including the EOS id or stop text that ended them."""

    token_ids: list[int]
    logprobs: list[float]
    stop_reason: StopReason
    episode: Episode | None = None

    @property
    def finished(self) -> bool:
        return self.stop_reason != "length"

    @property
    def spoken_ids(self) -> list[int]:
        return self.token_ids[:-1] if self.stop_reason == "eos" else self.token_ids


@dataclass(frozen=True)
class Response:
    """What a reward sees. Of an episode, `text` is the model's last turn."""

    prompt: Prompt
    completion: Completion
    text: str
    decode: Callable[[list[int]], str] | None = None  # keeps special tokens. Few rewards need it, so it waits for them

    @property
    def open_tag(self) -> str:
        """The tag, such as `<think>`, with which the chat template began the reasoning before `text`, if it did."""
        episode = self.completion.episode
        return tag_left_open(self.prompt.text) if episode is None or episode.open_tag is None else episode.open_tag

    @property
    def split(self) -> Split:
        return split_reasoning(self.text, self.open_tag)

    @property
    def reasoning(self) -> str:
        """The part of `text` that is reasoning, without its tags."""
        return self.split.reasoning

    @property
    def answer(self) -> str:
        """The part of `text` outside the reasoning. It is empty if the reasoning was never closed."""
        return self.split.answer

    @property
    def turns(self) -> Chat:
        episode = self.completion.episode
        return [{"role": "assistant", "content": self.text}] if episode is None else episode.turns

    @property
    def transcript(self) -> str:
        """Prompt and response as one text, with their special tokens."""
        if self.decode is None:
            return self.prompt.text + self.text
        return self.decode(self.prompt.token_ids + self.completion.token_ids)


@dataclass(frozen=True)
class Scores:
    """A reward's verdicts, None where it doesn't apply, with details for samples.jsonl and metrics.jsonl.

    `metrics` are means over the responses and `counts` are totals, so that the shares of several ranks can be joined.
    `early` gives, for each response, the parts of its value that fall on tokens before the last, by their places.
    """

    values: list[float | None]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    early: list[dict[int, float]] | None = None


@dataclass(eq=False)
class Branch:
    """A continuation of a prompt. Annotators fill `per_token`, for its targets; `record` is its line in samples.jsonl.

    Tokens that `mask` leaves out are read but not predicted, so no output, count or return knows of them.
    `labels` are the data's verdicts: one for each target of a scorer, else one for the branch.
    """

    token_ids: list[int]
    reward: float | None = None
    per_token: dict[str, Tensor] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
    mask: list[bool] | None = None
    early_rewards: Mapping[int, float] = field(default_factory=dict)
    labels: Sequence[float] = ()
    numbers: dict[str, float] = field(default_factory=dict)  # of the branch as a whole

    @property
    def targets(self) -> list[int]:
        return self.token_ids if self.mask is None else self.of_targets(self.token_ids)

    def of_targets(self, each_token: Sequence[T]) -> list[T]:
        return list(each_token if self.mask is None else compress(each_token, self.mask))


@dataclass(frozen=True)
class Group:
    """The one sample type: a prompt with branches."""

    prompt_ids: list[int]
    branches: list[Branch]


@dataclass(frozen=True)
class Example:
    """A row of a data set, ready to train on."""

    origin: str
    groups: list[Group]
    is_chat: bool = False  # whether a scorer reads it in the chat template


def shared_length(*sequences: Sequence[object]) -> int:
    """Of the start that all have in common."""
    parting = (place for place, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(parting, min(map(len, sequences)))


def branches_of(groups: Sequence[Group]) -> list[Branch]:
    return [branch for group in groups for branch in group.branches]


@dataclass(frozen=True)
class PackedBatch:
    """A flat row of tokens: a prompt, its branches, the next prompt, and so on."""

    groups: list[Group]
    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    targets: Tensor  # those of all branches
    predictors: Tensor  # for each target, the place in the row that predicts it
    # A model that takes one sequence at a time runs at least this many, so that sharded ranks stay in step.
    least_sequences: int = 0
    # Takes the fused head's place. It is given the head's input, the head and the targets.
    read_head: Callable[[Tensor, Head, Tensor], tuple[Tensor, Tensor]] | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return segment_attention(query, key, value, self.segments, options)

    @property
    def response_lengths(self) -> list[int]:
        """The number of trained tokens in each branch, in the order of `targets`."""
        return [len(branch.targets) for branch in branches_of(self.groups)]

    def per_token(self, name: str) -> Tensor:
        """An annotation, aligned with `targets`."""
        joined = torch.cat([branch.per_token[name] for branch in branches_of(self.groups)])
        return joined.to(self.targets.device, non_blocking=joined.is_cpu)

    def tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64).to(self.targets.device, non_blocking=True)


class TokenScores(NamedTuple):
    """A model's output, aligned with a batch's targets. A tuple, in which FSDP and DeepSpeed find the tensors.

    What a model has no head for is 0.
    """

    logprobs: Tensor
    entropy: Tensor
    values: Tensor


@dataclass(frozen=True)
class Sum:
    """A total over one micro-batch, and the name of the count that turns the whole update's total into a mean."""

    value: Tensor
    per: str
