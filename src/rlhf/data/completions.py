"""Reads the completions that rows bring along, as responses to their prompts."""

from collections.abc import Sequence
from functools import partial

from rlhf.data.chat import PromptFormat, decoded
from rlhf.data.prompts import find_column, listed
from rlhf.data.settings import DataSettings
from rlhf.errors import UserError
from rlhf.types import Completion, Prompt, Response


def read_responses(prompts: Sequence[Prompt], settings: DataSettings, form: PromptFormat | None) -> dict[int, Response]:
    """By row, for the rows that have one. Without a format they have no tokens."""
    columns = list(prompts[0].columns)
    if (column := find_column("completion", settings.columns.completion, columns, settings.train)) is None:
        raise UserError(
            f"data.train: {settings.train} has no completion column. Its columns are {listed(columns)}.\n"
            "Name the right one with data.columns.completion=NAME."
        )
    return {row: _response(p, column, form) for row, p in enumerate(prompts) if p.columns[column] is not None}


def _response(prompt: Prompt, column: str, form: PromptFormat | None) -> Response:
    match prompt.columns[column]:
        case str(text) | [{"role": "assistant", "content": str(text)}]:
            is_finished = prompt.columns.get("finished") is not False
        case other:
            raise UserError(f"{prompt.origin}: {column!r} must be text or one assistant's message, not {other!r:.80}.")
    try:
        text.encode()
    except UnicodeError as error:
        raise UserError(
            f"{prompt.origin}: {column!r} holds half of a surrogate pair. Mend or remove the row."
        ) from error
    token_ids, decode = [], None
    if form is not None:
        eos = form.tokenizer.eos_token_id
        token_ids = form.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        token_ids += [eos] if is_finished and eos is not None else []
        decode = partial(decoded, form.tokenizer, special_too=True)
    return Response(prompt, Completion(token_ids, [], "eos" if is_finished else "length"), text, decode)
