"""`reward=remote`: asks a server that speaks OpenRLHF's reward protocol."""

from collections.abc import Sequence

from pydantic import PositiveInt, field_validator

from rlhf.images.data_urls import data_url
from rlhf.rewards.base import BaseReward, RewardContext
from rlhf.rewards.external import openrlhf
from rlhf.rewards.external.caller import RewardCaller
from rlhf.rewards.external.endpoint import Endpoint, EndpointSettings, check_url
from rlhf.rewards.external.results import Batch, Result
from rlhf.types import Response, Scores, StepInfo


class RemoteSettings(EndpointSettings):
    """The keys of `reward=remote`."""

    operational = EndpointSettings.operational | {"batch_size"}

    url: str | list[str]
    batch_size: PositiveInt
    images: bool = False

    @field_validator("url")
    @classmethod
    def _are_urls(cls, url: str | list[str]) -> str | list[str]:
        if not url:
            raise ValueError("it should name a server")
        return check_url(url) if isinstance(url, str) else list(map(check_url, url))

    def build(self, name: str, context: RewardContext) -> "RemoteReward":
        return RemoteReward(name, self)


class RemoteReward(BaseReward):
    """Posts responses to a reward server, `batch_size` in each request."""

    def __init__(self, name: str, settings: RemoteSettings) -> None:
        urls = [settings.url] if isinstance(settings.url, str) else settings.url
        self._name = name
        self._batch_size = settings.batch_size
        self._sends_images = settings.images
        self._endpoint = Endpoint(name, urls, settings)
        self._caller = RewardCaller(name, ", ".join(urls), settings, settings.concurrency, settings.retries)

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        size = self._batch_size
        return self._caller.score_concurrently(
            self._score_batch, [responses[start : start + size] for start in range(0, len(responses), size)]
        )

    async def _score_batch(self, batch: Batch) -> list[Result]:
        request = openrlhf.make_request(batch)
        if self._sends_images:
            request["images"] = [list(map(data_url, response.images)) for response in batch]
        reply = await self._endpoint.post(request)
        fix = f"If the server takes one at a time, set reward.{self._name}.batch_size=1."
        # Many JSON writers turn NaN into null, so null can't be taken for "doesn't apply".
        return openrlhf.read_reply(reply, batch, allow_none=False, fix=fix)

    def close(self) -> None:
        self._caller.run(self._endpoint.close())
        self._caller.close()
