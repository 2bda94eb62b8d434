"""`reward=environment`: the sum of the rewards that an episode's environment gave for its steps."""

from collections.abc import Sequence

from rlhf.errors import UserError
from rlhf.rewards.base import BaseReward, RewardContext, RewardSettings
from rlhf.types import Response, Scores, StepInfo


class EnvironmentRewardSettings(RewardSettings):
    """The keys of `reward=environment`."""

    is_cheap = False

    def build(self, name: str, context: RewardContext) -> "EnvironmentReward":
        if not context.has_episodes:
            raise UserError(f"reward.{name} needs episodes. Add environment=custom, or choose another reward.")
        return EnvironmentReward()


class EnvironmentReward(BaseReward):
    """Passes on the reward that each episode has collected."""

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        return Scores(list(map(episode_reward, responses)))


def episode_reward(response: Response) -> float | None:
    """Returns what the environment gave for this response, or None if the response is no episode."""
    return None if response.completion.episode is None else response.completion.episode.reward
