"""Runs a taskset of verifiers 0.4 on this machine.

Left to itself, verifiers gives the model a shell in one of Prime's cloud sandboxes. Here a role that the user hasn't
placed gets a chat without a shell, in a runtime that refuses to run anything else.
"""

import copy
import logging
import os
import shutil
import statistics
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pydantic import BaseModel, ValidationError
from verifiers.v1 import runtimes
from verifiers.v1.clients import ModelContext
from verifiers.v1.clients.eval import EvalClient
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST, BaseClientConfig, EvalClientConfig
from verifiers.v1.env import RunSlot
from verifiers.v1.harnesses.null import NullHarnessConfig
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.interception import InterceptionServer
from verifiers.v1.utils import loaders

from rlhf.agent import LLM, Step
from rlhf.errors import UserError

log = logging.getLogger(__name__)

_ENDLESS_TASKS = 10_000
_CHAT_COMMAND = [sys.executable, "-P", ".chat.py"]
_POLICY = "RLHF_POLICY"  # as a client's api_key_var, it stands for the model in training
_CLOUD_RUNTIMES = (runtimes.PrimeConfig, runtimes.ModalConfig, runtimes.E2BConfig)


@dataclass
class _Episode:
    """What the parts of verifiers that are replaced below need to know of the episode that they work for."""

    client: Any
    refusals: list[UserError] = field(default_factory=list)


_EPISODE: ContextVar[_Episode] = ContextVar("verifiers_episode")


class TasksetEnvironment:
    """A taskset with the `Env` that plays it."""

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        kwargs: dict[str, Any],
        eval_kwargs: dict[str, Any],
        max_tasks: int | None,
        max_turns: int,
    ) -> None:
        if "taskset" in config:
            raise UserError("environment.config.taskset: give the taskset's settings in environment.kwargs.")
        given = config | {"taskset": kwargs | {"id": name}}
        resolved = _resolved(given, "kwargs")
        roles = {role: _local_role(role, resolved, given, max_turns) for role in agent_config_fields(resolved)}
        resolved = resolved.model_copy(update=roles)
        _refuse_cloud_defaults(resolved, given)
        if "split" not in kwargs and (split := getattr(resolved.taskset, "split", "train")) not in ("train", None):
            log.warning(
                "%s gives its split %s by default. To train on another, set environment.kwargs.split.", name, split
            )
        self._env = loaders.load_environment(resolved)
        self._tasks = {"train": _tasks_of(self._env.taskset, max_tasks), "eval": []}
        if eval_kwargs:
            held_out = _resolved(config | {"taskset": given["taskset"] | eval_kwargs}, "eval_kwargs").taskset
            _refuse_cloud_defaults(held_out, given["taskset"] | eval_kwargs, ("taskset",))
            self._tasks["eval"] = _tasks_of(loaders.load_taskset(held_out), max_tasks)

    def rows(self, split: str) -> list[dict[str, Any]]:
        return [_row(task.data, split) for task in self._tasks[split]]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        # verifiers would keep a client for each key until the run ends, and each episode has a key of its own.
        shared_client = InterceptionServer._client

        def client(server: Any, config: Any) -> Any:
            return _EPISODE.get().client if config.api_key_var == _POLICY else shared_client(server, config)

        with patch.object(InterceptionServer, "_client", client), patch.object(runtimes, "SubprocessRuntime", _Host):
            async with self._env.serving():
                yield

    async def play(self, split: str, index: int, llm: LLM) -> Step | None:
        config = EvalClientConfig(base_url=llm.base_url, api_key_var=_POLICY)
        client = EvalClient(config)
        client.api_key = llm.api_key
        _EPISODE.set(state := _Episode(client))
        try:
            episode = await self._env.run_slot(RunSlot(self._tasks[split][index]), ModelContext(llm.model, config))
        finally:
            await client.close()
        if state.refusals:  # the environment may have caught it, and have paid 0 for it
            raise state.refusals[0]
        return _outcome(episode)


