"""`environment=openenv`: plays episodes against an OpenEnv server, with one of its sessions for each.

OpenEnv's actions and observations are JSON objects, and it doesn't say how a language model should see them. Here the
server's schema decides how a reply becomes an action: as the value of the only field, as JSON, or as a tool call.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator

from rlhf.agent import Environment, Step, Task
from rlhf.data.chat import PromptFormat
from rlhf.environments.base import EnvironmentFactory, EnvironmentSettings
from rlhf.environments.message_parts import has_messages
from rlhf.environments.tool_calls import Parser, parser_for
from rlhf.errors import UserError, require
from rlhf.generators.base import SamplingSettings
from rlhf.reasoning import with_open_tag
from rlhf.rewards.external.endpoint import read_api_key
from rlhf.types import Chat

if TYPE_CHECKING:
    from rlhf.environments.openenv_session import Session

_EPISODES = {"train": range(1024), "eval": range(1024, 1024 + 64)}
_PLACEHOLDER = "is_placeholder"  # the column that marks a row whose prompt isn't for the model
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_FENCED = re.compile(r"```\w*\n(.*?)\n?```", re.DOTALL)
_EMPTY: tuple[object, ...] = (None, "", [], {})
_DECODER = json.JSONDecoder()


class OpenEnvSettings(EnvironmentSettings):
    """The keys of `environment=openenv`."""

    operational = EnvironmentSettings.operational | {"url", "api_key_env"}

    url: str
    api_key_env: str | None = Field(pattern=r"^[A-Z_][A-Z0-9_]*$")
    kwargs: dict[str, Any]
    observation_fields: list[str] | None = Field(min_length=1)

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^/\s:?#][^\s?#]*", url := re.sub("^ws", "http", url)):
            raise ValueError("it should be a server's address, such as http://localhost:8000")
        return url.rstrip("/")

    def rows(self, split: str) -> list[dict[str, Any]]:
        """Returns rows that only count episodes, since the server draws each one's task from its seed."""
        return [{"prompt": f"Episode {number}", _PLACEHOLDER: True} for number in _EPISODES[split]]

    def build(self, form: PromptFormat, sampling: SamplingSettings) -> EnvironmentFactory:
        require("websockets", "openenv", "environment=openenv")
        from rlhf.environments.openenv_session import Server, Session

        key = read_api_key(self.api_key_env)
        server = Server(self.url, {"Authorization": f"Bearer {key}"} if key else {})
        schema, new_session = server.action_schema(), partial(Session, server, self.timeout_seconds)
        if schema.get("title") not in _MCP_ACTIONS:
            return EnvironmentFactory(lambda: _ActionEpisode(self, new_session(), schema))
        with closing(new_session()) as session:
            listed = session.open("step", {"type": "list_tools"})["observation"].get("tools")
        if not listed:
            raise UserError(f"environment.url: {self.url} has neither actions nor tools. Check the server's own log.")
        functions = [
            {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            for tool in listed
        ]
        tools, sees = [{"type": "function", "function": each} for each in functions], form.processor is not None
        try:
            parse = parser_for(form, tools)
        except UserError:
            return EnvironmentFactory(lambda: _JsonToolEpisode(self, new_session(), functions, sees))
        return EnvironmentFactory(lambda: _ToolEpisode(self, new_session(), parse, sees), {"tools": tools})


class _Episode(Environment):
    """What all kinds of server share: the reset, the sending of actions, and the text of observations."""

    instructions = ""  # on how to write an action, which follow the first observation
    shows_images = False  # those in the results of MCP tools

    def __init__(self, settings: OpenEnvSettings, session: "Session") -> None:
        self._settings = settings
        self._session = session
        self._counts = {"invalid_actions": 0}

    def reset(self, task: Task) -> Chat:
        self._prompt = task.text
        own = task.columns.get("reset") or {}
        if isinstance(own, str):  # a table's cell
            own = _json_object(own) or own
        if not isinstance(own, Mapping):
            raise UserError(f"The column reset holds {own!r:.60}. Give a JSON object of arguments for the server.")
        # Parquet and Arrow fill in a null for each key that only other rows have.
        given = {name: value for name, value in own.items() if value is not None}
        answer = self._session.open("reset", {"seed": task.seed} | self._settings.kwargs | given)
        fields = self._settings.observation_fields
        if fields and not answer["observation"].keys() & set(fields):
            known = ", ".join(answer["observation"])
            raise UserError(f"environment.observation_fields: the server has none of these. It has {known}.")
        chat: list[Any] = list(task.prompt) if has_messages(task.prompt) else [{"role": "user", "content": task.prompt}]
        if task.columns.get(_PLACEHOLDER):
            chat.pop()
        asked = chat.pop()["content"] if chat and chat[-1]["role"] == "user" else ""
        content = _joined([each for each in (asked, self._shown(answer["observation"]), self.instructions) if each])
        return [*chat, {"role": "user", "content": content}]

    def close(self) -> None:
        self._session.close()

    def _act(self, action: dict[str, Any], known: Sequence[str] = ()) -> Step:
        """Sends an action. If the server finds that it, or one of the `known` fields, is wrong, the model is told."""
        from rlhf.environments.openenv_session import ServerError, validation_lines

        try:
            answer = self._session.send("step", action)
        except ServerError as error:
            code = error.details.get("code")
            # The server gives the same code to an observation that its own environment has made wrongly.
            named = {each["loc"][0] for each in error.details.get("errors", ()) if each["loc"]}
            if code == "VALIDATION_ERROR" and named <= {*action, *known}:
                return self._invalid("; ".join(validation_lines(error.details)))
            # It can't serialise what an action's own validator raises, and then drops the session.
            if code == "SESSION_ERROR" and re.search("serialize.*(Value|Assertion)Error", str(error)):
                return self._invalid("the action was refused", done=True)
            raise
        return Step(self._shown(answer["observation"]), float(answer["reward"] or 0), answer["done"], self._counts)

    def _call_tool(self, name: object, arguments: object) -> Step:
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            return self._invalid("a call needs a name, and arguments that have names")
        return self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})

    def _invalid(self, reason: str, done: bool = False) -> Step:
        self._counts["invalid_actions"] += 1
        return Step(f"Error: {reason}", done=done, metrics=self._counts)

    def _shown(self, observation: dict[str, Any]) -> str | list[Any]:
        """Returns a tool's result, a lone field's value, or else a line for each field."""
        if observation.keys() >= {"tool_name", "result", "error"}:
            return _tool_result(observation, self.shows_images)
        if names := self._settings.observation_fields:
            fields = {name: observation[name] for name in names if name in observation}
        else:
            # Metadata may give the answer away, but it is all that a bare Observation has.
            fields = {name: value for name, value in observation.items() if name != "metadata"}
            fields = fields or observation.get("metadata", {})
        if len(fields) == 1:
            return _as_text(*fields.values())
        return "\n".join(f"{name}: {_as_text(value)}" for name, value in fields.items() if value not in _EMPTY)


