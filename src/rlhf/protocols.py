"""The interfaces between the training loop and its parts. docs/architecture.md shows how they work together."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from rlhf.types import (
    Branch,
    Completion,
    Group,
    Metrics,
    PackedBatch,
    ParallelDims,
    Prompt,
    Recomputation,
    Request,
    Response,
    RolloutSize,
    SampledGroup,
    Scores,
    StepInfo,
    Sum,
    T,
    TokenScores,
    UpdateResult,
    WeightBucket,
    WeightPart,
)

ProgressCallback = Callable[[float], object]  # is told how much more of a phase is done
LossEvaluator = Callable[[Iterable[Sequence[Group]]], Metrics]  # gives the objective's means over batches


class Ranks(Protocol):
    """The processes that train together, as one of them sees it. All must make the same calls in the same order.

    The `work` that a method is given runs on its own rank, and may be interrupted at any line, so it must use no
    collective. If it fails on one rank, the call raises on all of them, and they can still save the run together.
    """

    index: int
    size: int
    device: torch.device

    def each(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank, and gives each its own result."""

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and gives each the results of all."""

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank only, and broadcasts the result."""

    def exchange(self, outgoing: Mapping[int, T]) -> dict[int, T]:
        """Sends each value straight to the rank that is its key. Returns what came, by sender and in their order."""

    def take_number(self, counter: str) -> int:
        """Returns the next number, from 0 on, of a counter that all ranks share. Any thread may call it, on its own."""

    def barrier(self) -> None:
        """Waits for all ranks. If the run has been asked to stop, this raises."""

    def hold_interruptions(self) -> None:
        """Makes a request to stop wait for the end of the step, since the weights are about to change."""

    def connect(self) -> None:
        """Starts torch's default process group if it isn't there yet, even for a single process."""


class Progress(Protocol):
    """Shows the user how far a step has come."""

    def phase(self, name: str, total: int) -> AbstractContextManager[ProgressCallback]:
        """Shows a part of a step, whose duration is logged as `time/<name>`."""

    def reassign(self, seconds: float, source: str, target: str) -> None:
        """Logs some of a finished phase's time under another name."""


