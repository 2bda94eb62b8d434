"""Encodes a prompt and its response as one text, in the format that `reward.model.text` names."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rlhf.data.chat import PromptFormat, as_text
from rlhf.data.conversations import as_chat
from rlhf.data.loss_masks import turn_ending
from rlhf.errors import UserError, first_line
from rlhf.images.image import Image
from rlhf.images.processor import framed
from rlhf.models.classifier import ClassifierFiles
from rlhf.models.multimodal import takes_images
from rlhf.reasoning import split_reasoning, tag_left_open
from rlhf.rewards.model_inputs.images import last_tokens, measured_by, with_image_places
from rlhf.types import Chat, Completion, Response

TextFormat = Literal["auto", "chat", "transcript", "plain", "joined", "response"]


@dataclass(frozen=True)
class TextEncoder:
    """Turns a response into the ids of a reward model's own tokenizer."""

    key: str  # the entry's place in the settings, such as "reward.model", for errors
    files: ClassifierFiles
    text: TextFormat
    is_decoder: bool
    shares_vocabulary: bool  # with the policy
    answer_only: bool

    def __post_init__(self) -> None:
        self.files.tokenizer.truncation_side = "left"
        if self.text == "chat" and not self.files.tokenizer.chat_template:
            raise UserError(f"{self.key}.text=chat: the model has no chat template. Choose plain.")

    @cached_property
    def form(self) -> PromptFormat:
        """The format in which `algorithm=reward_model` and its kin encode the texts that they train on."""
        return self._chat_form if self.text == "chat" else self._bare_form

    @cached_property
    def _chat_form(self) -> PromptFormat:
        arguments = self.files.input_format.get("arguments", {})
        return PromptFormat(self.files.tokenizer, "auto", arguments, self.files.processor)

    @cached_property
    def _bare_form(self) -> PromptFormat:
        return PromptFormat(self.files.tokenizer, "none", {}, self.files.processor)

    def images(self, response: Response) -> tuple[Image, ...]:
        """Returns the images that the ids from `encode` may show."""
        return measured_by(self.files.processor, response) if self.text != "response" else ()

    def encode(self, response: Response, limit: int | None = None) -> list[int]:
        """Returns the ids to score. With a `limit`, only that many are kept, from the end."""
        images = self.images(response)
        response = with_image_places(response, self._bare_form) if response.images else response
        prompt, tokenizer, kind, processor = response.prompt, self.files.tokenizer, self.text, self.files.processor
        if kind == "auto":
            kind = "chat" if tokenizer.chat_template and not _had_no_template(response) else "plain"
            kind = "transcript" if self.files.has_custom_head and response.decode and not self.answer_only else kind
        if self.answer_only:
            response = _without_reasoning(response)
        elif kind != "transcript" and response.open_tag and not tag_left_open(as_text(prompt.content)):
            # The policy's template wrote the tag, and without it the reasoning would read as an answer.
            response = _with_text(response, response.turns[:-1], response.open_tag + response.text)
        if kind == "transcript" and images and not (self.shares_vocabulary and list(images) == response.images):
            raise UserError(
                f"{self.key}.text: a transcript with images needs a policy with the same tokenizer and processor. "
                "Choose chat."
            )
        if kind == "transcript" and self.shares_vocabulary and self.is_decoder:
            # The model would take a placeholder that was sampled for a part of an image.
            sampled = processor.placeholder if processor and images else None
            kept = [each for each in response.all_token_ids if each != sampled and (each >= 0 or images)]
            return last_tokens(kept, limit, images)
        if kind == "joined" or (kind == "chat" and self.files.input_format and self.form.is_formatted(prompt.content)):
            closing = "".join(turn_ending(self.form)[:2]) if kind == "chat" else ""
            text = framed(as_text(prompt.content) + _turns_text(response) + closing, processor)
            return last_tokens(self.form.encode([text])[0], limit, images)
        if kind == "chat":
            text = self._apply_template(response)
        elif kind == "transcript":
            text = response.transcript
        else:
            text = response.text if kind == "response" else framed(_plain_text(response), processor)
        if images:
            return last_tokens(
                (self._chat_form if kind == "chat" else self._bare_form).encode([text])[0], limit, images
            )
        truncation: dict[str, Any] = {"truncation": limit is not None, "max_length": limit, "verbose": False}
        has_special_tokens = kind == "chat" or (kind == "transcript" and self.is_decoder)
        ids: list[int] = tokenizer.encode(text, add_special_tokens=not has_special_tokens, **truncation)
        return ids

    def _apply_template(self, response: Response) -> str:
        try:
            if takes_images(self.files.config):  # its template may read a message only as a list of parts
                return self._chat_form.apply(_conversation(response), "", is_prompt=False)
            arguments = self.files.input_format.get("arguments", {})
            return str(self.files.tokenizer.apply_chat_template(_conversation(response), tokenize=False, **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"{self.key}: its chat template failed on {response.prompt.origin}: {first_line(error)}\n"
                f"Choose another {self.key}.text."
            ) from error


def _without_reasoning(response: Response) -> Response:
    """Returns the response with the reasoning removed from each of the model's turns."""
    earlier = [
        turn | {"content": split_reasoning(turn["content"]).answer} if turn["role"] == "assistant" else turn
        for turn in response.turns[:-1]
    ]
    return _with_text(response, earlier, response.answer)


def _with_text(response: Response, earlier_turns: Chat, text: str) -> Response:
    """Returns the response with `text` as its last turn, after `earlier_turns` if it is an episode."""
    old = response.completion
    episode = old.episode and replace(old.episode, turns=[*earlier_turns, old.episode.turns[-1] | {"content": text}])
    return replace(response, text=text, completion=Completion(old.token_ids, old.logprobs, old.stop_reason, episode))


def _turns_text(response: Response) -> str:
    return "".join(turn["content"] for turn in response.turns)


def _conversation(response: Response) -> Chat:
    """Returns the prompt and the response as one list of messages."""
    *earlier, last = as_chat(response.prompt.content, "user")
    if last["role"] == "assistant":  # the response goes on with a turn that the prompt began
        first, *later = response.turns
        return [*earlier, last | {"content": (last["content"] or "") + first["content"]}, *later]
    return [*earlier, last, *response.turns]


def _had_no_template(response: Response) -> bool:
    """Returns whether the policy is known to have seen the prompt with no chat template round it."""
    return response.decode is not None and response.prompt.text == response.prompt.content


def _plain_text(response: Response) -> str:
    """Joins prompt and response with no template: directly after a bare prompt, and otherwise a line a turn."""
    if _had_no_template(response):
        return response.prompt.text + _turns_text(response)
    return "\n".join(str(turn["content"]) for turn in _conversation(response))
