"""The load on a mixture's experts in one update, and the loss that evens it out.

The loss is that of the Switch Transformer (arXiv:2101.03961), averaged over the layers. In each it is the number of
experts times the sum over experts of f * p: the choices of an expert a token, and its mean probability. Both are over
all of the update's trained tokens on all ranks, so f must be known before the first backward pass.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf.models.routing import RouterOutputs
from rlhf.protocols import Ranks

BALANCE_LOSS = "experts/balance_loss"


class ExpertLoad:
    """Sums what the routers did in a rank's passes."""

    def __init__(self) -> None:
        self._tokens = 0
        self._sums: Tensor | None = None  # of choices and of probabilities: [2, layers, experts]

    def add(self, passes: Sequence[RouterOutputs]) -> None:
        for each in passes:
            sums = torch.stack([each.counts.double(), each.probability_sums.detach().double()])
            self._tokens += len(each.chosen)
            self._sums = sums if self._sums is None else self._sums + sums

    def _over_ranks(self, ranks: Ranks) -> tuple[int, NDArray[np.float64]]:
        parts = ranks.gather(lambda: (self._tokens, 0.0 if self._sums is None else self._sums.cpu().numpy()))
        return sum(tokens for tokens, _ in parts), np.asarray(sum(sums for _, sums in parts))

    def loss_weights(self, ranks: Ranks) -> Tensor | None:
        """Returns what each sum of probabilities is to be multiplied by in the loss. All ranks call this together."""
        tokens, sums = self._over_ranks(ranks)
        if not tokens:
            return None
        layers, experts = sums[0].shape
        return torch.tensor(sums[0] * experts / layers / tokens**2, dtype=torch.float32, device=ranks.device)

    def metrics(self, ranks: Ranks) -> dict[str, float]:
        """Measures the load over all ranks, which call this together."""
        tokens, sums = self._over_ranks(ranks)
        if not tokens:
            return {}
        chosen, probabilities = sums / tokens
        return {
            "experts/max_load": float((chosen.max(1) / chosen.mean(1)).mean()),
            "experts/unused": float((chosen == 0).mean()),
            BALANCE_LOSS: float((chosen * probabilities).mean() * chosen.shape[1] ** 2),
        }