class _ActionEpisode(_Episode):
    """An episode in which each reply is one action: a JSON object, or the bare value if an action needs one field."""

    def __init__(self, settings: OpenEnvSettings, session: "Session", schema: dict[str, Any]) -> None:
        super().__init__(settings, session)
        self._fields = {name: kind for name, kind in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(self._fields)
        self._only = needed[0] if len(needed) == 1 else None
        self._takes_text = self._only is not None and self._fields[self._only].get("type") == "string"
        if self._takes_text and len(self._fields) == 1 and "enum" not in self._fields[needed[0]]:
            return
        shown = {name: schema[name] for name in ("required", "$defs") if name in schema}
        self.instructions = f"Reply with a JSON object of this schema: {_as_text({'properties': self._fields} | shown)}"

    def step(self, action: str, completion_answer: str = "") -> Step:
        reply = completion_answer.strip()
        if fenced := _FENCED.fullmatch(reply):
            reply = fenced[1]
        # Free text, such as code, may have a JSON object within it that isn't meant as the action.
        found = _json_object(reply) if self.instructions or reply.startswith("{") else None
        if found is not None and (self._only is None or self._only in found):
            return self._act(found, list(self._fields))
        if self._only is None:
            return self._invalid("the reply has no JSON object")
        value: Any = reply
        if not self._takes_text:
            with suppress(ValueError, RecursionError):
                value = _DECODER.decode(reply)
        return self._act({self._only: value})


class _ToolEpisode(_Episode):
    """An episode of an MCP environment, whose tools the chat template shows. A turn without a call ends it."""

    def __init__(self, settings: OpenEnvSettings, session: "Session", parse: Parser, shows_images: bool) -> None:
        super().__init__(settings, session)
        self.shows_images = shows_images
        self._parse = parse

    def step(self, action: str, _open_tag: str = "") -> Step:
        results, reward, done = [], 0.0, True
        for call in self._parse(action, with_open_tag(self._prompt, _open_tag)):
            step = self._call_tool(call.name, call.arguments)
            results.append({"role": "tool", "name": call.name, "content": step.observation})
            reward, done = reward + step.reward, step.done
            if done:
                break
        return Step(results, reward, done, self._counts)


class _JsonToolEpisode(_Episode):
    """An episode of an MCP environment for a chat template that knows no tools, so the prompt describes them."""

    def __init__(
        self, settings: OpenEnvSettings, session: "Session", functions: list[dict[str, Any]], shows_images: bool
    ) -> None:
        super().__init__(settings, session)
        self.shows_images = shows_images
        how = 'To call one of these tools, reply with {"name": ..., "arguments": {...}}.'
        self.instructions = "\n".join([how, *map(_as_text, functions)])

    def step(self, action: str, completion_answer: str = "") -> Step:
        if (call := _json_object(completion_answer)) is None:
            return Step(done=True, metrics=self._counts)
        return self._call_tool(call.get("name"), call.get("arguments", {}))


def _joined(contents: list[Any]) -> str | list[Any]:
    """Joins texts and lists of parts, with an empty line between them."""
    if all(isinstance(each, str) for each in contents):
        return "\n\n".join(contents)
    return [part for each in contents for part in ("", *([each] if isinstance(each, str) else each))][1:]


def _tool_result(observation: dict[str, Any], shows_images: bool) -> str | list[Any]:
    """Returns an MCP tool's result, or the text of an error that the model may have caused."""
    if error := observation["error"]:
        if error["error_type"] in ("timeout", "transport_error"):  # the others may be the model's mistakes
            raise UserError(f"The OpenEnv server reports that a tool gave no answer: {error['message']}")
        return f"Error: {error['message']}"
    result = observation["result"]
    if isinstance(result, dict) and isinstance(blocks := result.get("content"), list):
        parts = [_part_of(block, shows_images) for block in blocks]
        return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts
    return _as_text(result)


def _part_of(block: dict[str, Any], shows_images: bool) -> Any:
    """Takes only an image's own bytes, so that a server can't name a file of this machine."""
    if shows_images and block.get("type") == "image":
        return {"type": "image", "data": str(block.get("data"))}
    return block.get("text", f"[{block.get('type')}]")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _json_object(text: str) -> dict[str, Any] | None:
    """Returns the last JSON object in a text that isn't part of another, or None if there is none."""
    found, position = None, 0
    while (position := text.find("{", position)) >= 0:
        try:
            found, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            position += 1
    return found
