"""Estimates of KL(policy, reference) from the log-probs of sampled tokens.

The names k1, k2 and k3 are from Schulman's note "Approximating KL Divergence". Below, r is the ratio of the reference's
probability to the policy's.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# Log-ratios are clamped before they are exponentiated: a clamp afterwards leaves an infinite gradient behind.
MAX_LOG_RATIO = 20.0

Estimator = Callable[[Tensor, Tensor], Tensor]


def k1(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Returns -log r, which is unbiased but noisy, and may be negative."""
    return logprobs - reference_logprobs


def k2(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Returns (log r)^2 / 2, which is biased but has a low variance."""
    return (logprobs - reference_logprobs).square() / 2


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Returns r - 1 - log r, which is unbiased and never negative. GRPO uses it (arXiv:2402.03300)."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def k3_offpolicy(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Returns 1 - r, which is k1 with log r replaced by its first-order approximation, r - 1."""
    return -(reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO).expm1()


ESTIMATORS: dict[str, Estimator] = {each.__name__: each for each in (k1, k2, k3, k3_offpolicy)}


@dataclass(frozen=True)
class KLTerm:
    """A KL penalty in the loss. `coef` is a function, since an adaptive controller may change it between steps."""

    estimate: Estimator
    coef: Callable[[], float]
