"""Reads the completions that rows bring along, as responses to their prompts."""

from collections.abc import Sequence
from functools import partial

from rlhf.data.chat import PromptFormat, decoded
from rlhf.data.prompts import find_column, listed
from rlhf.data.settings import DataSettings
from rlhf.errors import UserError
from rlhf.types import Completion, Episode, Prompt, Response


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
            is_finished, episode = _is_finished(prompt), _episode(prompt)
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
        if episode is not None:
            raise UserError(f"{prompt.origin}: an episode's tokens can't be made again. Set algorithm.tokenize=false.")
        eos = form.tokenizer.eos_token_id
        token_ids = form.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        token_ids += [eos] if is_finished and eos is not None else []
        decode = partial(decoded, form.tokenizer, special_too=True)
    return Response(prompt, Completion(token_ids, [], "eos" if is_finished else "length", episode), text, decode)


def _is_finished(prompt: Prompt) -> bool:
    if not isinstance(finished := prompt.columns.get("finished"), bool | None):
        raise UserError(f"{prompt.origin}: 'finished' must be true, false or null, not {finished!r:.40}.")
    return finished is not False


def _episode(prompt: Prompt) -> Episode | None:
    """From the `turns` that algorithm=generate writes."""

    def is_turn(item: object) -> bool:
        return isinstance(item, dict) and {"role", "content", "trained"} <= item.keys()

    turns = prompt.columns.get("turns")
    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return None
    return Episode([], [{key: value for key, value in turn.items() if key != "trained"} for turn in turns], 0.0, {})
