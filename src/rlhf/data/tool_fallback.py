"""Writes tools, tool calls and their results into a chat's text, for chat templates that would leave them out."""

import json
from typing import Any

from rlhf.data.chat import PromptFormat
from rlhf.data.row_report import RowNotes
from rlhf.errors import UserError
from rlhf.types import Chat

_QUESTION = {"role": "user", "content": "rlhf-question"}
_TOOL = {"name": "rlhf_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"type": "function", "id": "call00000", "function": {"name": "rlhf_tool", "arguments": {}}}
_CALLING: Chat = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_RESULT = {"role": "tool", "name": "rlhf_tool", "tool_call_id": "call00000", "content": "rlhf-result"}


class ToolFallback:
    """Probes once which parts of tool use a chat template shows, and writes the others as JSON in tags."""

    def __init__(self, form: PromptFormat) -> None:
        self._form = form
        offering = form.with_arguments({"tools": [{"type": "function", "function": _TOOL}]})
        self.shows_tools = _shows(offering, [_QUESTION], "rlhf_tool")
        self.shows_calls = _shows(form, _CALLING, "rlhf_tool")
        self.shows_results = _shows(form, [*_CALLING, _RESULT], "rlhf-result")

    def __call__(self, chat: Chat, arguments: dict[str, Any], notes: RowNotes) -> tuple[PromptFormat, Chat]:
        """Returns the format with one row's template arguments, and the chat rewritten for that format."""
        written = self.rewrite(chat, arguments.get("tools"))
        if written != chat:
            notes.warn(
                "have tools or calls that the chat template can't show, so they were written into the text as JSON",
                "For another form, give a template in data.chat_template.",
            )
        return self._form.with_arguments(arguments) if arguments else self._form, written

    def rewrite(self, chat: Chat, tools: list[Any] | None) -> Chat:
        """Returns the chat with whatever the template would leave out written into its messages."""
        if tools and not self.shows_tools:
            first, *rest = chat
            parts = [first["content"], _tagged("tools", "\n".join(map(_json, tools)))]
            chat = [first | {"content": "\n\n".join(parts[:: 1 if first["role"] == "system" else -1])}, *rest]
        if not self.shows_calls:
            chat = list(map(_with_calls_as_text, chat))
        return chat if self.shows_results else _with_results_from_the_user(chat)


def _shows(form: PromptFormat, chat: Chat, text: str) -> bool:
    """Tells whether the template accepts the chat and writes `text` in it."""
    try:
        return text in form.apply(chat, "", is_prompt=False)
    except UserError:
        return False


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not (calls := [_tagged("tool_call", _json(call["function"])) for call in message.get("tool_calls", [])]):
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_results_from_the_user(chat: Chat) -> Chat:
    """Turns each run of tool messages into one message from the user."""
    written: Chat = []
    for before, message in zip([{}, *chat], chat, strict=False):
        if message["role"] != "tool":
            written.append(message)
        else:
            earlier = written.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            written.append({"role": "user", "content": earlier + _tagged("tool_response", message["content"])})
    return written
