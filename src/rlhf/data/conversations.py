"""Converts the usual chat formats (OpenAI, Anthropic, ShareGPT) to the messages and tools that chat templates take."""

import json
import re
from collections.abc import Callable, Container
from typing import Any, TypeGuard

from rlhf.data import values
from rlhf.data.row_report import RowNotes, UnusableRow
from rlhf.errors import UserError
from rlhf.types import Chat

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
# Templates differ in the key that they read reasoning from: Qwen3's takes the first, and gpt-oss's the last.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_LOSS_FLAGS = ("weight", "loss", "train", "training")  # OpenAI's, xtuner's and Axolotl's ways to leave a turn out
_MAY_BE_NULL = ("default", "const")  # in a JSON schema
_SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant): ?")
_PRINTED_CHAT = re.compile(r"""\s*\[\s*'?\{\s*(["'])(role|from|content|value)\1\s*:""")
CHAT = 'a list of {"role": text, "content": text} messages'


def is_chat(value: Any) -> bool:
    """Tells whether a cell holds a list of messages, or one message alone."""
    messages = value if isinstance(value, list) else [value]
    return bool(messages) and all(isinstance(each, dict) and ("role" in each or "from" in each) for each in messages)


def is_answered(value: Any) -> bool:
    """Tells whether a cell holds a chat whose last message is the assistant's."""
    last = value[-1] if isinstance(value, list) and value else value
    return is_chat(last) and _ROLES.get(_speaker(last)) == "assistant"


def as_chat(content: str | Chat, role: str) -> Chat:
    """Returns a chat as it is, and a text as a chat of one message from `role`."""
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def with_last_question(content: str | Chat, change: Callable[[str], str]) -> str | Chat:
    """Returns the prompt with `change` applied to the text of the user's last turn."""
    if isinstance(content, str):
        return change(content)
    last = max((place for place, message in enumerate(content) if message["role"] == "user"), default=None)
    return [each | {"content": change(each["content"])} if at == last else each for at, each in enumerate(content)]


def is_trained(message: dict[str, Any]) -> bool:
    """Tells whether an assistant's message is free of any mark that leaves it out of the loss."""
    return 0 not in map(message.get, _LOSS_FLAGS)


def parse_chat_in_cell(cell: str, name: object) -> Any:
    """Returns the messages that a CSV or Excel cell spells out, or None if it is ordinary text or other JSON."""
    parsed = values.parse_nested(cell)
    if is_chat(parsed):
        first = parsed[0] if isinstance(parsed, list) else parsed
        return parsed if first.keys() & {"content", "value", "tool_calls", "function_call"} else None
    if isinstance(parsed, str) and _PRINTED_CHAT.match(cell):
        raise values.invalid(name, "a chat in valid JSON", cell)
    return None


def parse_chat(value: Any, name: object) -> Chat:
    """Returns the chat in OpenAI's, Anthropic's or ShareGPT's messages, or in one such message alone."""
    if not is_chat(value):
        raise values.invalid(name, CHAT, value)
    name = str(name)
    chat: Chat = []
    for whole in value if isinstance(value, list) else [value]:
        for given in _split_tool_results(whole):
            message = _message(given, name)
            if chat and _adds_calls(chat[-1], message, _speaker(given)):
                chat[-1] = message | chat[-1] | {"tool_calls": chat[-1].get("tool_calls", []) + message["tool_calls"]}
            else:
                chat.append(message)
    return chat


def _adds_calls(turn: dict[str, Any], message: dict[str, Any], speaker: str) -> bool:
    """Tells whether a message only adds tool calls to the turn before it, as ShareGPT writes parallel calls."""
    if not (message.get("tool_calls") and turn["role"] == message["role"] == "assistant"):
        return False
    is_only_calls = not any(map(message.get, ("content", *REASONING_KEYS)))
    follows = speaker == "function_call" or "tool_calls" in turn
    return is_only_calls and follows and is_trained(turn) == is_trained(message)


