"""Parses the tool calls in a model's turn, in whatever syntax its chat template writes them.

There is no list of models. The template renders some calls with known names and values, and the text around those
shows the syntax. Where it doesn't, the calls are read with each of `call_syntaxes.py` until one gives them back.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rlhf.data.chat import PromptFormat
from rlhf.environments.call_syntaxes import SYNTAXES, CallSyntax, ToolCall, Tools, parse_value
from rlhf.errors import UserError
from rlhf.reasoning import TAGS, split_reasoning, tag_left_open
from rlhf.types import Chat, shared_length

# Finds the calls in a turn of the model's. The second argument is the prompt before that turn.
Parser = Callable[[str, str], list[ToolCall]]

QUESTION = {"role": "user", "content": "rlhf-question"}
_JSON_TYPES: dict[type, set[str]] = {
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_PROBES = [ToolCall(f"rlhf_tool_{n}", {"rlhf_key_a": "rlhf_value_a", "rlhf_key_b": "rlhf_value_b"}) for n in "ab"]


def chat_with_calls(calls: Sequence[ToolCall]) -> Chat:
    """Returns a dummy chat that ends in these calls. Their ids have nine characters, as Mistral's templates demand."""
    written = [{"type": "function", "id": f"call{n:05}", "function": each._asdict()} for n, each in enumerate(calls)]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": written}]


def parser_for(form: PromptFormat, tools: Tools) -> Parser:
    """Returns the tokenizer's own parser if it has one, and otherwise one that fits the chat template."""
    fix = "Give one that has them in data.chat_template, or read the calls yourself with environment=custom."
    bare, form = form, form.with_arguments({"tools": tools})
    if form.template is None or len({each.apply([QUESTION], "environment=tools") for each in (bare, form)}) == 1:
        raise UserError(f"environment=tools needs a chat template that shows tools, and this one doesn't.\n{fix}")
    if form.is_models_own and getattr(form.tokenizer, "response_template", None):
        return lambda turn, prompt: _parse_with_tokenizer(form, tools, turn, prompt)
    for probes in (_PROBES, _PROBES[:1]):  # some templates take one call a turn
        with suppress(UserError):
            # A parser must read back a number too, which a template may mark differently from a text.
            trial = [probe._replace(arguments={"text": "a b", "number": 7}) for probe in probes]
            numbers = {"properties": {"number": {"type": "integer"}}}
            trial_tools = [{"type": "function", "function": {"name": name, "parameters": numbers}} for name, _ in trial]
            written = _render_turn(form, trial)
            for parser_of in _candidates(_render_turn(form, probes), len(probes) > 1):
                if parser_of(trial_tools)(written, "") == trial:
                    return parser_of(tools)
    if not writes_calls(form) and (syntax := _syntax_by_its_tag(form)):
        return _syntax_parser(syntax, True, tools)
    raise UserError(f"We can't tell how this chat template writes tool calls.\n{fix}")


def tagged_json_parser(tools: Tools) -> Parser:
    """Returns the parser of calls as `ToolFallback` writes them, for a template that knows nothing of tools."""
    return _syntax_parser(next(syntax for syntax in SYNTAXES if syntax.opening == "<tool_call>"), True, tools)


def writes_calls(form: PromptFormat) -> bool:
    """Returns whether the template renders a message's `tool_calls`. Some leave the calls to the message's text."""
    return "rlhf_value_a" in form.apply(chat_with_calls(_PROBES[:1]), "environment=tools", is_prompt=False)


def _candidates(turn: str, takes_several: bool) -> Iterator[Callable[[Tools], Parser]]:
    """Yields the makers of parsers that may fit a turn in which the template rendered `_PROBES`."""
    with suppress(ValueError):
        yield _TemplateParser.infer(turn, takes_several).with_types_of
    for syntax in SYNTAXES:
        yield partial(_syntax_parser, syntax, takes_several)


def _syntax_by_its_tag(form: PromptFormat) -> CallSyntax | None:
    """Returns the one syntax whose opening tag the prompt shows to the model, or else that the vocabulary has."""
    for texts in ([form.apply([QUESTION], "environment=tools")], form.tokenizer.get_added_vocab()):
        if found := [syntax for syntax in SYNTAXES if any(re.search(syntax.opening, text) for text in texts)]:
            return found[0] if len(found) == 1 else None
    return None


def _syntax_parser(syntax: CallSyntax, takes_several: bool, tools: Tools) -> Parser:
    return partial(_find_calls, re.compile(syntax.opening), partial(syntax.read, tools=tools), takes_several)


def _find_calls(
    opening: re.Pattern[str],
    read: Callable[[re.Match[str]], tuple[list[ToolCall], int]],
    takes_several: bool,
    turn: str,
    prompt: str,
) -> list[ToolCall]:
    """Returns the calls outside the reasoning. A reasoning tag among a call's arguments is only text."""
    position, calls, open_tag = 0, list[ToolCall](), tag_left_open(prompt)
    while (takes_several or not calls) and (found := opening.search(turn, position)):
        if open_tag := split_reasoning(turn[position : found.start()], open_tag).open_tag:
            position = found.end()
        else:
            more, position = read(found)
            calls += more
    return calls


