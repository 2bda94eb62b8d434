"""Reads a response as one text, in the tokens of a reward model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rlhf.data.chat import PromptFormat, as_text
from rlhf.data.conversations import as_chat
from rlhf.data.loss_masks import turn_ending
from rlhf.errors import UserError, first_line
from rlhf.models.classifier import ClassifierFiles
from rlhf.reasoning import split_reasoning, tag_left_open
from rlhf.types import Chat, Response

TextFormat = Literal["auto", "chat", "transcript", "plain", "joined", "response"]


@dataclass(frozen=True)
class TextEncoder:
    key: str
    files: ClassifierFiles
    text: TextFormat
    is_decoder: bool
    shares_tokens: bool  # with the policy
    answer_only: bool

    def __post_init__(self) -> None:
        self.files.tokenizer.truncation_side = "left"
        if self.text == "chat" and not self.files.tokenizer.chat_template:
            raise UserError(f"{self.key}.text=chat: the model has no chat template. Choose plain.")

    @cached_property
    def form(self) -> PromptFormat:
        """In which `algorithm=reward_model` and its kin would have read the text."""
        if self.text == "chat":
            return PromptFormat(self.files.tokenizer, "auto", self.files.input_format.get("arguments", {}))
        return PromptFormat(self.files.tokenizer, "none", {})

    def encode(self, response: Response, limit: int | None = None) -> list[int]:
        """A limit keeps the end."""
        prompt, tokenizer, kind = response.prompt, self.files.tokenizer, self.text
        if kind == "auto":
            kind = "chat" if tokenizer.chat_template and not _is_bare(response) else "plain"
            kind = "transcript" if self.files.has_custom_head and response.decode and not self.answer_only else kind
        if self.answer_only:
            response = _without_reasoning(response)
        elif kind != "transcript" and response.open_tag and not tag_left_open(as_text(prompt.content)):
            # The policy's template wrote the tag, and without it the reasoning would read as an answer.
            response = _rewritten(response, response.turns[:-1], response.open_tag + response.text)
        if kind == "transcript" and self.shares_tokens and self.is_decoder:
            return (prompt.token_ids + response.completion.token_ids)[-(limit or 0) :]
        if kind == "joined" or (kind == "chat" and self.files.input_format and self.form.is_formatted(prompt.content)):
            closing = "".join(turn_ending(self.form)[:2]) if kind == "chat" else ""
            return self.form.encode([as_text(prompt.content) + _spoken(response) + closing])[0][-(limit or 0) :]
        if kind == "chat":
            text = self._in_template(response)
        elif kind == "transcript":
            text = response.transcript
        else:
            text = response.text if kind == "response" else _plain(response)
        cutting: dict[str, Any] = {"truncation": limit is not None, "max_length": limit, "verbose": False}
        has_its_marks = kind == "chat" or (kind == "transcript" and self.is_decoder)
        ids: list[int] = tokenizer.encode(text, add_special_tokens=not has_its_marks, **cutting)
        return ids

    def _in_template(self, response: Response) -> str:
        try:
            arguments = self.files.input_format.get("arguments", {})
            return str(self.files.tokenizer.apply_chat_template(_chat(response), tokenize=False, **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"{self.key}: its chat template failed on {response.prompt.origin}: {first_line(error)}\n"
                f"Choose another {self.key}.text."
            ) from error


def _without_reasoning(response: Response) -> Response:
    earlier = [
        turn | {"content": split_reasoning(turn["content"]).answer} if turn["role"] == "assistant" else turn
        for turn in response.turns[:-1]
    ]
    return _rewritten(response, earlier, response.answer)


def _rewritten(response: Response, earlier_turns: Chat, text: str) -> Response:
    episode = response.completion.episode
    episode = episode and replace(episode, turns=[*earlier_turns, episode.turns[-1] | {"content": text}])
    return replace(response, text=text, completion=replace(response.completion, episode=episode))


def _spoken(response: Response) -> str:
    return "".join(turn["content"] for turn in response.turns)


def _chat(response: Response) -> Chat:
    *earlier, last = as_chat(response.prompt.content, "user")
    if last["role"] == "assistant":  # the response goes on with a turn that the prompt began
        first, *later = response.turns
        return [*earlier, last | {"content": (last["content"] or "") + first["content"]}, *later]
    return [*earlier, last, *response.turns]


def _is_bare(response: Response) -> bool:
    """Whether the policy is known to have seen the prompt with no template round it."""
    return response.decode is not None and response.prompt.text == response.prompt.content


def _plain(response: Response) -> str:
    """A response goes straight on from a bare prompt. The turns of a chat get a line each."""
    if _is_bare(response):
        return response.prompt.text + _spoken(response)
    return "\n".join(str(turn["content"]) for turn in _chat(response))
