"""What the shapes for offline training share: from a prompt and its reply to marked tokens, within the limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rlhf.data import values
from rlhf.data.columns import Column, Columns
from rlhf.data.conversations import is_chat
from rlhf.data.shapes.asking import Asking, Content, Ids, as_chat, content_of
from rlhf.data.shapes.base import Shape
from rlhf.data.skipping import Notes, Unfit
from rlhf.data.sources import Row
from rlhf.data.tool_text import ToolText
from rlhf.data.turns import Ending, Marked, ending_of, marked, marked_turns
from rlhf.errors import UserError
from rlhf.types import Branch, Chat, Example

_NOT_TRAINED = -100
_LIMIT = "The limit is data.max_tokens, or the model's context, and data.overlong says what happens past it."
NOTHING_TO_LEARN = "have no token to learn from"


class TooLong(Exception):
    """Under data.overlong=error. It isn't a row that could be skipped."""


class Exchange(NamedTuple):
    """Without a prompt, the reply is a whole chat, text or marked sequence."""

    prompt: Content | None
    reply: Content | Marked
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Exchanges(Shape[Example]):
    """A scorer reads a text at its last token, and needs no EOS where no template adds one."""

    is_for_scorer: bool = False

    @cached_property
    def ending(self) -> Ending:
        return ending_of(self.form)

    @cached_property
    def _tool_text(self) -> ToolText:
        return ToolText(self.form)

    def exchange_reader(self, columns: Columns) -> Callable[[Row], Exchange]:
        """For rows with one reply, however they give it."""
        is_split = columns.is_named("prompt", "completion") or (columns.has("prompt") and columns.has("completion"))
        if columns.has("input_ids") and not columns.is_named("prompt", "completion", "messages", "text"):
            return _tokens_reader(columns, self.is_for_scorer)
        if columns.is_named("text"):
            return _whole_reader(columns.need("text"), Asking(columns, None, self.form, self.settings))
        chat = columns.find("messages") if columns.is_named("messages") or not is_split else None
        prompt = chat or columns.find("prompt")
        if chat and not is_split and _is_answered(values.structure(chat.example)):
            return _whole_reader(chat, Asking(columns, None, self.form, self.settings))
        if prompt and (completion := columns.find("completion")):
            asking = Asking(columns, prompt, self.form, self.settings)
            return lambda row: Exchange(asking(row), _reply(row, completion), asking.arguments(row))
        is_whole = prompt and (self.is_for_scorer or is_chat(values.structure(prompt.example)))
        if (whole := prompt if is_whole else columns.find("text")) is None:
            raise columns.lacking("completion" if prompt else "prompt")
        if prompt and not is_whole:
            del columns.taken["prompt"]
        return _whole_reader(whole, Asking(columns, None, self.form, self.settings))

    def is_chat(self, exchange: Exchange) -> bool:
        """Whether its tokens are in the chat template. Tokens that come as such are taken to be."""
        is_bare = exchange.prompt is None and isinstance(exchange.reply, str)
        return self.form.template is not None and (not is_bare or self.form.is_formatted(str(exchange.reply)))

    def samples(self, exchange: Exchange, notes: Notes, is_last_alone: bool = False) -> list[Marked]:
        prompt, reply, arguments = exchange
        if isinstance(reply, Marked):
            found = [reply]
        elif isinstance(prompt, Ids) or isinstance(reply, Ids):
            if not isinstance(reply, Ids) or not isinstance(prompt, Ids | None):
                raise UserError("it mixes token ids with text. Give both the prompt and its reply in one form.")
            found = [Marked([*(prompt or []), *reply], [False] * len(prompt or []) + [True] * len(reply))]
        elif isinstance(reply, str) and (prompt is None or (isinstance(prompt, str) and self._stays_bare(prompt))):
            found = [self._bare(prompt or "", reply)]
        elif self.form.template is None:
            raise UserError("it is a chat, but no chat template is in use. Set data.chat_template.")
        else:
            before = [] if prompt is None else as_chat(prompt, "user")
            found = self._turns(before, as_chat(reply, "assistant"), arguments, is_last_alone, notes)
        for sample in found:
            self.expect_known(sample.ids)
        return found

    def _stays_bare(self, prompt: str) -> bool:
        return self.form.template is None or self.form.is_formatted(prompt)

    def _bare(self, prompt: str, reply: str) -> Marked:
        is_in_template = self.form.is_formatted(prompt or reply)
        form = self.form if is_in_template else self.form.bare
        closer, tail, _ = self.ending if is_in_template else ending_of(form)
        if (self.is_for_scorer and not is_in_template) or (closer.strip() and reply.rstrip().endswith(closer.strip())):
            closer = tail = ""
        whole = marked(form, prompt + reply + closer + tail, [(len(prompt), len(prompt + reply + closer))])
        if prompt and whole.mask[:1] == [True] and not self.is_for_scorer:  # one token spans all of the prompt and more
            (head,), rest = form.encode([prompt]), form.encode_part(reply + closer)
            return Marked(head + rest, [False] * len(head) + [True] * len(rest))
        return whole

    def _turns(
        self, before: Chat, reply: Chat, arguments: dict[str, Any], is_last_alone: bool, notes: Notes
    ) -> list[Marked]:
        form, chat = self._tool_text(before + reply, arguments, notes)
        spoken = [turn for turn, message in enumerate(chat) if message["role"] == "assistant"]
        spoken = spoken[sum(message["role"] == "assistant" for message in before) :]
        if not spoken:
            raise UserError("it has no assistant's turn to learn from. Mend or remove the row.")
        # OpenAI's and xtuner's ways to leave a turn out.
        wanted = [turn for turn in spoken if turn and 0 not in (chat[turn].get("weight"), chat[turn].get("loss"))]
        if not (trained := spoken[-1:] if self.is_for_scorer and spoken[-1] else wanted[-1 if is_last_alone else 0 :]):
            raise Unfit(NOTHING_TO_LEARN)
        if self.ending.token_id is None and not self.is_for_scorer:
            notes.warn("teach no way to stop, since the chat template ends a turn with no special token")
        return marked_turns(form, self.ending, chat, trained, notes)

    def within(self, samples: Sequence[Marked], notes: Notes) -> list[Marked]:
        """All of them as data.overlong has it. A row is unfit if a cut leaves one with nothing to learn from."""
        if any(sample.start is None and not (self.is_for_scorer and sample.ids) for sample in samples):
            raise Unfit(NOTHING_TO_LEARN)
        if self.limit is None or all(len(sample.ids) <= self.limit for sample in samples):
            return list(samples)
        reason = f"are longer than {self.limit} tokens"
        if self.settings.overlong == "error":
            raise TooLong(f"it has {max(len(sample.ids) for sample in samples)} tokens, over {self.limit}. {_LIMIT}")
        if self.settings.overlong == "drop":
            raise Unfit(reason, _LIMIT)
        cut = [sample.cut(self.limit) for sample in samples]
        if any(sample.start is None for sample in cut):
            raise Unfit(f"have nothing to learn from in their first {self.limit} tokens", _LIMIT)
        notes.warn(f"{reason} and were cut there", _LIMIT)
        return cut


