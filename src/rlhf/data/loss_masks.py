"""Tokenises a chat and builds its loss mask, which marks the tokens of the assistant's turns.

A turn is what the chat template adds to the generation prompt before it, as far as the token that ends it, so the
template needs no `{% generation %}` tags. Some templates rewrite a turn once others follow, as when they drop earlier
reasoning. Such a turn becomes a sample of its own.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from rlhf.data.chat import PromptFormat
from rlhf.data.conversations import REASONING_KEYS
from rlhf.data.row_report import RowNotes
from rlhf.errors import UserError
from rlhf.images.markers import MARKER
from rlhf.types import Branch, Chat, Group, shared_length

Span = tuple[int, int]  # in characters
_REPLY = {"role": "assistant", "content": "rlhf-reply"}
_OTHER_TEMPLATE = "To keep them as they are, give a template in data.chat_template."
_PLACEHOLDER = "\ue000"  # one character, which no template writes


class MaskedTokens(NamedTuple):
    """A sequence's token ids, and a mask that is true for those that are trained on."""

    ids: list[int]
    mask: list[bool]
    is_whole: bool = True  # false for a row that was tokenised only until it passed the length limit

    def cut(self, length: int | None) -> "MaskedTokens":
        """Keeps at most the first `length` tokens. An image that doesn't fit whole is left out."""
        if length is not None and (within := {*self.ids[:length]} & {each for each in self.ids[length:] if each < 0}):
            length = min(map(self.ids.index, within))
        return MaskedTokens(self.ids[:length], self.mask[:length])

    @property
    def start(self) -> int | None:
        """The index of the first trained token, or None. Token 0 never counts, since nothing predicts it."""
        return self.mask.index(True, 1) if any(self.mask[1:]) else None

    def branch(self, start: int) -> Branch:
        """Returns the tokens from `start` on as a branch."""
        return Branch(self.ids[start:], mask=None if all(self.mask[start:]) else self.mask[start:])

    def group(self) -> Group:
        """Returns the sequence as a prompt with one branch, which begins at the first trained token."""
        assert self.start is not None
        return Group(self.ids[: self.start], [self.branch(self.start)])


class TurnEnding(NamedTuple):
    """What a chat template writes after the assistant's words.

    `closer` runs up to and including the end-of-turn token `token_id`, and is trained on. `tail` is the rest, such as a
    newline, and is not.
    """

    closer: str
    tail: str
    token_id: int | None


def turn_ending(form: PromptFormat) -> TurnEnding:
    """Finds how the template ends an assistant's turn, by rendering a small chat. Without a template it is the EOS."""
    if form.template is None:
        return TurnEnding(str(form.tokenizer.eos_token or ""), "", form.tokenizer.eos_token_id)
    question = {"role": "user", "content": "?"}
    (_, found, after), (_, _, before_more) = (
        form.apply([question, _REPLY, *more], "data.chat_template", is_prompt=False).partition(_REPLY["content"])
        for more in ([], [question])
    )
    if not found:
        raise UserError("data.chat_template: this template leaves out the assistant's message. Give another.")
    added = form.tokenizer.get_added_vocab()
    if not (tokens := [token for token in added if token.strip() and token in after]):
        return TurnEnding(after, "", None)
    token = min(tokens, key=lambda token: (after.index(token), -len(token)))
    # An EOS after the first token ends the turn, unless it is written only at the end of the whole chat.
    if (eos := form.tokenizer.eos_token) in tokens and before_more.startswith(after[: after.index(eos)] + eos):
        token = eos
    end = after.index(token) + len(token)
    return TurnEnding(after[:end], after[end:], added[token])


def tokenize_with_mask(form: PromptFormat, text: str, spans: Sequence[Span], limit: int | None = None) -> MaskedTokens:
    """Tokenises a text, and marks each token that overlaps a span. A huge text is read only a little past `limit`."""
    if (core := getattr(form.tokenizer, "backend_tokenizer", None)) is None:
        raise UserError("this tokenizer can't say where its tokens lie. Give a model with a tokenizer.json.")
    read = form.shorten(text, limit)
    processor = form.processor if MARKER.search(read) else None
    encoded = core.encode(processor.expanded(read) if processor else read, add_special_tokens=False)
    ids, characters = encoded.ids, encoded.token_to_chars
    if processor:
        ids = processor.with_image_ids(ids, read)
        spans = [(len(processor.expanded(text[:start])), len(processor.expanded(text[:end]))) for start, end in spans]
    mask, places = [False] * len(ids), range(len(ids))
    for start, end in spans:
        first = bisect_left(places, start + 1, key=lambda place: characters(place)[1])
        last = max(first, bisect_left(places, end, key=lambda place: characters(place)[0]))
        mask[first:last] = [True] * (last - first)
    if processor:  # nothing could predict an image, should a reply hold one
        mask = [is_trained and token >= 0 for is_trained, token in zip(mask, ids, strict=True)]
    opened = form.with_bos(ids)
    return MaskedTokens(opened, [False] * (len(opened) - len(ids)) + mask, len(read) == len(text))


