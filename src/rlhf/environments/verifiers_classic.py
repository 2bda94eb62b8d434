"""Runs an environment of verifiers' classic API: a module whose `load_environment` returns data and a `Rubric`."""

import functools
import inspect
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import verifiers as vf
from openai import AsyncOpenAI
from verifiers.clients import OpenAIChatCompletionsClient
from verifiers.utils.async_utils import maybe_await

from rlhf.agent import LLM, Step
from rlhf.errors import UserError

_CLOUD_CLASSES = {"SandboxEnv", "SandboxMixin", "OpenEnvEnv", "BrowserEnv"}
_REWARD_ERRORS: ContextVar[list[Exception]] = ContextVar("reward_errors")


class ClassicEnvironment:
    """A classic environment, such as a `SingleTurnEnv` or a `ToolEnv`, with its data."""

    def __init__(
        self,
        load: Callable[..., Any],
        kwargs: dict[str, Any],
        eval_kwargs: dict[str, Any],
        max_tasks: int | None,
        max_turns: int,
    ) -> None:
        env = self._env = _loaded(load, kwargs, "kwargs")
        for part in _members(env, "envs"):
            _refuse_cloud_defaults(part)
            if part.requires_group_rollouts:
                raise UserError("This environment's rubric scores whole groups, but episodes are scored one by one.")
            if hasattr(part, "max_turns") and not 0 < part.max_turns <= max_turns:
                part.max_turns = max_turns
        train, held_out = env.build_dataset(), env.build_eval_dataset()
        if eval_kwargs:
            other = _loaded(load, kwargs | eval_kwargs, "eval_kwargs")
            held_out = other.build_eval_dataset() or other.build_dataset()
        self._inputs: dict[str, Any] = {
            split: rows.take(min(max_tasks or len(rows), len(rows))) if rows else []
            for split, rows in {"train": train, "eval": held_out}.items()
        }

    def rows(self, split: str) -> list[dict[str, Any]]:
        if split == "train" and not self._inputs[split]:
            raise UserError("the environment has only data to evaluate on. To use it, set data.train=environment:eval.")
        return [
            {"prompt": row["prompt"] or f"Task {index} of {split}"}
            | ({"label": row["answer"]} if "answer" in row else {})
            for index, row in enumerate(self._inputs[split])
        ]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        # A rubric pays 0 for a function that raises, and only logs it.
        call = vf.Rubric._call_individual_reward_func

        async def call_and_keep_error(rubric: Any, func: Callable[..., Any], state: Any) -> Any:
            return await call(rubric, _keeping_errors(func), state)

        with patch.object(vf.Rubric, "_call_individual_reward_func", call_and_keep_error):
            try:
                yield
            finally:
                await self._env._teardown()

    async def play(self, split: str, index: int, llm: LLM) -> Step:
        errors: list[Exception] = []
        _REWARD_ERRORS.set(errors)
        async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0, timeout=None) as client:
            env = self._env
            state = await env._run_rollout_state(
                self._inputs[split][index], _Client(client), llm.model, env.sampling_args
            )
        if error := state["error"] or next(iter(errors), None):
            raise error
        if state.get("timed_out"):  # verifiers scores what there is, as if the model had stopped there
            raise UserError("The episode took longer than the environment's own timeout_seconds.")
        return Step(reward=state["reward"], metrics=state["metrics"])


class _Client(OpenAIChatCompletionsClient):  # type: ignore[misc]
    """A client that accepts an empty reply, which from a model in training is a bad answer and no fault."""

    async def raise_from_native_response(self, response: object) -> None:
        return None


def _members(group: Any, attribute: str) -> Iterator[Any]:
    """Yields the members of an `EnvGroup` or a `RubricGroup`, however nested. Anything else is its own member."""
    if isinstance(group, vf.EnvGroup | vf.RubricGroup):
        for member in getattr(group, attribute):
            yield from _members(member, attribute)
    else:
        yield group


def _refuse_cloud_defaults(env: Any) -> None:
    """Refuses a sandbox or a judge in a cloud that the user hasn't asked for."""
    if _CLOUD_CLASSES & {base.__name__ for base in type(env).__mro__} and "PRIME_API_KEY" not in os.environ:
        raise UserError("This environment runs in cloud sandboxes. To allow that, set PRIME_API_KEY.")
    judges = [each.judge_client for each in _members(env.rubric, "rubrics") if isinstance(each, vf.JudgeRubric)]
    if "OPENAI_BASE_URL" not in os.environ and any("//api.openai.com" in str(each.base_url) for each in judges):
        raise UserError(
            "This environment's judge would call OpenAI. Give it another server, or to allow that, set "
            "OPENAI_BASE_URL=https://api.openai.com/v1."
        )


def _loaded(load: Callable[..., Any], kwargs: dict[str, Any], key: str) -> Any:
    try:
        inspect.signature(load).bind(**kwargs)
    except TypeError as error:
        raise UserError(f"environment.{key} don't fit its load_environment: {error}.") from error
    # An environment takes over SIGINT and SIGTERM when it is made, and a run needs them to save before it stops.
    with patch.object(signal, "signal"):
        return load(**kwargs)


def _keeping_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a reward function, so that the episode learns of what it raises."""

    @functools.wraps(function)
    async def wrapped(**kwargs: Any) -> float:
        try:
            return float(await maybe_await(function, **kwargs))
        except Exception as error:
            _REWARD_ERRORS.get([]).append(error)
            return 0.0

    return wrapped
