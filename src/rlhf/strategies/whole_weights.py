"""Runs any torch optimizer under any strategy, by giving each weight whole to one rank.

Muon, Adafactor or an 8-bit Adam would compute something else on a shard than on the whole weight. So a weight and its
gradient are gathered, the rank that owns the weight updates it as one process would, and all ranks get the result.
Each weight has an optimizer of its own, whose state only the owner holds and saves.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.errors import UserError, user_code_error
from rlhf.protocols import Model, Ranks
from rlhf.strategies.optimizer import OptimizerFactory, OptimizerSettings, WeightKind

_STATE = "optimizer"
_ENTRIES = "optimizer_entries"
_TRIAL_SIDE, _TRIAL_STEPS = 512, 3
_CHANGING_STATE = "Have it make all of its state in its first step."


class WholeWeights(Protocol):
    """A learner's way to its weights, however it shards them. All ranks call each method together, in fp32."""

    def whole_shape(self, name: str) -> torch.Size: ...

    def whole_weight(self, name: str) -> Tensor: ...

    def whole_gradient(self, name: str) -> Tensor: ...

    def set_whole_weight(self, name: str, whole: Tensor) -> None: ...


class WholeWeightOptimizer:
    """Updates a model's trained weights. `ranks` is None on one device, and `device` is where the state lives."""

    def __init__(
        self, settings: OptimizerSettings, model: Model, access: WholeWeights, ranks: Ranks | None, device: torch.device
    ) -> None:
        self._access = access
        self._rank, self._size = (ranks.index, ranks.size) if ranks else (0, 1)
        self._device = ranks.device if ranks else device
        self._steps = 0
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._shapes = {name: access.whole_shape(name) for name in weights}
        in_layers = {id(weight) for layer in model.layers() for weight in layer.parameters()}
        kinds = {name: _kind_of(name, self._shapes[name], id(weight) in in_layers) for name, weight in weights.items()}
        if settings.kind == "muon" and "layer matrix" not in kinds.values():
            raise UserError("optimizer.kind=muon finds no trained matrix in this model's layers. Choose adamw.")
        factories = {kind: settings.factory(kind) for kind in set(kinds.values())}
        # Weights of about one size are updated at the same time, one on each rank.
        self._names = sorted(weights, key=lambda name: -self._shapes[name].numel())
        self._own = {
            name: _OneWeight(factories[kinds[name]], self._shapes[name], device)
            for name in self._names[self._rank :: self._size]
        }

    def step(self, lr: float) -> None:
        for start in range(0, len(self._names), self._size):
            names = self._names[start : start + self._size]
            own = [each for each in map(self._gather, names) if each is not None]
            updated = {name: self._own[name].step(weight, gradient, lr) for name, weight, gradient in own}
            for owner, name in enumerate(names):
                whole = updated.pop(name) if name in updated else torch.empty(self._shapes[name], device=self._device)
                if self._size > 1:
                    dist.broadcast(whole, src=owner)
                self._access.set_whole_weight(name, whole)
        self._steps += 1

    def _gather(self, name: str) -> tuple[str, Tensor, Tensor] | None:
        weight, gradient = self._access.whole_weight(name), self._access.whole_gradient(name)
        return (name, weight, gradient) if name in self._own else None

    def state(self) -> dict[str, Tensor]:
        state = {f"step/{name}": torch.tensor(float(self._steps)) for name in self._names}
        for name, optimizer in self._own.items():
            state |= {f"{entry}/{name}": tensor for entry, tensor in optimizer.state().items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._steps = int(state[f"step/{self._names[0]}"])
        if self._steps:  # otherwise the checkpoint holds only the state of a trial step
            for name, optimizer in self._own.items():
                optimizer.restore(state, f"/{name}")


def _kind_of(name: str, shape: torch.Size, is_in_a_layer: bool) -> WeightKind:
    """Tells a weight's kind. A depthwise convolution's kernel and the stacked biases of experts are no linear maps."""
    if len(shape) < 2:
        return "vector"
    is_linear_map = len(shape) <= 3 and min(shape[-2:]) > 1 and not name.endswith("bias")
    return "layer matrix" if is_in_a_layer and is_linear_map else "matrix"


class _OneWeight:
    """The optimizer of one weight. Between steps it holds its state, but not the weight.

    An optimizer makes its state in its first step. Until then, a trial step shows which tensors there will be, so that
    a checkpoint can be saved or loaded.
    """

    def __init__(self, factory: OptimizerFactory, shape: torch.Size, device: torch.device) -> None:
        self._factory, self._shape, self._device = factory, shape, device
        self._optimizer: Any = None
        self._is_a_trial = False

    def step(self, weight: Tensor, gradient: Tensor, lr: float | None = None) -> Tensor:
        """Returns the updated weight, which may be `weight` itself. The rate is by default the optimizer's own."""
        try:
            if self._optimizer is None or self._is_a_trial:
                self._weight = nn.Parameter(weight.to(self._device).contiguous())
                self._optimizer, self._is_a_trial = self._factory([self._weight]), False
            else:
                self._weight.data = weight.to(self._device).contiguous()
            self._weight.grad = gradient.to(self._device).contiguous()
            for group in self._optimizer.param_groups if lr is not None else ():
                group["lr"] = lr
            with torch.no_grad():
                self._optimizer.step()
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise user_code_error("optimizer.kind: the optimizer failed", error) from error
        updated, self._weight.grad = self._weight.data, None
        self._weight.data = updated.new_empty(0)
        return updated.to(weight.device)

    def state(self) -> dict[str, Tensor]:
        """Returns the optimizer's own tensors, and a copy of each plain number as a tensor."""
        if self._optimizer is None:
            self.step(weight := torch.ones(self._shape, device=self._device), torch.ones_like(weight))
            self._is_a_trial = True
        found: dict[str, Tensor] = {}

        def note(entry: str, value: Tensor | float) -> Tensor | float:
            found[entry] = value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            return value

        self._map_state(note)
        return found | {_ENTRIES: torch.tensor(float(len(found)))}

    def restore(self, loaded: Mapping[str, Tensor], suffix: str) -> None:
        """Takes over the plain numbers, once a checkpoint has been read into the tensors that `state` returned."""

        def restored(entry: str, value: Tensor | float) -> Tensor | float:
            if isinstance(value, Tensor):
                return value
            number = loaded[entry + suffix].item()
            return type(value)(number) if number % 1 == 0 else number

        if loaded[_ENTRIES + suffix] != self.state()[_ENTRIES]:
            raise UserError(f"optimizer.kind: its saved state has other entries than a first step's. {_CHANGING_STATE}")
        self._map_state(restored)
        self._is_a_trial = False

    def _map_state(self, change: Callable[[str, Any], Any]) -> None:
        """Changes each tensor and number of the state, and those that the optimizer has added to its groups."""
        states, own = self._optimizer.state, self._optimizer.state[self._weight]
        own.update(_mapped(own, _STATE, change))
        states.update(_mapped({k: v for k, v in states.items() if isinstance(k, str)}, f"{_STATE}.shared", change))
        classes = type(self._optimizer).__mro__
        settings = {"params", "lr", "weight_decay"}.union(*(inspect.signature(each).parameters for each in classes))
        for number, group in enumerate(self._optimizer.param_groups):
            added = {key: value for key, value in group.items() if key not in settings}
            group.update(_mapped(added, f"{_STATE}.group{number}", change))


def _mapped(value: Any, entry: str, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, Tensor | int | float):
        return change(entry, value)
    if isinstance(value, dict):
        return {key: _mapped(item, f"{entry}.{key}", change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, f"{entry}.{place}", change) for place, item in enumerate(value))
    if value is None or isinstance(value, str):
        return value
    raise UserError(
        f"optimizer.kind: a checkpoint can't hold {entry}, which is a {type(value).__name__}. "
        "Choose an optimizer whose state is tensors and numbers."
    )


class StateBytes(NamedTuple):
    """The bytes of optimizer state that one parameter takes, in a matrix of the model's layers and elsewhere."""

    in_layers: float
    elsewhere: float

    def total(self, parameters: float, in_layers: float) -> float:
        return self.in_layers * in_layers + self.elsewhere * (parameters - in_layers)


def measure_state(settings: OptimizerSettings) -> StateBytes:
    """Tries the optimizer on small weights, which also refuses one that can't run, and returns its state's size."""
    if settings.updates_shards:
        return StateBytes(8, 8)
    _trial(settings.factory("vector"), torch.Size([_TRIAL_SIDE]))
    matrix = torch.Size([_TRIAL_SIDE, _TRIAL_SIDE])
    return StateBytes(_trial(settings.factory("layer matrix"), matrix), _trial(settings.factory("matrix"), matrix))


def _trial(factory: OptimizerFactory, shape: torch.Size) -> float:
    """Takes a few steps, and returns the bytes of state for each parameter."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    optimizer, layouts = _OneWeight(factory, shape, device), []
    for _ in range(_TRIAL_STEPS):
        optimizer.step(weight := torch.ones(shape, device=device), torch.ones_like(weight))
        layouts.append({entry: tensor.nbytes for entry, tensor in optimizer.state().items()})
    if layouts[0] != layouts[-1]:
        raise UserError(f"optimizer.kind: its state grows, so a checkpoint couldn't be loaded. {_CHANGING_STATE}")
    return round(sum(layouts[0].values()) / shape.numel(), 2)
