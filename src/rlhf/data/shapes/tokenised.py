"""Reads rows that come as `input_ids`. As in transformers, labels aren't shifted, and -100 marks what isn't trained."""

from collections.abc import Callable
from itertools import compress

from rlhf.data import values
from rlhf.data.columns import Column, Columns
from rlhf.data.loss_masks import Marked
from rlhf.data.sources import Row
from rlhf.errors import UserError

_NOT_TRAINED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def tokens_reader(columns: Columns, reads_labels: bool = True) -> Callable[[Row], Marked]:
    tokens, present = columns.need("input_ids"), columns.find("attention_mask")
    labels = columns.find("labels") if reads_labels else None
    masks = [] if labels else list(filter(None, map(columns.find, _MASKS)))

    def read(row: Row) -> Marked:
        ids = _integers(row, tokens, None)
        mask = list(map(all, zip([1] * len(ids), *(_integers(row, each, len(ids)) for each in masks), strict=True)))
        if labels:
            given = _integers(row, labels, len(ids))
            if any(label not in (token, _NOT_TRAINED) for token, label in zip(ids, given, strict=True)):
                raise UserError(f"{labels} differs from {tokens}. Each label is its token or -100, with no shift.")
            mask = [label != _NOT_TRAINED for label in given]
        if present is None:
            return Marked(ids, mask)
        kept = _integers(row, present, len(ids))
        return Marked(list(compress(ids, kept)), list(compress(mask, kept)))

    return read


def _integers(row: Row, column: Column, length: int | None) -> list[int]:
    if isinstance(value := values.structure(column(row)), list):
        value = [int(each) if isinstance(each, bool) else each for each in value]
    if not (found := values.token_ids(value)) or len(found) != (length or len(found)):
        each = f", one for each of the {length} tokens" if length else ""
        raise values.wrong(column, f"a list of integers{each}", value)
    return found
