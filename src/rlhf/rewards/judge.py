"""`reward=judge`: asks a language model behind an OpenAI-compatible endpoint for a score."""

import itertools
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
from rlhf.images.data_urls import data_url
from rlhf.images.image import Image
from rlhf.images.markers import TAG
from rlhf.reasoning import PART_NAMES, split_reasoning
from rlhf.rewards.base import BaseReward, RewardContext, compile_pattern
from rlhf.rewards.external.caller import RewardCaller
from rlhf.rewards.external.endpoint import Endpoint, EndpointSettings, check_url
from rlhf.rewards.external.results import BadRequest, Batch, Result, RetryableFailure, RewardFailure, read_score
from rlhf.types import Chat, Prompt, Response, Scores, StepInfo

log = logging.getLogger(__name__)

_RESPONSE_PLACEHOLDERS = ("completion", *PART_NAMES)
_PLACEHOLDER = re.compile(rf"\{{(prompt|label|{'|'.join(_RESPONSE_PLACEHOLDERS)})\}}")
_ROUTE = "/chat/completions"


class _Declined(RewardFailure):
    """The judge gave no text for this one response, and would give none if it were asked again."""

    stops_the_run = False


class _EmptyReply(RetryableFailure):
    """The judge gave no text, and no reason for that."""

    stops_the_run = False


