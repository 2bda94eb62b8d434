"""What the strategies share: a model on its devices, the learner that trains it, and full copies of a sharded one."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule

from rlhf.kernels.logprobs import accumulate_in_place
from rlhf.protocols import Model, Ranks
from rlhf.strategies.context_parallel import context_parallel_forward, tensor_parallel_forward
from rlhf.strategies.loss_scale import LOSS_SCALE, LossScale
from rlhf.strategies.mesh import local
from rlhf.strategies.optimizer import OptimizerSettings, initial_state, whole_shape
from rlhf.strategies.state import weights_of
from rlhf.strategies.whole_weights import WholeWeightOptimizer
from rlhf.types import PackedBatch, TokenScores


@dataclass(frozen=True)
class WrappedModel:
    """A model as a strategy has set it up on this rank, ready to be called on a packed batch.

    `forward` is the model itself, or a wrapper such as DeepSpeed's engine. The groups hold the ranks that share a
    row under context parallelism and under tensor parallelism.
    """

    model: Model
    forward: Callable[[PackedBatch, float], TokenScores]
    device: torch.device
    context_group: ProcessGroup | None = None
    tensor_group: ProcessGroup | None = None
    uses_adapter: bool = True
    updates: int = 0

    @property
    def communicates(self) -> bool:
        shares_rows = self.context_group is not None or self.tensor_group is not None
        return shares_rows or self.forward is not self.model or isinstance(self.model, FSDPModule)

    def __call__(self, batch: PackedBatch, temperature: float) -> TokenScores:
        def forward(part: PackedBatch) -> TokenScores:
            return self.forward(part, temperature)

        run: Callable[[PackedBatch], TokenScores] = forward
        if self.tensor_group is not None:
            run = partial(tensor_parallel_forward, run, self.tensor_group)
        if self.context_group is not None:
            run = partial(context_parallel_forward, run, self.context_group)
        with nullcontext() if self.uses_adapter else self.model.adapter_off():
            return run(batch)

    def replica(self) -> AbstractContextManager[Model]:
        """Returns the model itself, which is right only if it isn't sharded."""
        return nullcontext(self.model)

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        """Returns the model and a function that looks a weight up by name, which is right only if it isn't sharded."""
        return self.model, dict(self.model.named_parameters()).__getitem__


