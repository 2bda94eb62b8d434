"""The settings that every `environment=` option has, and the factory that they build."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from rlhf.agent import LLM, Environment, Task
from rlhf.data.chat import PromptFormat
from rlhf.generators.base import SamplingSettings
from rlhf.settings import Settings
from rlhf.user_code.watchdog import MAX_TIMEOUT_SECONDS


class NoEnvironment(Settings):
    """The settings of a run without an environment, in which each response is a single turn."""

    operational: ClassVar[frozenset[str]] = frozenset()


@dataclass(frozen=True)
class EnvironmentFactory:
    """Makes a new environment for each episode, with `create`.

    `template_arguments`, such as the descriptions of tools, are given to the chat template for every prompt.
    """

    create: Callable[[], Environment]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentProgram:
    """A program that plays an episode by calling the model. `solve` returns a reward, None, or a `Step` with metrics.

    `lifetime` is entered before the first episode and left when the run ends, on the event loop that `solve` runs on.
    """

    solve: Callable[[Task, LLM], Any]
    lifetime: Callable[[], AbstractAsyncContextManager[Any]] | None = None


class EnvironmentSettings(Settings):
    """The keys that all kinds of environment share. Each kind's subclass adds its own."""

    # Keys that may change when a run resumes.
    operational: ClassVar[frozenset[str]] = frozenset({"concurrency", "timeout_seconds", "max_failed_share"})

    max_turns: PositiveInt
    max_turn_tokens: PositiveInt | None
    concurrency: PositiveInt
    timeout_seconds: float | None = Field(gt=0, le=MAX_TIMEOUT_SECONDS)
    max_failed_share: float = Field(0, ge=0, le=1)

    @abstractmethod
    def build(self, form: PromptFormat, sampling: SamplingSettings) -> EnvironmentFactory | AgentProgram:
        """Loads and checks the user's code, and returns what plays the other side of its episodes."""
