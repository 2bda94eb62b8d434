"""`environment=custom`: the user's own subclass of `rlhf.agent.Environment`, or an agent written for OpenRLHF."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from rlhf.agent import AgentInstanceBase, Environment, MultiTurnAgentExecutor, Step, Task, Verbatim
from rlhf.data.chat import PromptFormat
from rlhf.environments.base import EnvironmentFactory, EnvironmentSettings
from rlhf.environments.runner import call_user_code, requested_keywords
from rlhf.errors import UserError, user_code_error
from rlhf.generators.base import SamplingSettings
from rlhf.reasoning import Split
from rlhf.rewards.external.results import finite_number
from rlhf.user_code.loading import load_callable


class CustomSettings(EnvironmentSettings):
    """The keys of `environment=custom`."""

    path: str
    kwargs: dict[str, Any]

    def build(self, form: PromptFormat, sampling: SamplingSettings) -> EnvironmentFactory:
        cls: Any = load_callable("environment.path", self.path, "class")
        if inspect.isclass(cls) and issubclass(cls, MultiTurnAgentExecutor):
            try:
                cls = cls().agent_instance_cls  # type: ignore[call-arg]
            except Exception as error:
                raise user_code_error(f"environment.path: making {self.path} failed", error) from error
        if not (inspect.isclass(cls) and issubclass(cls, Environment | AgentInstanceBase)):
            raise UserError(
                f"environment.path: {self.path} must derive from rlhf.agent.Environment. "
                "In a file for OpenRLHF, import from rlhf.agent in place of openrlhf.utils.agent."
            )
        if inspect.isabstract(cls):
            raise UserError(f"environment.path: {self.path} has no method step. Give it one.")
        try:
            inspect.signature(cls).bind(**self.kwargs)
        except TypeError as error:
            raise UserError(f"environment.kwargs don't fit {self.path}: {error}.") from error

        def create() -> Any:
            return cls(**copy.deepcopy(self.kwargs))

        return EnvironmentFactory(
            create if issubclass(cls, Environment) else lambda: _OpenRlhfAgent(create(), sampling)
        )


class _OpenRlhfAgent(Environment):
    """Adapts an agent for OpenRLHF, which takes and returns dicts of raw text, to our `Environment`.

    The agent may change the stop strings between turns. It may not change the temperature, top-p or top-k, which are
    the same for a whole run.
    """

    def __init__(self, agent: AgentInstanceBase, sampling: SamplingSettings) -> None:
        self._agent = agent
        self._run_sampling = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
        }
        self._sampling = SimpleNamespace(
            max_tokens=sampling.max_new_tokens, stop=list(sampling.stop), **self._run_sampling
        )

    async def reset(self, task: Task) -> Verbatim | None:
        self._label = "" if task.label is None else task.label
        returned = await call_user_code(self._agent.reset, {"observation": task.text, "label": self._label})
        self._text = _expect_text(returned, "observation", "reset")
        return None if self._text == task.text else Verbatim(self._text)

    async def step(self, action: str, completion_reasoning: str = "", completion_answer: str = "") -> Step:
        parts = requested_keywords(self._agent.step, Split(completion_reasoning, completion_answer, "").by_name())
        states = {"observation_text": self._text, "action_text": action, "label": self._label}
        returned = await call_user_code(self._agent.step, states | {"sampling_params": self._sampling}, **parts)
        feedback = _expect_text(returned, "environment_feedback", "step")
        if returned.get("rewards") is None or "done" not in returned:
            raise UserError(f"environment.path: step returned {returned!r:.120}. It needs 'rewards' and 'done'.")
        self._text += action + feedback
        self._sampling = returned.get("sampling_params") or self._sampling
        requested = partial(getattr, self._sampling)
        if changed := [name for name, value in self._run_sampling.items() if requested(name, value) != value]:
            raise UserError(
                f"environment.path: step changes {changed[0]}, which is the run's. Set generator.{changed[0]}."
            )
        logs = {**(returned.get("extra_logs") or {}), "scores": returned.get("scores")}
        metrics = {name: number for name, value in logs.items() if (number := finite_number(value)) is not None}
        return Step(
            Verbatim(feedback), returned["rewards"], bool(returned["done"]), metrics, requested("stop", None) or []
        )


def _expect_text(returned: object, key: str, method: str) -> str:
    """Returns the text under `key` in what the agent's `method` returned, or raises an error that names both."""
    if not isinstance(returned, Mapping) or not isinstance(text := returned.get(key), str):
        raise UserError(f"environment.path: {method} returned {returned!r:.120}. It needs text under {key!r}.")
    return text
