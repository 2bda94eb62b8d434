"""The policy's loss: a surrogate of each token's advantage, optional KL, entropy and value terms, and a reduction."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rlhf.objectives.corrections import Correction, Range
from rlhf.objectives.kl import KLTerm, k3
from rlhf.objectives.policy_losses import POLICY_LOSSES, LossOptions, PolicyLoss, SampledTokens, ppo
from rlhf.objectives.reductions import BaseObjective, Reduction
from rlhf.objectives.values import ValueRegression
from rlhf.protocols import ParallelModel
from rlhf.types import Branch, PackedBatch, Sum, branches_of


@dataclass(frozen=True)
class PolicyGradient(BaseObjective):
    """The objective of GRPO, PPO and their kin. They differ only in these fields and in their advantages."""

    temperature: float
    # With one update a rollout the old log-probs are the current ones, and need no pass of their own.
    on_policy: bool
    loss: PolicyLoss = ppo
    options: LossOptions = field(default_factory=LossOptions)
    reduction: Reduction = field(default_factory=Reduction)
    correction: Correction | None = None
    correction_range: Range = (0.5, 5.0)
    kl: KLTerm | None = None
    entropy_coef: float = 0.0
    value_head: ValueRegression | None = None
    value_coef: float = 0.0

    @property
    def needs_every_branch(self) -> bool:
        return bool(self.kl or self.entropy_coef or self.value_head or self.loss not in POLICY_LOSSES.values())

    def computed(self, branches: Sequence[Branch]) -> list[Branch]:
        """Returns the branches that need a forward pass. One whose advantages are all 0 may add no gradient."""
        return [branch for branch in branches if self.needs_every_branch or branch.per_token["advantages"].any()]

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, self.temperature)
        old_logprobs = scores.logprobs.detach() if self.on_policy else batch.per_token("old_logprobs")
        tokens = SampledTokens(
            scores.logprobs,
            old_logprobs,
            batch.per_token("advantages"),
            batch.response_lengths,
            scores.entropy,
            branches_of(batch.groups),
        )
        losses, is_clipped = self.loss(tokens, self.options)
        gaps = old_logprobs - batch.per_token("sampler_logprobs")
        sums = {
            "entropy": Sum(scores.entropy.sum(), "computed tokens"),
            **({} if is_clipped is None else {"clip_fraction": Sum(is_clipped.sum(), "tokens")}),
            "sampler_gap": Sum(gaps.abs().sum(), "computed tokens"),
        }
        if self.correction:
            weights, is_outside = self.correction(gaps, tokens.lengths, self.correction_range)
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
