"""Makes prompts out of rows: finds the columns, checks each row and drops what is too long."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data.chat import PromptFormat, as_text
from rlhf.data.settings import DataSettings
from rlhf.data.sources import DataSource, Row
from rlhf.errors import UserError, did_you_mean
from rlhf.types import Chat, Prompt

log = logging.getLogger(__name__)

_USUAL_COLUMNS = {
    "prompt": ("prompt", "question", "problem"),
    "label": ("label", "answer", "solution"),
    "completion": ("completion", "response", "output"),
}


@dataclass(frozen=True)
class PromptSets:
    train: list[Prompt]
    eval: dict[str, list[Prompt]]  # by the prefix of their metrics
    fingerprint: str


def load_prompts(settings: DataSettings, form: PromptFormat, room: int | None) -> PromptSets:
    """`room` is what the model's context leaves for a prompt, if it has a limit."""
    limit = min(filter(None, (settings.max_prompt_tokens, room)), default=None)

    def load(source: DataSource, most: int | None) -> list[Prompt]:
        return _within(limit, source, _prompts(source, _read(source)[:most], settings, form))

    train = load(_train_source(settings), None)
    named = {"": settings.eval} if isinstance(settings.eval, str) else settings.eval or {}
    held_out = {}
    for name, location in named.items():
        source = DataSource(
            f"data.eval.{name}".rstrip("."), location, settings.eval_subset, settings.eval_split, "test"
        )
        held_out[f"eval/{name}/" if name else "eval/"] = load(source, settings.eval_rows)
    return PromptSets(train, held_out, fingerprint(train, form))


def read_prompts(settings: DataSettings, form: PromptFormat | None) -> list[Prompt]:
    """Every row of data.train, however long. Without a format they have no tokens."""
    source = _train_source(settings)
    return _prompts(source, _read(source), settings, form)


def _read(source: DataSource) -> list[Row]:
    rows = list(source.rows())
    if bad := next((row for row in rows if row.fault), None):
        raise UserError(f"{bad.origin}: {bad.fault}")
    return rows


def _train_source(settings: DataSettings) -> DataSource:
    return DataSource("data.train", settings.train, settings.subset, settings.split, "train")


def fingerprint(prompts: Sequence[Prompt], form: PromptFormat | None) -> str:
    digest = hashlib.sha256(repr(form and form.template).encode())
    for prompt in prompts:
        digest.update(json.dumps(prompt.columns, sort_keys=True, default=repr).encode())
    return f"{len(prompts)} rows, sha256 {digest.hexdigest()[:16]}"


def _prompts(
    source: DataSource, rows: Sequence[Row], settings: DataSettings, form: PromptFormat | None
) -> list[Prompt]:
    columns = list(dict.fromkeys(name for row in rows for name in row.values))
    prompt_column = find_column("prompt", settings.columns.prompt, columns, source.location)
    label_column = find_column("label", settings.columns.label, columns, source.location)
    if prompt_column is None:
        raise UserError(
            f"{source.key}: {source.location} has no prompt column. Its columns are {listed(columns)}.\n"
            "Name the right one with data.columns.prompt=NAME."
        )
    contents = [_content(row, prompt_column) for row in rows]
    pairs = zip(contents, rows, strict=True)
    texts = [form.render(content, row.origin) if form else as_text(content) for content, row in pairs]
    labels = f"labels in {label_column!r}" if label_column else "no labels"
    log.info("%s: %d rows, with prompts in %r and %s.", source.key, len(rows), prompt_column, labels)
    if form and (formatted := sum(map(form.is_formatted, contents))):
        log.info("%s: %d prompts are in the chat template already, and stay as they are.", source.key, formatted)
        if form.shows_tools:
            log.warning("%s: those prompts get no description of the tools. Give them as chats.", source.key)
    if begun := sum(not isinstance(content, str) and content[-1]["role"] == "assistant" for content in contents):
        log.warning("%s: %d prompts end in an assistant's turn, which the model will continue.", source.key, begun)
    prompts, encoded = [], form.encode(texts) if form else [[] for _ in texts]
    for row, content, text, token_ids in zip(rows, contents, texts, encoded, strict=True):
        if form and not token_ids:
            raise UserError(f"{row.origin}: the tokenizer makes no tokens of this prompt. Mend or remove the row.")
        values = {name: row.values.get(name) for name in columns}
        label = None if label_column is None else values[label_column]
        prompts.append(Prompt(row.origin, content, text, token_ids, label, values))
    return prompts


def find_column(field: str, chosen: str | None, columns: list[str], location: str) -> str | None:
    if chosen is None:
        return next((name for name in _USUAL_COLUMNS[field] if name in columns), None)
    if chosen not in columns:
        raise UserError(
            f"data.columns.{field}: {location} has no column {chosen!r}. "
            f"Its columns are {listed(columns)}.{did_you_mean(chosen, columns)}"
        )
    return chosen


def listed(columns: list[str]) -> str:
    return ", ".join(map(repr, columns[:20])) + (" and more" if columns[20:] else "")


def _content(row: Row, column: str) -> str | Chat:
    content = row.values.get(column)
    if content is None or content == [] or (isinstance(content, str) and not content.strip()):
        raise UserError(f"{row.origin}: {column!r} is missing or empty. Mend or remove the row.")
    if not isinstance(content, str) and not (isinstance(content, list) and all(map(_is_message, content))):
        raise UserError(
            f'{row.origin}: {column!r} must be text or a list of {{"role": text, "content": text}} messages, '
            f"but it is {content!r:.80}."
        )
    try:
        json.dumps(content, ensure_ascii=False, default=repr).encode()
    except UnicodeError as error:
        raise UserError(f"{row.origin}: {column!r} holds half of a surrogate pair. Mend or remove the row.") from error
    return content


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or (
        message.get("content") is None and bool(message.get("tool_calls"))
    )


def _within(limit: int | None, source: DataSource, prompts: list[Prompt]) -> list[Prompt]:
    """Long prompts are dropped whole: cutting one would break its template."""
    too_long = [prompt for prompt in prompts if limit is not None and len(prompt.token_ids) > limit]
    if not too_long:
        return prompts
    finding = f"{source.key}: {len(too_long)} of {len(prompts)} prompts are longer than {limit} tokens"
    rule = "The limit is data.max_prompt_tokens, or the model's context less generator.max_new_tokens."
    if len(too_long) == len(prompts):
        raise UserError(f"{finding}, so none is left. {rule}")
    log.warning("%s and were dropped, the first at %s. %s", finding, too_long[0].origin, rule)
    return [prompt for prompt in prompts if limit is None or len(prompt.token_ids) <= limit]
