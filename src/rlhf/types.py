"""What travels between components."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rlhf.kernels.attention import AttentionOptions, Segments, segment_attention

Chat = list[dict[str, Any]]
Metrics = dict[str, float | None]
StopReason = Literal["eos", "stop", "length"]


@dataclass(frozen=True)
class Clock:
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
    """Asks a generator for one completion a seed."""

    prompt_ids: list[int]
    seeds: list[int]


@dataclass(frozen=True)
class Completion:
    """Sampled ids, including the EOS id or stop text that ended them."""

    token_ids: list[int]
    logprobs: list[float]
    stop_reason: StopReason

    @property
    def finished(self) -> bool:
        return self.stop_reason != "length"


@dataclass(frozen=True)
class Response:
    """What a reward sees."""

    prompt: Prompt
    completion: Completion
    text: str
    decode: Callable[[list[int]], str] | None = None  # keeps special tokens. Few rewards need it, so it waits for them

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
    """

    values: list[float | None]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class Branch:
    """A continuation of a prompt. Annotators fill `per_token`; `record` is its line in samples.jsonl."""

    token_ids: list[int]
    reward: float | None = None
    per_token: dict[str, Tensor] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Group:
    """The one sample type: a prompt with branches."""

    prompt_ids: list[int]
    branches: list[Branch]


def branches_of(groups: Sequence[Group]) -> list[Branch]:
    return [branch for group in groups for branch in group.branches]


@dataclass(frozen=True)
class PackedBatch:
    """A flat row of tokens: a prompt, its branches, the next prompt, and so on."""

    groups: list[Group]
    input_ids: Tensor
    position_ids: Tensor
    segments: Segments
    targets: Tensor  # the tokens of all branches
    predictors: Tensor  # for each target, the place in the row that predicts it
    # A model that takes one sequence at a time runs at least this many, so that sharded ranks stay in step.
    least_sequences: int = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return segment_attention(query, key, value, self.segments, options)

    def per_token(self, name: str) -> Tensor:
        """An annotation, aligned with `targets`."""
        joined = torch.cat([branch.per_token[name] for branch in branches_of(self.groups)])
        return joined.to(self.targets.device, non_blocking=joined.is_cpu)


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
