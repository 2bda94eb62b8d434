"""Encodes an environment's observation as the tokens that go between two of the model's turns.

A conversation that only grows is never rendered or tokenised again, so the sampled token ids stay as they were. The
chat template is applied to a dummy turn and the observation, and what follows the dummy is kept.
"""

import itertools
import re
from collections.abc import Sequence
from functools import cached_property

from rlhf.agent import Verbatim
from rlhf.data.chat import PromptFormat
from rlhf.environments.call_syntaxes import ToolCall
from rlhf.environments.tool_calls import QUESTION, chat_with_calls, writes_calls
from rlhf.errors import UserError
from rlhf.images.illustrated import Illustrated, Part, images_in, joined, parts_of
from rlhf.images.markers import MARKER, marker, with_tags, with_texts
from rlhf.images.processor import framed
from rlhf.reasoning import TAGS
from rlhf.types import Chat

# Placeholders that are rendered through the chat template, to find out what it writes around them.
_ANSWER, _OBSERVATION = "rlhf-answer", "rlhf-observed"
_ESCAPED, _SAMPLED = "rlhf-quoted-{}-", "rlhf-sampled-{}-"


class SampledText(Verbatim):
    """The text of one of the model's turns, with the ids that it was sampled as."""

    token_ids: list[int]

    @staticmethod
    def of(text: str, token_ids: list[int]) -> "SampledText":
        sampled = SampledText(text)
        sampled.token_ids = token_ids
        return sampled


class _IllustratedVerbatim(Illustrated, Verbatim):
    """A text with images that has no chat template round it."""


def verbatim(parts: Sequence[Part]) -> Verbatim:
    text = _IllustratedVerbatim.of(parts)
    return text if images_in(text) else Verbatim(text)


def without_roles(chat: Chat) -> list[Part]:
    """Returns the texts and images of some messages, with a line break between one message and the next."""
    return [part for message in chat for part in ("\n", *parts_of(message["content"]))][1:]


def as_messages(observation: str | Chat) -> Chat:
    """Returns an observation as chat messages. A plain text becomes the user's message."""
    return [{"role": "user", "content": joined(parts_of(observation))}] if isinstance(observation, str) else observation


