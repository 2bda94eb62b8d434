"""Finds a chat's turns with one pass of its template, where `turns` needs two for each turn.

The turns are found once for each sequence of roles, with a stand-in for every message. That layout serves a chat whose
text is just the layout with the chat's own words filled in.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from rlhf.data.chat import PromptFormat
from rlhf.data.loss_masks import Ending, Span, spanned_turns
from rlhf.data.skipping import Notes
from rlhf.types import Chat

_STAND_IN = "\ue000"  # one character, which no template writes


class _Layout(NamedTuple):
    frame: list[str]  # the template's own text, round the messages
    edges: list[tuple[int, int]]  # each start and end of a turn, as the frame's characters and the messages before it


class Layouts:
    def __init__(self, form: PromptFormat, ending: Ending) -> None:
        self._form, self._ending = form, ending
        self._layout_of = lru_cache(1024)(self._layout)

    def spanned(self, chat: Chat, trained: Sequence[int]) -> tuple[str, list[Span]] | None:
        """None for a chat that holds more than words, or whose words the template changes."""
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
        chat = [{"role": role, "content": _STAND_IN} for role in roles]
        (text, spans), *rewritten = spanned_turns(self._form, self._ending, chat, trained, Notes())
        if rewritten or text.count(_STAND_IN) != len(chat):
            return None
        # Where a generation prompt holds more than a finished turn, the turn's own words decide where it starts.
        if not text.startswith(self._form.apply(chat[: trained[-1]], "")):
            return None
        counted = [(edge, text.count(_STAND_IN, 0, edge)) for span in spans for edge in span]
        return _Layout(text.split(_STAND_IN), [(edge - messages, messages) for edge, messages in counted])
