"""Builds what the model reads at each turn of an episode, and gathers the turns into the sequences that are trained.

A context usually continues the one before, so an episode is one sequence. A new sequence begins when the history is
replaced, or when the chat template drops the reasoning of an earlier turn.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlhf.agent import Verbatim
from rlhf.data.chat import PromptFormat, detokenize
from rlhf.environments.observations import ObservationEncoder, SampledText, as_messages
from rlhf.errors import UserError
from rlhf.images.illustrated import illustrated, images_in
from rlhf.images.image import Image, by_id, measured
from rlhf.reasoning import TAGS, split_reasoning, tag_left_open
from rlhf.types import Chat, Completion, Episode, Prompt, StopReason, TokenSequence

REASONING = "reasoning_content"  # the key under which a message may hold its reasoning apart
_MARK = "rlhf-reasoned"
CLOSING_TAG = re.compile("|".join(map(re.escape, TAGS.values())))


@dataclass(frozen=True)
class Context:
    """All that the model has read and written in one conversation, up to some point."""

    token_ids: list[int]
    text: str  # of its opening
    chat: Chat | None  # the messages that it stands for. None if the chat template didn't make all of it
    room: int  # for more tokens
    open_tag: str  # of the reasoning that it ends in
    images: Sequence[Image]  # those whose ids are among its tokens
    reasonings: int = 0  # the number of turns whose reasoning it holds
    ending: StopReason | None = None  # of the model's turn, if it ends in one
    observed: Sequence[int] = ()  # the tokens of the observation, if it ends in one


@dataclass(frozen=True)
class ContextBuilder:
    """Makes each context from the one before. `max_tokens` limits what follows an opening."""

    form: PromptFormat
    encoder: ObservationEncoder
    context_length: int | None

    def of_prompt(self, prompt: Prompt, max_tokens: int) -> Context:
        chat, messages = None, as_messages(illustrated(prompt.content, prompt.images))
        with suppress(UserError):  # a row with tools or template arguments of its own can't be rendered again
            if self.form.template and self.encoder.text(messages, "") == prompt.text:
                chat = messages
        return Context(prompt.token_ids, prompt.text, chat, max_tokens, tag_left_open(prompt.text), prompt.images)

    def opening(self, content: str | Chat, max_tokens: int, origin: str, is_trusted: bool = False) -> Context:
        """Starts a conversation. A special token that is spelt in it stays text, unless it `is_trusted`."""
        chat, images = None if self.encoder.is_bare(content) else as_messages(content), images_in(content)
        _expect_room(images, self.context_length, origin, "the model's context")
        if chat is None or is_trusted:
            token_ids, text = self.encoder.trusted(content, origin), self.encoder.text(content, origin)
        else:
            token_ids, text = self.encoder.whole(chat, origin)
        room = min(max_tokens, self.context_length - len(token_ids)) if self.context_length else max_tokens
        reasonings = self._reasonings_shown(chat or []) or 0
        return Context(token_ids, text, chat, room, tag_left_open(text), images, reasonings)

    def after_turn(self, context: Context, turn: Completion, message: dict[str, Any] | None = None) -> Context:
        """Appends a turn of the model's. `message` is how a chat holds it, which by default is as its plain text."""
        text = detokenize(self.form.tokenizer, turn.spoken_ids, keep_special_tokens=True)
        message = message or {"role": "assistant", "content": SampledText.of(context.open_tag + text, turn.spoken_ids)}
        return replace(
            context,
            token_ids=context.token_ids + turn.token_ids.tolist(),
            chat=context.chat and [*context.chat, message],
            room=context.room - len(turn.token_ids),
            open_tag=split_reasoning(text, context.open_tag).open_tag,
            reasonings=context.reasonings + (_marked(message) is not message),
            ending=turn.stop_reason,
            observed=(),
        )

    def after_observation(self, context: Context, observation: str | Chat, max_tokens: int, origin: str) -> Context:
        """Appends an observation to the model's turn. The result has no room left if the observation doesn't fit."""
        images = images_in(observation)
        _expect_room(images, max_tokens, origin, "generator.max_new_tokens, which counts observations too,")
        between = self.encoder(observation, context.ending == "eos", origin)
        # An observation with no template round it, such as a search's result, may fall within the reasoning.
        is_inline = isinstance(observation, Verbatim) or self.form.template is None
        chat = None if is_inline or context.chat is None else [*context.chat, *as_messages(observation)]
        room = context.room - len(between)
        shown = self._reasonings_shown(chat) if chat and context.reasonings else None
        if chat and shown is not None and shown < context.reasonings:
            return replace(self.opening(chat, room, origin), observed=between)
        text = detokenize(self.form.tokenizer, between, keep_special_tokens=True)
        open_tag = tag_left_open(text, context.open_tag if is_inline and context.ending != "eos" else "")
        longer = replace(context, token_ids=context.token_ids + between, images=[*context.images, *images])
        return replace(longer, chat=chat, room=room, open_tag=open_tag, ending=None, observed=between)

    def _reasonings_shown(self, chat: Chat) -> int | None:
        """Returns how many turns' reasoning the template writes, or None if it refuses the chat."""
        if (marked := list(map(_marked, chat))) == chat:
            return 0
        with suppress(UserError):
            return self.form.apply(marked, "").count(_MARK)
        return None


