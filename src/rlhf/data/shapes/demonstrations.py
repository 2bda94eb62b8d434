"""The shapes for next-token training: replies to imitate (SFT), and whole documents (pretraining)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rlhf.data import values
from rlhf.data.columns import Columns
from rlhf.data.loss_masks import MaskedTokens
from rlhf.data.row_report import RowNotes, UnusableRow
from rlhf.data.shapes.base import ConvertedRow, RowConverter, Shape
from rlhf.data.shapes.completion_reader import completion_reader, pretokenised_reader
from rlhf.data.shapes.offline import NOTHING_TO_LEARN, OfflineShape
from rlhf.data.sources import Row
from rlhf.types import Example


@dataclass(frozen=True)
class Demonstrations(OfflineShape):
    """Examples for SFT, with the loss on the completion or on the assistant's turns."""

    last_turn_only: bool = False

    def converter(self, columns: Columns) -> RowConverter[Example]:
        read_completion = completion_reader(columns, self.form, self.settings, self.is_for_scorer)

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[Example]:
            samples = self.samples(read_completion(row), notes, self.last_turn_only)
            if len(samples) > 1:
                notes.info("have turns that the chat template rewrites later, each of which is a sample of its own")
            if row.values.get("label") is False:
                notes.warn("have a label of false, and are imitated all the same", "algorithm=kto reads such labels.")
            if self.settings.overlong == "truncate":  # earlier turns may fit where the last one doesn't
                begun = [sample for sample in samples if sample.cut(self.limit).start] or samples
                if len(begun) < len(samples):
                    notes.warn(f"have turns past {self.limit} tokens, which were left out")
                samples = begun
            samples = self.fit_to_limit(samples, notes)
            groups = [sample.group() for sample in reversed(samples)]
            holdout_key = groups[0].prompt_ids if len(groups[0].prompt_ids) > 1 else samples[0].ids
            return ConvertedRow(
                [(Example(row.origin, groups), max(len(sample.ids) for sample in samples))], holdout_key
            )

        return convert


@dataclass(frozen=True)
class Documents(Shape[Example]):
    """Plain texts or token ids, with the loss on every token. A document over the limit becomes several records."""

    noun = "documents"
    takes_images = False

    def converter(self, columns: Columns) -> RowConverter[Example]:
        is_tokenised = columns.has("input_ids") and not columns.is_named("text")
        tokens_of = pretokenised_reader(columns) if is_tokenised else self._text_reader(columns)

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[Example]:
            whole = tokens_of(row)
            self.check_in_vocabulary(whole.ids)
            pieces = (piece for piece in self._pieces(whole) if piece.start)
            if not (records := [(Example(row.origin, [piece.group()]), len(piece.ids)) for piece in pieces]):
                raise UnusableRow(NOTHING_TO_LEARN)
            if self.limit and len(whole.ids) > self.limit:
                notes.info(f"are longer than {self.limit} tokens and were split")
            return ConvertedRow(records, whole.ids)

        return convert

    def _text_reader(self, columns: Columns) -> Callable[[Row], MaskedTokens]:
        """Takes the text column, and returns a function that tokenises a row's document and ends it with an EOS."""
        column, form = columns.require("text", ("text", "content document", "tokens", "input")), self.form.bare
        if column.name == "input" and columns.has("instruction") and not columns.is_named("text"):
            raise columns.missing_error("text")
        eos = [] if form.tokenizer.eos_token_id is None else [form.tokenizer.eos_token_id]

        def read(row: Row) -> MaskedTokens:
            is_for_ids = column.name.endswith(("_ids", "tokens"))
            value = values.ids_or_text(column(row), column) if is_for_ids else column(row)
            if (ids := values.as_token_ids(value)) is None:
                if not (text := values.as_text(value, column)).strip():
                    raise UnusableRow("are blank")
                (ids,) = form.encode([text])
                ids += eos if ids[-1:] != eos else []
            return MaskedTokens(ids, [True] * len(ids))

        return read

    def _pieces(self, whole: MaskedTokens) -> Iterator[MaskedTokens]:
        """Splits a document at the limit. A piece starts with the token before it, so no token goes untrained."""
        ids, mask, _ = whole
        bos = self.form.bare.with_bos([])
        opening, done = bos if ids[:1] == bos and self.limit != 2 else [], 1
        while done < len(ids):
            context = ids[:1] if done == 1 else [*opening, ids[done - 1]]
            end = len(ids) if self.limit is None else done + self.limit - len(context)
            yield MaskedTokens(context + ids[done:end], [False] * len(context) + mask[done:end])
            done = end
