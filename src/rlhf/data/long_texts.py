"""Tokenises very long texts a window at a time, since a tokenizer needs over 100 bytes for each character it is given.

Cutting a text changes only the tokens near the cut, so those are never relied on.
"""

import re
from collections.abc import Callable
from typing import Any

WINDOW = 1 << 18  # characters. A text that is no longer is always tokenised in one call
_MARGIN = 512  # the tokens next to a cut that it may have changed
_MAX_SHIFTS = 64
_SPACE_AND_MORE = re.compile(r"\s*+(.{0,100})", re.DOTALL)

_Encode = Callable[[str], Any]  # returns a tokenizers.Encoding
_Token = tuple[int, int, int]  # its id, and its start and end in the whole text


def shorten(text: str, limit: int | None, encode: Callable[[str], list[int]]) -> str:
    """Returns a beginning of the text that has well over `limit` tokens, or else the whole text.

    Tokens are counted, not estimated from characters, so a text that fits the limit always comes back whole.
    """
    if limit is None:
        return text
    size = max(WINDOW, 8 * limit)
    while size < len(text):
        # A special token can swallow any amount of space before it, so what follows the space comes along.
        after = _SPACE_AND_MORE.match(text, size)
        assert after is not None
        if len(encode(beginning := text[:size] + after[1])) > limit + _MARGIN:
            return beginning
        size *= 2
    return text


def encode_in_windows(encode: _Encode, text: str) -> list[int]:
    """Returns the ids of the whole text, from overlapping windows that are joined where their tokens agree.

    A window that can't be joined to the next is doubled.
    """
    ids: list[int] = []
    shared: dict[int, int] = {}  # one int object for each id, and not one for each token
    window, taken = _Window(encode, text, 0, WINDOW), 0
    while window.end < len(text):
        if (found := window.following()) is None:
            window = _Window(encode, text, window.start, 2 * window.end - window.start)
            continue
        settled = window.ids[taken:-_MARGIN]
        ids += map(shared.setdefault, settled, settled)
        window, taken = found
    ids += window.ids[taken:]
    return ids


class _Window:
    """The tokens of `text[start:end]`, tokenised without the rest of the text."""

    def __init__(self, encode: _Encode, text: str, start: int, end: int) -> None:
        self._encode, self._text, self.start, self.end = encode, text, start, end
        self._encoded = encode(text[start:end])
        self.ids: list[int] = self._encoded.ids

    def following(self) -> "tuple[_Window, int] | None":
        """Returns the next window, and the place in it of the first token of this window's margin."""
        if (count := len(self.ids)) < 6 * _MARGIN:
            return None
        seam = [self._token(place) for place in range(count - 2 * _MARGIN, count - _MARGIN)]
        latest = self._token(count - 3 * _MARGIN)[1]
        # In a long run of one character, only some starts give tokens that are in step with this window's.
        for start in range(latest, max(self.start, latest - _MAX_SHIFTS), -1):
            if _Window(self._encode, self._text, start, self.end)._place_after(seam) is not None:
                window = _Window(self._encode, self._text, start, self.end + WINDOW)
                return None if (place := window._place_after(seam)) is None else (window, place)
        return None

    def _token(self, place: int) -> _Token:
        start, end = self._encoded.token_to_chars(place)
        return self.ids[place], self.start + start, self.start + end

    def _place_after(self, seam: list[_Token]) -> int | None:
        """Returns the index just after the `seam` tokens in this window, or None if it tokenises them otherwise."""
        tokens = [self._token(place) for place in range(min(len(self.ids), 3 * _MARGIN))]
        places = (at + len(seam) for at, token in enumerate(tokens) if token == seam[0])
        return next((end for end in places if tokens[end - len(seam) : end] == seam), None)
