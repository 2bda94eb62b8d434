"""Plays one episode with an `Environment`: the model takes a turn, the environment answers, and so on."""

import asyncio
import copy
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from rlhf.agent import Environment, Step, Task, Verbatim
from rlhf.data.chat import detokenize, reply_text
from rlhf.environments.base import EnvironmentFactory, EnvironmentSettings
from rlhf.environments.contexts import Context, ContextBuilder, Transcript
from rlhf.environments.message_parts import PartsReader, in_openai_parts
from rlhf.environments.observations import as_messages, verbatim, without_roles
from rlhf.environments.runner import USES_THREADS, EnvironmentRunner, call_user_code, requested_keywords
from rlhf.errors import UserError, first_line
from rlhf.images.illustrated import illustrated, images_in, joined, parts_of
from rlhf.images.image import Image
from rlhf.reasoning import split_reasoning
from rlhf.rewards.external.results import finite_number
from rlhf.seeds import derive_seed
from rlhf.types import Chat, Completion, Prompt

log = logging.getLogger(__name__)

# Samples a turn for each seed, from a context's ids, the seeds, a limit on tokens, stop texts or None, and its images.
Generate = Callable[[list[int], list[int], int, Sequence[str] | None, Sequence[Image]], Awaitable[list[Completion]]]


@dataclass(frozen=True)
class EpisodeSpec:
    """What one episode starts from. `max_tokens` limits what follows an opening."""

    prompt: Prompt
    seed: int
    group_seed: int
    max_tokens: int
    generate: Generate

    def task(self) -> Task:
        """Returns the row as users' code sees it, in a copy that the code may change."""
        content, label, columns = copy.deepcopy((self.prompt.content, self.prompt.label, self.prompt.columns))
        prompt = in_openai_parts(illustrated(content, self.prompt.images))
        return Task(prompt, self.prompt.text, label, columns, self.group_seed % 2**32, self.prompt.images)


class Player(Protocol):
    """Plays the episodes of one kind of environment. Whatever goes wrong in an episode is raised as a `UserError`."""

    async def play(self, spec: EpisodeSpec) -> Transcript: ...

    async def wait_for_cleanup(self) -> None:
        """Waits until the episodes that were cancelled have released what they held."""

    def close(self) -> None: ...


