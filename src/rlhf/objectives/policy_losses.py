"""The surrogate losses that `algorithm.loss` names for GRPO, PPO and their kin.

Each is a plain function that gives every token a loss and says where clipping decided it. To add one, write it here
and enter it in `POLICY_LOSSES`. The reduction, the KL term and the importance corrections are applied afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.objectives.kl import MAX_LOG_RATIO
from rlhf.objectives.reductions import response_means
from rlhf.types import Branch


class SampledTokens(NamedTuple):
    """The trained tokens of a micro-batch, one response after another. Each tensor has one number a token."""

    logprobs: Tensor  # under the current weights, with a gradient
    old_logprobs: Tensor  # under the weights from before the step's first update
    advantages: Tensor
    lengths: Sequence[int]  # of the responses
    entropy: Tensor = torch.empty(0)  # with a gradient
    branches: Sequence[Branch] = ()


@dataclass(frozen=True)
class LossOptions:
    """The settings that a loss may read. Each field is filled from the `algorithm` key of the same name."""

    clip_low: float = 0.2  # the probability ratio is held above 1 - clip_low
    clip_high: float = 0.2  # and below 1 + clip_high
    dual_clip: float | None = None  # and, where the advantage is negative, below this


PolicyLoss = Callable[[SampledTokens, LossOptions], tuple[Tensor, Tensor | None]]


def ppo(tokens: SampledTokens, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Clips each token's probability ratio, as in PPO (Schulman et al. 2017, arXiv:1707.06347)."""
    return clipped_loss(_ratio(tokens.logprobs - tokens.old_logprobs), tokens.advantages, options)


def gspo(tokens: SampledTokens, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Clips one ratio a response, the geometric mean of its tokens', as in GSPO (arXiv:2507.18071)."""
    mean_log_ratio = response_means((tokens.logprobs - tokens.old_logprobs).detach(), tokens.lengths)
    # Every token has its response's ratio as its value, and its own share of that ratio's gradient.
    ratio = _ratio(mean_log_ratio + (tokens.logprobs - tokens.logprobs.detach()))
    return clipped_loss(ratio, tokens.advantages, options)


def cispo(tokens: SampledTokens, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Clips a weight on REINFORCE's loss, so that no token loses its gradient, as in MiniMax-M1 (arXiv:2506.13585)."""
    ratio = _ratio(tokens.logprobs - tokens.old_logprobs).detach()
    weight = ratio.clamp(1 - options.clip_low, 1 + options.clip_high)
    return -weight * tokens.advantages * tokens.logprobs, weight != ratio


POLICY_LOSSES: dict[str, PolicyLoss] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


def clipped_loss(ratio: Tensor, advantages: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Returns PPO's loss for each token, and whether a clip decided it. The dual clip is from arXiv:1912.09729."""
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - options.clip_low, 1 + options.clip_high)
    is_clipped = clipped > unclipped
    if options.dual_clip is not None:
        is_capped = (advantages < 0) & (ratio > options.dual_clip)
        clipped, is_clipped = torch.where(is_capped, -advantages * options.dual_clip, clipped), is_clipped | is_capped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()
