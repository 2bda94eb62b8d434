"""Calls a user's own function for `algorithm.advantage` or `algorithm.loss`, and checks what it returns."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.errors import UserError, did_you_mean, user_code_error
from rlhf.images.image import with_placeholders
from rlhf.objectives.policy_losses import LossOptions, SampledTokens
from rlhf.types import Branch
from rlhf.user_code.loading import load_callable

_OF_RESPONSES = ("token_ids", "columns", "reward_parts")
_OF_LOSSES = ("reward", "entropy", "sampler_logprobs", "clip_low", "clip_high")
_REFERENCE = "reference_logprobs"


class _UserFunction:
    """A function that takes some arguments by position, and any of the `offered` ones that it names after those."""

    def __init__(self, key: str, path: str, positional: Sequence[str], offered: Collection[str]) -> None:
        self.title = f"{key} ({path})"
        self._function = load_callable(key, path)
        signature = inspect.signature(self._function)
        self._wanted = [name for name in list(signature.parameters)[len(positional) :] if name in offered]
        try:
            signature.bind(*positional, **dict.fromkeys(self._wanted))
        except TypeError as error:
            unknown = next((name for name in list(signature.parameters)[len(positional) :] if name not in offered), "")
            hint = " It needs algorithm.kl.coef above 0." if unknown == _REFERENCE else did_you_mean(unknown, offered)
            raise UserError(
                f"{self.title} can't be called: {error}.{hint}\nIt gets {', '.join(positional)}, and by name any of "
                f"{', '.join(offered)}."
            ) from error

    def __call__(self, positional: Sequence[Tensor], offers: Mapping[str, Callable[[], Any]], each: str) -> Tensor:
        """Returns the function's result, which must have a number for `each` entry of its first argument."""
        keywords = {name: offers[name]() for name in self._wanted}
        try:
            result = self._function(*positional, **keywords)
        except Exception as error:
            raise user_code_error(f"{self.title} failed", error) from error
        if not isinstance(result, Tensor) or result.shape != positional[0].shape:
            found = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.80}"
            raise UserError(
                f"{self.title} must return a tensor with a number for each {each}, of shape "
                f"{list(positional[0].shape)}. It returned {found}."
            )
        return result


def _token_ids(branch: Branch) -> Tensor:
    return torch.tensor(with_placeholders(branch.targets.tolist(), branch.images))


class UserAdvantage:
    """Gives a group's advantages by the user's function, which is shown only the responses that have a reward."""

    def __init__(self, path: str) -> None:
        self._call = _UserFunction("algorithm.advantage", path, ["rewards"], _OF_RESPONSES)

    def __call__(self, rewards: Sequence[float | None], branches: Sequence[Branch]) -> list[float]:
        if not (scored := {each: reward for each, reward in zip(branches, rewards, strict=True) if reward is not None}):
            return [0.0] * len(branches)
        as_tensor, first = partial(torch.tensor, dtype=torch.float64), next(iter(scored))
        offers = {
            "token_ids": lambda: list(map(_token_ids, scored)),
            "columns": lambda: dict(first.columns),
            "reward_parts": lambda: {
                name: as_tensor([each.reward_parts[name] for each in scored]) for name in first.reward_parts
            },
        }
        found = self._call([as_tensor(list(scored.values()))], offers, "reward").double().tolist()
        if not all(map(math.isfinite, found)):
            raise UserError(
                f"{self._call.title} gave {found} for the rewards {list(scored.values())}. Return finite numbers, "
                "also where the rewards are equal or there is only one."
            )
        advantages = dict(zip(scored, found, strict=True))
        return [advantages.get(branch, 0.0) for branch in branches]


class UserLoss:
    """Gives each token's loss by the user's function, which is called once for each response."""

    def __init__(self, path: str, has_reference: bool) -> None:
        offered = [*_OF_RESPONSES, *_OF_LOSSES, *[_REFERENCE] * has_reference]
        self._call = _UserFunction("algorithm.loss", path, ["logprobs", "old_logprobs", "advantages"], offered)

    def __call__(self, tokens: SampledTokens, options: LossOptions) -> tuple[Tensor, None]:
        whole = tokens.logprobs, tokens.old_logprobs, tokens.advantages, tokens.entropy
        parts = zip(tokens.branches, *(each.split(list(tokens.lengths)) for each in whole), strict=True)
        # Every rank needs a backward pass, whatever the function returns.
        return torch.cat([self._of_response(options, *each) for each in parts]) + 0 * tokens.logprobs, None

    def _of_response(
        self, options: LossOptions, branch: Branch, logprobs: Tensor, old: Tensor, advantages: Tensor, entropy: Tensor
    ) -> Tensor:
        offers = {
            "token_ids": lambda: _token_ids(branch).to(logprobs.device),
            "columns": lambda: dict(branch.columns),
            "reward_parts": lambda: dict(branch.reward_parts),
            "reward": lambda: branch.reward,
            "entropy": lambda: entropy,
            "sampler_logprobs": lambda: branch.per_token["sampler_logprobs"].to(logprobs, copy=True),
            _REFERENCE: lambda: branch.per_token[_REFERENCE].to(logprobs, copy=True),
            "clip_low": lambda: options.clip_low,
            "clip_high": lambda: options.clip_high,
        }
        # With one update a rollout, the old log-probs share their memory with the current ones.
        losses = self._call([logprobs, old.clone(), advantages.clone()], offers, "token")
        if logprobs.requires_grad and not losses.requires_grad and losses.any():
            raise UserError(f"{self._call.title} returned losses without a gradient. Compute them from logprobs.")
        return losses.to(logprobs.dtype)
