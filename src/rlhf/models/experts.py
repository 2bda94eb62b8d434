"""Has the experts of a mixture compute in the type of mixed precision, and with their LoRA adapter.

transformers stacks a layer's experts in tensors of [experts, rows, columns], and multiplies by them with `grouped_mm`.
Autocast doesn't know that operator, so with fp32 weights most of such a model would compute in fp32.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.peft_layers import ADAPTER_NAME, expert_adapters


def stacked_weights(network: nn.Module) -> list[str]:
    """Returns the names of the weights that hold one matrix for each expert."""
    return [
        name
        for prefix, module in network.named_modules()
        if "Experts" in type(module).__name__
        for name, weight in module.named_parameters(prefix, recurse=False)
        if weight.ndim == 3
    ]


class ExpertsForward:
    """The `forward` of one module of experts, which merges and casts their weights and then runs the module's own code.

    It also takes the place of peft's `forward`. That merges twice in each pass, even with the adapter off, and takes
    the weights out of their module and puts them back in another order, which a sharded model can't have.
    """

    def __init__(self, experts: Any, adapters: list[Any]) -> None:
        self.experts = experts
        self.held: slice | None = None  # under expert parallelism, which of the experts this rank's weights are
        self._names = stacked_weights(experts)
        self._adapters = {adapter.parameter_name: adapter for adapter in adapters}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.with_current_weights()(*args, **kwargs)

    def with_current_weights(self) -> Callable[..., Any]:
        """Merges and casts the weights now, and returns a `forward` that computes with the result."""
        stand_in = copy.copy(self.experts)
        vars(stand_in).update({name: self._weight(name) for name in self._names})
        if self.held is not None:
            stand_in.num_experts = self.held.stop - self.held.start
        return partial(type(stand_in).forward, stand_in)

    def _weight(self, name: str) -> Tensor:
        weight: Tensor = getattr(self.experts, name)
        if (adapter := self._adapters.get(name)) is not None and adapter.scaling[ADAPTER_NAME]:
            left, right, scaling = adapter.get_delta_factors(ADAPTER_NAME)
            if self.held is not None:
                left, right = left[self.held], right[self.held]
            return torch.baddbmm(weight, left, right, alpha=scaling)  # autocast does know this one
        device = weight.device.type
        return weight.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else weight


def set_experts_forward(network: nn.Module) -> None:
    """Gives each module of experts an `ExpertsForward`, or the outermost of peft's wrappers if it has any."""
    adapters = expert_adapters(network).values()  # each wraps the next one of the same module
    for name in {weight.rpartition(".")[0] for weight in stacked_weights(network)}:
        experts = network.get_submodule(name)
        own = [adapter for adapter in adapters if adapter.get_base_layer() is experts]
        if own:
            vars(experts).pop("forward", None)  # from before the adapter was added
        [*own, experts][0].forward = ExpertsForward(experts, own)
