"""Syntaxes of tool calls that can't be inferred from a chat template, such as Python's or a dialect of JSON.

None is chosen by a model's name: `tool_calls.py` takes the syntax that reads back what the run's template writes.
"""

import ast
import json
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

Tools = list[dict[str, Any]]  # JSON schemas, as chat templates take them

_UNREADABLE = (ValueError, KeyError, TypeError, SyntaxError, RecursionError, MemoryError)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class ToolCall(NamedTuple):
    """A call that the model has asked for."""

    name: str
    arguments: Any  # a dict, unless the model wrote something else


@dataclass(frozen=True)
class CallSyntax(ABC):
    """One way to write calls, between two regular expressions. `opening` may capture the tool's `name`."""

    opening: str
    closing: str

    def read(self, opened: re.Match[str], tools: Tools) -> tuple[list[ToolCall], int]:
        """Returns the calls that follow a match of `opening`, and where they end.

        A call that is broken or cut off still counts, with no arguments, so that the model is told of its mistake.
        """
        broken = [ToolCall(opened.groupdict().get("name", "unknown"), None)]
        if (closed := re.compile(self.closing).search(opened.string, opened.end())) is None:
            return broken, len(opened.string)
        try:
            return self._parse(opened.string[opened.end() : closed.start()], broken[0].name, tools), closed.end()
        except _UNREADABLE:
            return broken, closed.end()

    @abstractmethod
    def _parse(self, body: str, name: str, tools: Tools) -> list[ToolCall]: ...


@dataclass(frozen=True)
class ResponseField(CallSyntax):
    """A call whose body transformers' response parser reads, and casts to the types in the tool's schema."""

    content: str  # the name of one of transformers' content parsers
    content_args: Mapping[str, Any]

    def _parse(self, body: str, name: str, tools: Tools) -> list[ToolCall]:
        # The body is found already, so any one character serves as the field's opening.
        field: dict[str, Any] = {"open": "<", "content": self.content, "content_args": dict(self.content_args)}
        field["transform"] = {"function": {"name": name, "arguments": "{content}"}}
        message = parse_response(
            f"<{body}", {"start_anchor": "<", "fields": {"call": field}}, prefix="", tools=[*tools]
        )
        return [ToolCall(name, message["call"]["function"]["arguments"])]


@dataclass(frozen=True)
class JsonCall(CallSyntax):
    """A call that is one JSON object, with the tool's `name` and its arguments under `arguments_key`."""

    arguments_key: str

    def _parse(self, body: str, name: str, tools: Tools) -> list[ToolCall]:
        call = json.loads(body)
        return [ToolCall(str(call["name"]), call.get(self.arguments_key, {}))]


class PythonCalls(CallSyntax):
    """Calls such as `add(a=1, b=2)`, in a list or one to a line. Their values are read as literals, and never run."""

    def _parse(self, body: str, name: str, tools: Tools) -> list[ToolCall]:
        statements = _parse_python(body, "exec").body
        values = [statement.value if isinstance(statement, ast.Expr) else statement for statement in statements]
        nodes = [node for value in values for node in (value.elts if isinstance(value, ast.List) else [value])]
        return list(map(_python_call, nodes))


def _python_call(node: ast.AST) -> ToolCall:
    if not isinstance(node, ast.Call):
        return ToolCall("unknown", None)
    name = ast.unparse(node.func)
    if node.args or any(keyword.arg is None for keyword in node.keywords):
        return ToolCall(name, None)
    try:
        return ToolCall(name, {keyword.arg: _literal(keyword.value) for keyword in node.keywords})
    except _UNREADABLE:
        return ToolCall(name, None)


def parse_value(text: str) -> Any:
    """Returns the value that the text spells in JSON or in Python, as templates write both, or else the text."""
    with suppress(*_UNREADABLE):
        return json.loads(text)
    with suppress(*_UNREADABLE):
        return _literal(_parse_python(text, "eval"))
    return text


def _parse_python(text: str, mode: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
        return ast.parse(text.strip(), mode=mode)


def _literal(node: ast.AST) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


class _JsonConstants(ast.NodeTransformer):
    """Reads true, false and null, which some templates write inside a Python call."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


_NAME = r"(?P<name>[\w.-]+)"
_TAG_PREFIX = r'[^<>"/]{0,16}'  # such as an XML namespace
_PARAMETER = rf'<{_TAG_PREFIX}parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</{_TAG_PREFIX}parameter>'
_TOKEN_QUOTED = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
SYNTAXES = (
    JsonCall("<tool_call>", "</tool_call>", "arguments"),  # SmolLM3
    JsonCall(r"<\|content_invoke_tool_json\|>", r"<\|end_message\|>", "args"),  # Inkling
    ResponseField(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", "json", _TOKEN_QUOTED),  # Gemma 4
    ResponseField(  # DeepSeek V4, Muse
        rf'<{_TAG_PREFIX}invoke name="{_NAME}">', rf"</{_TAG_PREFIX}invoke>", "xml-inline", {"tag_pattern": _PARAMETER}
    ),
    PythonCalls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"),  # LFM2
    PythonCalls("<function_calls>", "</function_calls>"),  # Olmo 3
)
