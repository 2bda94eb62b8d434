"""`environment=verifiers`: trains on an installed environment of the `verifiers` package, with its data and rubric.

The package plays each episode itself, and calls the model as an agent would. It has two APIs, each with a module here:
tasksets (`verifiers.v1`), which are all that 0.4 has, and the classic `load_environment` of the releases before it.
"""

import importlib
import importlib.util
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import lru_cache
from importlib.metadata import version
from typing import Any, Protocol

from pydantic import Field, PositiveInt

from rlhf.agent import LLM, Step, Task
from rlhf.data.chat import PromptFormat
from rlhf.environments.base import AgentProgram, EnvironmentSettings
from rlhf.errors import UserError, require, user_code_error
from rlhf.generators.base import SamplingSettings


class Loaded(Protocol):
    """An environment that has been loaded through one of the two APIs."""

    def rows(self, split: str) -> Sequence[dict[str, Any]]:
        """Returns the `prompt` and any `label` of each task of `train` or `eval`, for logs and further rewards."""

    def serving(self) -> AbstractAsyncContextManager[object]:
        """Holds what the episodes share."""

    async def play(self, split: str, index: int, llm: LLM) -> Step | None:
        """Plays and scores one task, and raises if anything in the environment has failed."""


class VerifiersSettings(EnvironmentSettings):
    """The keys of `environment=verifiers`."""

    id: str = Field(pattern=r"^([\w.-]+/)?[\w-]+(@.+)?$")
    kwargs: dict[str, Any]
    eval_kwargs: dict[str, Any]
    config: dict[str, Any]
    max_tasks: PositiveInt | None

    def rows(self, split: str) -> list[dict[str, Any]]:
        rows = _load(self.model_dump_json()).rows(split)
        return [row | {"task_split": split, "task_index": index} for index, row in enumerate(rows)]

    def build(self, form: PromptFormat, sampling: SamplingSettings) -> AgentProgram:
        loaded = _load(self.model_dump_json())

        async def solve(task: Task, llm: LLM) -> Step | None:
            if task.columns.get("task_index") is None:
                raise UserError("environment=verifiers plays its own tasks alone. Drop data.train and data.eval.")
            return await loaded.play(task.columns["task_split"], task.columns["task_index"], llm)

        @asynccontextmanager
        async def lifetime() -> AsyncIterator[None]:
            try:
                async with loaded.serving():
                    yield
            finally:
                _load.cache_clear()  # the next run of a sweep mustn't get an environment that has been shut down

        return AgentProgram(solve, lifetime)


@lru_cache(maxsize=1)
def _load(dumped: str) -> Loaded:
    """Loads the environment once for both its data and its episodes. Settings can't be hashed, so they come as JSON."""
    require("verifiers", "verifiers", "environment=verifiers")
    settings = VerifiersSettings.model_validate_json(dumped)
    # Whatever names no server of its own, such as a judge, would get Prime's. No client can connect to this one.
    os.environ.setdefault("PRIME_INFERENCE_URL", "unset://PRIME_INFERENCE_URL")
    try:
        return _loaded_by_its_api(settings)
    except UserError:
        raise
    except Exception as error:
        raise user_code_error(f"environment.id: loading {settings.id} failed", error) from error


def _loaded_by_its_api(settings: VerifiersSettings) -> Loaded:
    name = settings.id.rpartition("/")[2].partition("@")[0].replace("-", "_")
    has_classic_api = tuple(map(int, version("verifiers").split(".")[:2])) < (0, 4)
    places = [name] if has_classic_api else [f"verifiers.v1.tasksets.{name.lower()}", name.lower()]
    if (place := next(filter(importlib.util.find_spec, places), None)) is None:
        raise UserError(f"environment.id: {settings.id} isn't installed: there is no module {name}. Install it.")
    needs_older = UserError(
        f"environment.id: {settings.id} is written for the classic API, which verifiers 0.4 has dropped.\n"
        "Run: pip install verifiers==0.3.1"
    )
    try:
        module = importlib.import_module(place)
    except (ImportError, AttributeError) as error:
        if not has_classic_api and _is_of_classic_api(error):
            raise needs_older from error
        raise
    options = settings.model_dump(include={"kwargs", "eval_kwargs", "max_tasks", "max_turns"})
    if has_classic_api:
        if settings.config:
            raise UserError("environment.config is for tasksets. A classic environment takes environment.kwargs.")
        if not hasattr(module, "load_environment"):
            raise UserError(
                f"environment.id: {settings.id} has no load_environment. "
                "If it is a taskset, run: pip install 'verifiers>=0.4,<0.5'"
            )
        from rlhf.environments.verifiers_classic import ClassicEnvironment

        return ClassicEnvironment(module.load_environment, **options)
    if hasattr(module, "load_environment") and not hasattr(module, "__all__"):
        raise needs_older
    from rlhf.environments.verifiers_tasksets import TasksetEnvironment

    return TasksetEnvironment(settings.id, settings.config, **options)


def _is_of_classic_api(error: ImportError | AttributeError) -> bool:
    """Tells whether an import failed for want of something in `verifiers` outside `verifiers.v1`."""
    module = getattr(error.obj, "__name__", "") if isinstance(error, AttributeError) else error.name or ""
    return module.split(".")[0] == "verifiers" and not module.startswith("verifiers.v1")
