"""Finds the prompt and reply of rows that have one reply, however they give it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlhf.data import values
from rlhf.data.chat import PromptFormat
from rlhf.data.columns import Column, Columns
from rlhf.data.conversations import is_answered, is_chat
from rlhf.data.loss_masks import Marked
from rlhf.data.settings import DataSettings
from rlhf.data.shapes.asking import Asking, Content, chat_in, content_of
from rlhf.data.shapes.tokenised import tokens_reader
from rlhf.data.sources import Row
from rlhf.errors import UserError

_REPLIES = ("completion", "response", "output", "answer", "target", "summary")


class Exchange(NamedTuple):
    """Without a prompt, the reply is a whole chat, text or marked sequence."""

    prompt: Content | None
    reply: Content | Marked
    arguments: dict[str, Any]


ExchangeReader = Callable[[Row], Exchange]


def exchange_reader(
    columns: Columns, form: PromptFormat, settings: DataSettings, is_for_scorer: bool
) -> ExchangeReader:
    def whole(column: Column, read: Callable[[Row, Column], Content]) -> ExchangeReader:
        return _whole_reader(column, read, Asking(columns, None, form, settings))

    if columns.has("input_ids") and not columns.is_named("prompt", "completion", "messages", "text"):
        tokens_of = tokens_reader(columns, reads_labels=not is_for_scorer)
        return lambda row: Exchange(None, tokens_of(row), {})
    if columns.is_named("text"):
        return whole(columns.need("text"), _reply)
    is_split = columns.is_named("prompt", "completion") or (columns.has("prompt") and columns.has("completion"))
    chat = columns.find("messages") if columns.is_named("messages") or not is_split else None
    if (prompt := chat or columns.find("prompt")) is None:
        if columns.is_named("completion") or (text := columns.find("text")) is None:
            raise columns.lacking("prompt")
        if not is_for_scorer and (reply := next(filter(columns.has, _REPLIES), None)):
            columns.doubts.append(
                f"{text} is trained whole, and {reply!r} isn't read. If that is the reply, set "
                f"data.columns.prompt={text.path[0]} data.columns.completion={reply}, or else "
                f"data.columns.text={text.path[0]}."
            )
        return whole(text, _reply)
    example = values.structure(prompt.example)
    is_whole = chat and not is_split and (is_answered(example) or not is_chat(example))
    if not is_whole and (completion := columns.find("completion")):
        return _split_reader(completion, Asking(columns, prompt, form, settings))
    if chat or is_chat(example):
        return whole(prompt, chat_in)
    if is_for_scorer and (values.token_ids(example) or not columns.others):
        return whole(prompt, _reply)
    alone = "text" if columns.has("text") else ".".join(prompt.path)
    raise UserError(f"{columns.lacking('completion')} If one holds all that is to be read: data.columns.text={alone}.")


def _reply(row: Row, column: Column) -> Content:
    if values.is_blank(value := column(row)):
        raise values.wrong(column, "text", value)
    return content_of(row, column)


def _split_reader(column: Column, asking: Asking) -> ExchangeReader:
    def read(row: Row) -> Exchange:
        if chat := asking.whole_chat(reply := _reply(row, column), row):
            return Exchange(None, asking.framed(chat, row), asking.arguments(row))
        return Exchange(asking(row), reply, asking.arguments(row))

    return read


def _whole_reader(column: Column, content_in: Callable[[Row, Column], Content], asking: Asking) -> ExchangeReader:
    def read(row: Row) -> Exchange:
        whole = content_in(row, column)
        return Exchange(None, whole if isinstance(whole, str) else asking.framed(whole, row), asking.arguments(row))

    return read
