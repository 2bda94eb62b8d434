"""The shapes of rows that bring a completion along with their prompt, to be scored or labelled."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.data import values
from rlhf.data.chat import PromptFormat, detokenize
from rlhf.data.columns import Column, Columns
from rlhf.data.row_report import RowNotes
from rlhf.data.shapes.base import ConvertedRow, RowConverter, Shape
from rlhf.data.shapes.prompt_reader import read_content
from rlhf.data.shapes.prompts import Prompts
from rlhf.data.sources import Row
from rlhf.errors import UserError
from rlhf.types import Completion, Episode, Prompt, Response

_USUAL = ("completion", "response output")


@dataclass(frozen=True)
class Completions(Shape[tuple[Prompt, str | None]]):
    """A prompt with the text of a completion to score, or with None where the row has no completion."""

    form: PromptFormat | None  # type: ignore[assignment]

    def converter(self, columns: Columns) -> RowConverter[tuple[Prompt, str | None]]:
        column = columns.find("completion", _USUAL)
        convert_prompt = Prompts(self.form, self.settings, None, None).converter(columns)
        if column is None:
            raise columns.missing_error("completion")
        if column.example is None:
            raise UserError(f"data.train: all {columns.rows} rows have no completion, so there is nothing to do.")

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[tuple[Prompt, str | None]]:
            [(prompt, length)], holdout_key = convert_prompt(row, notes)
            if column(row) is None:
                notes.warn("have no completion, and get a reward of null")
                return ConvertedRow([((prompt, None), length)], holdout_key)
            _is_finished(prompt)
            if self.form is not None and _episode(prompt) is not None:
                raise UserError("an episode's tokens can't be made again. Set algorithm.tokenize=false.")
            return ConvertedRow([((prompt, _text(row, column)), length)], holdout_key)

        return convert


@dataclass(frozen=True)
class Solutions(Shape[tuple[Prompt, list[str]]]):
    """A prompt with the steps of a solution to label. They are listed, or are a completion split at `separator`."""

    separator: str

    def converter(self, columns: Columns) -> RowConverter[tuple[Prompt, list[str]]]:
        listed = None if columns.is_named("completion") else columns.find("steps")
        column = listed or columns.require("completion", _USUAL)
        convert_prompt = Prompts(self.form, self.settings, None, self.vocabulary).converter(columns)

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[tuple[Prompt, list[str]]]:
            [(prompt, length)], holdout_key = convert_prompt(row, notes)
            if values.is_blank(column(row)):
                notes.warn("have a blank solution, which counts as one step")
                return ConvertedRow([((prompt, [""]), length)], holdout_key)
            parts = values.as_list(column(row), column) if listed else _text(row, column).split(self.separator)
            steps = [step for part in parts if (step := values.as_text(part, column)).strip()] or [""]
            return ConvertedRow([((prompt, steps), length)], holdout_key)

        return convert


def _text(row: Row, column: Column) -> str:
    match read_content(row, column):
        case str(text) | [{"role": "assistant", "content": str(text)}]:
            return text
    raise values.invalid(column, "text or one assistant's message", column(row))


def response_of(prompt: Prompt, text: str, form: PromptFormat | None) -> Response:
    """Wraps a stored completion as if it had just been sampled. Without a format it has no tokens."""
    is_finished, token_ids, decode = _is_finished(prompt), [], None
    if form is not None:
        eos = form.tokenizer.eos_token_id
        token_ids = form.encode_part(text) + ([eos] if is_finished and eos is not None else [])
        decode = partial(detokenize, form.tokenizer, keep_special_tokens=True)
    return Response(
        prompt, Completion(token_ids, [], "eos" if is_finished else "length", _episode(prompt)), text, decode
    )


def _is_finished(prompt: Prompt) -> bool:
    """Reads the `finished` column that algorithm=generate writes. A row without it counts as finished."""
    finished: Any = prompt.columns.get("finished")
    if isinstance(finished, str):  # as a table has it
        finished = {"true": True, "false": False, "": None}.get(finished.lower(), finished)
    if not isinstance(finished, bool | None):
        raise UserError(f"'finished' must be true, false or null, not {finished!r:.40}.")
    return finished is not False


def _episode(prompt: Prompt) -> Episode | None:
    """Rebuilds an episode from the `turns` column that algorithm=generate writes, or returns None without one."""

    def is_turn(item: object) -> bool:
        return isinstance(item, dict) and {"role", "content", "trained"} <= item.keys()

    turns = prompt.columns.get("turns")
    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return None
    return Episode([], [{key: value for key, value in turn.items() if key != "trained"} for turn in turns], 0.0, {})
