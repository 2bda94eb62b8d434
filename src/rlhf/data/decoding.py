"""Turns the ids that a model sampled into the text that rewards and logs read."""

import functools
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import decoded
from rlhf.reasoning import TAGS

_ALL_TAGS = (*TAGS, *TAGS.values())


def reply_text(tokenizer: PreTrainedTokenizerBase, token_ids: list[int]) -> str:
    """Decodes a reply without its special tokens, except for those that open and close reasoning."""
    tags, others = _special_ids(tokenizer)
    if tags.isdisjoint(token_ids):
        return decoded(tokenizer, token_ids)
    return decoded(tokenizer, [each for each in token_ids if each not in others], special_too=True)


@functools.lru_cache(maxsize=4)
def _special_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[set[int], set[int]]:
    """Returns the ids of the special tokens that are reasoning tags, and the ids of the other special tokens."""
    special = set(tokenizer.all_special_ids)
    with suppress(NotImplementedError):  # Mistral's own tokenizer has no such table, and has listed them all
        special |= {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    spellings = {each: decoded(tokenizer, [each], special_too=True).strip() for each in special}
    # Gemma's opening tag is a special token and then a word.
    tags = {each for each, text in spellings.items() if text and any(tag.startswith(text) for tag in _ALL_TAGS)}
    return tags, special - tags
