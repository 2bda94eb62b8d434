"""Reads a row's prompt, with all that belongs to it: input, history, system prompt, input template and tools."""

from string import Formatter
from typing import Any

from rlhf.data import values
from rlhf.data.chat import PromptFormat
from rlhf.data.columns import Column, Columns
from rlhf.data.conversations import (
    CHAT,
    as_chat,
    is_chat,
    parse_chat,
    parse_chat_in_cell,
    parse_tools,
    parse_transcript,
    with_last_question,
    without_null_padding,
)
from rlhf.data.settings import DataSettings
from rlhf.data.sources import Row
from rlhf.errors import UserError
from rlhf.images.markers import TAG, with_markers
from rlhf.types import Chat


class TokenIds(list[int]):
    """A prompt or reply that the data gives as token ids. The class tells it from a chat, which is a list too."""


Content = str | Chat | TokenIds


def is_named_for_chats(column: Column) -> bool:
    """Tells whether a column has a name like `messages`, unless the user chose it and it holds plain text."""
    is_plain = column.is_named and isinstance(column.example, str) and not column.example.lstrip().startswith("[")
    return column.name in ("messages", "conversations", "conversation") and not is_plain


def read_content(row: Row, column: Column) -> Content:
    """Returns a cell as text, a chat or token ids.

    A text is parsed as JSON only in a table, where a list can't be stored otherwise, or in a column named for chats.
    """
    value = _cell(row, column)
    if is_named_for_chats(column):
        return parse_chat(values.parse_nested(value), column)
    if row.is_text:
        is_for_ids = column.name.endswith("_ids")
        value = values.ids_or_text(value, column) if is_for_ids else parse_chat_in_cell(value, column) or value
    if (ids := values.as_token_ids(value)) is not None:
        return TokenIds(ids)
    if is_chat(value):
        return parse_chat(value, column)
    if isinstance(value, list | dict | bytes):
        raise values.invalid(column, f"text or {CHAT}", value)
    return values.as_text(value, column)


def read_chat(row: Row, column: Column) -> Chat:
    """Returns the chat in a column that can hold nothing else, as messages or as a transcript."""
    value = values.parse_nested(_cell(row, column))
    return (parse_transcript(value) if isinstance(value, str) else None) or parse_chat(value, column)


def _cell(row: Row, column: Column) -> Any:
    return without_null_padding(column(row)) if row.is_padded else column(row)


class PromptReader:
    """Builds each row's prompt from the prompt's `column` and from the other columns that add to it.

    `column` is None where rows are whole chats or texts, which still get the templates and the row's tools.
    """

    def __init__(self, columns: Columns, column: Column | None, form: PromptFormat | None, settings: DataSettings):
        self.column, self._form, self._system_prompt = column, form, settings.system_prompt
        template = settings.input_template
        self._template = None if template is None else _InputTemplate(template, columns, column)
        self._input = _input_of(columns, column, self._template.names if self._template else [])
        self._history = _history_of(columns, column)
        self._system, self._tools = columns.find("system"), columns.find("tools")
        self._arguments = columns.find("chat_template_kwargs")
        if self._system_prompt and form is not None and form.template is None:
            raise UserError("data.system_prompt needs a chat template. Put the text in data.input_template instead.")

    def __call__(self, row: Row) -> Content | None:
        """Returns the row's prompt with its input, history and templates, or None without a prompt column."""
        if self.column is None:
            return None
        value, more = self.column(row), self._input(row) if self._input else None
        is_alone = values.is_blank(more)
        if (is_alone and values.is_blank(value)) or isinstance(value, int | float):
            raise values.invalid(self.column, f"text or {CHAT}", value)
        content = read_content(row, self.column)
        if not is_alone and not isinstance(content, TokenIds):
            more = values.as_text(more, self._input)
            content = with_last_question(content, lambda asked: f"{asked}\n\n{more}" if asked.strip() else more)
        past = values.parse_nested(self._history(row)) if self._history else None
        if self._history and isinstance(content, str) and not values.is_blank(past):
            content = _history(past, self._history) + as_chat(content, "user")
        return self.apply_templates(content, row)

    def apply_templates(self, content: Content, row: Row) -> Content:
        """Applies `data.input_template`, adds the system prompt, and marks the places of the row's images."""
        return self.with_images(self._with_templates(content, row), row)

    def with_images(self, content: Content, row: Row) -> Content:
        if row.images is None:
            return content
        if isinstance(content, TokenIds):
            if row.images:
                raise UserError("it has images, but its prompt is token ids. Give the prompt as a chat or a text.")
            return content
        return with_markers(content, row.images) if self._form is None else self._form.with_images(content, row.images)

    def _with_templates(self, content: Content, row: Row) -> Content:
        """Leaves a prompt that is formatted already as it is.

        A chat's own system message comes first, then the row's system column, and then `data.system_prompt`.
        """
        if isinstance(content, TokenIds) or (self._form is not None and self._form.is_formatted(content)):
            return content
        if (template := self._template) is not None:
            content = with_last_question(content, lambda question: template(question, row))
            if self._form is not None and self._form.is_formatted(content):
                return content
        own = self._system(row) if self._system else None
        system = self._system_prompt if values.is_blank(own) else values.as_text(own, self._system)
        if not system or as_chat(content, "user")[0]["role"] == "system":
            return content
        if isinstance(content, str) and self._form is not None and self._form.template is None:
            return f"{system}\n\n{content}"
        return [{"role": "system", "content": system}, *as_chat(content, "user")]

    def expect_no_image_places(self, reply: Content, row: Row) -> None:
        """Refuses a reply whose later turns have a place for an image, since a row's images go into its prompt."""
        turns = [] if row.images is None or isinstance(reply, str | TokenIds) else reply
        if any(TAG in (turn.get("content") or "") for turn in turns if turn["role"] != "assistant"):
            raise UserError(
                "a turn of its reply has a place for an image. Put the image itself there, as a part such as "
                '{"type": "image", "image": "a.png"}.'
            )

    def whole_chat(self, reply: Content, row: Row) -> Chat | None:
        """Returns the reply as a whole chat if it repeats the prompt, or None if it continues from the prompt."""
        if isinstance(reply, str | TokenIds) or reply[0]["role"] in ("assistant", "tool"):
            return None
        if self.column is None or not is_chat(values.parse_nested(self.column(row))):
            return reply
        prompt = read_chat(row, self.column)
        if prompt[-1]["role"] != "user" and reply[0] not in prompt:
            return None
        return [prompt[0], *reply] if prompt[0]["role"] == "system" != reply[0]["role"] else reply

    def arguments(self, row: Row) -> dict[str, Any]:
        """Returns the row's own arguments for the chat template, including its tools."""
        own = values.parse_nested(self._arguments(row)) if self._arguments else None
        if not values.is_blank(own) and not isinstance(own, dict):
            raise values.invalid(self._arguments, "an object", own)
        given = own if isinstance(own, dict) else {}
        arguments = {name: value for name, value in given.items() if value is not None}
        tools = parse_tools(_cell(row, self._tools), self._tools) if self._tools else None
        return arguments | ({"tools": tools} if tools else {})


