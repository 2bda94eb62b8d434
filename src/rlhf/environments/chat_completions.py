"""Answers an agent's calls with the model that is trained, and records them as its episode's turns.

A request brings the whole conversation as text. If it starts with an earlier request and our reply to that, it
continues their token ids, and only its further messages are tokenised. Any other request opens a new sequence.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from rlhf.data.chat import PromptFormat, detokenize, reply_text
from rlhf.data.tool_fallback import ToolFallback
from rlhf.environments.base import EnvironmentSettings
from rlhf.environments.call_syntaxes import ToolCall
from rlhf.environments.contexts import CLOSING_TAG, REASONING, Context, ContextBuilder, Transcript
from rlhf.environments.message_parts import PartsReader
from rlhf.environments.observations import ObservationEncoder, SampledText, as_messages
from rlhf.environments.openai_api import ApiError, ChatRequest, Json, completion_body
from rlhf.environments.players import EpisodeSpec, after_last_turn
from rlhf.environments.tool_calls import Parser, parser_for, tagged_json_parser
from rlhf.errors import UserError
from rlhf.generators.base import SamplingSettings
from rlhf.images.illustrated import images_in, keeping_images, parts_of
from rlhf.images.image import by_id
from rlhf.reasoning import split_reasoning
from rlhf.seeds import derive_seed
from rlhf.types import Chat, Completion

log = logging.getLogger(__name__)

_MOST_FORMATS = 256
_TRAILING_TAGS = re.compile(r"(\s*(<[^<>\s]+>|\[[A-Z_]+\]))*\s*\Z")


@dataclass(frozen=True)
class _Format:
    """The chat template with one request's tools and arguments."""

    contexts: ContextBuilder
    tools: list[Json]
    parse: Parser | None


@dataclass
class ChatCompletions:
    """What all of a run's conversations share: the chat template, the limits, and which warnings have been given."""

    settings: EnvironmentSettings
    form: PromptFormat
    sampling: SamplingSettings
    eos_token_ids: Sequence[int]
    context_length: int | None
    reader: PartsReader
    _formats: dict[str, _Format] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.form.template is None:
            raise UserError("An agent sends chats, but no chat template is in use. Give one in data.chat_template.")

    @cached_property
    def fallback(self) -> ToolFallback:
        return ToolFallback(self.form)

    def rewrite(self, chat: Chat, tools: list[Json] | None) -> Chat:
        """Writes into the messages whatever the chat template would leave out of tools, calls and results."""
        return keeping_images(partial(self.fallback.rewrite, tools=tools), chat)

    def format_for(self, request: ChatRequest) -> tuple[str, _Format]:
        """Returns the format that a request asks for, with a key that is equal only for equal formats."""
        tools, arguments = request.schemas, request.chat_template_kwargs or {}
        if (key := json.dumps([tools, arguments])) not in self._formats:
            if len(self._formats) == _MOST_FORMATS:
                self._formats.clear()
            form = self.form.with_arguments(arguments)
            parse = None
            if tools:
                parse = parser_for(form, tools) if self.fallback.shows_tools else tagged_json_parser(tools)
                form = form.with_arguments({"tools": tools})
            contexts = ContextBuilder(form, ObservationEncoder(form, self.eos_token_ids), self.context_length)
            self._formats[key] = _Format(contexts, tools, parse)
        return key, self._formats[key]

    def warn_of_unheeded(self, request: ChatRequest) -> None:
        for name in set(request.unheeded(self.sampling.temperature, self.sampling.top_p)) - self._warned:
            self._warned.add(name)
            log.warning("The agent's %s is ignored: what is trained on is sampled by the run's `generator` keys.", name)


@dataclass(frozen=True)
class _Reply:
    """One choice that an agent was given, with the conversation that it ends."""

    format_key: str
    chat: list[str]  # the `_identity` of each message, this one included
    context: Context
    text: SampledText


