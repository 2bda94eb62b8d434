"""The values that pass between the parts of a run: prompts, responses, groups and micro-batches."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rlhf.images.image import Image
from rlhf.kernels.attention import AttentionOptions, Segments, segment_attention
from rlhf.kernels.head import Head
from rlhf.kernels.recurrence import Recur, RecurrencePlan
from rlhf.reasoning import Split, split_reasoning, tag_left_open

Chat = list[dict[str, Any]]
Line = dict[str, Any]  # of a JSONL file in the run folder
Metrics = dict[str, float | None]
ModelStats = dict[str, float]  # measured on a model as it is saved, and stored in its configuration
StopReason = Literal["eos", "stop", "length"]
Recomputation = bool | Literal["selective", "long"]  # "long": as True, but only in a long micro-batch
# Weights as names, types, shapes and NumPy arrays of bytes, which pickle and Ray move with the fewest copies.
WeightBucket = list[tuple[str, torch.dtype, torch.Size, Any]]
Index = tuple[slice, ...]  # a part of a tensor; the empty index is all of it
T = TypeVar("T")


@dataclass(frozen=True)
class StepInfo:
    """How many steps are finished, and how many the run has in all."""

    done: int
    total: int


@dataclass(frozen=True)
class Prompt:
    """A row of a data set, ready to generate from.

    `content` has an `<image>` for each of its `images`. Among token ids, an image's tokens are its own negative `id`.
    """

    origin: str  # the file and row, for messages
    content: str | Chat  # as the data has it
    text: str  # as the model sees it
    token_ids: list[int]
    label: Any
    columns: Mapping[str, Any]
    images: Sequence[Image] = ()


@dataclass(frozen=True, eq=False)
class Request:
    """Asks a generator for one completion for each seed. It may replace the token limit and the stop texts."""

    prompt_ids: list[int]
    seeds: list[int]
    max_tokens: int | None = None
    stop: Sequence[str] | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the settings that differ from the training's
    keeps_cache: bool = False  # whether a later request is likely to continue this one
    images: Sequence[Image] = ()  # at least those whose ids are in the prompt


@dataclass(frozen=True)
class RolloutSize:
    """The most that one rollout generates. Without `new_tokens`, the generator's own limit holds."""

    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int | None = None


class TokenSequence(NamedTuple):
    """All that the model had in one context, prompt included. `mask` marks the tokens that are trained in it."""

    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]


@dataclass(frozen=True)
class Episode:
    """What an environment adds to a completion. `mask` marks the tokens that the model sampled.

    An episode has one sequence while its history only grows, and another for each context that continues none.
    """

    mask: list[bool]
    turns: Chat
    reward: float | None
    metrics: Mapping[str, float]
    opening: tuple[str | Chat, str] | None = None  # the content and text that took the prompt's place
    open_tag: str | None = None  # of the reasoning that the last turn began in. None leaves it to the prompt
    sequences: Sequence[TokenSequence] = ()
    images: Sequence[Image] = ()  # those of its turns in order, and then any others that the prompt lacks


class Completion:
    """The tokens that followed a prompt, including the EOS token or stop text that ended them.

    `logprobs` has an entry for each sampled token, so an episode's observations have none. `routes` is for a
    mixture of experts, as [sampled tokens, layers, top k]: the experts that computed each token's logits, or -1 for
    the first token of a turn.
    """

    def __init__(
        self,
        token_ids: ArrayLike,
        logprobs: ArrayLike,
        stop_reason: StopReason,
        episode: Episode | None = None,
        routes: ArrayLike | None = None,
    ) -> None:
        self.token_ids: NDArray[np.int64] = np.asarray(token_ids, np.int64)
        self.logprobs: NDArray[np.float32] = np.asarray(logprobs, np.float32)
        self.stop_reason = stop_reason
        self.episode = episode
        self.routes: NDArray[np.int16] | None = None if routes is None else np.asarray(routes, np.int16)

    @property
    def finished(self) -> bool:
        return self.stop_reason != "length"

    @property
    def spoken_ids(self) -> list[int]:
        """The token ids without a closing EOS token."""
        token_ids: list[int] = self.token_ids.tolist()
        return token_ids[:-1] if self.stop_reason == "eos" else token_ids


@dataclass(frozen=True)
class Response:
    """A completion with its prompt and its text, as a reward sees it. In an episode, `text` is the last turn."""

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
    def images(self) -> list[Image]:
        """The prompt's images, followed by those that an environment has shown."""
        return [*self.prompt.images, *(self.completion.episode.images if self.completion.episode else ())]

    @property
    def all_token_ids(self) -> list[int]:
        """The prompt's token ids, followed by the completion's."""
        return [*self.prompt.token_ids, *self.completion.token_ids.tolist()]

    @property
    def transcript(self) -> str:
        """The prompt and the response as one text, with their special tokens."""
        return self.prompt.text + self.text if self.decode is None else self.decode(self.all_token_ids)