class Model(nn.Module):
    """A network that takes a packed batch and a temperature, and returns tensors with an entry for each target."""

    recomputation: Recomputation = False
    compute_dtype = torch.float32

    @abstractmethod
    def layers(self) -> Sequence[nn.Module]:
        """Returns the modules whose weights are needed together, which a sharding strategy gathers together."""

    @abstractmethod
    def stored(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint holds of the model, by name."""

    @abstractmethod
    def adapter_off(self) -> AbstractContextManager[None]:
        """Turns the LoRA adapter off for a while."""

    @abstractmethod
    def split_tensors(self, group: ProcessGroup) -> dict[Tensor, int]:
        """Turns tensor parallelism on, and returns the weights that are to be split over `group`, by dimension."""

    @abstractmethod
    def split_experts(self, group: ProcessGroup) -> dict[Tensor, int]:
        """Turns expert parallelism on, and returns the weights that are to be split over `group`, by dimension."""

    def tokens_computed(self, batch: PackedBatch) -> int:
        """Returns how many tokens a forward pass over the batch computes."""
        return len(batch.input_ids)


@dataclass(frozen=True)
class EmptyModel:
    """A model whose weights take no memory yet, so that a strategy can give each rank only its own parts.

    All ranks call `fill` together, with parts of the same weights.
    """

    model: Model
    fill: Callable[[Sequence[WeightPart]], None]


class ModelSpec(Protocol):
    """Describes a model that isn't loaded yet, so that a strategy can load it in its own way."""

    def load_whole(
        self, ranks: Ranks, compute_dtype: torch.dtype, dims: ParallelDims, *, is_frozen: bool, casts_frozen: bool
    ) -> Model:
        """Loads all of the model on every rank. `casts_frozen` stores frozen linear layers in the compute type."""

    def build_empty(self, ranks: Ranks, compute_dtype: torch.dtype, dims: ParallelDims) -> EmptyModel: ...


class ParallelModel(Protocol):
    """A model that a strategy has spread over the ranks. All ranks must call it equally often."""

    @property
    def device(self) -> torch.device: ...

    @property
    def communicates(self) -> bool:
        """Whether ranks exchange tensors within a pass, so that none can give a pass up alone."""

    def __call__(self, batch: PackedBatch, temperature: float) -> TokenScores: ...


class Stateful(Protocol):
    """A part of a run that has tensors in its checkpoints."""

    def state(self) -> dict[str, Tensor]:
        """Returns this rank's part of the tensors, by name."""

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Takes back the tensors of `state()`, once they are filled from a checkpoint."""


class WeightProvider(Protocol):
    """Gives a generator the policy's current weights, however the policy is sharded."""

    @property
    def device(self) -> torch.device: ...

    @property
    def updates(self) -> int:
        """How many times the weights have changed in this process."""

    def replica(self) -> AbstractContextManager[Model]:
        """Provides the model with all of its weights, so that a rank can run it on its own."""

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        """Returns the model's structure, and a function that all ranks call alike to get one whole weight by name."""


class Learner(ParallelModel, Stateful, WeightProvider, Protocol):
    """A model that is being trained, with its optimizer. Its master weights are fp32."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Adds to the gradient, which is the sum over all calls on all ranks. `is_last` says that a step comes next."""

    def step(self, lr: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping. A non-finite one is only cleared.

        In fp16 it may raise `GradientOverflow` instead, and the same update must then be computed again.
        """

    def discard_gradient(self) -> None:
        """Clears the gradient of an update that is begun again. Only a model that doesn't communicate needs it."""

    def without_adapter(self) -> ParallelModel:
        """Returns the model that LoRA started from, which takes no more memory."""

    def weights(self) -> dict[str, Tensor]:
        """Returns the part of `state()` that isn't the optimizer's."""

    def close(self) -> None: ...


class ModelRunner(Protocol):
    """Runs a model without gradients, wherever that model lives. All ranks call it together."""

    def outputs(
        self, groups: Sequence[Group], temperature: float, names: Sequence[str], advance: ProgressCallback
    ) -> list[list[Tensor]]:
        """Returns, for each of this rank's branches, the fields of `TokenScores` that `names` lists."""


class TrainedModel(ModelRunner, Stateful, Protocol):
    """A model that learns beside the policy, such as a critic, wherever it lives. All ranks call it together.

    One that lives in the trainer's processes gives its tensors to `state`. One that lives elsewhere has none to give,
    and writes and reads its own part of a checkpoint.
    """

    def start_update(self, groups: Sequence[Group], step_info: StepInfo, epochs: int) -> Callable[[], UpdateResult]:
        """Trains for this many epochs over the step. The function that is returned waits for the result."""

    def save_remote_state(self, folder: Path) -> None: ...

    def load_remote_state(self, folder: Path) -> None: ...


class Strategy(Protocol):
    """Loads models and spreads them over the ranks, as DDP, FSDP and ZeRO do."""

    def train(self, spec: ModelSpec) -> Learner: ...

    def freeze(self, spec: ModelSpec) -> ParallelModel: ...


class Generator(Protocol):
    """Samples completions, taking and giving token ids. It uses no collective.

    Requests may come at any time, and join those that are being decoded. Nothing happens between calls of `step`, so
    the same calls always give the same batches, and hence the same roundings.
    """

    @property
    def is_busy(self) -> bool:
        """Whether any request is unfinished."""

    @property
    def max_rows(self) -> int:
        """How many responses it decodes at once."""

    def submit(self, requests: Sequence[Request]) -> None: ...

    def step(self, advance: ProgressCallback) -> list[tuple[Request, list[Completion]]]:
        """Decodes a little further, and returns the requests that have ended, each with its completions.

        Log-probs are tempered and over the whole vocabulary. Progress is in tokens of the greatest possible total.
        """

    def abort(self, request: Request) -> None:
        """Drops a request that nobody waits for any more."""

    def clear_cache(self) -> None:
        """Forgets all keys and values. Those of unfinished responses are computed again when they go on."""


class ColocatedGenerator(Generator, Protocol):
    """A generator that shares the trainer's process and weights, so nothing has to be sent to it."""

    def load_weights(self, policy: WeightProvider) -> None: ...

    def awake(self) -> AbstractContextManager[None]:
        """Holds the memory that generating needs. All ranks enter it together."""


class Engine(Generator, Protocol):
    """A generator in a process of its own, to which the trainer sends new weights."""

    def begin_weights(self) -> None: ...

    def take_weights(self, bucket: WeightBucket) -> None: ...

    def end_weights(self) -> None:
        """Ends an update of the weights. Unfinished responses go on, with nothing cached from the old ones."""

    def sleep(self) -> None:
        """Frees the engine's devices until the next weights come."""


class WeightSender(Protocol):
    """Sends the policy's weights to the engines."""

    def send_weights(self) -> None:
        """All ranks call this together, and each sends to its own engines."""

    def shutdown(self) -> None: ...


class Handle(Protocol):
    """Calls the methods of one object that lives elsewhere: in a subprocess or on a Ray actor.

    That object, such as an engine or a rank of a critic, is called a worker.
    """

    def start(self, build: Callable[[], object]) -> Future[None]:
        """Builds the worker in the place where it is to live. This comes before any other call."""

    def submit(self, method: str, *args: Any) -> Future[Any]:
        """Calls one of the worker's methods, after all earlier calls. If it dies, the future has `WorkerLostError`."""

    def close(self) -> None:
        """Ends the worker's process, without waiting for its calls."""


class ResourcePool(Protocol):
    """The devices on which a cluster can start workers beside the trainer. All ranks call its methods together."""

    def address(self) -> str:
        """Returns the address at which this rank's engines can reach it."""

    def engine_gpus(self, is_shared: bool) -> tuple[int, int]:
        """Returns how many GPUs there are for engines, in all and on one node."""

    def place_engines(self, count: int, gpus: int, is_shared: bool) -> list[tuple[int, Callable[[], Handle]]]:
        """Returns, for each engine, the rank that owns it and a function with which that rank makes its handle.

        The owners are in rising order.
        """

    def start_workers(self, role: str, build: Callable[[Ranks], object]) -> list[Handle]:
        """Starts the workers that `cluster.apart` gives a role, and returns their handles on every rank.

        The workers form a process group of their own, and each is built with its `Ranks` in that group.
        """


class Reward(Protocol):
    """One entry under `reward`, such as a function, a checker of answers or a reward model."""

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses data that the reward can't score, before any model loads."""

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        """Scores whole groups of responses. A failure is raised, and never turned into a score."""

    def close(self) -> None: ...


class Rewards(Protocol):
    """All of a run's rewards, as one weighted sum."""

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses data that one of the rewards can't score, before any model loads."""

    def trial(self, responses: Sequence[Response], step_info: StepInfo) -> dict[str, Scores]:
        """Returns the scores of each reward that is cheap enough for a dry run."""

    def load(self) -> None:
        """Loads the reward models, once it is known that they fit. All ranks call this together."""

    def score_groups(self, groups: Sequence[SampledGroup], step_info: StepInfo) -> Scores:
        """Scores this rank's share of the responses. All ranks call this together, and the metrics are over all."""

    def close(self) -> None: ...


class Rows(Protocol):
    """What a dry run shows of a data set: the length of each row, and how many rows were dropped."""

    @property
    def lengths(self) -> NDArray[np.int64]: ...

    @property
    def dropped(self) -> int: ...


@dataclass(frozen=True)
class Workload:
    """What a run will work on, as far as that is known before any weights load. The memory estimate starts from it."""

    sets: Mapping[str, Rows]
    rows: Sequence[Any]  # those that it will take, longest first: examples, prompts, or prompts with their completion
    rollouts: Sequence[RolloutSize] = ()  # a step's, and then each evaluation's
    rewards: Rewards | None = None
    documents: Sequence[Any] = ()  # the examples of an auxiliary pretraining loss, longest first


class DataOrder(Protocol):
    """A run's position in its training data, which a checkpoint holds as JSON."""

    @property
    def steps_per_epoch(self) -> int: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class GroupSource(Protocol):
    """Where a step's groups come from: a data set, or rollouts of the policy."""

    @property
    def order(self) -> DataOrder: ...

    @property
    def fingerprint(self) -> str:
        """A digest of the training data, which must be the same when a run resumes."""

    def workload(self, steps: int) -> Workload: ...

    def sync_weights(self, policy: Learner) -> None:
        """Tells the source of the policy's weights, before the first step and whenever they have changed."""

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        """Returns this rank's share of the step's groups, and metrics over all of them."""

    def evaluate(self, step_info: StepInfo, evaluate_loss: LossEvaluator) -> Metrics:
        """Measures the policy on the evaluation data. Without such data the result is empty."""


class Inference(Protocol):
    """A job that trains nothing, and turns each row of its data into lines of outputs.jsonl."""

    def __len__(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...

    def workload(self) -> Workload: ...

    def load(self) -> None:
        """Loads the models, once it is known that rows are left to do."""

    def lines(self, rows: range, step_info: StepInfo) -> tuple[list[dict[str, Any]], Metrics]:
        """Returns this rank's share of the lines for these rows, and metrics over all of them."""


class Annotator(Protocol):
    """Adds to a step's branches what the objective will need, such as advantages or a reference's log-probs."""

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        """All ranks call this together, each with its share of the groups. The metrics are over all of them."""


class Objective(Protocol):
    """A loss on a micro-batch. It returns sums, never means, so the gradient is the same however an update is split."""

    @property
    def unit(self) -> Literal["response", "group"]:
        """What must not be split between micro-batches."""

    def computed(self, branches: Sequence[Branch]) -> list[Branch]:
        """Returns the branches that are worth a forward pass. The rest add nothing, but are still counted."""

    def counts(self, branches: Sequence[Branch], computed: Sequence[Branch]) -> dict[str, int]:
        """Returns what one rank's branches add to each divisor of an update."""

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        """Runs the policy on the batch. The sum named `loss` is minimised, and all sums are logged."""


class StepCallback(Stateful, Protocol):
    """Something that follows training from step to step, such as a KL controller or an average of the weights."""

    def on_step_end(self, groups: Sequence[Group], metrics: Metrics) -> Metrics:
        """All ranks call this after a step's updates, with their share of its groups and its metrics so far."""


class Logger(Protocol):
    """Shows a run's metrics somewhere. It is built on the first rank, and called in one thread of its own."""

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        """Logs a step or an evaluation. `samples` are its lines of samples.jsonl or outputs.jsonl."""

    def close(self, has_failed: bool) -> None: ...