def _expect_room(images: Sequence[Image], limit: int | None, origin: str, name: str) -> None:
    """Refuses an image that no episode has room for, since it would cut off every episode that shows it."""
    for image in images:
        if limit is not None and (count := measured(image).count) >= limit:
            raise UserError(
                f"{origin}: an image of {image.size[0]} x {image.size[1]} pixels can never fit. It takes {count} "
                f"tokens, and {name} is {limit}. Give it more room, or lower its resolution in "
                "model.processor_kwargs."
            )


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a turn of the model's with a mark in its reasoning, and any message without reasoning as it is."""
    if message["role"] != "assistant":
        return message
    if message.get(REASONING):
        return message | {REASONING: _MARK}
    content, count = CLOSING_TAG.subn(rf"{_MARK}\g<0>", message["content"] or "", count=1)
    return message | {"content": content} if count else message


@dataclass
class Transcript:
    """An episode as it is played: each of the model's turns with the context that it was sampled in."""

    turns: list[tuple[Context, Completion]] = field(default_factory=list)
    messages: Chat = field(default_factory=list)  # those turns and what came between them, for rewards and logs
    reward: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    opening: tuple[str | Chat, str] | None = None  # the content and text that took the prompt's place
    ending: StopReason = "length"

    def completion(self, prompt: Prompt, shared: int) -> Completion:
        """Returns the finished episode of a row's `prompt`. Its first `shared` tokens are those of all its group."""
        drafts: list[_Draft] = []
        for context, turn in self.turns:
            continued = (each for each in drafts if context.token_ids[: len(each.ids)] == each.ids)
            if (draft := max(continued, key=lambda each: len(each.ids), default=None)) is None:
                start, observed = (len(context.token_ids), context.observed) if drafts else (shared, ())
                drafts.append(draft := _Draft(start, observed))
            draft.mask += [False] * (len(context.token_ids) - len(draft.ids)) + [True] * len(turn.token_ids)
            draft.ids = context.token_ids + turn.token_ids.tolist()
            draft.turns.append(turn)
        token_ids = [token for each in drafts for token in (*each.observed, *each.ids[each.start :])]
        mask = [flag for each in drafts for flag in [False] * len(each.observed) + each.mask[each.start :]]
        sequences = [TokenSequence(np.array(each.ids, np.int64), np.array(each.mask)) for each in drafts]
        open_tag, images = self.turns[-1][0].open_tag, self._images_beyond(prompt)
        episode = Episode(mask, self.messages, self.reward, self.metrics, self.opening, open_tag, sequences, images)
        turns = [turn for draft in drafts for turn in draft.turns]
        logprobs, routes = [turn.logprobs for turn in turns], [each.routes for each in turns if each.routes is not None]
        return Completion(
            token_ids, np.concatenate(logprobs), self.ending, episode, np.concatenate(routes) if routes else None
        )

    def _images_beyond(self, prompt: Prompt) -> list[Image]:
        """Returns the images of the messages, and then those that only a context has, such as a replaced history's."""
        images = images_in(self.messages)
        listed = by_id([*(images_in(self.opening[0]) if self.opening else prompt.images), *images])
        read = by_id(image for context, _ in self.turns for image in context.images)
        return images + [image for image in read.values() if image.id not in listed]


@dataclass
class _Draft:
    """A sequence that turns may still continue. The completion lists `observed`, and then its ids from `start` on."""

    start: int
    observed: Sequence[int]
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    turns: list[Completion] = field(default_factory=list)
