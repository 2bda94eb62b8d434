"""Pays what an episode's environment paid."""

from collections.abc import Sequence

from rlhf.errors import UserError
from rlhf.rewards.base import RewardSettings, RewardSupplies
from rlhf.types import Clock, Prompt, Response, Scores


class EnvironmentRewardSettings(RewardSettings):
    is_cheap = False

    def build(self, name: str, supplies: RewardSupplies) -> "EnvironmentReward":
        if not supplies.has_episodes:
            raise UserError(f"reward.{name} needs episodes. Add environment=custom, or choose another reward.")
        return EnvironmentReward()


class EnvironmentReward:
    def check(self, prompts: Sequence[Prompt]) -> None:
        """Only the environment knows what it can play."""

    def score(self, responses: Sequence[Response], clock: Clock) -> Scores:
        return Scores(list(map(earned, responses)))

    def close(self) -> None:
        """Nothing is held."""


def earned(response: Response) -> float | None:
    return None if response.completion.episode is None else response.completion.episode.reward
