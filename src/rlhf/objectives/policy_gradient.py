"""The policy's loss: a surrogate of each token's advantage, optional KL, entropy and value terms, and a reduction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from rlhf.objectives.kl import MAX_LOG_RATIO, KLTerm, k3
from rlhf.objectives.reductions import EveryBranch, Reduction, by_response
from rlhf.objectives.values import ValueRegression
from rlhf.protocols import Scorer
from rlhf.types import Branch, PackedBatch, Sum

SurrogateName = Literal["ppo", "gspo", "cispo"]
CorrectionName = Literal["none", "truncate", "mask", "mask_response"]


def clipped_loss(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float | None = None
) -> tuple[Tensor, Tensor]:
    """The loss of each token, and whether a clip decided it."""
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    is_clipped = clipped > free
    if dual_clip is not None:
        is_capped = (advantages < 0) & (ratio > dual_clip)
        clipped, is_clipped = torch.where(is_capped, -advantages * dual_clip, clipped), is_clipped | is_capped
    return torch.where(is_clipped, clipped, free), is_clipped


@dataclass(frozen=True)
class Surrogate:
    name: SurrogateName = "ppo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None

    def __call__(self, logprobs: Tensor, old_logprobs: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        log_ratio, advantages = logprobs - old_logprobs, batch.per_token("advantages")
        if self.name == "gspo":
            # Every token has its response's ratio as its value, and its own share of that ratio's gradient.
            log_ratio = _response_means(log_ratio.detach(), batch) + (logprobs - logprobs.detach())
        ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
        if self.name == "cispo":
            weight = ratio.detach().clamp(1 - self.clip_low, 1 + self.clip_high)
            return -weight * advantages * logprobs, weight != ratio
        return clipped_loss(ratio, advantages, self.clip_low, self.clip_high, self.dual_clip)


@dataclass(frozen=True)
class Correction:
    """Importance weights, for tokens that were drawn from a slightly different distribution than the trainer's."""

    name: CorrectionName = "none"
    low: float = 0.5
    high: float = 5.0

    def __call__(self, log_ratio: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Each token's weight, and whether the range decided it."""
        judged = _response_means(log_ratio, batch) if self.name == "mask_response" else log_ratio
        is_outside = (judged.exp() < self.low) | (judged.exp() > self.high)
        weight = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
        return weight.clamp(self.low, self.high) if self.name == "truncate" else weight * ~is_outside, is_outside


def _response_means(per_token: Tensor, batch: PackedBatch) -> Tensor:
    return torch.cat([each.mean().expand_as(each) for each in by_response(per_token, batch)])


@dataclass(frozen=True)
class PolicyGradient(EveryBranch):
    temperature: float
    # With one update a rollout the old log-probs are the current ones, and need no pass of their own.
    on_policy: bool
    surrogate: Surrogate = field(default_factory=Surrogate)
    reduction: Reduction = field(default_factory=Reduction)
    correction: Correction = field(default_factory=Correction)
    kl: KLTerm | None = None
    entropy_coef: float = 0.0
    value_head: ValueRegression | None = None
    value_coef: float = 0.0

    @property
    def needs_every_branch(self) -> bool:
        return bool(self.kl or self.entropy_coef or self.value_head)

    def computed(self, branches: Sequence[Branch]) -> list[Branch]:
        needed = [branch for branch in branches if self.needs_every_branch or branch.per_token["advantages"].any()]
        # One is enough to go on measuring the sampler's gap.
        return needed or [branches[0]]

    def __call__(self, policy: Scorer, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, self.temperature)
        old_logprobs = scores.logprobs.detach() if self.on_policy else batch.per_token("old_logprobs")
        losses, is_clipped = self.surrogate(scores.logprobs, old_logprobs, batch)
        gaps = old_logprobs - batch.per_token("sampler_logprobs")
        sums = {
            "entropy": Sum(scores.entropy.sum(), "computed tokens"),
            "clip_fraction": Sum(is_clipped.sum(), "tokens"),
            "sampler_gap": Sum(gaps.abs().sum(), "computed tokens"),
        }
        if self.correction.name != "none":
            weights, is_outside = self.correction(gaps, batch)
            losses, sums["correction_fraction"] = losses * weights, Sum(is_outside.sum(), "computed tokens")
        if not self.on_policy:
            sums["update_kl"] = Sum(k3(old_logprobs, scores.logprobs.detach()).sum(), "computed tokens")
        if self.kl:
            kl = self.kl.estimate(scores.logprobs, batch.per_token("reference_logprobs"))
            sums["kl"] = Sum(kl.sum(), "tokens")
            losses = losses + self.kl.coef() * kl
        if self.entropy_coef:
            losses = losses - self.entropy_coef * scores.entropy
        loss = self.reduction(losses, batch)
        if self.value_head:
            critic = self.value_head.sums(scores.values, batch)
            sums |= {f"critic/{name}": total for name, total in critic.items()}
            loss = Sum(loss.value + self.value_coef * critic["loss"].value, loss.per)
        return {"loss": loss, **sums}
