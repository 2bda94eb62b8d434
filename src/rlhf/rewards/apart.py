"""The run's rewards on processes of their own."""

from collections.abc import Callable, Sequence

from rlhf.protocols import Hosts, Ranks, Reward, Team
from rlhf.types import Prompt, Response, Scores, StepInfo


class RewardApart:
    def __init__(self, hosts: Hosts, make: Callable[[Ranks], Reward]) -> None:
        self._hosts = hosts
        self._make = make
        self._team: Team | None = None

    def check(self, prompts: Sequence[Prompt]) -> None:
        """The ranks have, before any process was started."""

    def load(self) -> None:
        """The team starts when it is first needed."""

    def trial(self, responses: Sequence[Response], step_info: StepInfo) -> dict[str, Scores]:
        return {}

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        self._team = self._team or self._hosts.team("reward", self._make)
        scores: Scores = self._team.submit("score", list(responses), step_info)()
        return scores

    def close(self) -> None:
        if self._team is not None:
            self._team.close()
