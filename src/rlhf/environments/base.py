"""What every option of the `environment` group provides."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, PositiveInt

from rlhf.agent import Environment
from rlhf.data.chat import PromptFormat
from rlhf.generators.base import SamplingSettings
from rlhf.settings import Settings


class NoEnvironment(Settings):
    """A response is one turn."""


@dataclass(frozen=True)
class EnvironmentFactory:
    """`new` makes an episode's environment. `template_arguments` go into every prompt."""

    create: Callable[[], Environment]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


class EnvironmentSettings(Settings):
    max_turns: PositiveInt
    max_turn_tokens: PositiveInt | None
    concurrency: PositiveInt
    timeout_seconds: float | None = Field(gt=0, le=1e8)  # the system's timers overflow not far above

    @abstractmethod
    def build(self, form: PromptFormat, sampling: SamplingSettings) -> EnvironmentFactory: ...