def _render_turn(form: PromptFormat, calls: Sequence[ToolCall]) -> str:
    """Returns the text of an assistant's turn that makes these calls.

    The turn may part from the generation prompt inside a tag, as `<tool_call>` does from `<think>`, so the cut is moved
    back to the start of that tag.
    """
    whole = form.apply(chat_with_calls(calls), "environment=tools", is_prompt=False)
    start = whole[: shared_length(whole, form.apply([QUESTION], "environment=tools"))]
    return whole[len(re.sub(r"<[^<>\s]*\Z", "", start)) :]


def _parse_with_tokenizer(form: PromptFormat, tools: list[Any], turn: str, prompt: str) -> list[ToolCall]:
    try:
        message = form.tokenizer.parse_response(turn, prefix=prompt, tools=tools)
        functions = [each["function"] for each in message.get("tool_calls") or []]
        return [ToolCall(str(function["name"]), function.get("arguments")) for function in functions]
    except (ValueError, KeyError, TypeError):  # the model's turn is in no form at all
        return []


def _with_any_spacing(text: str) -> str:
    """Returns a regular expression that matches the text however it is spaced."""
    return r"\s*".join(["", *map(re.escape, re.findall(r"\w+|\S", text))])


@dataclass(frozen=True)
class _TemplateParser:
    """Parses calls that are an opening with the tool's name, and then JSON or a run of marked keys and values."""

    opening: re.Pattern[str]
    pair: re.Pattern[str] | None  # matches one key and its value; None if the arguments are JSON
    takes_several: bool
    keys: tuple[str, str] | None = None  # of name and arguments, where a tag opens one JSON object with both
    types: dict[str, dict[str, Any]] = field(default_factory=dict)  # the JSON schema of each argument, by tool

    @staticmethod
    def infer(turn: str, takes_several: bool) -> "_TemplateParser":
        """Builds a parser from a turn in which the template rendered `_PROBES`, or raises ValueError if it can't."""
        before, *between = re.split(r"rlhf_(?:tool|key|value)_[ab]", turn)
        to_first_key, to_value, to_next_key, _, after, *_ = between
        before = re.split("|".join(map(re.escape, TAGS.values())), before)[-1]
        opener = before[len(before) - shared_length(before[::-1], after[::-1]) :] if takes_several else before
        if not opener.strip():
            raise ValueError("nothing marks a call")
        if found := re.fullmatch(r'(.*>)\s*\{\s*"(\w+)":\s*"",\s*"(\w+)":\s*\{\s*"', opener + to_first_key, re.DOTALL):
            return _TemplateParser(
                re.compile(rf"{_with_any_spacing(found[1])}\s*"), None, takes_several, (found[2], found[3])
            )
        name = rf"{_with_any_spacing(opener)}\s*([\w.-]+)"
        if found := re.fullmatch(r'(.*)\{\s*"', to_first_key, re.DOTALL):
            return _TemplateParser(re.compile(rf"{name}{_with_any_spacing(found[1])}\s*"), None, takes_several)
        if "<" not in to_next_key:
            raise ValueError("nothing marks where a value ends")
        split = to_next_key.rindex("<")
        closer, key_opener = to_next_key[:split], to_next_key[split:]
        padding = re.escape(to_value[len(to_value.rstrip()) :]), re.escape(closer[: len(closer) - len(closer.lstrip())])
        value = "(?:{})?(.*?)(?:{})?".format(*padding) + re.escape(closer.strip())
        pair = re.compile(rf"{_with_any_spacing(key_opener)}([\w.-]+){_with_any_spacing(to_value)}{value}", re.DOTALL)
        return _TemplateParser(
            re.compile(name + _with_any_spacing(to_first_key.removesuffix(key_opener))), pair, takes_several
        )

    def with_types_of(self, tools: Tools) -> Parser:
        """Returns the parser for these tools, whose schemas say which values aren't text."""
        types = {tool["function"]["name"]: tool["function"]["parameters"].get("properties", {}) for tool in tools}
        return partial(_find_calls, self.opening, replace(self, types=types)._read, self.takes_several)

    def _read(self, opened: re.Match[str]) -> tuple[list[ToolCall], int]:
        name = "unknown" if self.keys else opened[1]
        arguments, end = self._parse_arguments(name, opened.string, opened.end())
        if self.keys and isinstance(arguments, dict):
            name, arguments = str(arguments.get(self.keys[0], name)), arguments.get(self.keys[1], {})
        return [ToolCall(name, arguments)], end

    def _parse_arguments(self, tool: str, turn: str, position: int) -> tuple[Any, int]:
        """Returns the arguments that start at `position`, or None if they are invalid JSON, and where they end."""
        if self.pair is None:
            try:
                return json.JSONDecoder().raw_decode(turn, position)
            except (ValueError, RecursionError):
                return None, position
        arguments = {}
        while found := self.pair.match(turn, position):
            key, text, position = found[1], found[2], found.end()
            arguments[key] = _cast(text, self.types.get(tool, {}).get(key, {}))
        return arguments, position


def _cast(text: str, schema: dict[str, Any]) -> Any:
    """Returns a tagged value. Where the schema admits a string, it stays text unless it spells another of its types."""
    declared = _declared_types(schema)
    if declared == {"string"}:
        return text
    value = parse_value(text)
    return value if "string" not in declared or declared & _JSON_TYPES.get(type(value), set()) else text


def _declared_types(schema: dict[str, Any]) -> set[str]:
    if choices := schema.get("anyOf"):
        return {name for choice in choices for name in _declared_types(choice)}
    declared = schema.get("type", "object" if "$ref" in schema else "string")
    return {*(declared if isinstance(declared, list) else [declared]), *(["null"] if schema.get("nullable") else [])}