class _ChatOnly(runtimes.SubprocessConfig):  # type: ignore[misc]
    """The runtime of a role that the user hasn't placed: this machine, for the chat program alone."""


class _Host(runtimes.SubprocessRuntime):  # type: ignore[misc]
    """The subprocess runtime, which here starts the chat program without downloads, and keeps `_ChatOnly` to it."""

    async def prepare_uv_script(self, script: str | bytes, *args: Any, **kwargs: Any) -> list[str]:
        if script == CHAT_PROGRAM_SOURCE:  # it imports only what verifiers itself depends on
            await self.write(_CHAT_COMMAND[-1], CHAT_PROGRAM_SOURCE.encode())
            return _CHAT_COMMAND
        self._check(False, "run a script")
        if not shutil.which("uv", path=f"{Path.home()}/.local/bin{os.pathsep}{os.environ.get('PATH', '')}"):
            # verifiers would pipe an installer from the web into a shell.
            self._refuse("This environment runs scripts with uv, which isn't on the PATH. Run: pip install uv")
        return list(await super().prepare_uv_script(script, *args, **kwargs))

    async def run(self, argv: list[str], env: dict[str, str]) -> Any:
        # `true` is how verifiers asks whether a runtime is alive.
        self._check(argv[: len(_CHAT_COMMAND)] == _CHAT_COMMAND or argv == ["true"], f"run {argv[0]}")
        return await super().run(argv, env)

    async def open_process(self, argv: list[str], env: dict[str, str]) -> Any:
        self._check(False, f"run {argv[0]}")
        return await super().open_process(argv, env)

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        self._check(False, f"run {argv[0]}")
        await super().run_background(argv, env, log)

    async def write(self, path: str, data: bytes) -> None:
        self._check(not Path(path).is_absolute() and ".." not in Path(path).parts, f"write {path}")
        await super().write(path, data)

    def _check(self, is_harmless: bool, act: str) -> None:
        if isinstance(self.config, _ChatOnly) and not is_harmless:
            self._refuse(f"The environment wants to {act} in its sandbox, and has none.\n{_how_to_place('ROLE')}")

    def _refuse(self, message: str) -> None:
        error = UserError(message)
        if episode := _EPISODE.get(None):
            episode.refusals.append(error)
        raise error


def _how_to_place(role: str) -> str:
    usual = " ROLE is agent as a rule." * (role == "ROLE")
    return (
        f"Set environment.config.{role}.runtime.type to docker, podman, apptainer or prime; or to subprocess, which "
        f"runs commands, the model's too, on this machine with no sandbox.{usual}"
    )


def _key(path: tuple[Any, ...], taskset_key: str = "kwargs") -> str:
    """Returns our setting for a place in verifiers' env block."""
    parts = (taskset_key, *path[1:]) if path[:1] == ("taskset",) else ("config", *path)
    return ".".join(map(str, ("environment", *parts)))


def _resolved(given: dict[str, Any], taskset_key: str) -> Any:
    try:
        return loaders.resolve_env_config(copy.deepcopy(given))  # its validators write into what they are given
    except ValidationError as error:
        lines = [f"{_key(each['loc'], taskset_key)}: {each['msg']}." for each in error.errors()]
        raise UserError("\n".join(lines)) from error


def _local_role(role: str, resolved: Any, given: dict[str, Any], max_turns: int) -> Any:
    """Returns a role's settings, with local and harmless defaults for the runtime and the harness."""
    agent = getattr(resolved, role)
    is_placed = "type" in (given.get(role, {}).get("runtime") or {})
    runtime, harness = agent.runtime, resolved.agent_harnesses()[role]
    if not is_placed and isinstance(runtime, (*_CLOUD_RUNTIMES, runtimes.SubprocessConfig)):
        runtime = _ChatOnly()
    if isinstance(runtime, runtimes.SubprocessConfig) and agent.harness is None and harness.id == "bash":
        log.info("verifiers: the role %s has no sandbox, so it gets the harness null and no shell.", role)
        harness = NullHarnessConfig(id="null")
    if isinstance(runtime, _ChatOnly):
        if loaders.harness_class(harness.id).EXECUTES_CODE:
            raise UserError(f"The harness {harness.id} runs the model's commands.\n{_how_to_place(role)}")
        if loaders.task_type(resolved.taskset.id).NEEDS_CONTAINER:
            raise UserError(f"The tasks of {resolved.taskset.id} need a container.\n{_how_to_place(role)}")
    turns = min(agent.max_turns or max_turns, max_turns)
    return agent.model_copy(update={"runtime": runtime, "harness": harness, "max_turns": turns})


