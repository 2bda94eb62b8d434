"""Pays what an episode's environment paid."""

from collections.abc import Sequence

from rlhf.errors import UserError
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.types import Prompt, Response, Scores, StepInfo


class EnvironmentRewardSettings(RewardSettings):
    is_cheap = False

    def build(self, name: str, context: RewardContext) -> "EnvironmentReward":
        if not context.has_episodes:
            raise UserError(f"reward.{name} needs episodes. Add environment=custom, or choose another reward.")
        return EnvironmentReward()


class EnvironmentReward:
    def check(self, prompts: Sequence[Prompt]) -> None:
        """Only the environment knows what it can play."""

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        return Scores(list(map(episode_reward, responses)))

    def close(self) -> None:
        """Nothing is held."""


def episode_reward(response: Response) -> float | None:
    return None if response.completion.episode is None else response.completion.episode.reward
