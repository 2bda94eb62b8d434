"""Splits a response after each sentence or clause, so that a reward model can score it part by part."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import reply_text
from rlhf.types import Completion, Response

Granularity = Literal["response", "sentence", "subsentence"]

_MIN_WORDS = 5  # on either side of a cut within a sentence
# A full stop ends nothing after an initial, a title or a list's number, nor before a small letter.
_NO_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)(?<!^\d)(?<!^\d\d)"
_SENTENCE_END = re.compile(
    rf"""(?:{_NO_ABBREVIATION}\.|[!?])["')\]]*(?=\s++[^a-z])|[\u3002\uff01\uff1f]|\S(?=[ \t]*\n)""", re.MULTILINE
)
_PAUSE = re.compile(r"[,;!?](?=\s)")


def segment_ends(text: str, granularity: Granularity) -> Iterator[int]:
    """Yields the offset in `text` at which each segment but the last ends."""
    start, length = 0, len(text.rstrip())
    for end in [*(found.end() for found in _SENTENCE_END.finditer(text) if found.end() < length), length]:
        for pause in _PAUSE.finditer(text, start, end) if granularity == "subsentence" else ():
            if min(len(text[start : pause.end()].split()), len(text[pause.end() : end].split())) >= _MIN_WORDS:
                yield (start := pause.end())
        if end < length:
            yield (start := end)


def count_tokens_until(response: Response, end: int, tokenizer: PreTrainedTokenizerBase) -> int:
    """Returns how many sampled tokens it takes to spell the response's text as far as the offset `end`.

    Texts are compared and not their lengths, because half of a character decodes to a replacement character.
    """
    token_ids, prefix = response.completion.token_ids.tolist(), response.text[:end]
    return bisect_left(
        range(len(token_ids)), True, key=lambda n: reply_text(tokenizer, token_ids[:n]).startswith(prefix)
    )


def segment_prefixes(
    response: Response, granularity: Granularity, tokenizer: PreTrainedTokenizerBase
) -> list[Response]:
    """Returns the response cut off after each sampled token that completes a segment, other than its last token."""
    token_ids = response.completion.token_ids.tolist()
    counts = {count_tokens_until(response, end, tokenizer) for end in segment_ends(response.text, granularity)}
    return [
        replace(response, completion=Completion(token_ids[:n], [], "length"), text=reply_text(tokenizer, token_ids[:n]))
        for n in sorted(counts - {len(token_ids)})
    ]
