"""Turns a prompt, text or chat, into the text and token ids that the model sees."""

import copy
import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from rlhf.data import long_texts, values
from rlhf.errors import UserError, first_line, missing_file
from rlhf.images.image import Image
from rlhf.images.markers import MARKER, TAG, Content, as_parts, with_markers
from rlhf.images.processor import Processor, framed
from rlhf.reasoning import TAGS
from rlhf.types import Chat

_PLACEHOLDER = "rlhf-placeholder"
_ALL_TAGS = (*TAGS, *TAGS.values())


def detokenize(tokenizer: PreTrainedTokenizerBase, token_ids: list[int], keep_special_tokens: bool = False) -> str:
    """Decodes token ids to exactly the text that they spell, without transformers' clean-up of spaces.

    The ids of images spell nothing.
    """
    spelt = [each for each in token_ids if each >= 0]
    return str(tokenizer.decode(spelt, skip_special_tokens=not keep_special_tokens, clean_up_tokenization_spaces=False))


def reply_text(tokenizer: PreTrainedTokenizerBase, token_ids: list[int]) -> str:
    """Decodes a reply without its special tokens, except for those that open and close reasoning."""
    tags, others = _special_ids(tokenizer)
    if tags.isdisjoint(token_ids):
        return detokenize(tokenizer, token_ids)
    return detokenize(tokenizer, [each for each in token_ids if each not in others], keep_special_tokens=True)


