"""Importance weights for tokens that the generator drew from a slightly different distribution than the trainer's.

That happens through rounding in another engine, and through stale weights in asynchronous RL. Each function takes the
tokens' log-ratios of trainer to sampler, and returns their weights and whether the allowed range decided each.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from rlhf.objectives.kl import MAX_LOG_RATIO
from rlhf.objectives.reductions import response_means

Range = tuple[float, float]
Correction = Callable[[Tensor, Sequence[int], Range], tuple[Tensor, Tensor]]


def truncate(log_ratio: Tensor, lengths: Sequence[int], allowed: Range) -> tuple[Tensor, Tensor]:
    """Holds each weight within the range, which is truncated importance sampling (TIS)."""
    return _weights(log_ratio).clamp(*allowed), _is_outside(log_ratio, allowed)


def mask(log_ratio: Tensor, lengths: Sequence[int], allowed: Range) -> tuple[Tensor, Tensor]:
    """Drops each token whose weight is outside the range, which OpenRLHF calls `icepop`."""
    is_outside = _is_outside(log_ratio, allowed)
    return _weights(log_ratio) * ~is_outside, is_outside


def mask_response(log_ratio: Tensor, lengths: Sequence[int], allowed: Range) -> tuple[Tensor, Tensor]:
    """Drops each response whose geometric mean weight is outside the range, which OpenRLHF calls `seq-mask-tis`."""
    is_outside = _is_outside(response_means(log_ratio, lengths), allowed)
    return _weights(log_ratio) * ~is_outside, is_outside


CORRECTIONS: dict[str, Correction | None] = {
    "none": None,
    "truncate": truncate,
    "mask": mask,
    "mask_response": mask_response,
}


def _weights(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def _is_outside(log_ratio: Tensor, allowed: Range) -> Tensor:
    return (log_ratio.exp() < allowed[0]) | (log_ratio.exp() > allowed[1])
