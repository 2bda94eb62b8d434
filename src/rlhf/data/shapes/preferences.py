"""The shapes for preference training: pairs of a chosen and a rejected reply, and single replies with a label."""

import re
from dataclasses import dataclass
from functools import cached_property

from rlhf.data import values
from rlhf.data.chat import detokenize
from rlhf.data.columns import Column, Columns
from rlhf.data.conversations import as_chat, parse_transcript
from rlhf.data.loss_masks import MaskedTokens
from rlhf.data.row_report import RowNotes, UnusableRow
from rlhf.data.shapes.base import ConvertedRow, RowConverter
from rlhf.data.shapes.completion_reader import PromptCompletion, completion_reader
from rlhf.data.shapes.offline import OfflineShape, scored_at_last_token
from rlhf.data.shapes.prompt_reader import PromptReader, TokenIds, read_content
from rlhf.data.sources import Row
from rlhf.errors import UserError
from rlhf.types import Example, Group, shared_length

_SIDES = ("chosen", "rejected")
_NAME_THE_PROMPT = "If a column holds it, set data.columns.prompt=NAME."
_NUMBERINGS = ("0", "1", "2", "true", "false")
_SENTENCES = re.compile(r"\W*+\w.*[\n.?!\u3002\uff1f\uff01]", re.DOTALL)
_WORDS = re.compile(r"\s*\S+(\s+\S+){2,}")


