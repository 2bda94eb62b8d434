"""The interfaces between the loop and its parts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rlhf.types import (
    Branch,
    Clock,
    Completion,
    Group,
    Metrics,
    PackedBatch,
    Prompt,
    Request,
    Response,
    Scores,
    Sum,
    TokenScores,
)

Advance = Callable[[int], object]
MicroBatches = Callable[[Sequence[Group]], list[list[Group]]]


class Progress(Protocol):
    def phase(self, name: str, total: int) -> AbstractContextManager[Advance]:
        """Shows and times a part of a step. It is timed as `time/<name>`."""


class Scorer(Protocol):
    """A model placed by a strategy."""

    @property
    def device(self) -> torch.device: ...

    def __call__(self, batch: PackedBatch, temperature: float) -> TokenScores: ...


class Learner(Scorer, Protocol):
    """A model being trained. Its master weights and optimizer state are fp32."""

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient."""

    def step(self, lr: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping. A non-finite one is only cleared."""

    def whole_model(self) -> nn.Module:
        """The model with all of its weights, for generation and export."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Strategy(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def compute_dtype(self) -> torch.dtype: ...

    def train(self, model: nn.Module) -> Learner: ...

    def freeze(self, model: nn.Module) -> Scorer: ...


class Generator(Protocol):
    """Token ids in, token ids out. Log-probs are tempered and over the whole vocabulary."""

    def load_weights(self, policy: Learner) -> None: ...

    def generate(self, requests: Sequence[Request], advance: Advance) -> list[list[Completion]]:
        """Reports progress in tokens of the greatest possible total."""


class Reward(Protocol):
    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses data that it can't score, before a model loads."""

    def score(self, responses: Sequence[Response], clock: Clock) -> Scores:
        """A failure is raised, never turned into a score."""

    def close(self) -> None: ...


class Source(Protocol):
    """Where a step's groups come from."""

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Changes when the training data's content does."""

    def collect(self, clock: Clock) -> tuple[list[Group], Metrics]: ...

    def publish(self, policy: Learner) -> None:
        """Called before the first step and whenever the weights have changed."""

    def evaluate(self, clock: Clock) -> Metrics:
        """Empty without evaluation data."""

    def state(self) -> dict[str, Any]:
        """The position in the data, as JSON."""

    def restore(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


class Annotator(Protocol):
    def __call__(self, groups: Sequence[Group]) -> Metrics:
        """Adds to the branches what the objective will need."""


class Objective(Protocol):
    """Returns sums, never means, so the gradient is the same however an update is split."""

    def computed(self, branches: Sequence[Branch]) -> list[Branch]:
        """Those of a step's branches that are worth a forward pass. The rest add nothing, but are still counted."""

    def counts(self, branches: Sequence[Branch], computed: Sequence[Branch]) -> dict[str, int]:
        """The divisors of a whole update."""

    def __call__(self, policy: Scorer, batch: PackedBatch) -> dict[str, Sum]:
        """`loss` is minimised, and all are logged."""


class Logger(Protocol):
    def log(self, step: int, metrics: Metrics) -> None: ...
