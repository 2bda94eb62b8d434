"""Reads the prompt and completion of rows with one reply: from two columns, a chat, a text or `input_ids`."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

from rlhf.data import values
from rlhf.data.chat import PromptFormat
from rlhf.data.columns import Column, Columns
from rlhf.data.conversations import is_answered, is_chat
from rlhf.data.loss_masks import MaskedTokens
from rlhf.data.settings import DataSettings
from rlhf.data.shapes.prompt_reader import Content, PromptReader, read_chat, read_content
from rlhf.data.sources import Row
from rlhf.errors import UserError

_REPLIES = ("completion", "response", "output", "answer", "target", "summary")
_NOT_TRAINED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


class PromptCompletion(NamedTuple):
    """A row's prompt, its reply and its arguments for the chat template.

    Where the prompt is None, the reply is the whole chat, text or sequence of tokens.
    """

    prompt: Content | None
    reply: Content | MaskedTokens
    arguments: dict[str, Any]


CompletionReader = Callable[[Row], PromptCompletion]


def completion_reader(
    columns: Columns, form: PromptFormat, settings: DataSettings, is_for_scorer: bool
) -> CompletionReader:
    """Works out from the columns how the source gives its replies, and returns a function that reads a row."""

    def whole(column: Column, read: Callable[[Row, Column], Content]) -> CompletionReader:
        return _whole_reader(column, read, PromptReader(columns, None, form, settings))

    if columns.has("input_ids") and not columns.is_named("prompt", "completion", "messages", "text"):
        tokens_of = pretokenised_reader(columns, reads_labels=not is_for_scorer)
        return lambda row: PromptCompletion(None, tokens_of(row), {})
    if columns.is_named("text"):
        return whole(columns.require("text"), _reply)
    is_split = columns.is_named("prompt", "completion") or (columns.has("prompt") and columns.has("completion"))
    chat = columns.find("messages") if columns.is_named("messages") or not is_split else None
    if (prompt := chat or columns.find("prompt")) is None:
        if columns.is_named("completion") or (text := columns.find("text")) is None:
            raise columns.missing_error("prompt")
        if not is_for_scorer and (reply := next(filter(columns.has, _REPLIES), None)):
            columns.warnings.append(
                f"{text} is trained whole, and {reply!r} isn't read. If that is the reply, set "
                f"data.columns.prompt={text.path[0]} data.columns.completion={reply}, or else "
                f"data.columns.text={text.path[0]}."
            )
        return whole(text, _reply)
    example = values.parse_nested(prompt.example)
    is_whole = chat and not is_split and (is_answered(example) or not is_chat(example))
    if not is_whole and (completion := columns.find("completion")):
        return _split_reader(completion, PromptReader(columns, prompt, form, settings))
    if chat or is_chat(example):
        return whole(prompt, read_chat)
    if is_for_scorer and (values.as_token_ids(example) or not columns.others):
        return whole(prompt, _reply)
    alone = "text" if columns.has("text") else ".".join(prompt.path)
    raise UserError(
        f"{columns.missing_error('completion')} If one holds all that is to be read: data.columns.text={alone}."
    )


def _reply(row: Row, column: Column) -> Content:
    if values.is_blank(value := column(row)):
        raise values.invalid(column, "text", value)
    return read_content(row, column)


def _split_reader(column: Column, prompt_reader: PromptReader) -> CompletionReader:
    """Returns the reader for rows that have the prompt in one column and the reply in another."""

    def read(row: Row) -> PromptCompletion:
        if chat := prompt_reader.whole_chat(reply := _reply(row, column), row):
            return PromptCompletion(None, prompt_reader.apply_templates(chat, row), prompt_reader.arguments(row))
        prompt_reader.expect_no_image_places(reply, row)
        return PromptCompletion(prompt_reader(row), reply, prompt_reader.arguments(row))

    return read


def _whole_reader(
    column: Column, content_in: Callable[[Row, Column], Content], prompt_reader: PromptReader
) -> CompletionReader:
    """Returns the reader for rows that have the whole chat or text in one column."""

    def read(row: Row) -> PromptCompletion:
        whole = content_in(row, column)
        return PromptCompletion(
            None,
            (prompt_reader.with_images if isinstance(whole, str) else prompt_reader.apply_templates)(whole, row),
            prompt_reader.arguments(row),
        )

    return read


def pretokenised_reader(columns: Columns, reads_labels: bool = True) -> Callable[[Row], MaskedTokens]:
    """Returns the reader for rows that come as `input_ids`, with `labels` or a mask to say what is trained.

    As in transformers, labels aren't shifted, and -100 marks a token that isn't trained. Padding is removed by
    `attention_mask`.
    """
    tokens, present = columns.require("input_ids"), columns.find("attention_mask")
    labels = columns.find("labels") if reads_labels else None
    masks = [] if labels else list(filter(None, map(columns.find, _MASKS)))

    def read(row: Row) -> MaskedTokens:
        ids = _integers(row, tokens, None)
        mask = list(map(all, zip([1] * len(ids), *(_integers(row, each, len(ids)) for each in masks), strict=True)))
        if labels:
            given = _integers(row, labels, len(ids))
            if any(label not in (token, _NOT_TRAINED) for token, label in zip(ids, given, strict=True)):
                raise UserError(f"{labels} differs from {tokens}. Each label is its token or -100, with no shift.")
            mask = [label != _NOT_TRAINED for label in given]
        if present is None:
            return MaskedTokens(ids, mask)
        kept = _integers(row, present, len(ids))
        return MaskedTokens(list(compress(ids, kept)), list(compress(mask, kept)))

    return read


def _integers(row: Row, column: Column, length: int | None) -> list[int]:
    """Returns a cell as a list of integers, which must have `length` items if that is given."""
    if isinstance(value := values.parse_nested(column(row)), list):
        value = [int(each) if isinstance(each, bool) else each for each in value]
    if not (found := values.as_token_ids(value)) or len(found) != (length or len(found)):
        each = f", one for each of the {length} tokens" if length else ""
        raise values.invalid(column, f"a list of integers{each}", value)
    return found
