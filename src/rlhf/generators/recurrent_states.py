"""The states of a model's recurrent layers in decoding, of which each row of the batch has its own."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.generators.prefix_cache import RecurrentStates
from rlhf.kernels.recurrence import Recur


class RowStates:
    """Holds each recurrent layer's state for every row. It moves in memory only when it is resized."""

    def __init__(self) -> None:
        self._layers: RecurrentStates = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [each for state in self._layers.values() for each in state.values()]

    def write(self, rows: Sequence[int], states: RecurrentStates, size: int) -> None:
        """Gives some rows one sequence's states. `size` is how many rows to make room for, the first time."""
        for layer, state in states.items():
            if layer not in self._layers:
                self._layers[layer] = {name: each.new_zeros(size, *each.shape[1:]) for name, each in state.items()}
            for name, each in state.items():
                self._layers[layer][name][rows] = each

    def read(self, row: int) -> RecurrentStates:
        return {
            layer: {name: each[row, None].clone() for name, each in state.items()}
            for layer, state in self._layers.items()
        }

    def resize(self, size: int) -> None:
        for state in self._layers.values():
            for name, each in state.items():
                state[name] = F.pad(each, [0, 0] * (each.ndim - 1) + [0, size - len(each)])

    def keep(self, indices: Sequence[int]) -> None:
        """Makes row i continue what was row `indices[i]`."""
        if self._layers and (moves := [(new, old) for new, old in enumerate(indices) if new != old]):
            new, old = torch.tensor(moves, device=self.tensors[0].device).T
            for each in self.tensors:
                each[new] = each[old]

    def step(self, module: nn.Module, layer: Recur, tokens: Tensor) -> Tensor:
        """Runs a layer on one token of each of the first rows, [rows, width], and updates their states."""
        before = {name: each[: len(tokens)] for name, each in self._layers[module].items()}
        result, after = layer(tokens[:, None], before)
        for name, each in before.items():
            if after[name] is not each:  # some kernels write in place
                each.copy_(after[name])
        return result[:, 0]