def render_turns(
    form: PromptFormat, ending: TurnEnding, chat: Chat, trained: Sequence[int], notes: RowNotes
) -> list[tuple[str, list[Span]]]:
    """Renders a chat, and returns each sample's text with the spans of its trained turns.

    `trained` lists the turns' indices. The first sample is the chat as far as the last of them, and there are more
    samples only if the template rewrites earlier turns.
    """
    samples: list[tuple[str, list[Span]]] = []
    for turn in reversed(trained):
        text = form.apply(chat[: turn + 1], "", is_prompt=False)
        start, end = _start(form, chat[:turn], text), len(text.removesuffix(ending.tail))
        _warn_of_what_template_drops(chat[turn], text[start:end], notes)
        if (holder := next((spans for later, spans in samples if later.startswith(text[:end])), None)) is None:
            samples.append((text, holder := []))
        holder.append((start, end))
    if chat[0]["role"] == "system" and chat[0]["content"].strip() not in samples[0][0]:
        notes.warn("have a system message that the chat template changes or leaves out", _OTHER_TEMPLATE)
    return samples


def _start(form: PromptFormat, before: Chat, text: str) -> int:
    """Returns the character of `text` at which the turn that follows the messages `before` starts."""
    if before[-1]["role"] != "assistant" and text.startswith(prompt := form.apply(before, "")):
        return len(prompt)
    # The generation prompt holds something that a finished turn lacks, such as an opening <think>.
    frame = form.apply([*before, _REPLY], "", is_prompt=False).rpartition(_REPLY["content"])[0]
    return shared_length(frame, text)


def _warn_of_what_template_drops(message: dict[str, Any], turn: str, notes: RowNotes) -> None:
    """Warns if the rendered turn lacks the message's words, tool calls or reasoning."""
    thought, _, words = message["content"].rpartition("</think>")
    if words.strip() not in turn:
        notes.warn("have an assistant's words that the chat template changes or leaves out", _OTHER_TEMPLATE)
    called = Counter(call["function"]["name"] for call in message.get("tool_calls", []))
    if any(turn.count(name) < count for name, count in called.items()):
        notes.warn("have tool calls that the chat template leaves out", _OTHER_TEMPLATE)
    thoughts = [thought.partition("</think>")[0].rpartition("<think>")[2]]
    thoughts += [str(message.get(key, "")) for key in REASONING_KEYS]
    if any(thought.strip() not in turn for thought in thoughts):
        notes.warn("have reasoning that the chat template removes, so that it isn't trained on", _OTHER_TEMPLATE)


class _Layout(NamedTuple):
    """How the template frames a chat with a given sequence of roles, whatever the messages say."""

    frame: list[str]  # the template's own text, round the messages
    edges: list[tuple[int, int]]  # each start and end of a turn, as the frame's characters and the messages before it


class TurnSpanCache:
    """A faster `render_turns`, which applies the template once for a chat and not twice for each turn.

    The turns are found once for each sequence of roles, with a placeholder for every message. That layout then serves
    any chat whose text is just the layout with the chat's own words filled in.
    """

    def __init__(self, form: PromptFormat, ending: TurnEnding) -> None:
        self._form, self._ending = form, ending
        self._layout_of = lru_cache(1024)(self._layout)

    def render(self, chat: Chat, trained: Sequence[int]) -> tuple[str, list[Span]] | None:
        """Returns the chat's text and its trained spans, or None if `render_turns` has to find them.

        That is so when a message holds more than words, or when the template changes the words.
        """
        chat = chat[: trained[-1] + 1]
        if any(len(message) > 2 for message in chat):
            return None
        if (layout := self._layout_of(tuple(message["role"] for message in chat), tuple(trained))) is None:
            return None
        text, contents = self._form.apply(chat, "", is_prompt=False), [message["content"] for message in chat]
        for words in (contents, [content.strip() for content in contents]):
            if text == "".join(map(str.__add__, layout.frame, [*words, ""])):
                lengths = list(accumulate(map(len, words), initial=0))
                edges = [framing + lengths[messages] for framing, messages in layout.edges]
                return text, list(zip(edges[::2], edges[1::2], strict=True))
        return None

    def _layout(self, roles: tuple[str, ...], trained: tuple[int, ...]) -> _Layout | None:
        chat = [{"role": role, "content": _PLACEHOLDER} for role in roles]
        (text, spans), *rewritten = render_turns(self._form, self._ending, chat, trained, RowNotes())
        if rewritten or text.count(_PLACEHOLDER) != len(chat):
            return None
        # Where a generation prompt holds more than a finished turn, the turn's own words decide where it starts.
        if not text.startswith(self._form.apply(chat[: trained[-1]], "")):
            return None
        counted = [(edge, text.count(_PLACEHOLDER, 0, edge)) for span in spans for edge in span]
        return _Layout(text.split(_PLACEHOLDER), [(edge - messages, messages) for edge, messages in counted])