def _refuse_cloud_defaults(config: Any, given: Any, path: tuple[Any, ...] = ()) -> None:
    """Refuses a judge, a role or a tool server that would use a cloud service which the user hasn't named."""
    named = given if isinstance(given, dict) else dict(enumerate(given)) if isinstance(given, list) else {}
    if isinstance(config, _CLOUD_RUNTIMES) and "type" not in named:
        raise UserError(f"This environment would use {config.type}'s cloud. Set {_key((*path, 'type'))} to choose.")
    is_default_server = isinstance(config, BaseClientConfig) and "base_url" not in named
    if is_default_server and (config.base_url.startswith("unset:") or _is_unasked_prime(config.base_url)):
        raise UserError(
            f"This environment would call a model in Prime's cloud. Set {_key((*path, 'base_url'))} to a server."
        )
    for name, part in _parts(config):
        _refuse_cloud_defaults(part, named.get(name), (*path, name))


def _is_unasked_prime(url: str) -> bool:
    return PRIME_INFERENCE_HOST in url and PRIME_INFERENCE_HOST not in os.environ["PRIME_INFERENCE_URL"]


def _parts(config: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(config, BaseModel | dict):
        yield from dict(config).items()
    elif isinstance(config, list):
        yield from enumerate(config)


def _tasks_of(taskset: Any, max_tasks: int | None) -> list[Any]:
    most = max_tasks or (None if taskset.bounded else _ENDLESS_TASKS)
    return list(taskset if most is None else taskset.take(most))


def _row(data: Any, split: str) -> dict[str, Any]:
    """Returns a task as a row of our data. A task whose `Env` opens the conversation has only a name for a prompt."""
    asked = data.prompt_text or data.name or f"Task {data.idx} of {split}"
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    answer = getattr(data, "answer", None)
    label = {"label": answer} if isinstance(answer, str | int | float) else {}
    return {"prompt": [*system, {"role": "user", "content": asked}]} | label


def _outcome(episode: Any) -> Step | None:
    """Returns the reward and metrics of the role that the model played, as means if it played several times."""
    if not episode.ok:
        error = next(filter(None, [trace.last_error for trace in episode.traces if not trace.ok]), episode.last_error)
        raise UserError(f"verifiers reports {error.type}: {error.message}" if error else "verifiers reports a failure.")
    # verifiers counts a time-out as a stop, and leaves out the rewards that it has cut short.
    if late := [trace for trace in episode.traces if trace.is_timeout]:
        raise UserError(f"verifiers reports {late[0].stop_condition}. Raise environment.config.ROLE.timeout.")
    played = [trace for trace in episode.traces if trace.agent.config.client.api_key_var == _POLICY]
    roles = sorted({trace.agent.name for trace in played})
    fixed = sorted({trace.agent.name for trace in played if not trace.agent.trainable})
    if fixed or len(roles) > 1:
        other = (fixed or roles)[-1]
        raise UserError(
            f"The model would be trained on the role {other} too, and an episode has one reward. Give that role "
            f"another model, with environment.config.{other}.model and environment.config.{other}.client.base_url."
        )
    if not any(trace.rewards for trace in played):
        return None
    seen: dict[str, list[float]] = {}
    for trace in played:
        scores = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        for name, value in (trace.metrics | scores).items():
            if value is not None:
                seen.setdefault(name, []).append(value)
    metrics = {name: statistics.fmean(values) for name, values in seen.items()}
    return Step(reward=statistics.fmean(trace.reward for trace in played), metrics=metrics)
