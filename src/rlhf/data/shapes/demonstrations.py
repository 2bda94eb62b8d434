"""Rows whose tokens are to be imitated: replies, or whole documents."""

from dataclasses import dataclass

from rlhf.data import values
from rlhf.data.columns import Columns
from rlhf.data.shapes.base import Made, Reader, Shape
from rlhf.data.shapes.exchanges import NOTHING_TO_LEARN, Exchanges
from rlhf.data.skipping import Notes, Unfit
from rlhf.data.sources import Row
from rlhf.types import Branch, Example, Group


@dataclass(frozen=True)
class Demonstrations(Exchanges):
    is_last_alone: bool = False

    def reader(self, columns: Columns) -> Reader[Example]:
        exchange_of = self.exchange_reader(columns)

        def read(row: Row, notes: Notes) -> Made[Example]:
            samples = self.samples(exchange_of(row), notes, self.is_last_alone)
            if len(samples) > 1:
                notes.tell("have turns that the chat template rewrites later, each of which is a sample of its own")
            if row.values.get("label") is False:
                notes.warn("have a label of false, and are imitated all the same", "algorithm=kto reads such labels.")
            if self.settings.overlong == "truncate":  # earlier turns may fit where the last one doesn't
                begun = [sample for sample in samples if sample.cut(self.limit).start] or samples
                if len(begun) < len(samples):
                    notes.warn(f"have turns past {self.limit} tokens, which were left out")
                samples = begun
            samples = self.within(samples, notes)
            groups = [sample.group() for sample in reversed(samples)]
            topic = groups[0].prompt_ids if len(groups[0].prompt_ids) > 1 else samples[0].ids
            return Made([(Example(row.origin, groups), max(len(sample.ids) for sample in samples))], topic)

        return read


@dataclass(frozen=True)
class Documents(Shape[Example]):
    """A long one becomes several rows. Each starts with the last token of the one before, so none goes untrained."""

    noun = "documents"

    def reader(self, columns: Columns) -> Reader[Example]:
        column = columns.need("text", ("text", "content document", "input_ids tokens", "input"))
        tokenizer = self.form.tokenizer
        bos = [tokenizer.bos_token_id] if tokenizer.encode("a")[0] == tokenizer.bos_token_id else []
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

        def read(row: Row, notes: Notes) -> Made[Example]:
            value = values.structure(column(row)) if column.path[-1].endswith("_ids") else column(row)
            if (ids := values.token_ids(value)) is None:
                if not (text := values.text(value, column)).strip():
                    raise Unfit("are blank")
                ids = self.form.encode_part(text)
                ids = (ids if ids[:1] == bos else bos + ids) + (eos if ids[-1:] != eos else [])
            self.expect_known(ids)
            opening = bos if ids[:1] == bos and self.limit != 2 else []
            pieces, done = [], 1
            while done < len(ids):
                prompt = ids[:1] if done == 1 else [*opening, ids[done - 1]]
                piece = ids[done : None if self.limit is None else done + self.limit - len(prompt)]
                pieces.append((Example(row.origin, [Group(prompt, [Branch(piece)])]), len(prompt) + len(piece)))
                done += len(piece)
            if not pieces:
                raise Unfit(NOTHING_TO_LEARN)
            if pieces[1:]:
                notes.tell(f"are longer than {self.limit} tokens and were split")
            return Made(pieces, ids)

        return read
