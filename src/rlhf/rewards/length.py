"""`reward=length_penalty`, `bad_ending`, `short_response` and `output_length`.

These are rules about how long a response is and how it ends. A response's length includes the token that ended it.
"""

from collections.abc import Callable, Sequence

from pydantic import PositiveInt

from rlhf.errors import UserError
from rlhf.rewards.base import BaseReward, RewardContext, RewardSettings
from rlhf.types import Completion, Response, Scores, StepInfo


def _length(completion: Completion) -> int:
    """Counts from the first sampled token. Before it comes the part of an opening that its group doesn't share."""
    mask = completion.episode.mask if completion.episode else []  # also empty for an episode that is read from a file
    return len(completion.token_ids) - (mask.index(True) if mask else 0)


class LengthRule(BaseReward):
    """A reward that is a formula of a completion's tokens, and never reads its text."""

    def __init__(self, formula: Callable[[Completion], float]) -> None:
        self._formula = formula

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        return Scores([self._formula(response.completion) for response in responses])


class LengthPenaltySettings(RewardSettings):
    """DAPO's overlong penalty (arXiv:2503.14476), which falls from 0 to -1 over the last `buffer_tokens` allowed."""

    buffer_tokens: PositiveInt | None

    def build(self, name: str, context: RewardContext) -> LengthRule:
        limit = context.require_token_limit(name)
        buffer = self.buffer_tokens or max(1, limit // 5)
        if buffer > limit:
            raise UserError(
                f"reward.{name}.buffer_tokens={buffer} is above generator.max_new_tokens={limit}. Lower it."
            )
        return LengthRule(lambda completion: max(-1.0, min(0.0, (limit - buffer - _length(completion)) / buffer)))


class BadEndingSettings(RewardSettings):
    """Gives -1 to a response that was cut off, in place of its other rewards."""

    replaces_others = True

    def build(self, name: str, context: RewardContext) -> LengthRule:
        context.require_token_limit(name)
        return LengthRule(lambda completion: 0.0 if completion.finished else -1.0)


class ShortResponseSettings(RewardSettings):
    """Gives -1 to a response of at most `threshold_tokens`."""

    threshold_tokens: PositiveInt

    def build(self, name: str, context: RewardContext) -> LengthRule:
        if self.threshold_tokens >= (limit := context.require_token_limit(name)):
            raise UserError(
                f"reward.{name}.threshold_tokens={self.threshold_tokens} makes every response short, since "
                f"generator.max_new_tokens={limit}. Lower it."
            )
        return LengthRule(lambda completion: -1.0 if _length(completion) <= self.threshold_tokens else 0.0)


class OutputLengthSettings(RewardSettings):
    """Gives a response's length as a fraction of `generator.max_new_tokens`."""

    def build(self, name: str, context: RewardContext) -> LengthRule:
        limit = context.require_token_limit(name)
        return LengthRule(lambda completion: _length(completion) / limit)
