"""The settings that every `environment=` option has, and the factory that they build."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, PositiveInt

from rlhf.agent import Environment
from rlhf.data.chat import PromptFormat
from rlhf.generators.base import SamplingSettings
from rlhf.settings import Settings
from rlhf.user_code.watchdog import MAX_TIMEOUT_SECONDS


class NoEnvironment(Settings):
    """The settings of a run without an environment, in which each response is a single turn."""


@dataclass(frozen=True)
class EnvironmentFactory:
    """Makes a new environment for each episode, with `create`.

    `template_arguments`, such as the descriptions of tools, are given to the chat template for every prompt.
    """

    create: Callable[[], Environment]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


class EnvironmentSettings(Settings):
    """The keys that all kinds of environment share. Each kind's subclass adds its own."""

    max_turns: PositiveInt
    max_turn_tokens: PositiveInt | None
    concurrency: PositiveInt
    timeout_seconds: float | None = Field(gt=0, le=MAX_TIMEOUT_SECONDS)

    @abstractmethod
    def build(self, form: PromptFormat, sampling: SamplingSettings) -> EnvironmentFactory:
        """Loads and checks the user's code, and returns the factory of its environments."""
