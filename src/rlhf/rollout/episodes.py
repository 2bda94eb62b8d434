"""Plays episodes in rounds: the model takes a turn in all that are going on, and then their environments answer."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlhf.agent import Environment, Observation, Step, Task, Verbatim
from rlhf.data.chat import PromptFormat, detokenize, reply_text
from rlhf.environments.base import EnvironmentFactory, EnvironmentSettings
from rlhf.environments.observations import ObservationEncoder, as_messages
from rlhf.environments.runner import EnvironmentRunner, call_user_code, requested_keywords
from rlhf.errors import UserError, user_code_error
from rlhf.protocols import Generator, ProgressCallback
from rlhf.reasoning import split_reasoning, tag_left_open
from rlhf.rewards.external.results import finite_number
from rlhf.seeds import derive_seed
from rlhf.types import Chat, Completion, Episode, Prompt, Request, StopReason, shared_length

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _EpisodeState:
    """All that one episode has gathered so far."""

    prompt: Prompt
    seed: int
    opening: list[int]
    room: int  # for tokens after the opening
    environment: Environment | None = None
    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    turns: Chat = field(default_factory=list)
    reward: float = 0.0
    replaced: tuple[str | Chat, str] | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    stop: Sequence[str] | None = None
    ending: StopReason | None = None
    open_tag: str = ""  # of the reasoning that the model's current turn begins in

    def extend(self, token_ids: list[int], turns: Chat, is_sampled: bool) -> None:
        self.token_ids += token_ids
        self.mask += [is_sampled] * len(token_ids)
        self.turns += turns
        self.room -= len(token_ids)

    def completion(self, shared: int) -> Completion:
        """Returns the finished episode. The part of its opening after the `shared` tokens goes first, untrained."""
        own = self.opening[shared:]
        mask = [False] * len(own) + self.mask
        episode = Episode(mask, self.turns, self.reward, self.metrics, self.replaced, self.open_tag)
        return Completion(own + self.token_ids, self.logprobs, self.ending or "length", episode)


class EpisodeRunner:
    """Plays one episode for each seed of each prompt, every one with an environment of its own."""

    def __init__(
        self,
        settings: EnvironmentSettings,
        factory: EnvironmentFactory,
        form: PromptFormat,
        eos_token_ids: Sequence[int],
        context_length: int | None,
    ) -> None:
        self._settings = settings
        self._factory = factory
        self._form = form
        self._encode_observation = ObservationEncoder(form, eos_token_ids)
        self._context_length = context_length
        self._runner = EnvironmentRunner(settings.concurrency, settings.timeout_seconds)

    def play(
        self,
        prompts: Sequence[tuple[Prompt, list[int]]],
        generator: Generator,
        sampling: Mapping[str, Any],
        max_tokens: int,
        advance: ProgressCallback,
    ) -> list[tuple[list[int], list[Completion]]]:
        """Returns, for each prompt, the ids that all its episodes begin with, and what follows in each."""
        groups = [
            [_EpisodeState(prompt, seed, prompt.token_ids, max_tokens) for seed in seeds] for prompt, seeds in prompts
        ]
        states = [state for group in groups for state in group]
        starts = [(p.prompt.origin, partial(self._reset, p, group[0].seed)) for group in groups for p in group]
        try:
            self._runner.run_all("reset", starts)
            for turn in range(self._settings.max_turns):
                if live := [state for state in states if state.ending is None]:
                    self._round(live, turn, generator, sampling, advance)
            self._close(states)
        except BaseException as cause:
            try:
                self._close(states, is_stopping=not isinstance(cause, Exception))
            except UserError as error:  # the first failure is the one that ends the run
                log.warning("%s", error)
            raise
        return list(map(_completions_of, groups))

    def _round(
        self,
        live: list[_EpisodeState],
        turn: int,
        generator: Generator,
        sampling: Mapping[str, Any],
        advance: ProgressCallback,
    ) -> None:
        """Has the model take one turn in each live episode, and then the environments answer."""
        alike: dict[Any, list[_EpisodeState]] = {}
        for state in live:
            limit = min(state.room, self._settings.max_turn_tokens or state.room)
            alike.setdefault(((*state.opening, *state.token_ids), limit, state.stop), []).append(state)
        requests = [
            Request(list(ids), [derive_seed(state.seed, turn) if turn else state.seed for state in states], limit, stop)
            for (ids, limit, stop), states in alike.items()
        ]
        drawn = generator.generate(requests, lambda _: advance(0), sampling)
        room, is_last = sum(state.room for state in live), turn + 1 == self._settings.max_turns
        steps = [
            (state.prompt.origin, partial(self._step, state, completion, is_last))
            for states, completions in zip(alike.values(), drawn, strict=True)
            for state, completion in zip(states, completions, strict=True)
        ]
        self._runner.run_all("step", steps)
        advance(room - sum(state.room for state in live if state.ending is None))

    async def _reset(self, state: _EpisodeState, seed: int) -> None:
        prompt = state.prompt
        content, label, columns = copy.deepcopy((prompt.content, prompt.label, prompt.columns))
        state.environment = await call_user_code(self._factory.create)
        assert state.environment is not None
        opening = await call_user_code(
            state.environment.reset, Task(content, prompt.text, label, columns, seed % 2**32)
        )
        if opening is None:
            state.open_tag = tag_left_open(prompt.text)
            return
        _check_observation(opening, "reset", prompt)
        text = str(opening) if isinstance(opening, Verbatim) else self._form.render(opening, prompt.origin)
        (state.opening,), state.open_tag = self._form.encode([text]), tag_left_open(text)
        state.replaced = str(opening) if isinstance(opening, str) else copy.deepcopy(opening), text
        if self._context_length is not None:
            state.room = min(state.room, self._context_length - len(state.opening))
        if not state.opening or state.room < 1:
            raise UserError(
                f"{prompt.origin}: the environment's reset gave {len(state.opening)} tokens. Give at least one, and "
                "fewer than the model's context."
            )

    async def _step(self, state: _EpisodeState, turn: Completion, is_last: bool) -> None:
        verbatim = partial(detokenize, self._form.tokenizer, keep_special_tokens=True)
        text = reply_text(self._form.tokenizer, turn.spoken_ids)
        state.extend(turn.token_ids.tolist(), [{"role": "assistant", "content": text}], True)
        state.logprobs += turn.logprobs.tolist()
        assert state.environment is not None
        split = split_reasoning(text, state.open_tag)
        # The last is for `environment=tools`, which splits the turn round its calls.
        parts = requested_keywords(state.environment.step, split.by_name() | {"_open_tag": state.open_tag})
        step = await call_user_code(state.environment.step, verbatim(turn.spoken_ids), **parts)
        if not isinstance(step, Step):
            raise UserError(f"{state.prompt.origin}: the environment's step returned {step!r:.80}. Return a Step.")
        state.reward += _number(step.reward, "reward", state.prompt)
        state.metrics |= {str(name): _number(value, name, state.prompt) for name, value in step.metrics.items()}
        state.stop = None if step.stop is None else (step.stop,) if isinstance(step.stop, str) else tuple(step.stop)
        if step.done:
            state.ending = turn.stop_reason
            return
        _check_observation(step.observation, "step", state.prompt)
        if any(message["role"] == "assistant" for message in as_messages(step.observation)):
            raise UserError(f"{state.prompt.origin}: an observation can't be the assistant's. Give it another role.")
        between = self._encode_observation(step.observation, is_closed=turn.stop_reason == "eos")
        if is_last or len(between) >= state.room:
            state.ending = "length"
        else:
            state.extend(between, copy.deepcopy(as_messages(step.observation)), False)
            # An observation with no template round it, such as a search's result, may fall within the reasoning.
            is_inline = isinstance(step.observation, Verbatim) or self._form.template is None
            goes_on = is_inline and turn.stop_reason != "eos"
            state.open_tag = tag_left_open(verbatim(between), split.open_tag if goes_on else "")

    def _close(self, states: Sequence[_EpisodeState], is_stopping: bool = False) -> None:
        """Closes each environment that is still open. One that fails to close doesn't keep the others from it."""
        failures: list[UserError] = []

        async def close(state: _EpisodeState) -> None:
            environment, state.environment = state.environment, None
            assert environment is not None
            try:
                await call_user_code(environment.close)
            except Exception as error:
                failures.append(user_code_error(f"The environment's close failed for {state.prompt.origin}", error))

        still_open = [(state.prompt.origin, partial(close, state)) for state in states if state.environment is not None]
        self._runner.run_all("close", still_open, is_stopping)
        if failures:
            raise failures[0]

    def close(self) -> None:
        self._runner.close()


def _completions_of(group: Sequence[_EpisodeState]) -> tuple[list[int], list[Completion]]:
    if not (shared := shared_length(*(state.opening for state in group))):
        raise UserError(
            f"{group[0].prompt.origin}: reset gave this row's episodes openings with no first token in common. "
            "Draw what is random from the task's seed."
        )
    return group[0].opening[:shared], [state.completion(shared) for state in group]


def _check_observation(observation: Observation, method: str, prompt: Prompt) -> None:
    def is_message(item: object) -> bool:
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))

    is_chat = isinstance(observation, list) and observation and all(map(is_message, observation))
    if not (is_chat or isinstance(observation, str)):
        raise UserError(
            f"{prompt.origin}: the environment's {method} gave the observation {observation!r:.80}. "
            'Give text, or a list of {"role": text, "content": text} messages.'
        )


def _number(value: object, name: str, prompt: Prompt) -> float:
    if (number := finite_number(value)) is None:
        raise UserError(f"{prompt.origin}: the environment's step gave {value!r:.60} as {name}. Give a finite number.")
    return number