class ObservationEncoder:
    """Turns observations into token ids, in the run's chat template."""

    def __init__(self, form: PromptFormat, eos_token_ids: Sequence[int]) -> None:
        self._form = form
        self._tokenizer = form.tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)
        # What a template writes for an image, and the first character of a marker, which no text may bring along.
        self._image_signs = [form.processor.image_token, MARKER.pattern[0]] if form.processor else []
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special_tokens = [*special, *(sign for sign in self._image_signs if sign not in special)]

    @cached_property
    def _writes_calls(self) -> bool:
        return writes_calls(self._form)

    def __call__(self, observation: str | Chat, is_closed: bool, origin: str = "An observation") -> list[int]:
        """Returns the ids to append to the model's turn. `is_closed` says that the turn ended with a sampled EOS."""
        if isinstance(observation, Verbatim):
            return self._encode_escaped(framed(self._escape(observation, self._image_signs), self._form.processor))
        if self._form.template is None:
            return self._encode_as_text(joined(without_roles(as_messages(observation))))
        messages = as_messages(observation)
        placeholders = [message | {"content": _OBSERVATION} for message in messages]
        frame = self._encode(self._render_after_turn(placeholders, origin).partition(_OBSERVATION)[0])
        escaped = list(map(self._escape_special_tokens, messages))
        token_ids = self._encode_escaped(self._render_after_turn(escaped, origin))
        # The template's way to finish the assistant's turn comes first, and ends in an EOS.
        end = next((position for position, token in enumerate(frame) if token in self._eos_token_ids), None)
        if end is None and any(message["role"] == "tool" for message in messages):
            raise UserError("The chat template puts no EOS after a tool call. Add its mark to generator.eos_token_ids.")
        return token_ids if end is None else token_ids[end + is_closed :]

    def whole(self, chat: Chat, origin: str) -> tuple[list[int], str]:
        """Returns the ids and the text of a whole chat, up to where the model is to answer.

        A turn that is a `SampledText` keeps its ids, unless the template has to see its reasoning.
        """
        sampled, messages = list[SampledText](), []
        for message in chat:
            content = message["content"]
            if isinstance(content, SampledText) and not any(tag in content for tag in TAGS.values()):
                messages.append(message | {"content": _SAMPLED.format(len(sampled))})
                sampled.append(content)
            else:
                messages.append(self._escape_special_tokens(message))
        first, *rest = re.split(_SAMPLED.format(r"(\d+)"), self._form.render(messages, origin))
        token_ids = self._encode_escaped(first)
        for number, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
            spelt = sampled[number].token_ids if number < len(sampled) else self._encode(_SAMPLED.format(number))
            token_ids += spelt + self._encode_escaped(after)
        return self._form.with_bos(token_ids), self.text(chat, origin)

    def trusted(self, content: str | Chat, origin: str) -> list[int]:
        """Returns the ids of an opening whose special tokens count."""
        return self._form.with_bos(self._encode_escaped(self._render(content, origin)))

    def text(self, content: str | Chat, origin: str) -> str:
        """Returns an opening in the chat template, with the model's image token for each image."""
        text = self._render(content, origin)
        if self._form.processor is not None:
            text = with_tags(text, self._form.processor.image_token)
        for sign in self._image_signs:
            text = text.replace(_ESCAPED.format(self._special_tokens.index(sign)), sign)
        return text

    def is_bare(self, content: str | Chat) -> bool:
        """Tells whether an opening gets no chat template round it."""
        return isinstance(content, Verbatim) or self._form.template is None or self._form.is_formatted(content)

    def _render(self, content: str | Chat, origin: str) -> str:
        escaped = with_texts(content, lambda text: self._escape(text, self._image_signs))
        if isinstance(content, str) and self.is_bare(content):
            return framed(escaped, self._form.processor)
        return self._form.render(escaped, origin)

    def _render_after_turn(self, messages: Chat, origin: str) -> str:
        """Returns what the template writes after the last words of an assistant's turn, if these messages follow."""
        names = [message.get("name", "tool") for message in messages if message["role"] == "tool"]
        earlier: Chat = [QUESTION, {"role": "assistant", "content": _ANSWER}]
        if names and self._writes_calls:
            earlier = chat_with_calls([ToolCall(name, {"text": _ANSWER}) for name in names])
            ids = (each["id"] for each in earlier[-1]["tool_calls"])
            messages = [each | {"tool_call_id": next(ids)} if each["role"] == "tool" else each for each in messages]
        text = self._form.apply([*earlier, *messages], origin)
        parts = text.split(_ANSWER, max(1, len(names)))
        if len(parts) == 1:
            raise UserError("data.chat_template leaves out earlier turns, so it can't hold an episode.")
        return parts[-1]

    def _escape_special_tokens(self, message: dict[str, str]) -> dict[str, str]:
        """Replaces special tokens with placeholders, since a tool's output may spell one and must not become one."""
        tokens = self._image_signs if isinstance(message["content"], Verbatim) else self._special_tokens
        if message["role"] == "assistant":
            tokens = [each for each in tokens if not any(tag.startswith(each) for tag in (*TAGS, *TAGS.values()))]
        return message | {"content": self._escape(message["content"], tokens)}

    def _escape(self, text: str, tokens: Sequence[str]) -> str:
        """Returns a text with a placeholder for each of these tokens, and a marker for each of its images."""

        def escaped(piece: str) -> str:
            for token in tokens:
                if token in piece:
                    piece = piece.replace(token, _ESCAPED.format(self._special_tokens.index(token)))
            return piece

        return "".join(escaped(part) if isinstance(part, str) else marker(part) for part in parts_of(text))

    def _encode_as_text(self, text: str) -> list[int]:
        """Encodes a text that has no template round it, and in which no special token counts."""
        pieces = (
            self._encode(part, as_text=True)
            if isinstance(part, str)
            else self._encode(framed(marker(part), self._form.processor))
            for part in parts_of(text)
        )
        return list(itertools.chain(*pieces))

    def _encode_escaped(self, text: str) -> list[int]:
        """Encodes rendered text, with each escaped special token spelt out as ordinary text."""
        first, *rest = re.split(_ESCAPED.format(r"(\d+)"), text)
        pieces = [self._encode(first)]
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            special = (
                self._special_tokens[int(number)]
                if int(number) < len(self._special_tokens)
                else _ESCAPED.format(number)
            )
            pieces += [self._encode(special, as_text=True), self._encode(after)]
        return list(itertools.chain(*pieces))

    def _encode(self, text: str, as_text: bool = False) -> list[int]:
        if not as_text:
            return self._form.encode_part(str(text))
        return list(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))
