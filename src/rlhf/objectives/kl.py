"""Estimates of KL(policy, reference) from the log-probs of sampled tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# Log-ratios are clamped before they are exponentiated: a clamp afterwards leaves an infinite gradient behind.
MAX_LOG_RATIO = 20.0

Estimator = Callable[[Tensor, Tensor], Tensor]


def k1(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    return logprobs - reference_logprobs


def k2(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    return (logprobs - reference_logprobs).square() / 2


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    log_ratio = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def k3_offpolicy(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    return -(reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO).expm1()


ESTIMATORS: dict[str, Estimator] = {each.__name__: each for each in (k1, k2, k3, k3_offpolicy)}


@dataclass(frozen=True)
class KLTerm:
    """`coef` is asked each time, since a controller may move it."""

    estimate: Estimator
    coef: Callable[[], float]
