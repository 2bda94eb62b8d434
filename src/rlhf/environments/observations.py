"""Makes the tokens that stand between two of the model's turns. What it sampled is never rendered again."""

import itertools
import re
from collections.abc import Sequence

from rlhf.agent import Observation, Verbatim
from rlhf.data.chat import PromptFormat
from rlhf.environments.tool_calls import QUESTION, ToolCall, calling
from rlhf.errors import UserError
from rlhf.types import Chat

_ANSWER, _OBSERVED = "rlhf-answer", "rlhf-observed"
_QUOTED = "rlhf-quoted-{}-"


def as_messages(observation: Observation) -> Chat:
    return [{"role": "user", "content": str(observation)}] if isinstance(observation, str) else observation


class ObservationEncoder:
    def __init__(self, form: PromptFormat, eos_token_ids: Sequence[int]) -> None:
        self._form = form
        self._tokenizer = form.tokenizer
        self._eos_token_ids = frozenset(eos_token_ids)
        self._specials = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    def __call__(self, observation: Observation, is_closed: bool) -> list[int]:
        """`is_closed` if the model has ended its turn with an EOS of its own."""
        if isinstance(observation, Verbatim):
            return self._encode(observation)
        if self._form.template is None:
            return self._encode("\n".join(message["content"] for message in as_messages(observation)), as_text=True)
        messages = as_messages(observation)
        blanks = [message | {"content": _OBSERVED} for message in messages]
        frame = self._encode(self._following(blanks).partition(_OBSERVED)[0])
        token_ids = self._encode_quoting(self._following([self._quoted(message) for message in messages]))
        # The template's way to finish the assistant's turn comes first, and ends in an EOS.
        end = next((place for place, token in enumerate(frame) if token in self._eos_token_ids), None)
        if end is None and any(message["role"] == "tool" for message in messages):
            raise UserError("The chat template puts no EOS after a tool call. Add its mark to generator.eos_token_ids.")
        return token_ids if end is None else token_ids[end + is_closed :]

    def _following(self, messages: Chat) -> str:
        """What the template writes after the last words of an assistant's turn, for these messages."""
        names = [message.get("name", "tool") for message in messages if message["role"] == "tool"]
        earlier: Chat = [QUESTION, {"role": "assistant", "content": _ANSWER}]
        if names:
            earlier = calling([ToolCall(name, {"text": _ANSWER}) for name in names])
            ids = (each["id"] for each in earlier[-1]["tool_calls"])
            messages = [each | {"tool_call_id": next(ids)} if each["role"] == "tool" else each for each in messages]
        text = self._form.apply([*earlier, *messages], "An observation")
        parts = text.split(_ANSWER, max(1, len(names)))
        if len(parts) == 1:
            raise UserError("data.chat_template leaves out earlier turns or tool calls, so it can't hold an episode.")
        return parts[-1]

    def _quoted(self, message: dict[str, str]) -> dict[str, str]:
        """A tool's output may spell a special token, and must not become one."""
        content = message["content"]
        for number, special in enumerate(self._specials):
            content = content.replace(special, _QUOTED.format(number))
        return message | {"content": content}

    def _encode_quoting(self, text: str) -> list[int]:
        first, *rest = re.split(_QUOTED.format(r"(\d+)"), text)
        pieces = [self._encode(first)]
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            special = self._specials[int(number)] if int(number) < len(self._specials) else _QUOTED.format(number)
            pieces += [self._encode(special, as_text=True), self._encode(after)]
        return list(itertools.chain(*pieces))

    def _encode(self, text: str, as_text: bool = False) -> list[int]:
        encoded = self._tokenizer.encode(
            str(text), add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )
        return list(encoded)
