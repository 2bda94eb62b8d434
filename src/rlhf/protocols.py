"""The interfaces between the loop and its parts."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rlhf.types import (
    Branch,
    Completion,
    Group,
    Metrics,
    PackedBatch,
    Prompt,
    Recomputation,
    Request,
    Response,
    RolloutSize,
    Scores,
    StepInfo,
    Sum,
    T,
    TokenScores,
    WeightBucket,
)

ProgressCallback = Callable[[int], object]
LossEvaluator = Callable[[Iterable[Sequence[Group]]], Metrics]


class Ranks(Protocol):
    """The processes of a run. All make the same calls in the same order, and meet at the end of each.

    `work` may be abandoned at any line, so it must use no collective. If it fails on one rank, the call raises on all.
    """

    index: int
    size: int
    device: torch.device

    def each(self, work: Callable[[], T]) -> T:
        """Gives every rank its own result."""

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Gives every rank the results of all."""

    def first(self, work: Callable[[], T]) -> T:
        """Runs on the first rank only, and gives every rank the result."""

    def barrier(self) -> None:
        """A place where the run may stop."""

    def connect(self) -> None:
        """Makes sure of torch's default process group, also for one process."""


class Progress(Protocol):
    def phase(self, name: str, total: int) -> AbstractContextManager[ProgressCallback]:
        """Shows and times a part of a step. It is timed as `time/<name>`."""


class Model(nn.Module):
    """Takes a packed batch and a temperature, and returns a tuple of tensors with a row for each target."""

    recomputation: Recomputation = False

    @abstractmethod
    def layers(self) -> Sequence[nn.Module]:
        """The parts whose weights are needed together, and so are gathered together."""

    @abstractmethod
    def stored(self) -> dict[str, Tensor]:
        """What a checkpoint holds of it, by name."""

    @abstractmethod
    def adapter_off(self) -> AbstractContextManager[None]: ...


class ModelSpec(Protocol):
    """A model that isn't loaded yet."""

    def load(self, device: torch.device, compute_dtype: torch.dtype) -> Model: ...

    def load_once(self, ranks: Ranks, compute_dtype: torch.dtype) -> Model:
        """The first rank gets the weights, in host memory. On the others they are on the meta device."""


class ParallelModel(Protocol):
    """A model placed by a strategy. All ranks call it equally often."""

    @property
    def device(self) -> torch.device: ...

    def __call__(self, batch: PackedBatch, temperature: float) -> TokenScores: ...


