"""A whole copy of a sharded model, which exists only while it is needed."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rlhf.protocols import Model


class Hollow:
    """A model's structure without its weights, copied before a strategy has put its hooks on it."""

    def __init__(self, model: Model) -> None:
        self._model = _with_weights(model, lambda _: torch.empty(0, device="meta"))

    @contextmanager
    def filled(self, whole: Callable[[str], Tensor], device: torch.device) -> Iterator[Model]:
        replica = _with_weights(self._model, whole).to(device)
        try:
            yield replica
        finally:
            # The modules refer to each other in cycles, so the memory would wait for the garbage collector.
            for weight in replica.parameters():
                weight.data = weight.new_empty(0)


def _with_weights(model: Model, make: Callable[[str], Tensor]) -> Model:
    weights = {id(old): nn.Parameter(make(name), requires_grad=False) for name, old in model.named_parameters()}
    return copy.deepcopy(model, memo=weights)
