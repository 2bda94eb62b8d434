"""Asks a language model behind an OpenAI-compatible endpoint for a score."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import field_validator

from rlhf.data.chat import as_text
from rlhf.errors import UserError, missing_file
from rlhf.reasoning import split_reasoning
from rlhf.rewards.base import RewardSupplies
from rlhf.rewards.endpoint import Endpoint, EndpointSettings, check_url
from rlhf.rewards.guard import Guard
from rlhf.rewards.verdicts import Batch, Failure, Outcome, outcome
from rlhf.types import Clock, Prompt, Response, Scores

_PLACEHOLDER = re.compile(r"\{(prompt|completion|label)\}")
_ROUTE = "/chat/completions"


class JudgeSettings(EndpointSettings):
    url: str
    model: str | None
    prompt_file: str
    pattern: str
    parameters: dict[str, Any]

    @field_validator("url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        return check_url(url)

    @field_validator("pattern")
    @classmethod
    def _finds_one_thing(cls, pattern: str) -> str:
        try:
            groups = re.compile(pattern).groups
        except re.error as error:
            raise ValueError(f"this is no regular expression: {error}") from error
        if groups > 1:
            raise ValueError("only the score should be a group. Write the others as (?:...)")
        return pattern

    def build(self, name: str, supplies: RewardSupplies) -> "JudgeReward":
        return JudgeReward(name, self)


class JudgeReward:
    def __init__(self, name: str, settings: JudgeSettings) -> None:
        self._name = name
        self._template = _read_template(f"reward.{name}.prompt_file", Path(settings.prompt_file).expanduser())
        self._pattern = re.compile(settings.pattern)
        parameters = {"model": settings.model, "temperature": 0} | settings.parameters
        self._parameters = {key: value for key, value in parameters.items() if value is not None}
        url = _chat_url(settings.url)
        self._endpoint = Endpoint(name, [url], settings)
        self._guard = Guard(name, url, settings, settings.concurrency, settings.retries)

    def check(self, prompts: Sequence[Prompt]) -> None:
        if "{label}" in self._template and (bare := next((p for p in prompts if p.label is None), None)):
            raise UserError(
                f"{bare.origin}: reward.{self._name}.prompt_file uses {{label}}, but this row has no label.\n"
                "Mend the row, or name the right column with data.columns.label=NAME."
            )

    def score(self, responses: Sequence[Response], clock: Clock) -> Scores:
        return self._guard.gather(self._ask, [[response] for response in responses])

    async def _ask(self, batch: Batch) -> list[Outcome]:
        (response,) = batch
        messages = [{"role": "user", "content": self._question(response)}]
        text = self._text(await self._endpoint.post(self._parameters | {"messages": messages}))
        try:
            score = float(self._pattern.findall(split_reasoning(text).answer)[-1])
        except (IndexError, ValueError):
            raise Failure(
                f"gave no score for a completion to {response.prompt.origin}. Its reply ends {text[-200:]!r}.\n"
                f"Make reward.{self._name}.prompt_file ask for the form that reward.{self._name}.pattern finds."
            ) from None
        return [outcome(score, response, {"reply": text})]

    def _question(self, response: Response) -> str:
        """One pass, so that what is filled in is never searched for placeholders."""
        label = response.prompt.label
        fillings = {
            "prompt": as_text(response.prompt.content),
            "completion": response.text,
            "label": label if isinstance(label, str) else json.dumps(label, ensure_ascii=False, default=str),
        }
        return _PLACEHOLDER.sub(lambda found: fillings[found[1]], self._template)

    def _text(self, reply: dict[str, Any]) -> str:
        match reply:
            case {"choices": [{"finish_reason": "length"}, *_]}:
                raise Failure(f"was cut off before its verdict. Raise reward.{self._name}.parameters.max_tokens.")
            case {"choices": [{"message": {"content": str(text)}}, *_]}:
                return text
        raise Failure(f"answered {reply!r:.200}, which holds no chat message. Check reward.{self._name}.url.")

    def close(self) -> None:
        self._guard.run(self._endpoint.close())
        self._guard.close()


def _read_template(key: str, path: Path) -> str:
    if not path.is_file():
        raise missing_file(key, path)
    try:
        template = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{key}: {path} isn't UTF-8 text. Save it as that.") from error
    if "{completion}" not in template:
        raise UserError(f"{key}: {path} lacks {{completion}}. Put that where the judge is to read the response.")
    return template


def _chat_url(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=(parts.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + _ROUTE).geturl()