def _input_of(columns: Columns, prompt: Column | None, in_template: list[str]) -> Column | None:
    """Takes the column whose text is appended to the prompt, such as Alpaca's `input`, if there is one.

    Only beside Alpaca's `instruction` is such a column surely part of the prompt. Elsewhere the user is asked to
    choose.
    """
    if columns.is_named("input"):
        return columns.find("input")
    if prompt is None or not isinstance(prompt.example, str) or {"input", "context"} & set(in_template):
        return None
    if prompt.name == "instruction" and (found := columns.find("input")):
        return found
    usual = ["query"] if prompt.name == "instruction" and "query" not in in_template else ["input", "context"]
    if (found := columns.find("input", usual)) is not None:
        del columns.taken["input"]
        columns.warnings.append(
            f"{found} isn't read as part of the prompt. Set data.columns.input={found.path[0]} to add it, "
            "or data.columns.input= to leave it out without this warning."
        )
    return None


def _history_of(columns: Columns, prompt: Column | None) -> Column | None:
    """Takes the `history` column of earlier [question, answer] pairs, as Alpaca and ms-swift have, if there is one.

    Beside a prompt column of another name it may mean something else, so it is taken only if it holds such pairs.
    """
    if prompt is None or not isinstance(prompt.example, str):
        return None
    example = values.parse_nested(columns.peek("history"))
    is_likely = _is_in_pairs(example) and all(isinstance(said, str) for pair in example for said in pair)
    return columns.find("history") if is_likely or prompt.name in ("instruction", "query") else None


def _is_in_pairs(past: Any) -> bool:
    return isinstance(past, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in past)


def _history(past: Any, column: Column) -> Chat:
    if not _is_in_pairs(past):
        raise values.invalid(column, "a list of [question, answer] pairs", past)
    turns = (turn for pair in past for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": values.as_text(said, column)} for role, said in turns]


class _InputTemplate:
    """`data.input_template`, in the syntax of `str.format`.

    {}, {prompt} and the prompt column's name stand for the prompt, and any other name for that column's value.
    """

    def __init__(self, template: str, columns: Columns, prompt: Column | None) -> None:
        fix = "Write {} once for the prompt, {NAME} for a column, and {{ or }} for a brace."
        try:
            self._parts = list(Formatter().parse(template))
        except ValueError as error:
            raise UserError(f"data.input_template: {error}. {fix}") from error
        self.names = names = [name for _, name, _, _ in self._parts if name is not None]
        self._places = {"", "prompt", *([".".join(prompt.path)] if prompt else [])}
        if names.count("") > 1 or not self._places & set(names):
            raise UserError(f"data.input_template has {names.count('')} places for the prompt. {fix}")
        if unknown := [name for name in names if name not in (*self._places, *columns.names)]:
            raise UserError(f"data.input_template: {columns.source.location} has no column {unknown[0]!r}. {fix}")

    def __call__(self, prompt: str, row: Row) -> str:
        return "".join(
            literal + ("" if name is None else prompt if name in self._places else _shown(row, name, spec))
            for literal, name, spec, _ in self._parts
        )


def _shown(row: Row, name: str, spec: str | None) -> str:
    """Returns a cell as the input template shows it, formatted as a number if it has a `spec` such as .2f."""
    value = row.values.get(name)
    try:
        return format(values.as_number(value, repr(name)), spec) if spec else values.as_text(value, repr(name))
    except ValueError as error:
        raise UserError(f"data.input_template: {spec!r} is no format for a number, as .2f is.") from error