class EnvironmentPlayer:
    """Plays each episode with an environment of its own, which is closed however the episode ends."""

    def __init__(
        self,
        settings: EnvironmentSettings,
        factory: EnvironmentFactory,
        contexts: ContextBuilder,
        reader: PartsReader,
        runner: EnvironmentRunner,
    ) -> None:
        self._settings = settings
        self._factory = factory
        self._contexts = contexts
        self._reader = reader
        self._runner = runner
        self._open: dict[asyncio.Task[Environment], str] = {}  # the origins, by the tasks that make the environments
        self._closing: set[asyncio.Task[UserError | None]] = set()
        self._fatal: UserError | None = None  # the failure that ends the run
        self._has_warned = False

    async def play(self, spec: EpisodeSpec) -> Transcript:
        USES_THREADS.set(self._settings.concurrency > 1)
        origin = spec.prompt.origin
        # Making and closing it are tasks of their own, so that no cancellation leaves an environment open.
        making = asyncio.create_task(self._call("reset", origin, partial(call_user_code, self._factory.create)))
        self._open[making] = origin
        try:
            transcript = await self._take_turns(await asyncio.shield(making), spec)
        except BaseException as cause:
            if isinstance(cause, UserError) and not self._settings.max_failed_share:
                self._fatal = cause
            closing = self._start_closing(making, origin)
            closing.add_done_callback(self._warn_of_failure)  # the first failure is the one that is reported
            if isinstance(cause, Exception):
                await asyncio.shield(closing)
            raise
        if failure := await asyncio.shield(self._start_closing(making, origin)):
            raise failure
        return transcript

    async def _take_turns(self, environment: Environment, spec: EpisodeSpec) -> Transcript:
        transcript, origin, stop = Transcript(reward=0.0), spec.prompt.origin, None
        context = await self._reset(environment, spec, transcript)
        for number in range(self._settings.max_turns):
            limit = min(context.room, self._settings.max_turn_tokens or context.room)
            seed = derive_seed(spec.seed, number) if number else spec.seed
            (turn,) = await spec.generate(context.token_ids, [seed], limit, stop, context.images)
            step = await self._step(environment, context, turn, transcript, origin)
            if step.done:
                transcript.ending = turn.stop_reason
                break
            context, messages = await self._next_context(self._contexts.after_turn(context, turn), step, spec)
            if context.room < 1 or number + 1 == self._settings.max_turns:
                break
            transcript.messages += messages
            stop = None if step.stop is None else (step.stop,) if isinstance(step.stop, str) else tuple(step.stop)
        return transcript

    async def _reset(self, environment: Environment, spec: EpisodeSpec, transcript: Transcript) -> Context:
        origin = spec.prompt.origin
        opening = await self._call("reset", origin, partial(call_user_code, environment.reset, spec.task()))
        if opening is None:
            return self._contexts.of_prompt(spec.prompt, spec.max_tokens)
        opening = await self._read_opening(opening, "reset gave the observation", spec.prompt)
        context = self._contexts.opening(opening, spec.max_tokens, origin, is_trusted=True)
        transcript.opening = joined(parts_of(opening)) if isinstance(opening, str) else opening, context.text
        if not context.token_ids or context.room < 1:
            raise UserError(
                f"{origin}: the environment's reset gave {len(context.token_ids)} tokens. Give at least one, and "
                "fewer than the model's context."
            )
        return context

    async def _step(
        self, environment: Environment, context: Context, turn: Completion, transcript: Transcript, origin: str
    ) -> Step:
        """Gives the model's turn to the environment, and records the turn and what it has earned."""
        tokenizer = self._contexts.form.tokenizer
        text, action = reply_text(tokenizer, turn.spoken_ids), detokenize(tokenizer, turn.spoken_ids, True)
        transcript.turns.append((context, turn))
        transcript.messages.append({"role": "assistant", "content": text})
        # The last is for `environment=tools`, which splits the turn round its calls.
        offered = split_reasoning(text, context.open_tag).by_name() | {"_open_tag": context.open_tag}
        work = partial(call_user_code, environment.step, action, **requested_keywords(environment.step, offered))
        if not isinstance(step := await self._call("step", origin, work), Step):
            raise UserError(f"{origin}: the environment's step returned {step!r:.80}. Return a Step.")
        record_step(transcript, step, f"{origin}: the environment's step")
        return step

    async def _next_context(self, context: Context, step: Step, spec: EpisodeSpec) -> tuple[Context, Chat]:
        """Returns what the model reads after a step, and the messages in it that are new."""
        origin = spec.prompt.origin
        observation = await self._read(step.observation, "step gave the observation", spec.prompt)
        if any(message["role"] == "assistant" for message in as_messages(observation)):
            raise UserError(f"{origin}: an observation can't be the assistant's. Give it another role.")
        if step.history is None:
            context = self._contexts.after_observation(context, observation, spec.max_tokens, origin)
            return context, as_messages(observation)
        history = await self._read_opening(step.history, "step gave the history", spec.prompt)
        if isinstance(history, str) and (isinstance(history, Verbatim) or self._contexts.form.template is None):
            history = verbatim([*parts_of(history), *without_roles(as_messages(observation))])
        elif observation:
            history = [*as_messages(history), *as_messages(observation)]
        context = self._contexts.opening(history, spec.max_tokens, origin)
        if not context.token_ids:
            raise UserError(f"{origin}: the environment's step gave a history of no tokens. Give at least one.")
        return context, after_last_turn(as_messages(history))

    async def _read(self, given: object, what: str, prompt: Prompt) -> str | Chat:
        return await self._reader(given, prompt.origin, f"the environment's {what}", prompt.images)

    async def _read_opening(self, given: object, what: str, prompt: Prompt) -> str | Chat:
        """In a text that gets no template, such as `task.text`, the model's image tokens are the row's images."""
        content, processor = await self._read(given, what, prompt), self._contexts.form.processor
        if not (processor and isinstance(content, str) and self._contexts.encoder.is_bare(content)):
            return content
        placed = content if images_in(content) else illustrated(content, prompt.images, processor.image_token)
        return verbatim(parts_of(placed)) if images_in(placed) else content

    async def _call(self, method: str, origin: str, work: Callable[[], Awaitable[Any]]) -> Any:
        # Code that blocks the loop would otherwise time out in one episode after another before any is cancelled.
        if self._fatal and method != "close":
            raise self._fatal
        return await self._runner.call(f"The environment's {method}", origin, lambda _: work())

    def _start_closing(self, making: asyncio.Task[Environment], origin: str) -> asyncio.Task[UserError | None]:
        async def close() -> UserError | None:
            if not making.done():
                await asyncio.wait([making])
            if self._open.pop(making, None) is not None and not making.cancelled() and making.exception() is None:
                try:
                    await self._call("close", origin, partial(call_user_code, making.result().close))
                except UserError as error:
                    return error
            return None

        self._closing.add(closing := asyncio.create_task(close()))
        closing.add_done_callback(self._closing.discard)
        return closing

    def _warn_of_failure(self, closing: asyncio.Task[UserError | None]) -> None:
        if not (self._has_warned or closing.cancelled() or closing.exception()) and (error := closing.result()):
            self._has_warned = True
            log.warning("An environment wasn't closed: %s", first_line(error.__cause__ or error))

    async def wait_for_cleanup(self) -> None:
        """Also closes the environments of a loop that was left behind, as a notebook's is if code blocks it."""
        USES_THREADS.set(self._settings.concurrency > 1)
        loop = asyncio.get_running_loop()
        for making, origin in list(self._open.items()):
            if making.get_loop() is not loop and making.done():
                self._start_closing(making, origin).add_done_callback(self._warn_of_failure)
        await asyncio.gather(*(each for each in self._closing if each.get_loop() is loop), return_exceptions=True)

    def close(self) -> None:
        """Does nothing, since each environment is closed with its episode."""


def after_last_turn(chat: Chat) -> Chat:
    """Returns the messages that follow the assistant's last one."""
    last = max((place for place, message in enumerate(chat) if message["role"] == "assistant"), default=-1)
    return chat[last + 1 :]


def record_step(transcript: Transcript, step: Step, giver: str) -> None:
    """Adds a step's reward and metrics to its episode's. `giver` begins the error for one that is no number."""

    def number(value: object, name: str) -> float:
        if (found := finite_number(value)) is None:
            raise UserError(f"{giver} gave {value!r:.60} as {name}. Give a finite number.")
        return found

    transcript.reward = (transcript.reward or 0.0) + number(step.reward, "reward")
    transcript.metrics = {**transcript.metrics, **{str(name): number(v, name) for name, v in step.metrics.items()}}