class Conversations:
    """The calls of one episode."""

    def __init__(self, shared: ChatCompletions, spec: EpisodeSpec) -> None:
        self._shared = shared
        self._spec = spec
        self._refusals: list[ApiError] = []  # of calls that wanted more turns or tokens
        self._is_at_limit = False  # whether the latest call was one of those
        self._replies: list[_Reply] = []
        self._images = by_id(spec.prompt.images)  # each request brings the earlier ones again
        self._calls = Counter[int]()  # by a hash of their contexts
        self._turns: list[tuple[tuple[int, int, int], Context, Completion, Chat]] = []

    async def answer(self, request: ChatRequest) -> Json:
        """Samples a reply, or raises an `ApiError`."""
        settings = self._shared.settings
        self._shared.warn_of_unheeded(request)
        try:
            chat = await self._read(request)
            key, form = self._shared.format_for(request)
            context = self._context_of(chat, key, form)
        except UserError as error:
            raise ApiError(str(error), "invalid_value", "messages") from error
        refusal = self._refusal_at_a_limit(context)
        self._is_at_limit = refusal is not None
        if refusal is not None:
            self._refusals.append(refusal)
            raise refusal
        # Seeds follow from what is asked, since calls that are made together arrive in any order.
        self._calls[asked := derive_seed(*context.token_ids)] += 1
        seed, answered = derive_seed(self._spec.seed, asked, self._calls[asked]), len(self._turns)
        limits = context.room, settings.max_turn_tokens, request.max_completion_tokens, request.max_tokens
        stop = [*request.stop_texts, *self._shared.sampling.stop]
        seeds = [derive_seed(seed, choice) for choice in range(request.n or 1)]
        turns = await self._spec.generate(context.token_ids, seeds, min(filter(None, limits)), stop, context.images)
        choices = []
        for number, turn in enumerate(turns):
            text = reply_text(form.contexts.form.tokenizer, turn.spoken_ids)
            heard = after_last_turn(chat) if number == 0 else []
            self._turns.append(
                ((answered, seed, number), context, turn, [*heard, {"role": "assistant", "content": text}])
            )
            choices.append(self._choice(request, chat, key, form, context, turn, seeds[number]))
        return completion_body(choices, len(context.token_ids), sum(len(turn.token_ids) for turn in turns))

    async def _read(self, request: ChatRequest) -> Chat:
        origin, known = self._spec.prompt.origin, self._images.values()
        chat = as_messages(await self._shared.reader(request.chat(), origin, "the agent sent a message", known))
        self._images |= by_id(images_in(chat))
        return chat

    def _context_of(self, chat: Chat, key: str, form: _Format) -> Context:
        """Continues the longest earlier conversation that this one starts with, or else opens a new one."""
        identities, rewrite = list(map(_identity, chat)), self._shared.rewrite
        origin, max_tokens = self._spec.prompt.origin, self._spec.max_tokens
        if new := after_last_turn(chat):
            for reply in reversed(self._replies):
                if reply.format_key == key and reply.chat == identities[: -len(new)]:
                    return form.contexts.after_observation(reply.context, rewrite(new, None), max_tokens, origin)
        sampled = {reply.chat[-1]: reply.text for reply in self._replies}
        chat = [
            message | {"content": sampled[identity]} if identity in sampled and len(message) == 2 else message
            for message, identity in zip(chat, identities, strict=True)
        ]
        return form.contexts.opening(rewrite(chat, form.tools), max_tokens, origin)

    def _refusal_at_a_limit(self, context: Context) -> ApiError | None:
        max_turns, tokens = self._shared.settings.max_turns, len(context.token_ids)
        if self._calls.total() >= max_turns:
            return ApiError(f"This episode has used up its environment.max_turns={max_turns}.", "max_turns_exceeded")
        if context.room < 1:
            return ApiError(
                f"This model's maximum context length is {tokens + context.room} tokens, and your messages resulted in "
                f"{tokens} tokens, which leaves none for a reply. Shorten them. A conversation may outgrow its "
                "opening by generator.max_new_tokens, within the model's own context.",
                "context_length_exceeded",
                "messages",
            )
        return None

    def _choice(
        self, request: ChatRequest, chat: Chat, key: str, form: _Format, context: Context, turn: Completion, seed: int
    ) -> tuple[Json, str]:
        """Returns a turn as a message with its `finish_reason`, and remembers it for requests that continue it."""
        tokenizer = form.contexts.form.tokenizer
        whole = text = detokenize(tokenizer, turn.spoken_ids, keep_special_tokens=True)
        text = text[: min((text.index(stop) for stop in request.stop_texts if stop in text), default=None)]
        calls = form.parse(text, context.open_tag) if form.parse and request.tool_choice != "none" else []
        message: Json = {"role": "assistant"}
        if form.parse and calls and all(isinstance(call.arguments, dict) for call in calls):
            message["tool_calls"] = [_written(call, derive_seed(seed, number)) for number, call in enumerate(calls)]
            text = _before_calls(text, calls, form.parse)
        # Reasoning goes into a field of its own only if the template will find it there.
        split = split_reasoning(content := self._without_special_tokens(text, whole, turn), context.open_tag)
        if split.reasoning and REASONING in str(form.contexts.form.template):
            message |= {REASONING: split.reasoning, "content": split.answer}
        else:
            message["content"] = context.open_tag + content
        if not any(stop in whole for stop in request.stop_texts):  # else its ids hold more than the agent has seen
            sampled = SampledText.of(context.open_tag + whole, turn.spoken_ids)
            kept = (
                self._shared.fallback.rewrite([message], None)[0]
                if len(message) > 2
                else message | {"content": sampled}
            )
            following = form.contexts.after_turn(context, turn, kept)
            self._replies.append(_Reply(key, list(map(_identity, [*chat, message])), following, sampled))
        return message, "tool_calls" if "tool_calls" in message else "stop" if turn.finished else "length"

    def _without_special_tokens(self, text: str, whole: str, turn: Completion) -> str:
        """Returns the beginning `text` of a turn, less its special tokens."""
        tokenizer = self._shared.form.tokenizer
        if text == whole:
            return reply_text(tokenizer, turn.spoken_ids)
        for token in {token for token in turn.spoken_ids if not reply_text(tokenizer, [token])}:
            text = text.replace(detokenize(tokenizer, [token], keep_special_tokens=True), "")
        return text

    def cut_off_by(self, error: BaseException) -> bool:
        """Ends the episode as unfinished if the agent's `error` is a refusal that it let through, and says so."""
        latest = self._refusals[-1] if self._is_at_limit else None
        self._is_at_limit = any(each.has_caused(error, each is latest) for each in self._refusals)
        if self._is_at_limit and not self._turns:  # some clients' errors don't tell the cause
            raise UserError(f"{self._spec.prompt.origin}: the agent got no reply. {self._refusals[-1]}") from error
        return self._is_at_limit

    def transcript(self) -> Transcript:
        """Returns the turns in the order of the calls. Calls that overlapped are ordered by their seeds."""
        turns = sorted(self._turns, key=lambda turn: turn[0])
        messages = [message for *_, own in turns for message in own][len(turns[0][3]) - 1 :] if turns else []
        ending = turns[-1][2].stop_reason if turns and not self._is_at_limit else "length"
        return Transcript([(context, turn) for _, context, turn, _ in turns], messages, ending=ending)


def _identity(message: dict[str, Any]) -> str:
    """Returns what must be equal for two messages to be the same. Clients strip spaces and rename calls."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    content = [part if isinstance(part, str) else part.id for part in parts_of(message["content"])]
    if message["role"] == "assistant":
        content = [part.strip() if isinstance(part, str) else part for part in content]
    return json.dumps([message["role"], content, message.get(REASONING), calls], sort_keys=True, default=str)


def _written(call: ToolCall, seed: int) -> Json:
    """Returns a call as a message holds it. Its id has nine characters, as Mistral's templates demand."""
    return {"type": "function", "id": f"{seed:09x}"[:9], "function": call._asdict()}


def _before_calls(text: str, calls: list[ToolCall], parse: Parser) -> str:
    """Returns what a turn says before its first call, which starts at the last bracket from which all calls parse."""
    brackets = [found.start() for found in re.finditer(r"[<\[{]", text)]
    start = next((at for at in reversed(brackets) if parse(text[at:], "") == calls), 0)
    before = text[:start]
    reasoning_end = max((found.end() for found in CLOSING_TAG.finditer(before)), default=0)
    return before[:reasoning_end] + _TRAILING_TAGS.sub("", before[reasoning_end:], count=1)
