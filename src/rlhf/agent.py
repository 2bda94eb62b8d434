"""The classes with which users write an environment or an agent of their own. docs/episodes.md describes them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import PIL.Image

from rlhf.images.image import Image

__all__ = ["LLM", "AgentInstanceBase", "Environment", "MultiTurnAgentExecutor", "Step", "Task", "Verbatim"]

Observation = str | PIL.Image.Image | list[Any]  # a list holds messages, or the texts and images of one message


class Verbatim(str):
    """An observation that the model reads as it is, with no chat template round it and its special tokens intact."""


@dataclass(frozen=True)
class Task:
    """A row of the data. `text` is its prompt in the chat template, and all episodes of a group get the same `seed`.

    In `prompt`, a text that has images is a list of OpenAI's parts, so it can be passed on to the model as it is.
    """

    prompt: str | list[dict[str, Any]]
    text: str
    label: Any
    columns: Mapping[str, Any]
    seed: int
    _images: Sequence[Image] = field(default=(), repr=False)

    @cached_property
    def images(self) -> list[PIL.Image.Image]:
        """The row's pictures, which are decoded when they are first asked for."""
        return [image.open() for image in self._images]


@dataclass(frozen=True)
class Step:
    """An environment's answer to one turn. An episode's rewards are summed, and each metric's last value counts."""

    observation: Observation = ""
    reward: float = 0.0
    done: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    stop: Sequence[str] | None = None  # replaces generator.stop in the next turn
    history: Observation | None = None  # replaces all that the model has read so far; any observation follows it


@dataclass(frozen=True)
class LLM:
    """Where an agent reaches the model that is trained, with any client of OpenAI's API. The key is one episode's."""

    base_url: str
    api_key: str
    model: str


class Environment(ABC):
    """The base class of environments. Each episode gets an instance of its own, and each method may be async."""

    def reset(self, task: Task) -> Observation | Awaitable[Observation | None] | None:
        """Returns what the model reads first, or None for the row's prompt."""
        return None

    @abstractmethod
    def step(self, action: str) -> Step | Awaitable[Step]:
        """Answers the model's turn. A parameter `completion_reasoning` or `completion_answer` gets that part."""

    def close(self) -> Awaitable[None] | None:
        """Releases what the environment holds. It is called when the episode has ended, in whatever way."""
        return None


class AgentInstanceBase(ABC):
    """Stands in for OpenRLHF's class of this name, so that an agent written for it needs only a new import."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # noqa: B027
        pass

    async def reset(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return states

    @abstractmethod
    async def step(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]: ...


class MultiTurnAgentExecutor:
    """Stands in for OpenRLHF's class of this name. Here it only says which class of agent to run."""

    def __init__(self, agent_instance_cls: type[AgentInstanceBase]) -> None:
        self.agent_instance_cls = agent_instance_cls
