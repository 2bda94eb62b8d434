"""Rules about how long a response is and how it ends. Its length includes the token that ended it."""

from collections.abc import Callable, Sequence

from pydantic import PositiveInt

from rlhf.errors import UserError
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.types import Completion, Prompt, Response, Scores, StepInfo


class Rule:
    def __init__(self, pay: Callable[[Completion], float]) -> None:
        self._pay = pay

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Any data will do."""

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        return Scores([self._pay(response.completion) for response in responses])

    def close(self) -> None:
        """Nothing is held."""


class LengthPenaltySettings(RewardSettings):
    buffer_tokens: PositiveInt | None

    def build(self, name: str, context: RewardContext) -> Rule:
        most = context.require_token_limit(name)
        buffer = self.buffer_tokens or max(1, most // 5)
        if buffer > most:
            raise UserError(f"reward.{name}.buffer_tokens={buffer} is above generator.max_new_tokens={most}. Lower it.")
        return Rule(lambda completion: max(-1.0, min(0.0, (most - buffer - len(completion.token_ids)) / buffer)))


class BadEndingSettings(RewardSettings):
    replaces_others = True

    def build(self, name: str, context: RewardContext) -> Rule:
        context.require_token_limit(name)
        return Rule(lambda completion: 0.0 if completion.finished else -1.0)


class ShortResponseSettings(RewardSettings):
    threshold_tokens: PositiveInt

    def build(self, name: str, context: RewardContext) -> Rule:
        if self.threshold_tokens >= (most := context.require_token_limit(name)):
            raise UserError(
                f"reward.{name}.threshold_tokens={self.threshold_tokens} makes every response short, since "
                f"generator.max_new_tokens={most}. Lower it."
            )
        return Rule(lambda completion: -1.0 if len(completion.token_ids) <= self.threshold_tokens else 0.0)


class OutputLengthSettings(RewardSettings):
    def build(self, name: str, context: RewardContext) -> Rule:
        most = context.require_token_limit(name)
        return Rule(lambda completion: len(completion.token_ids) / most)