@lru_cache(maxsize=4)
def _special_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[set[int], set[int]]:
    """Returns the ids of the special tokens that are reasoning tags, and the ids of the other special tokens."""
    special = set(tokenizer.all_special_ids)
    with suppress(NotImplementedError):  # Mistral's own tokenizer has no such table, and has listed them all
        special |= {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    spellings = {each: detokenize(tokenizer, [each], keep_special_tokens=True).strip() for each in special}
    # Gemma's opening tag is a special token and then a word.
    tags = {each for each, text in spellings.items() if text and any(tag.startswith(text) for tag in _ALL_TAGS)}
    return tags, special - tags


def as_text(content: str | Chat) -> str:
    """Returns a prompt as plain text, a chat as "role: content" paragraphs, for a model without a chat template."""
    if isinstance(content, str):
        return content
    return "\n\n".join(f"{message['role']}: {message.get('content') or ''}" for message in content)


class PromptFormat:
    """A tokenizer with its chat template and the template's arguments, which together turn a prompt into tokens.

    `template` is `data.chat_template`: "auto", "none" or a file. A template from a file replaces the tokenizer's own,
    so the trained model is saved with it. With a `processor`, texts may hold the markers of images.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str,
        arguments: Mapping[str, Any],
        processor: Processor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self._needs_parts = False
        self._arguments = dict(arguments)
        self.is_models_own = template == "auto"
        if template not in ("auto", "none"):
            path = Path(template).expanduser()
            if not path.is_file():
                raise missing_file("data.chat_template (auto, none or a file)", path)
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        self.template = None if template == "none" else tokenizer.chat_template or None
        if self.template is None:
            if arguments:
                raise UserError("data.chat_template_kwargs is set, but no chat template is in use. Remove it.")
            self._bos = self._bos_of(tokenizer.encode("a"))
            return
        example = self._example()
        before, found, after = example.rpartition(_PLACEHOLDER)
        if not found:
            raise UserError("data.chat_template: this template leaves out the user's message. Give another.")
        self._bos = self._bos_of(self.encode_part(example))
        self._openers = tuple(token for token in tokenizer.get_added_vocab() if token.strip() and token in before)
        self._closer = after.strip()

    def _example(self) -> str:
        """Renders one question. Some multimodal templates read a message only as a list of parts."""
        question = [{"role": "user", "content": _PLACEHOLDER}]
        with suppress(UserError):
            if _PLACEHOLDER in (text := self.apply(question, "")):
                return text
        self._needs_parts = True
        return self.apply(question, "data.chat_template")

    def _bos_of(self, token_ids: list[int]) -> list[int]:
        return token_ids[:1] if token_ids[0] == self.tokenizer.bos_token_id else []

    def with_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Returns a copy that passes more arguments to the chat template, such as one row's tools."""
        other = copy.copy(self)
        other._arguments = self._arguments | dict(arguments)
        vars(other).pop("digest", None)
        return other

    @cached_property
    def bare(self) -> "PromptFormat":
        """The same tokenizer without a chat template, for plain text."""
        return PromptFormat(self.tokenizer, "none", {}, self.processor)

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides which tokens a text becomes."""
        tokenizer, core = self.tokenizer, getattr(self.tokenizer, "backend_tokenizer", None)
        today = date.today() if "strftime_now" in str(self.template) else None
        state = sorted(tokenizer.get_vocab().items()) if core is None else core.to_str()
        parts = type(tokenizer).__name__, state, tokenizer.special_tokens_map, self.template, self._arguments, today
        return hashlib.sha256(repr((parts, self.processor and self.processor.digest)).encode()).hexdigest()

    @property
    def shows_tools(self) -> bool:
        """Whether every prompt is given tools through the template's arguments."""
        return "tools" in self._arguments

    def is_formatted(self, content: str | Chat) -> bool:
        """Tells whether this is text that has been through the chat template already."""
        if self.template is None or not isinstance(content, str):
            return False
        # A closer as short as ":" would match ordinary questions.
        closed = len(self._closer) > 3 and content.rstrip().endswith(self._closer)
        return closed or content.lstrip().startswith(self._openers)

    def with_images(self, content: Content, images: Sequence[Image]) -> Content:
        """Puts the markers of images in a prompt, at each `<image>` or else before the first user's text.

        A text that goes through no template may instead have what the template would have written for an image.
        """
        is_bare = isinstance(content, str) and (self.template is None or self.is_formatted(content))
        if not (is_bare and self.processor):
            return with_markers(content, images)
        if TAG not in content and self.processor.image_token in content:
            return with_markers(content, images, self.processor.image_token)
        if images and TAG not in content and self.template is not None:
            raise UserError(f"it is in the chat template already, so its images need their places marked by {TAG}.")
        return framed(with_markers(str(content), images), self.processor)  # type: ignore[return-value]

    def render(self, content: str | Chat, origin: str) -> str:
        """Returns the text that the model sees for a prompt. `origin` names the row in errors."""
        if isinstance(content, str):
            if self.template is None or self.is_formatted(content):
                return content
            content = [{"role": "user", "content": content}]
        if self.template is None:
            raise _error(origin, "the prompt is a chat, but no chat template is in use. Set data.chat_template.")
        return self.apply(content, origin)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenises whole texts, each with a BOS token if the model expects one."""
        return [self.with_bos(self.encode_part(text)) for text in texts]

    def with_bos(self, token_ids: list[int]) -> list[int]:
        """Puts a BOS token in front of the ids if the model expects one and they lack it."""
        return token_ids if token_ids[:1] == self._bos else self._bos + token_ids

    def encode_part(self, text: str) -> list[int]:
        """Tokenises a part of a text, adding no special tokens."""
        if self.processor is not None and MARKER.search(text):
            return self.processor.with_image_ids(self._encode(self.processor.expanded(text)), text)
        if len(text) > long_texts.WINDOW and hasattr(self.tokenizer, "backend_tokenizer"):
            return long_texts.encode_in_windows(lambda part: self._encoded(part)[0], text)
        return self._encode(text)

    def shorten(self, text: str, limit: int | None) -> str:
        """Returns the text or, if it is huge and over `limit` tokens, a beginning of it that is over the limit too."""
        return long_texts.shorten(text, limit, self._encode)

    def _encode(self, text: str) -> list[int]:
        encoded: list[int] = self._encoded(text)["input_ids"][0]
        return encoded

    def _encoded(self, text: str) -> Any:
        return self.tokenizer([text], add_special_tokens=False, verbose=False)

    def apply(self, chat: Chat, origin: str, is_prompt: bool = True) -> str:
        """Applies the chat template, and returns the text.

        With `is_prompt`, the text ends where the assistant is to start a turn, or to continue the chat's last one.
        """
        begun = chat[-1]["role"] == "assistant"
        arguments: dict[str, Any] = self._arguments | {"add_generation_prompt": is_prompt and not begun}
        arguments["continue_final_message"] = is_prompt and begun
        markers = [found[0] for each in chat for found in self._markers_in(each)]
        if markers or self._needs_parts:
            chat = [self._in_parts(each) for each in chat]
        try:
            text = self.tokenizer.apply_chat_template(chat, tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise _error(origin, f"the chat template failed: {first_line(error)}") from error
        assert isinstance(text, str)
        text = values.as_text(text, "the chat")  # tools and calls haven't been checked yet
        return self._with_markers_back(text, markers, origin) if markers else text

    def _markers_in(self, message: dict[str, Any]) -> list[re.Match[str]]:
        return list(MARKER.finditer(message.get("content") or "")) if self.processor else []

    def _in_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        if not (self._needs_parts or self._markers_in(message)):
            return message
        return message | {"content": as_parts(message.get("content") or "")}

    def _with_markers_back(self, text: str, markers: list[str], origin: str) -> str:
        """Replaces what the template has written for each image by that image's marker."""
        assert self.processor is not None
        pieces = text.split(token := self.processor.image_token)
        if len(pieces) != len(markers) + 1:
            raise _error(
                origin,
                f"the chat template doesn't show its images ({len(pieces) - 1} of {token} for {len(markers)} images). "
                f"Put images in the user's messages, keep {token} out of the text, and use a template for images.",
            )
        return "".join(map(str.__add__, pieces, [*markers, ""]))


def _error(origin: str, fault: str) -> UserError:
    return UserError(f"{origin}: {fault}" if origin else fault)
