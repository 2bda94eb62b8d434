"""The clipped policy-gradient loss with an optional KL term, as a mean over all response tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.protocols import Scorer
from rlhf.types import Branch, PackedBatch, Sum

# Log-ratios are clamped before they are exponentiated: a clamp afterwards leaves an infinite gradient behind.
_MAX_LOG_RATIO = 20.0


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is never negative."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The loss of each token, and whether the clip decided it."""
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    is_clipped = clipped > free
    return torch.where(is_clipped, clipped, free), is_clipped


@dataclass(frozen=True)
class PolicyGradient:
    temperature: float
    clip_low: float
    clip_high: float
    kl_coef: float
    # With one update a rollout the old log-probs are the current ones, and need no pass of their own.
    on_policy: bool

    def computed(self, branches: Sequence[Branch]) -> list[Branch]:
        needed = [branch for branch in branches if self.kl_coef or branch.per_token["advantages"].any()]
        # One is enough to go on measuring the sampler's gap.
        return needed or [branches[0]]

    def counts(self, branches: Sequence[Branch], computed: Sequence[Branch]) -> dict[str, int]:
        return {
            "tokens": sum(len(branch.token_ids) for branch in branches),
            "computed tokens": sum(len(branch.token_ids) for branch in computed),
        }

    def __call__(self, policy: Scorer, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, self.temperature)
        old_logprobs = scores.logprobs.detach() if self.on_policy else batch.per_token("old_logprobs")
        ratio = (scores.logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
        losses, is_clipped = clipped_loss(ratio, batch.per_token("advantages"), self.clip_low, self.clip_high)
        sums = {
            "entropy": Sum(scores.entropy.sum(), "computed tokens"),
            "clip_fraction": Sum(is_clipped.sum(), "tokens"),
            "sampler_gap": Sum((old_logprobs - batch.per_token("sampler_logprobs")).abs().sum(), "computed tokens"),
        }
        if self.kl_coef:
            kl = k3(scores.logprobs, batch.per_token("reference_logprobs"))
            sums["kl"] = Sum(kl.sum(), "tokens")
            losses = losses + self.kl_coef * kl
        return {"loss": Sum(losses.sum(), "tokens"), **sums}
