"""`environment=tools`: lets the model call plain Python functions. Its first turn without a call ends the episode."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import PIL.Image
from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError, field_validator, validate_call
from transformers.utils import chat_template_utils as schemas

from rlhf.agent import Environment, Step, Task
from rlhf.data.chat import PromptFormat
from rlhf.environments.base import EnvironmentFactory, EnvironmentSettings
from rlhf.environments.call_syntaxes import ToolCall
from rlhf.environments.runner import call_user_code
from rlhf.environments.tool_calls import Parser, parser_for
from rlhf.errors import UserError, first_line
from rlhf.generators.base import SamplingSettings
from rlhf.reasoning import with_open_tag
from rlhf.user_code.loading import load_callable


class ToolsSettings(EnvironmentSettings):
    """The keys of `environment=tools`."""

    tools: list[str] = Field(min_length=1)

    @field_validator("tools", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def build(self, form: PromptFormat, sampling: SamplingSettings) -> EnvironmentFactory:
        functions = {path.rpartition(":")[2]: load_callable("environment.tools", path) for path in self.tools}
        if len(functions) < len(self.tools):
            raise UserError("environment.tools: two tools have the same name. Rename one.")
        described, checked = [], {}
        for name, function in functions.items():
            try:
                described.append(_schema(name, function))
                checked[name] = validate_call(function)
            except (TypeError, NameError, PydanticUserError) as error:
                raise UserError(
                    f"environment.tools: {name} can't be described to a model: {first_line(error)}\n"
                    "Give a plain function whose type hints are types that JSON has."
                ) from error
        return EnvironmentFactory(partial(_ToolEnvironment, checked, parser_for(form, described)), {"tools": described})


def _schema(name: str, function: Any) -> dict[str, Any]:
    """Returns the JSON schema that describes a tool to the model.

    That of transformers describes each argument, and so needs a docstring in Google's style. For any other function
    pydantic's is used.
    """
    try:
        described = schemas.get_json_schema(function)["function"]
    except (schemas.DocstringParsingException, schemas.TypeHintParsingException):
        described = {"description": inspect.getdoc(function) or "", "parameters": TypeAdapter(function).json_schema()}
    return {"type": "function", "function": {"name": name} | described | {"name": name}}


class _ToolEnvironment(Environment):
    """Runs the tool calls in each turn, and answers with their results."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], parse: Parser) -> None:
        self._functions = functions
        self._parse = parse
        self._counts = {"tool_calls": 0, "tool_errors": 0}

    async def reset(self, task: Task) -> None:
        self._prompt = task.text

    async def step(self, action: str, _open_tag: str = "") -> Step:
        results = [
            {"role": "tool", "name": each.name, "content": await self._call_tool(each)}
            for each in self._parse(action, with_open_tag(self._prompt, _open_tag))
        ]
        return Step(results, done=not results, metrics=self._counts)

    async def _call_tool(self, call: ToolCall) -> str | list[Any]:
        """Returns a call's result as text and images. A bad call is usually the model's mistake, so it is told."""
        self._counts["tool_calls"] += 1
        try:
            if not isinstance(call.arguments, dict):
                raise ValueError("the arguments are malformed, or have no names")
            if call.name not in self._functions:
                raise LookupError(f"there is no tool {call.name}, only {', '.join(self._functions)}")
            result = await call_user_code(self._functions[call.name], **call.arguments)
        except Exception as error:
            self._counts["tool_errors"] += 1
            return f"Error: {_describe_error(error)}"
        parts = result if isinstance(result, list | tuple) else [result]
        if any(isinstance(part, PIL.Image.Image) for part in parts):
            return [part if isinstance(part, PIL.Image.Image) else _as_text(part) for part in parts]
        return _as_text(result)


def _as_text(result: object) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_written)


def _written(value: object) -> str:
    """Returns what stands in JSON for a value that JSON lacks. The model would never see an image there."""
    if isinstance(value, PIL.Image.Image):
        raise UserError("environment.tools: a tool returned an image within other data. Return it alone, or in a list.")
    return str(value)


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return str(error) or type(error).__name__
