"""The wire format of OpenAI's chat completions: what a request may hold, and how replies and errors are written."""

import json
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from rlhf.environments.contexts import REASONING
from rlhf.images.sources import is_web_url
from rlhf.types import Chat

Json = dict[str, Any]

MODEL = "policy"
_MAX_CHOICES = 128


class ApiError(Exception):
    """A refusal, with the status and the body from which OpenAI's client makes its exceptions."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def has_caused(self, error: BaseException, is_latest: bool) -> bool:
        """Says whether a client raised `error` for this refusal. Clients' exceptions tell its message or its status.

        Many errors have the same status, so that counts only for the answer to an agent's latest call.
        """
        if str(self) in str(error) or (is_latest and re.search(rf"\b{self.status}\b", str(error))):
            return True
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else filter(None, [error.__cause__])
        return any(self.has_caused(each, is_latest) for each in inner)


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _ImageUrl(BaseModel):
    url: str

    @field_validator("url")
    @classmethod
    def _is_no_file(cls, url: str) -> str:
        """A request may hold what the model or a web page has written, so it must not reach this machine's files."""
        if not (url.startswith("data:") or is_web_url(url)):
            raise ValueError("a request can't name a file, so send the image as a data URL")
        return url


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _Function(BaseModel):
    name: str
    arguments: str | Json = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _Function

    def for_template(self) -> Json:
        """Chat templates take arguments as an object, and the API has them as text."""
        arguments = self.function.arguments
        with suppress(ValueError):
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        return {"type": "function", "id": self.id, "function": {"name": self.function.name, "arguments": arguments}}


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Schema


class ChatRequest(BaseModel):
    """The body of a request. Fields that aren't named here end up in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    n: Annotated[int, Field(ge=1, le=_MAX_CHOICES)] | None = None
    stop: list[str] | str | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    chat_template_kwargs: Json | None = None  # as vLLM's server takes them

    @staticmethod
    def parse(body: bytes) -> "ChatRequest":
        try:
            return ChatRequest.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            raise ApiError(
                f"Invalid request: {param or 'body'}: {first['msg']}.", "invalid_value", param or None
            ) from None

    @property
    def stop_texts(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def schemas(self) -> list[Json]:
        """The tools, as chat templates take them."""
        functions = (tool.function.model_dump(exclude_none=True) for tool in self.tools or [])
        return [
            {"type": "function", "function": each | {"parameters": each.get("parameters", {})}} for each in functions
        ]

    def chat(self) -> Chat:
        """Returns the messages as chat templates take them, except that their contents may still be in parts."""
        chat, names = [], dict[str | None, str]()
        for given in self.messages:
            content = given.model_dump(include={"content"})["content"]
            message: Json = {"role": given.role.replace("developer", "system"), "content": content or ""}
            if given.reasoning_content:
                message[REASONING] = given.reasoning_content
            if given.tool_calls:
                message["tool_calls"] = [call.for_template() for call in given.tool_calls]
                names |= {call.id: call.function.name for call in given.tool_calls}
            if given.role == "tool":
                message |= {"name": names.get(given.tool_call_id, "tool"), "tool_call_id": given.tool_call_id or ""}
            chat.append(message)
        return chat

    def unheeded(self, temperature: float, top_p: float) -> list[str]:
        """Returns the names of the fields that ask for another way of sampling than the run's."""
        usual: Json = {"temperature": temperature, "top_p": top_p, "response_format": {"type": "text"}}
        usual |= dict.fromkeys(("presence_penalty", "frequency_penalty", "logprobs"), 0) | {"logit_bias": {}}
        names = [name for name, value in usual.items() if (self.model_extra or {}).get(name) not in (None, value)]
        return names + ["tool_choice"] * (self.tool_choice not in (None, "auto", "none"))


def completion_body(choices: Sequence[tuple[Json, str]], prompt_tokens: int, completion_tokens: int) -> Json:
    """Returns a reply. Each choice is a message as chat templates take it, with its `finish_reason`."""

    def written(message: Json) -> Json:
        calls = [
            call
            | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], default=str)}}
            for call in message.get("tool_calls", [])
        ]
        return message | {"content": message["content"] or None, "tool_calls": calls} if calls else message

    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [
            {"index": index, "message": written(message), "finish_reason": reason, "logprobs": None}
            for index, (message, reason) in enumerate(choices)
        ],
        "usage": usage | {"total_tokens": prompt_tokens + completion_tokens},
    }


def stream_chunks(body: Json, includes_usage: bool) -> Iterator[Json]:
    """Yields a finished reply as the chunks of a stream: each choice's whole message, and then why it ended."""
    head = {name: body[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for choice in body["choices"]:
        message, index = choice["message"], choice["index"]
        calls = [call | {"index": number} for number, call in enumerate(message.get("tool_calls", []))]
        delta = message | {"tool_calls": calls} if calls else message
        yield head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if includes_usage:
        yield head | {"choices": [], "usage": body["usage"]}
