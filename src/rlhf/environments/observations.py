"""Encodes an environment's observation as the tokens that go between two of the model's turns.

A conversation that only grows is never rendered or tokenised again, so the sampled token ids stay as they were. The
chat template is applied to a dummy turn and the observation, and what follows the dummy is kept.
"""

import itertools
import re
from collections.abc import Sequence
from functools import cached_property

from rlhf.agent import Observation, Verbatim
from rlhf.data.chat import PromptFormat
from rlhf.environments.call_syntaxes import ToolCall
from rlhf.environments.tool_calls import QUESTION, chat_with_calls, writes_calls
from rlhf.errors import UserError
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


def as_messages(observation: Observation) -> Chat:
    """Returns an observation as chat messages. A plain text becomes the user's message."""
    return [{"role": "user", "content": str(observation)}] if isinstance(observation, str) else observation


class ObservationEncoder:
    """Turns observations into token ids, in the run's chat template."""

    def __init__(self, form: PromptFormat, eos_token_ids: Sequence[int]) -> None:
        self._form = form
        self._tokenizer = form.tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)
        self._special_tokens = [
            token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special
        ]

    @cached_property
    def _writes_calls(self) -> bool:
        return writes_calls(self._form)

    def __call__(self, observation: Observation, is_closed: bool) -> list[int]:
        """Returns the ids to append to the model's turn. `is_closed` says that the turn ended with a sampled EOS."""
        if isinstance(observation, Verbatim):
            return self._encode(observation)
        if self._form.template is None:
            return self._encode("\n".join(message["content"] for message in as_messages(observation)), as_text=True)
        messages = as_messages(observation)
        placeholders = [message | {"content": _OBSERVATION} for message in messages]
        frame = self._encode(self._render_after_turn(placeholders).partition(_OBSERVATION)[0])
        token_ids = self._encode_escaped(self._render_after_turn(list(map(self._escape_special_tokens, messages))))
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
        return self._form.with_bos(token_ids), self._form.render(chat, origin)

    def _render_after_turn(self, messages: Chat) -> str:
        """Returns what the template writes after the last words of an assistant's turn, if these messages follow."""
        names = [message.get("name", "tool") for message in messages if message["role"] == "tool"]
        earlier: Chat = [QUESTION, {"role": "assistant", "content": _ANSWER}]
        if names and self._writes_calls:
            earlier = chat_with_calls([ToolCall(name, {"text": _ANSWER}) for name in names])
            ids = (each["id"] for each in earlier[-1]["tool_calls"])
            messages = [each | {"tool_call_id": next(ids)} if each["role"] == "tool" else each for each in messages]
        text = self._form.apply([*earlier, *messages], "An observation")
        parts = text.split(_ANSWER, max(1, len(names)))
        if len(parts) == 1:
            raise UserError("data.chat_template leaves out earlier turns, so it can't hold an episode.")
        return parts[-1]

    def _escape_special_tokens(self, message: dict[str, str]) -> dict[str, str]:
        """Replaces special tokens with placeholders, since a tool's output may spell one and must not become one."""
        if isinstance(content := message["content"], Verbatim):
            return message
        for number, special in enumerate(self._special_tokens):
            if message["role"] != "assistant" or not any(tag.startswith(special) for tag in (*TAGS, *TAGS.values())):
                content = content.replace(special, _ESCAPED.format(number))
        return message | {"content": content}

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
        encoded = self._tokenizer.encode(
            str(text), add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )
        return list(encoded)