@dataclass(frozen=True)
class Scores:
    """A reward's score for each response, which is None where the reward doesn't apply.

    `columns` are details of each response, for samples.jsonl. `metrics` are means over the responses and `counts` are
    totals, so that the shares of several ranks can be joined. `early` gives, for each response, the parts of its score
    that fall on tokens before the last, by their positions. `terms` are the responses' own numbers for those metrics
    that have them, whose means then don't depend on how the responses were shared out.
    """

    values: list[float | None]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    early: list[dict[int, float]] | None = None
    terms: dict[str, list[float | None]] = field(default_factory=dict)

    def part(self, start: int, stop: int) -> "Scores":
        """Returns the scores of some consecutive responses. The metrics and counts stay those of the whole."""
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        early = None if self.early is None else self.early[start:stop]
        terms = {name: each[start:stop] for name, each in self.terms.items()}
        return Scores(self.values[start:stop], columns, self.metrics, self.counts, early, terms)

    def split(self, sizes: Sequence[int]) -> list["Scores"]:
        """Cuts the scores into consecutive parts. The counts go to the first alone, so that they still add up."""
        parts = [self.part(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        return [*parts[:1], *(replace(part, counts={}) for part in parts[1:])]


def mean_of_present(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


RawScores = Mapping[str, Scores]  # each reward's own scores for some responses


@dataclass(eq=False)
class SampledGroup:
    """The responses to one prompt, less the episodes that failed. `scores` are those that are known so far."""

    responses: list[Response]
    failures: list[str] = field(default_factory=list)  # their causes
    scores: dict[str, Scores] = field(default_factory=dict)
    version: int = 0  # of the oldest weights that may have sampled any of it


def by_prompt(responses: Sequence[Response]) -> list[SampledGroup]:
    """Groups the neighbouring responses that have the same prompt."""
    return [SampledGroup(list(group)) for _, group in groupby(responses, lambda each: id(each.prompt.token_ids))]


def responses_in(groups: Sequence[SampledGroup]) -> list[Response]:
    return [response for group in groups for response in group.responses]


class Branch:
    """One continuation of a prompt that is trained on: a sampled response, or a reply from a data set.

    Its `targets` are the tokens that the model has to predict. Those that `mask` leaves out, such as a tool's output,
    are read but not predicted, so no loss, count or return knows of them. An episode has `sequences`, which hold the
    same targets in the same order, each in the context that it was sampled in. The model then reads those instead.
    `images` are all whose ids are among its tokens or its prompt's.
    """

    def __init__(
        self,
        token_ids: ArrayLike,
        reward: float | None = None,
        per_token: dict[str, Tensor] | None = None,
        record: dict[str, Any] | None = None,
        mask: ArrayLike | None = None,
        early_rewards: Mapping[int, float] | None = None,
        labels: Sequence[float] = (),
        numbers: dict[str, float] | None = None,
        sequences: Sequence[TokenSequence] = (),
        images: Sequence[Image] = (),
        columns: Mapping[str, Any] | None = None,
        reward_parts: Mapping[str, float] | None = None,
    ) -> None:
        self.token_ids: NDArray[np.int64] = np.asarray(token_ids, np.int64)
        self.mask: NDArray[np.bool_] | None = None if mask is None else np.asarray(mask, np.bool_)
        self.sequences = sequences
        self.images = images
        self.reward = reward
        self.reward_parts = reward_parts or {}  # each reward's score before its weight, or NaN where it doesn't apply
        self.columns = columns or {}  # of a sampled response's row
        self.early_rewards = early_rewards or {}  # the parts of `reward` that are paid before the last target
        self.labels = labels  # from the data: one for each target of a scorer, and otherwise one for the branch
        self.per_token = per_token or {}  # what annotators add for each target, such as "advantages"
        self.numbers = numbers or {}  # what annotators add for the branch as a whole
        self.record = record or {}  # its line in samples.jsonl

    @property
    def targets(self) -> NDArray[np.int64]:
        return self.of_targets(self.token_ids)

    def of_targets(self, each_token: NDArray[Any]) -> NDArray[Any]:
        """Takes an array with an entry for each token, and keeps the entries of the targets."""
        return each_token if self.mask is None else each_token[self.mask[: len(each_token)]]

    def __repr__(self) -> str:
        """Shows every field, with the arrays whole."""
        fields = {name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in vars(self).items()}
        return f"Branch({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the arrays in their cheapest form. torch's own is slow, and sends all of the tensor behind a view."""
        return vars(self) | {
            "token_ids": self.token_ids.tobytes(),
            "mask": None if self.mask is None else self.mask.tobytes(),
            "per_token": {name: values.numpy() for name, values in self.per_token.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.token_ids = np.frombuffer(state["token_ids"], np.int64)
        self.mask = None if state["mask"] is None else np.frombuffer(state["mask"], np.bool_)
        self.per_token = {name: torch.tensor(values) for name, values in state["per_token"].items()}


@dataclass(frozen=True)
class Group:
    """A prompt with its branches, which is the sample type of every algorithm."""

    prompt_ids: list[int]
    branches: list[Branch]

    def sequence(self, branch: Branch) -> list[int]:
        """Returns the prompt's token ids, followed by those of one branch."""
        return [*self.prompt_ids, *branch.token_ids.tolist()]

    def sequences(self, branch: Branch) -> Sequence[TokenSequence]:
        """Returns the whole sequences in which a branch's targets are predicted. Only an episode may have several."""
        if branch.sequences:
            return branch.sequences
        mask = np.ones(len(branch.token_ids), np.bool_) if branch.mask is None else branch.mask
        return [TokenSequence(np.array(self.sequence(branch), np.int64), np.pad(mask, (len(self.prompt_ids), 0)))]


@dataclass(frozen=True)
class Example:
    """A row of a data set, ready to train on."""

    origin: str
    groups: list[Group]
    is_chat: bool = False  # whether a scorer reads it in the chat template


def shared_length(*sequences: Sequence[object]) -> int:
    """Returns the length of the prefix that all the sequences have in common."""
    parting = (place for place, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(parting, min(map(len, sequences)))


def branches_of(groups: Sequence[Group]) -> list[Branch]:
    return [branch for group in groups for branch in group.branches]


class RowImages(NamedTuple):
    """The images of a packed row. `features` has each token's index among all their features, or -1 for text."""

    images: list[Image]
    features: Tensor


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as one flat row of tokens: a prompt, its branches, the next prompt, and so on."""

    groups: list[Group]
    input_ids: Tensor
    position_ids: Tensor  # [tokens], or [3, tokens] where images have positions in two dimensions
    segments: Segments
    targets: Tensor  # those of all branches
    predictors: Tensor  # for each target, the place in the row that predicts it
    # A model that takes one sequence at a time runs at least this many, so that sharded ranks stay in step.
    least_sequences: int = 0
    # Takes the fused head's place. It is given the head's input, the head and the targets.
    read_head: Callable[[Tensor, Head, Tensor], tuple[Tensor, Tensor]] | None = None

    routes: Tensor | None = None  # the experts that the sampler took for each token of the row, as in `Completion`
    images: RowImages | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return segment_attention(query, key, value, self.segments, options)

    def mix(self, _: object, layer: Recur, row: Tensor) -> Tensor:
        """Runs a recurrent layer over the row."""
        return self._recurrence.apply(layer, row, {})[0]

    @cached_property
    def _recurrence(self) -> RecurrencePlan:
        return RecurrencePlan(self.segments.query_lengths, self.segments.follows, self.input_ids.device)

    @property
    def response_lengths(self) -> list[int]:
        """The number of trained tokens in each branch, in the order of `targets`."""
        return [len(branch.targets) for branch in branches_of(self.groups)]

    def per_token(self, name: str) -> Tensor:
        """Returns what an annotator stored under `name`, with an entry for each of `targets`."""
        joined = torch.cat([branch.per_token[name] for branch in branches_of(self.groups)])
        return joined.to(self.targets.device, non_blocking=joined.is_cpu)

    def tensor(self, values: Sequence[float]) -> Tensor:
        """Puts numbers on the batch's device, in fp64."""
        return torch.tensor(values, dtype=torch.float64).to(self.targets.device, non_blocking=True)


@dataclass(frozen=True)
class ParallelDims:
    """How many ranks take part in each kind of parallelism. A `shard_size` of None means all of them."""

    shard_size: int | None = None
    context: int = 1
    tensor: int = 1
    expert: int = 1


class WeightPart(NamedTuple):
    """A part of a model's weight, and the tensor that it is to be read into."""

    name: str
    where: Index
    into: Tensor


class TokenScores(NamedTuple):
    """A model's outputs, with an entry for each of a batch's targets. What the model has no head for is 0.

    It is a tuple because FSDP and DeepSpeed look for a model's output tensors in tuples.
    """

    logprobs: Tensor
    entropy: Tensor
    values: Tensor


@dataclass(frozen=True)
class Sum:
    """A total over one micro-batch, and the name of the count that turns the whole update's total into a mean."""

    value: Tensor
    per: str


@dataclass(frozen=True)
class UpdateResult:
    """How the optimizer steps of one model went in one training step. `metrics` are means over them."""

    metrics: Metrics = field(default_factory=dict)
    applied: int = 0
    skipped: int = 0  # because their gradient wasn't finite
    epochs: int = 0
