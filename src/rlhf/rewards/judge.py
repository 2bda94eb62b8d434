"""Asks a language model behind an OpenAI-compatible endpoint for a score."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import field_validator

from rlhf.data.chat import as_text
from rlhf.errors import UserError, missing_file
from rlhf.reasoning import PART_NAMES, split_reasoning
from rlhf.rewards.base import RewardContext
from rlhf.rewards.external.endpoint import Endpoint, EndpointSettings, check_url
from rlhf.rewards.external.guard import Guard
from rlhf.rewards.external.results import BadRequest, Batch, Failure, Outcome, PassingFailure, outcome
from rlhf.types import Chat, Prompt, Response, Scores, StepInfo

log = logging.getLogger(__name__)

_OF_THE_RESPONSE = ("completion", *PART_NAMES)
_PLACEHOLDER = re.compile(rf"\{{(prompt|label|{'|'.join(_OF_THE_RESPONSE)})\}}")
_ROUTE = "/chat/completions"


class _Declined(Failure):
    """The judge gave no text for this one response, and would give none if it were asked again."""

    stops_the_run = False


class _EmptyReply(PassingFailure):
    """The judge gave no text, and no reason for that."""

    stops_the_run = False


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

    def build(self, name: str, context: RewardContext) -> "JudgeReward":
        return JudgeReward(name, self)


class JudgeReward:
    def __init__(self, name: str, settings: JudgeSettings) -> None:
        self._name = name
        self._template = _read_template(f"reward.{name}.prompt_file", Path(settings.prompt_file).expanduser())
        self._pattern = re.compile(settings.pattern)
        parameters = {"model": settings.model, "temperature": 0} | settings.parameters
        self._parameters = {key: value for key, value in parameters.items() if value is not None}
        self._is_temperature_ours = "temperature" not in settings.parameters
        url = _chat_url(settings.url)
        self._endpoint = Endpoint(name, [url], settings)
        self._guard = Guard(name, url, settings, settings.concurrency, settings.retries)

    def check(self, prompts: Sequence[Prompt]) -> None:
        if "{label}" in self._template and (bare := next((p for p in prompts if p.label is None), None)):
            raise UserError(
                f"{bare.origin}: reward.{self._name}.prompt_file uses {{label}}, but this row has no label.\n"
                "Mend the row, or name the right column with data.columns.label=NAME."
            )

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        return self._guard.gather(self._ask, [[response] for response in responses])

    async def _ask(self, batch: Batch) -> list[Outcome]:
        (response,) = batch
        messages = [{"role": "user", "content": self._question(response)}]
        text = self._text(await self._post(messages))
        try:
            score = float(self._pattern.findall(_verdict_in(text))[-1])
        except (IndexError, ValueError):
            raise Failure(
                f"gave no score for a completion to {response.prompt.origin}. Its reply ends {text[-200:]!r}.\n"
                f"Make reward.{self._name}.prompt_file ask for the form that reward.{self._name}.pattern finds."
            ) from None
        return [outcome(score, response, {"reply": text})]

    async def _post(self, messages: Chat) -> dict[str, Any]:
        """Sends the request as it is set. If it is refused, sends it as the APIs of reasoning models want it.

        No model's name tells which API it is behind. The changes are kept once the server has accepted them.
        """
        parameters = first = self._parameters
        while True:
            try:
                reply = await self._endpoint.post(parameters | {"messages": messages})
                break
            except BadRequest as refusal:
                parameters = self._adapted(parameters, refusal)
        if parameters is not first and parameters != self._parameters:
            self._parameters = parameters
            refused = " and ".join(name for name in first if name not in parameters)
            kept = ", ".join([*parameters, "messages"])
            log.warning("%s refuses %s, so requests now have only %s.", self._guard.title, refused, kept)
        return reply

    def _adapted(self, parameters: dict[str, Any], refusal: BadRequest) -> dict[str, Any]:
        adapted = dict(parameters)
        if "max_tokens" in adapted and "max_completion_tokens" in str(refusal):
            adapted.setdefault("max_completion_tokens", adapted.pop("max_tokens"))
        elif "temperature" in adapted and "temperature" in str(refusal):
            if not self._is_temperature_ours:
                raise Failure(f"{refusal}\nTo send none, set reward.{self._name}.parameters.temperature=null.")
            del adapted["temperature"]
        else:
            raise refusal
        return adapted

    def _question(self, response: Response) -> str:
        """One pass, so that what is filled in is never searched for placeholders."""
        label = response.prompt.label
        fillings = {
            "prompt": as_text(response.prompt.content),
            # A tag that the policy's template wrote is put back, or the judge would take reasoning for an answer.
            "completion": response.open_tag + response.text,
            **response.split.by_name(),
            "label": label if isinstance(label, str) else json.dumps(label, ensure_ascii=False, default=str),
        }
        return _PLACEHOLDER.sub(lambda found: fillings[found[1]], self._template)

    def _text(self, reply: dict[str, Any]) -> str:
        match reply:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                text, ending = _text_of(message.get("content")), choice.get("finish_reason")
            case _:
                raise Failure(f"answered {reply!r:.200}, which holds no chat message. Check reward.{self._name}.url.")
        if ending == "length":
            limit = "max_completion_tokens" if "max_completion_tokens" in self._parameters else "max_tokens"
            cause = f"was cut off before its verdict. Raise reward.{self._name}.parameters.{limit}."
            raise Failure(cause) if text.strip() else _Declined(cause)
        if text.strip():
            return text
        if message.get("refusal") or ending == "content_filter":
            raise _Declined(f"declined to judge: {message.get('refusal') or ending!r:.200}.")
        if message.get("reasoning") or message.get("reasoning_content"):
            raise _EmptyReply("gave reasoning and no answer. Check that the server's reasoning parser fits the model.")
        raise _EmptyReply(f"gave an empty reply: {choice!r:.200}.")

    def close(self) -> None:
        self._guard.run(self._endpoint.close())
        self._guard.close()


def _text_of(content: object) -> str:
    """A message's content is text, null, or a list of parts, among which reasoning has a type of its own."""
    if isinstance(content, list):
        return "".join(
            _text_of(part.get("text")) for part in content if isinstance(part, dict) and part.get("type") == "text"
        )
    return content if isinstance(content, str) else ""


def _verdict_in(reply: str) -> str:
    """Returns the judge's answer. A tag that it leaves open within a line of that is the response's, which it cites."""
    split = split_reasoning(reply)
    before, tag, after = reply.rpartition(split.open_tag) if split.open_tag else ("", "", "")
    if before.rpartition("\n")[2].strip():
        return split_reasoning(f"{before} `{tag}`{after}").answer
    return split.answer


def _read_template(key: str, path: Path) -> str:
    if not path.is_file():
        raise missing_file(key, path)
    try:
        template = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{key}: {path} isn't UTF-8 text. Save it as that.") from error
    if not any(f"{{{name}}}" in template for name in _OF_THE_RESPONSE):
        raise UserError(f"{key}: {path} lacks {{completion}}. Put that where the judge is to read the response.")
    return template


def _chat_url(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=(parts.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + _ROUTE).geturl()
