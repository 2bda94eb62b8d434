"""Training on one device."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from rlhf.strategies.base import StrategySettings
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.state import load_tensors, save_tensors, weights_of
from rlhf.types import PackedBatch, TokenScores


class SingleSettings(StrategySettings):
    name = "single"

    def build(self, device: torch.device, optimizer: OptimizerSettings) -> "SingleStrategy":
        return SingleStrategy(device, self.compute_dtype(device), optimizer)


@dataclass(frozen=True)
class SingleStrategy:
    device: torch.device
    compute_dtype: torch.dtype
    optimizer: OptimizerSettings

    def train(self, model: nn.Module) -> "SingleLearner":
        return SingleLearner(model, self.device, self.optimizer)

    def freeze(self, model: nn.Module) -> "SingleScorer":
        return SingleScorer(model.requires_grad_(False), self.device)


class SingleScorer:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self.device = device

    def __call__(self, batch: PackedBatch, temperature: float) -> TokenScores:
        scores: TokenScores = self._model(batch, temperature)
        return scores


class SingleLearner(SingleScorer):
    def __init__(self, model: nn.Module, device: torch.device, settings: OptimizerSettings) -> None:
        super().__init__(model, device)
        self._max_grad_norm = settings.max_grad_norm
        self._optimizer = settings.build(model)
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        # Made now rather than at the first step, so that there is always a whole state to save or to load into.
        for weight in self._weights.values():
            self._optimizer.state[weight] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float) -> float:
        gradients = []
        for weight in self._weights.values():
            # An expert that saw no token still takes Adam's step, as it would had its zero gradient been computed.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients.append(weight.grad)
        norm = nn.utils.get_total_norm(gradients)
        if math.isfinite(norm):
            if self._max_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(self._weights.values(), self._max_grad_norm, norm)
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return float(norm)

    def whole_model(self) -> nn.Module:
        return self._model

    def _state(self) -> dict[str, Tensor]:
        state = weights_of(self._model)
        for name, weight in self._weights.items():
            state |= {f"{part}/{name}": tensor for part, tensor in self._optimizer.state[weight].items()}
        return state

    def save(self, folder: Path) -> None:
        save_tensors(self._state(), folder)

    def load(self, folder: Path) -> None:
        load_tensors(self._state(), folder)
