"""The objective of `algorithm=custom`, which calls the user's loss function on one prompt's replies at a time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from rlhf.errors import UserError, user_code_error
from rlhf.objectives.reductions import BaseObjective, by_response
from rlhf.protocols import ParallelModel
from rlhf.types import Branch, PackedBatch, Sum

_PREFIX = "custom/"  # so that none of the function's numbers can take the place of one of the run's
_TRIAL_TOKENS = (5, 3)


@dataclass(frozen=True)
class Reply:
    """One response, as the user's function is given it.

    Each tensor has a number for each trained token. Only `logprobs` and `entropy` carry a gradient.
    """

    logprobs: Tensor
    entropy: Tensor
    reference_logprobs: Tensor | None
    sampler_logprobs: Tensor | None
    reward: float | None


@dataclass(frozen=True)
class CustomLoss(BaseObjective):
    """The mean of the user's loss over a step's prompts. A prompt's `replies` branches share a micro-batch."""

    title: str
    function: Callable[[list[Reply]], Any]
    replies: int
    temperature: float

    @property
    def unit(self) -> Literal["response", "group"]:
        return "group"

    def counts(self, branches: Sequence[Branch], computed: Sequence[Branch]) -> dict[str, int]:
        return super().counts(branches, computed) | {"prompts": len(branches) // self.replies}

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, self.temperature)
        parts = zip(by_response(scores.logprobs, batch), by_response(scores.entropy, batch), strict=True)
        totals: dict[str, Tensor] = defaultdict(lambda: scores.logprobs.new_zeros(()))
        totals["loss"] = 0 * scores.logprobs.sum()  # every rank needs a backward pass, whatever the function returns
        is_sampled = "sampler_logprobs" in batch.groups[0].branches[0].per_token
        for group in batch.groups:
            replies = list(map(_reply, group.branches, itertools.islice(parts, len(group.branches))))
            if scored := [reply for reply in replies if reply.reward is not None or not is_sampled]:
                for name, value in self._call_function(scored).items():
                    totals[name] = totals[name] + value
        sums = {name: Sum(total, "prompts") for name, total in totals.items()}
        if is_sampled:
            gaps = scores.logprobs.detach() - batch.per_token("sampler_logprobs")
            sums["sampler_gap"] = Sum(gaps.abs().sum(), "tokens")
        return sums

    def trial(self, has_reference: bool, is_sampled: bool) -> None:
        """Calls the function on made-up replies with the fields that the run's will have, for a dry run."""
        replies = []
        for number, tokens in zip(range(self.replies), itertools.cycle(_TRIAL_TOKENS)):
            known = -torch.linspace(0.5, 2, tokens)
            own = (known.clone().requires_grad_(), known.abs().requires_grad_(), known if has_reference else None)
            replies.append(Reply(*own, *((known, float(number % 2)) if is_sampled else (None, None))))
        self._call_function(replies)

    def _call_function(self, replies: list[Reply]) -> Mapping[str, Tensor | float]:
        """Calls the user's function, checks its result, and returns the loss and any metrics by name."""
        try:
            returned = self.function(replies)
        except Exception as error:
            raise user_code_error(f"{self.title} failed", error) from error
        named = returned if isinstance(returned, Mapping) else {"loss": returned}
        if not all(_is_number(value) for value in [named.get("loss"), *named.values()]):
            raise UserError(
                f"{self.title} must return the loss as a tensor of no dimensions, or a dict of `loss` and other such "
                f"numbers. It returned {returned!r:.200}"
            )
        has_gradient = isinstance(named["loss"], Tensor) and named["loss"].requires_grad
        if torch.is_grad_enabled() and not has_gradient and named["loss"] != 0:
            raise UserError(f"{self.title} returned a loss without a gradient. Compute it from the replies' logprobs.")
        return {name if name == "loss" else f"{_PREFIX}{name}": value for name, value in named.items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)


def _reply(branch: Branch, scores: tuple[Tensor, Tensor]) -> Reply:
    known = {name: values.to(scores[0].device) for name, values in branch.per_token.items()}
    return Reply(*scores, known.get("reference_logprobs"), known.get("sampler_logprobs"), branch.reward)