class Stateful(Protocol):
    def state(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint's tensors."""

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Takes back the tensors of `state()`, once they are filled from a checkpoint."""


class WeightProvider(Protocol):
    @property
    def device(self) -> torch.device: ...

    def replica(self) -> AbstractContextManager[Model]:
        """The model with all of its weights, which a rank can run on its own."""

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        """The model's structure, and what gives a whole weight by its name, which all ranks must call alike."""


class Learner(ParallelModel, Stateful, WeightProvider, Protocol):
    """A model being trained. Its master weights and optimizer state are fp32."""

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient, which is the sum over all calls on all ranks."""

    def step(self, lr: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping. A non-finite one is only cleared."""

    def without_adapter(self) -> ParallelModel:
        """The model that LoRA started from, in the same memory."""

    def weights(self) -> dict[str, Tensor]:
        """The part of `state()` that isn't the optimizer's."""

    def close(self) -> None: ...


class Strategy(Protocol):
    def train(self, spec: ModelSpec) -> Learner: ...

    def freeze(self, spec: ModelSpec) -> ParallelModel: ...


class Generator(Protocol):
    def generate(
        self, requests: Sequence[Request], advance: ProgressCallback, changes: Mapping[str, Any] | None = None
    ) -> list[list[Completion]]:
        """Token ids in, token ids out. Log-probs are tempered and over the whole vocabulary.

        It uses no collective, and reports progress in tokens of the greatest possible total. `changes` replace sampling
        settings for this call.
        """


class ColocatedGenerator(Generator, Protocol):
    """It runs in a rank."""

    def load_weights(self, policy: WeightProvider) -> None: ...

    def awake(self) -> AbstractContextManager[None]:
        """Holds the memory that generating needs. All ranks enter it together."""


class Engine(Generator, Protocol):
    """It runs in a process of its own, and is sent the weights."""

    def begin_weights(self) -> None: ...

    def take_weights(self, bucket: WeightBucket) -> None: ...

    def end_weights(self) -> None:
        """Forgets whatever it has cached from the old ones."""

    def sleep(self) -> None:
        """Frees its devices until the next weights come."""


class WeightSender(Protocol):
    def send_weights(self) -> None:
        """All ranks call it together, and each sends to its own engines."""

    def shutdown(self) -> None: ...


class Host(Protocol):
    """A process that keeps one object. The first call, `__init__`, is given a function that makes it."""

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        """Calls are made in order. The result waits for this one, and raises `WorkerLostError` if the host died."""

    def close(self) -> None: ...


class Team(Protocol):
    """Processes that each keep an object, and are ranks to each other. All of the trainer's ranks call it together."""

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        """The result waits for all, and gives the first one's answer."""

    def close(self) -> None: ...


class Apart(Protocol):
    """A model on a team."""

    def annotator(self, temperature: float, **stored: str) -> "Annotator":
        """It stores each of the model's outputs that is named under its key."""

    def update(self, groups: Sequence[Group], step_info: StepInfo, epochs: int) -> Callable[[], tuple[Metrics, bool]]:
        """The result waits for the metrics, and says whether any update was applied."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Hosts(Protocol):
    def address(self) -> str:
        """At which this rank's engines reach it."""

    def is_apart(self, role: str) -> bool:
        """Whether the `critic`, `reference` or `reward` is to have a team."""

    def team(self, role: str, make: Callable[[Ranks], object]) -> Team: ...

    def gpus(self, is_shared: bool) -> tuple[int, int]:
        """How many there are for engines: in all, and on a node."""

    def place(self, count: int, gpus: int, is_shared: bool) -> list[tuple[int, Callable[[], Host]]]:
        """For each engine, the rank that is to start it, and how. All ranks call this together."""


class Reward(Protocol):
    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses data that it can't score, before a model loads."""

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        """A failure is raised, never turned into a score."""

    def close(self) -> None: ...


class Rewards(Reward, Protocol):
    """All of a run's, as one."""

    def load(self) -> None:
        """Loads their models."""

    def trial(self, responses: Sequence[Response], step_info: StepInfo) -> dict[str, Scores]:
        """The scores of each that is cheap."""


class Rows(Protocol):
    @property
    def lengths(self) -> NDArray[np.int64]: ...

    @property
    def dropped(self) -> int: ...


@dataclass(frozen=True)
class Workload:
    """What a run will work on. It is known before any weights load."""

    sets: Mapping[str, Rows]
    rows: Sequence[Any]  # those that it will take, longest first: examples, prompts, or prompts with their completion
    rollouts: Sequence[RolloutSize] = ()  # a step's, and then each evaluation's
    rewards: Rewards | None = None
    documents: Sequence[Any] = ()  # the examples whose loss is mixed in, longest first


class GroupSource(Protocol):
    """Where a step's groups come from. Every rank gets all of them."""

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Changes when the training data's content does."""

    def workload(self, steps: int) -> Workload: ...

    def load(self) -> None:
        """Loads its own models, once it is known that they fit."""

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]: ...

    def publish(self, policy: Learner) -> None:
        """Called before the first step and whenever the weights have changed."""

    def evaluate(self, step_info: StepInfo, assess: LossEvaluator) -> Metrics:
        """Empty without evaluation data. `assess` gives the objective's means over batches, and trains nothing."""

    def state(self) -> dict[str, Any]:
        """The position in the data, as JSON."""

    def restore(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


class Inference(Protocol):
    """Work that trains nothing, on so many rows."""

    def __len__(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...

    def workload(self) -> Workload: ...

    def load(self) -> None:
        """Loads the models, once it is known that rows are left."""

    def lines(self, rows: range, step_info: StepInfo) -> tuple[list[dict[str, Any]], Metrics]: ...


class Annotator(Protocol):
    def __call__(self, groups: Sequence[Group]) -> Metrics:
        """Adds to the branches what the objective will need."""


class Objective(Protocol):
    """Returns sums, never means, so the gradient is the same however an update is split."""

    @property
    def unit(self) -> Literal["response", "group"]:
        """What must be whole in one pass."""

    def computed(self, branches: Sequence[Branch]) -> list[Branch]:
        """Those of a step's branches that are worth a forward pass. The rest add nothing, but are still counted."""

    def counts(self, branches: Sequence[Branch], computed: Sequence[Branch]) -> dict[str, int]:
        """The divisors of a whole update."""

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        """`loss` is minimised, and all are logged."""


class StepCallback(Stateful, Protocol):
    def on_step_end(self, groups: Sequence[Group], metrics: Metrics) -> Metrics:
        """Called after each step's updates, with its metrics so far."""


class Logger(Protocol):
    """It is built on the first rank, and called in one thread of its own."""

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        """For a step or an evaluation. `samples` are its lines of samples.jsonl or outputs.jsonl."""

    def close(self, has_failed: bool) -> None: ...