class BaseLearner:
    """The part of a `Learner` that doesn't depend on who runs the optimizer, torch or DeepSpeed."""

    def __init__(self, wrapped: WrappedModel) -> None:
        self._wrapped = wrapped
        self.updates = 0
        self.device, self.communicates = wrapped.device, wrapped.communicates
        self._weights = {name: weight for name, weight in wrapped.model.named_parameters() if weight.requires_grad}

    def __call__(self, batch: PackedBatch, temperature: float) -> TokenScores:
        return self._wrapped(batch, temperature)

    def discard_gradient(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def whole_shape(self, name: str) -> torch.Size:
        return whole_shape(self._weights[name])

    def without_adapter(self) -> WrappedModel:
        return replace(self._wrapped, uses_adapter=False)

    def replica(self) -> AbstractContextManager[Model]:
        return self._wrapped.replica()

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        return self._wrapped.parts()

    def close(self) -> None:
        """Does nothing, since the learner's memory is freed with it. DeepSpeed's needs more."""


class _ShardedAdamW:
    """torch's AdamW, with which each rank updates whatever part of a weight it holds."""

    def __init__(self, settings: OptimizerSettings, model: Model) -> None:
        self._adam = settings.adamw(model)
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        # Made now rather than at the first step, so that there is always a whole state to save or to load into.
        for weight in self._weights.values():
            self._adam.state[weight] = initial_state(weight)

    def step(self, lr: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{part}/{name}": tensor
            for name, weight in self._weights.items()
            for part, tensor in self._adam.state[weight].items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Does nothing: `state` returns the live tensors, so loading a checkpoint into them has restored them."""


class TorchLearner(BaseLearner):
    """Trains a model with torch alone. On several `ranks`, a subclass says how gradients are summed."""

    def __init__(self, wrapped: WrappedModel, settings: OptimizerSettings, ranks: Ranks | None = None) -> None:
        super().__init__(wrapped)
        self._max_grad_norm = settings.max_grad_norm
        self._loss_scale = LossScale() if wrapped.model.compute_dtype == torch.float16 else None
        self._stored = weights_of(wrapped.model)
        # Sharding takes each pass's gradients from autograd, and needs them dense.
        self._sparse = [] if wrapped.communicates else _keep_vocabulary_gradients_small(wrapped.model)
        self._optimizer = (
            _ShardedAdamW(settings, wrapped.model)
            if settings.updates_shards
            else WholeWeightOptimizer(settings, wrapped.model, self, ranks, next(iter(self._weights.values())).device)
        )

    def backward(self, loss: Tensor, is_last: bool) -> None:
        for weight in self._sparse:
            if weight.grad is None:  # a sparse gradient is added to a dense one in place
                weight.grad = torch.zeros_like(weight)
        (loss if self._loss_scale is None else loss * self._loss_scale.value).backward()

    def step(self, lr: float) -> float:
        gradients = []
        for weight in self._weights.values():
            # An expert that saw no token still takes a step, as it would had its zero gradient been computed.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients.append(local(weight.grad))
        if self._loss_scale is not None:
            torch._foreach_div_(gradients, self._loss_scale.value)
        norm = float(self._reduce_gradients(gradients))
        if math.isfinite(norm):
            if self._max_grad_norm is not None and norm > self._max_grad_norm:
                torch._foreach_mul_(gradients, self._max_grad_norm / (norm + 1e-6))
            self._optimizer.step(lr)
            self.updates += 1
        self.discard_gradient()
        if self._loss_scale is not None:
            self._loss_scale.update(math.isfinite(norm))
        return norm

    def _reduce_gradients(self, gradients: list[Tensor]) -> Tensor:
        """Sums the gradients over all ranks, where that is still to do, and returns the whole gradient's norm."""
        return nn.utils.get_total_norm(gradients)

    def whole_weight(self, name: str) -> Tensor:
        return self._weights[name].detach()

    def whole_gradient(self, name: str) -> Tensor:
        gradient = self._weights[name].grad
        assert gradient is not None
        return gradient

    def set_whole_weight(self, name: str, whole: Tensor) -> None:
        self._weights[name].detach().copy_(whole)

    def weights(self) -> dict[str, Tensor]:
        return dict(self._stored)

    def state(self) -> dict[str, Tensor]:
        scale = {} if self._loss_scale is None else {LOSS_SCALE: self._loss_scale.state}
        return self.weights() | self._optimizer_state() | scale

    def _optimizer_state(self) -> dict[str, Tensor]:
        return self._optimizer.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Restores the optimizer. The weights that `state` returned are the live ones, so they are loaded already."""
        self._optimizer.restore(state)
        self.updates += 1


def _keep_vocabulary_gradients_small(model: Model) -> list[Tensor]:
    """Spares each pass two temporaries as large as the vocabulary's matrix, and returns the embeddings' weights.

    An embedding's gradient becomes sparse, and the fused head adds to its weight's gradient slice by slice.
    """
    for weight in model.parameters():
        accumulate_in_place(weight)
    embeddings = [each for each in model.modules() if isinstance(each, nn.Embedding) and each.weight.requires_grad]
    for embedding in embeddings:
        embedding.sparse = True
    return [embedding.weight for embedding in embeddings]


class MetaModel:
    """A model's structure without its weights, from which a full copy of a sharded model is made when needed.

    It must be made before a strategy has put its hooks on the model.
    """

    def __init__(self, model: Model) -> None:
        self._model = _with_weights(model, lambda _: torch.empty(0, device="meta"))

    @contextmanager
    def materialized(self, full_tensor: Callable[[str], Tensor], device: torch.device) -> Iterator[Model]:
        """Yields a frozen copy with the weights that `full_tensor` gathers by name, and frees them afterwards."""
        replica = _with_weights(self._model, full_tensor).to(device)
        try:
            yield replica
        finally:
            # The modules refer to each other in cycles, so the memory would wait for the garbage collector.
            for weight in replica.parameters():
                weight.data = weight.new_empty(0)


def _with_weights(model: Model, make: Callable[[str], Tensor]) -> Model:
    """Copies a model, with the tensor that `make` returns for each weight's name in place of that weight."""
    weights = {id(old): nn.Parameter(make(name), requires_grad=False) for name, old in model.named_parameters()}
    return copy.deepcopy(model, memo=weights)