class JudgeSettings(EndpointSettings):
    """The keys of `reward=judge`."""

    url: str
    model: str | None
    prompt_file: str
    pattern: str
    parameters: dict[str, Any]
    images: bool = True

    @field_validator("url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        return check_url(url)

    @field_validator("pattern")
    @classmethod
    def _has_at_most_one_group(cls, pattern: str) -> str:
        if compile_pattern(pattern).groups > 1:
            raise ValueError("only the score should be a group. Write the others as (?:...)")
        return pattern

    def build(self, name: str, context: RewardContext) -> "JudgeReward":
        return JudgeReward(name, self)


class JudgeReward(BaseReward):
    """Sends the filled-in `prompt_file` for each response, and finds the score in the reply with `pattern`."""

    def __init__(self, name: str, settings: JudgeSettings) -> None:
        self._name = name
        self._template = _read_template(f"reward.{name}.prompt_file", Path(settings.prompt_file).expanduser())
        self._sends_images = settings.images
        self._pattern = re.compile(settings.pattern)
        parameters = {"model": settings.model, "temperature": 0} | settings.parameters
        self._parameters = {key: value for key, value in parameters.items() if value is not None}
        self._is_temperature_default = "temperature" not in settings.parameters
        url = _chat_url(settings.url)
        self._endpoint = Endpoint(name, [url], settings)
        self._caller = RewardCaller(name, url, settings, settings.concurrency, settings.retries)

    def check(self, prompts: Sequence[Prompt]) -> None:
        if "{label}" in self._template and (unlabelled := next((p for p in prompts if p.label is None), None)):
            raise UserError(
                f"{unlabelled.origin}: reward.{self._name}.prompt_file uses {{label}}, but this row has no label.\n"
                "Mend the row, or name the right column with data.columns.label=NAME."
            )

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        return self._caller.score_concurrently(self._judge, [[response] for response in responses])

    async def _judge(self, batch: Batch) -> list[Result]:
        (response,) = batch
        try:
            text = self._reply_text(await self._post([{"role": "user", "content": self._content(response)}]))
        except BadRequest as refusal:
            if self._sends_images and response.images:
                refusal.args = (f"{refusal}\nIf it takes no images, set reward.{self._name}.images=false.",)
            raise
        try:
            score = float(self._pattern.findall(_without_reasoning(text))[-1])
        except (IndexError, ValueError):
            raise RewardFailure(
                f"gave no score for a completion to {response.prompt.origin}. Its reply ends {text[-200:]!r}.\n"
                f"Make reward.{self._name}.prompt_file ask for the form that reward.{self._name}.pattern finds."
            ) from None
        return [read_score(score, response, {"reply": text})]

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
                parameters = self._adapt_parameters(parameters, refusal)
        if parameters is not first and parameters != self._parameters:
            self._parameters = parameters
            refused = " and ".join(name for name in first if name not in parameters)
            kept = ", ".join([*parameters, "messages"])
            log.warning("%s refuses %s, so requests now have only %s.", self._caller.title, refused, kept)
        return reply

    def _adapt_parameters(self, parameters: dict[str, Any], refusal: BadRequest) -> dict[str, Any]:
        """Renames or drops the parameter that the server refused, or raises if neither would help."""
        adapted = dict(parameters)
        if "max_tokens" in adapted and "max_completion_tokens" in str(refusal):
            adapted.setdefault("max_completion_tokens", adapted.pop("max_tokens"))
        elif "temperature" in adapted and "temperature" in str(refusal):
            if not self._is_temperature_default:
                raise RewardFailure(f"{refusal}\nTo send none, set reward.{self._name}.parameters.temperature=null.")
            del adapted["temperature"]
        else:
            raise refusal
        return adapted

    def _content(self, response: Response) -> str | list[dict[str, Any]]:
        """Returns the user's message. The prompt's images have their places in `{prompt}`, and any others come last."""
        if not (self._sends_images and response.images):
            return self._fill(self._template, response)
        if faulty := next((image for image in response.images if image.fault), None):
            raise UserError(f"{faulty.origin}: {faulty.fault}\nOr set reward.{self._name}.images=false.")
        before, found, after = self._template.partition("{prompt}")
        texts = as_text(response.prompt.content).split(TAG, len(response.prompt.images)) if found else [""]
        texts[0] = self._fill(before, response) + texts[0]
        texts[-1] += self._fill(after, response)
        parts = itertools.chain.from_iterable(itertools.zip_longest(texts, response.images))
        return [
            {"type": "image_url", "image_url": {"url": data_url(part)}}
            if isinstance(part, Image)
            else {"type": "text", "text": part}
            for part in parts
            if part
        ]

    def _fill(self, template: str, response: Response) -> str:
        """Fills the placeholders in one pass, so that a response's own braces are never taken for placeholders."""
        label = response.prompt.label
        values = {
            "prompt": as_text(response.prompt.content),
            # A tag that the policy's template wrote is put back, or the judge would take reasoning for an answer.
            "completion": response.open_tag + response.text,
            **response.split.by_name(),
            "label": label if isinstance(label, str) else json.dumps(label, ensure_ascii=False, default=str),
        }
        return _PLACEHOLDER.sub(lambda found: values[found[1]], template)

    def _reply_text(self, reply: dict[str, Any]) -> str:
        """Returns the text of a chat completion, or raises the failure that says why it has none to use."""
        match reply:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                text, finish_reason = _content_text(message.get("content")), choice.get("finish_reason")
            case _:
                raise RewardFailure(
                    f"answered {reply!r:.200}, which holds no chat message. Check reward.{self._name}.url."
                )
        if finish_reason == "length":
            limit = "max_completion_tokens" if "max_completion_tokens" in self._parameters else "max_tokens"
            cause = f"was cut off before its verdict. Raise reward.{self._name}.parameters.{limit}."
            raise RewardFailure(cause) if text.strip() else _Declined(cause)
        if text.strip():
            return text
        if message.get("refusal") or finish_reason == "content_filter":
            raise _Declined(f"declined to judge: {message.get('refusal') or finish_reason!r:.200}.")
        if message.get("reasoning") or message.get("reasoning_content"):
            raise _EmptyReply("gave reasoning and no answer. Check that the server's reasoning parser fits the model.")
        raise _EmptyReply(f"gave an empty reply: {choice!r:.200}.")

    def close(self) -> None:
        self._caller.run(self._endpoint.close())
        self._caller.close()


def _content_text(content: object) -> str:
    """Returns the text in a message's content, which is a string, null, or a list of parts of several types."""
    if isinstance(content, list):
        return "".join(
            _content_text(part.get("text")) for part in content if isinstance(part, dict) and part.get("type") == "text"
        )
    return content if isinstance(content, str) else ""


def _without_reasoning(reply: str) -> str:
    """Returns the judge's reply without its reasoning.

    An unclosed reasoning tag in the middle of a line is taken as a quotation from the response that is judged.
    """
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
    if not any(f"{{{name}}}" in template for name in _RESPONSE_PLACEHOLDERS):
        raise UserError(f"{key}: {path} lacks {{completion}}. Put that where the judge is to read the response.")
    return template


def _chat_url(url: str) -> str:
    """Returns the URL of `/chat/completions`, whether the user gave a host, a base URL or the whole route."""
    parts = urlsplit(url)
    return parts._replace(path=(parts.path.rstrip("/") or "/v1").removesuffix(_ROUTE) + _ROUTE).geturl()