def _split_tool_results(given: dict[str, Any]) -> list[dict[str, Any]]:
    """Splits the `tool_result` parts off a user's message, which is where Anthropic puts them, into tool messages."""
    if not _is_in_parts(parts := given.get("content")):
        return [given]
    results = [
        {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content") or ""}
        for part in parts
        if part["type"] == "tool_result"
    ]
    rest = [part for part in parts if part["type"] != "tool_result"]
    return results + ([given | {"content": rest}] if rest or not results else [])


def parse_transcript(text: str) -> Chat | None:
    """Returns the chat in a "Human: ... Assistant: ..." transcript, as HH-RLHF has, or None for other text."""
    before, *parts = _SPEAKER.split(text)
    if before.strip() or parts[:1] != ["Human"] or parts[-2] != "Assistant":
        return None
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def warn_of_chat_as_text(content: object, has_template: bool, notes: RowNotes) -> None:
    """Warns if a text that is about to be tokenised as plain text looks like a chat."""
    if not isinstance(content, str):
        return
    if _PRINTED_CHAT.match(content):
        notes.warn("spell out a chat in JSON, which is read as plain text", "If it is a chat, store it as a list.")
    elif has_template and content.lstrip().startswith("Human:") and "\n\nAssistant:" in content:
        advice = "Give chats, or keep that form alone with data.chat_template=none."
        notes.warn("have turns of Human: and Assistant: that are read as plain text", advice)


def parse_tools(value: Any, name: object) -> list[dict[str, Any]] | None:
    """Returns a cell's tool schemas in OpenAI's form, or None if the cell is blank."""
    if values.is_blank(tools := values.parse_nested(value)):
        return None
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in map(values.parse_nested, tools)):
        tools = [without_null_padding(values.parse_nested(tool), _MAY_BE_NULL) for tool in tools]
        if all(tool.keys() & {"name", "function"} for tool in tools):
            return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    raise values.invalid(name, "a list of tools' JSON schemas", value)


def _speaker(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _message(given: dict[str, Any], name: object) -> dict[str, Any]:
    """Converts one message to a standard role, text content, reasoning and tool calls. Other keys are kept."""
    message = {key: value for key, value in given.items() if value is not None and key not in ("role", "from")}
    speaker = _speaker(given)
    if speaker not in _ROLES:
        raise UserError(f"{name} has a message from {speaker!r:.40}. Roles are system, user, assistant and tool.")
    content = message.pop("content", message.pop("value", None))
    calls = values.parse_nested(message.pop("tool_calls", None) or message.pop("function_call", None))
    if speaker == "function_call":
        calls, content = values.parse_nested(content), None
    if _ROLES[speaker] == "tool" and isinstance(content, dict | list) and not _is_in_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    calls = calls if isinstance(calls, list) else [calls] if calls else []
    if _ROLES[speaker] == "assistant" and _is_in_parts(content):
        thoughts = [_thought(part, name) for part in content if part["type"] in _REASONING_PARTS]
        if reasoning := "\n\n".join(filter(None, thoughts)):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        calls = calls or [part | {"arguments": part.get("input")} for part in content if part["type"] == "tool_use"]
        content = [part for part in content if part["type"] not in (*_REASONING_PARTS, "tool_use")]
    if calls:
        message["tool_calls"] = [_call(each, name) for each in calls]
    elif content is None:
        raise UserError(f"{name} has a message with no content. Mend or remove the row.")
    return {"role": _ROLES[speaker], "content": "" if content is None else _content(content, name), **message}


def _is_in_parts(content: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _content(content: Any, name: object) -> str:
    """Returns a message's content as one text, joining its parts if it has any."""
    name = f"a message's content in {name}"
    if not _is_in_parts(content):
        return values.as_text(content, name)
    if any(not str(part["type"]).endswith("text") for part in content):
        raise UnusableRow("hold images, sound or other content that isn't text")
    return "".join(values.as_text(part.get("text"), name) for part in content)


def _thought(part: dict[str, Any], name: object) -> str:
    """Returns the text of a reasoning part, which may be in parts itself. Encrypted reasoning has none."""
    texts = (part.get(key) for key in ("thinking", "reasoning", "text", "content", "summary"))
    return _content(next(filter(None, texts), ""), name)


def _call(given: Any, name: object) -> dict[str, Any]:
    """Converts one tool call to OpenAI's form, with its arguments as an object."""
    call = values.parse_nested(given)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise values.invalid(f"a tool call in {name}", "an object with a name and arguments", given)
    written = function.get("arguments")
    if not isinstance(arguments := values.parse_nested(written or {}), dict):
        raise values.invalid(f"a tool call's arguments in {name}", "a JSON object", written)
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def without_null_padding(value: Any, kept: Container[str] = ()) -> Any:
    """Removes the nulls that Arrow adds to give all objects of a column the same keys, except for keys in `kept`."""
    if isinstance(value, dict):
        return {key: without_null_padding(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [without_null_padding(item, kept) for item in value] if isinstance(value, list) else value