@dataclass(frozen=True)
class Pairs(OfflineShape):
    """Preference pairs. Each is a group of two branches, the chosen one first, after the tokens that they share."""

    noun = "pairs"

    needs_rewards: bool = False
    reads_margin: bool = False

    def converter(self, columns: Columns) -> RowConverter[Example]:
        sides = [columns.require(side) for side in _SIDES]
        prompt = columns.find("messages") if columns.is_named("messages") else columns.find("prompt")
        prompt_reader = PromptReader(columns, prompt, self.form, self.settings)
        rewards = [columns.require(f"{side}_reward") for side in _SIDES if self.needs_rewards]
        margin = columns.find("margin") if self.reads_margin else None

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[Example]:
            pair = self._read_sides(row, prompt_reader, sides)
            samples = [self.last_sample(exchange, notes) for exchange in pair]
            if any(_is_empty(exchange.reply) for exchange in pair):
                notes.warn("have an empty reply on one side")
            if all(str(exchange.reply).lower() in _NUMBERINGS for exchange in pair):
                notes.warn(
                    "have only a digit or a truth value as each reply", "If those name replies, convert the file."
                )
            if samples[0].ids == samples[1].ids and (samples[0].is_whole or pair[0] == pair[1]):
                raise UnusableRow("have the same tokens on both sides")
            asked = pair[0].prompt
            holdout_key: object = as_chat(asked, "user") if isinstance(asked, str) else asked
            if asked is None:  # it is what both start with
                both = [sample.ids for sample in samples]
                shared = min(shared_length(*both), *(len(ids) - 1 for ids in both))
                if shared <= len(self.form.bare.with_bos([])):
                    notes.warn("have no prompt, in a column or as a start that both sides share", _NAME_THE_PROMPT)
                holdout_key = self._prompt_in_shared_start(samples[0].ids[:shared]) or samples[0].ids
                samples = [
                    each._replace(mask=[at >= max(shared, 1) for at in range(len(each.ids))]) for each in samples
                ]
            samples = self.fit_to_limit(samples, notes)
            if samples[0].ids == samples[1].ids:
                raise UnusableRow(f"have the same first {self.limit} tokens on both sides", "Raise data.max_tokens.")
            group = self._group(samples)
            for branch, column in zip(group.branches, rewards, strict=False):
                branch.reward = values.as_number(column(row), column)
            if margin and not values.is_blank(given := margin(row)):
                group.branches[0].numbers["margin"] = values.as_number(given, margin)
            example = Example(row.origin, [group], self.is_chat(pair[0]))
            return ConvertedRow([(example, max(len(sample.ids) for sample in samples))], holdout_key)

        return convert

    @cached_property
    def _framing_token_ids(self) -> frozenset[int]:
        """The ids of the special tokens with which a chat template frames turns."""
        tokenizer = self.form.tokenizer
        added = {number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        return frozenset(added - {tokenizer.bos_token_id, tokenizer.unk_token_id})

    def _prompt_in_shared_start(self, shared: list[int]) -> object:
        """Guesses the prompt of a pair that has no prompt column, as the key by which it is held out.

        The tokens that both sides share may reach into the replies, further in one pair than in the next, so they are
        cut back to the last special token or sentence.
        """
        if marks := [at for at, token in enumerate(shared) if at and token in self._framing_token_ids]:
            return shared[: marks[-1]]
        text = detokenize(self.form.tokenizer, shared)
        return (found := _SENTENCES.match(text) or _WORDS.match(text)) and found[0].rstrip()

    def _read_sides(self, row: Row, prompt_reader: PromptReader, sides: list[Column]) -> list[PromptCompletion]:
        """Returns each side's prompt and reply. Where both are whole chats, the prompt is the turns they share."""
        replies, arguments = [read_content(row, side) for side in sides], prompt_reader.arguments(row)
        if self.form.template is not None and all(isinstance(reply, str) for reply in replies):
            chats = [chat for reply in replies if (chat := parse_transcript(str(reply)))]
            replies = [*chats] if len(chats) == len(replies) else replies
        wholes = [chat for reply in replies if (chat := prompt_reader.whole_chat(reply, row))]
        if not wholes:
            for reply in replies:
                prompt_reader.expect_no_image_places(reply, row)
            prompt = prompt_reader(row)
            if prompt is None and not all(isinstance(reply, str | TokenIds) for reply in replies):
                raise UserError(f"it has replies but no prompt. {_NAME_THE_PROMPT}")
            return [PromptCompletion(prompt, reply, arguments) for reply in replies]
        if len(wholes) == 1:
            raise UserError(f"one of {sides[0]} and {sides[1]} is a whole chat, and the other isn't. Mend the row.")
        first, second = wholes
        parting = next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
        parting = min(parting, len(first) - 1, len(second) - 1)
        if {first[parting]["role"], second[parting]["role"]} != {"assistant"}:
            raise UserError(f"{sides[0]} and {sides[1]} part at a turn that isn't the assistant's. Mend the row.")
        prompt_reader.expect_no_image_places([*first[parting:], *second[parting:]], row)
        prompt = prompt_reader.apply_templates(first[:parting], row)
        return [PromptCompletion(prompt, chat[parting:], arguments) for chat in (first, second)]

    def _group(self, samples: list[MaskedTokens]) -> Group:
        """Joins both sides into one group, whose prompt holds the shared tokens so that they are computed once."""
        shared = shared_length(*(sample.ids for sample in samples))
        if not self.is_for_scorer:
            shared = min(shared, *(sample.start or 0 for sample in samples))
        branches = [
            scored_at_last_token(sample.ids[shared:]) if self.is_for_scorer else sample.branch(shared)
            for sample in samples
        ]
        return Group(samples[0].ids[:shared], branches)


@dataclass(frozen=True)
class LabelledReplies(OfflineShape):
    """Single replies labelled good or bad, as KTO takes them. A reward model also takes labels between 0 and 1."""

    def converter(self, columns: Columns) -> RowConverter[Example]:
        label = columns.require("label", ("label", "labels kto_tag is_correct"))
        read_completion = completion_reader(columns, self.form, self.settings, self.is_for_scorer)

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[Example]:
            exchange, verdict = read_completion(row), values.as_label(label(row), label)
            if verdict not in (0, 1) and not self.is_for_scorer:
                raise values.invalid(label, "true or false", label(row))
            last = self.last_sample(exchange, notes, last_turn_only=exchange.prompt is None)
            (sample,) = self.fit_to_limit([last], notes)
            if self.is_for_scorer:
                group = Group(sample.ids, [scored_at_last_token([], [verdict])])
            else:
                (group := sample.group()).branches[0].labels = [verdict]
            holdout_key = sample.ids[: sample.start] if (sample.start or 0) > 1 else sample.ids
            return ConvertedRow([(Example(row.origin, [group], self.is_chat(exchange)), len(sample.ids))], holdout_key)

        return convert


def _is_empty(reply: object) -> bool:
    match reply:
        case [{"content": words, **more}] if "tool_calls" not in more:
            return values.is_blank(words)
    return values.is_blank(reply)