def read_at_the_end(ids: list[int], labels: Sequence[float] = ()) -> Branch:
    """A model's outputs lie where a next token would be predicted, so a stand-in follows the text. It is never fed."""
    return Branch([*ids, 0], mask=[False] * len(ids) + [True], labels=labels)


def _is_answered(example: Any) -> bool:
    """A first row that can't be read says nothing against it."""
    speakers = [each.get("role") or each.get("from") for each in example] if is_chat(example) else [None]
    return not isinstance(example, list) or str(speakers[-1]).lower() not in ("user", "human")


def _reply(row: Row, column: Column) -> Content:
    if values.is_blank(value := column(row)):
        raise values.wrong(column, "text", value)
    return content_of(row, column)


def _whole_reader(column: Column, asking: Asking) -> Callable[[Row], Exchange]:
    def read(row: Row) -> Exchange:
        whole = _reply(row, column)
        return Exchange(None, whole if isinstance(whole, str) else asking.framed(whole, row), asking.arguments(row))

    return read


def _tokens_reader(columns: Columns, is_for_scorer: bool) -> Callable[[Row], Exchange]:
    """As in transformers: labels aren't shifted, and -100 marks what isn't trained."""
    tokens, present = columns.need("input_ids"), columns.find("attention_mask")
    labels = None if is_for_scorer else columns.find("labels")
    masks = [] if labels else list(filter(None, map(columns.find, ("completion_mask", "assistant_masks", "loss_mask"))))

    def read(row: Row) -> Exchange:
        ids = _integers(row, tokens, None)
        mask = [all(each) for each in zip([1] * len(ids), *(_integers(row, m, len(ids)) for m in masks), strict=True)]
        if labels:
            given = _integers(row, labels, len(ids))
            if any(label not in (token, _NOT_TRAINED) for token, label in zip(ids, given, strict=True)):
                raise UserError(f"{labels} differs from {tokens}. Each label is its token or -100, with no shift.")
            mask = [label != _NOT_TRAINED for label in given]
        kept = [
            at
            for at, there in enumerate(_integers(row, present, len(ids)) if present else mask)
            if there or not present
        ]
        return Exchange(None, Marked([ids[at] for at in kept], [mask[at] for at in kept]), {})

    return read


def _integers(row: Row, column: Column, length: int | None) -> list[int]:
    value = values.structure(column(row))
    found = values.token_ids(
        [int(each) if type(each) is bool else each for each in value] if type(value) is list else value
    )
    if not found or len(found) != (length or len(found)):
        raise values.wrong(
            column, "a list of integers" + (f", one for each of the {length} tokens" if length else ""), value
        )
    return found
