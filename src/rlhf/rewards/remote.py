"""Asks a server that speaks OpenRLHF's reward protocol."""

from collections.abc import Sequence

from pydantic import PositiveInt, field_validator

from rlhf.rewards.base import RewardContext
from rlhf.rewards.external import openrlhf
from rlhf.rewards.external.endpoint import Endpoint, EndpointSettings, check_url
from rlhf.rewards.external.guard import Guard
from rlhf.rewards.external.results import Batch, Outcome
from rlhf.types import Prompt, Response, Scores, StepInfo


class RemoteSettings(EndpointSettings):
    operational = EndpointSettings.operational | {"batch_size"}

    url: str | list[str]
    batch_size: PositiveInt

    @field_validator("url")
    @classmethod
    def _are_urls(cls, url: str | list[str]) -> str | list[str]:
        if not url:
            raise ValueError("it should name a server")
        return check_url(url) if isinstance(url, str) else list(map(check_url, url))

    def build(self, name: str, context: RewardContext) -> "RemoteReward":
        return RemoteReward(name, self)


class RemoteReward:
    def __init__(self, name: str, settings: RemoteSettings) -> None:
        urls = [settings.url] if isinstance(settings.url, str) else settings.url
        self._name = name
        self._batch_size = settings.batch_size
        self._endpoint = Endpoint(name, urls, settings)
        self._guard = Guard(name, ", ".join(urls), settings, settings.concurrency, settings.retries)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Only the server knows what it can score."""

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        size = self._batch_size
        return self._guard.gather(self._ask, [responses[at : at + size] for at in range(0, len(responses), size)])

    async def _ask(self, batch: Batch) -> list[Outcome]:
        reply = await self._endpoint.post(openrlhf.request(batch))
        fix = f"If the server takes one at a time, set reward.{self._name}.batch_size=1."
        # Many JSON writers turn NaN into null, so null can't be taken for "doesn't apply".
        return openrlhf.read_reply(reply, batch, may_abstain=False, fix=fix)

    def close(self) -> None:
        self._guard.run(self._endpoint.close())
        self._guard.close()
