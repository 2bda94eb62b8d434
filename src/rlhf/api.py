"""Runs from Python: `run(compose("recipe=quickstart", {"optimizer.lr": 1e-5}))`. docs/python.md describes it."""

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read as the Hub's client is imported

from rlhf.config.command_line import CommandPlan
from rlhf.config.groups import search_path
from rlhf.config.loader import Loader
from rlhf.config.overrides import Override, PythonOverride, read_override
from rlhf.config.starting import start
from rlhf.config.validation import validate
from rlhf.errors import UserError, did_you_mean
from rlhf.objectives.custom import Reply
from rlhf.process_log import outcome_of
from rlhf.settings import leaves

__all__ = ["Config", "Reply", "Result", "UserError", "compose", "run"]


class Config(Mapping[str, Any]):
    """A run's settings under their dotted keys, as `compose` made them."""

    def __init__(self, overrides: Sequence[Override], config_dir: Path | None) -> None:
        self._overrides, self._config_dir = overrides, config_dir
        loader = Loader(search_path(config_dir), arguments=[each.as_typed() for each in overrides if each.is_hydra_key])
        lines = [each.as_typed() if each.is_hydra_key else loader.for_hydra(each) for each in overrides]
        (self._composition,) = CommandPlan(loader, lines, may_sweep=False).jobs()
        values = validate(self._composition).model_dump(mode="json", serialize_as_any=True)
        self._values = dict(leaves(values))

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise KeyError(f"There is no setting {key}.{did_you_mean(key, self._values)}")
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Config({self._values!r})"


@dataclass(frozen=True, init=False)
class Result:
    """A run's folder. Its files are read when they are asked for, and one that isn't there has no lines."""

    output_dir: Path

    def __init__(self, output_dir: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "output_dir", Path(output_dir).expanduser().absolute())

    @property
    def model(self) -> Path | None:
        """The folder of the exported model, or None if the run has none."""
        return self.output_dir / "model" if (self.output_dir / "model").is_dir() else None

    def metrics(self) -> list[dict[str, Any]]:
        return self._lines("metrics.jsonl")

    def samples(self) -> list[dict[str, Any]]:
        return self._lines("samples.jsonl")

    def outputs(self) -> list[dict[str, Any]]:
        return self._lines("outputs.jsonl")

    def _lines(self, name: str) -> list[dict[str, Any]]:
        path = self.output_dir / name
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return list(map(json.loads, whole_lines))


def compose(*settings: str | Mapping[str, object], config_dir: str | os.PathLike[str] | None = None) -> Config:
    """Composes and checks a run's settings.

    Each argument is a `key=value` as on the command line, a mapping of keys to Python values, or a Config. Where
    several set one key, the last wins.
    """
    overrides: list[Override] = []
    folder = None
    for each in settings:
        if isinstance(each, str):
            overrides += [read_override(each)]
        elif isinstance(each, Config):
            overrides, folder = [*overrides, *each._overrides], each._config_dir
        elif isinstance(each, Mapping):
            overrides += [
                PythonOverride.of(*leaf) for leaf in leaves({key: _plain_value(key, each[key]) for key in each})
            ]
        else:
            raise UserError(
                f"compose takes key=value texts and mappings, not a {type(each).__name__}. Unpack it with *."
            )
    return Config(overrides, folder if config_dir is None else Path(config_dir).expanduser().absolute())


def run(config: Config) -> Result:
    """Runs a job and returns once it is done. Running the same `config` again resumes it."""
    if not isinstance(config, Config):
        raise UserError(f"run takes a Config, not a {type(config).__name__}. Write run(compose(...)).")
    with _without_log_propagation():
        outcome = outcome_of(lambda: start(config._composition))
    if outcome.status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.status > 128:
        raise SystemExit(outcome.status)
    if outcome.status:
        raise UserError(outcome.error or "The run failed. Its processes have written the cause to stderr.")
    return Result(config["output_dir"])


def _plain_value(key: str, value: object) -> Any:
    """Turns a Python value into one that config.yaml can hold.

    A function or class becomes its `module:name`, under which each process of the run finds it.
    """
    if isinstance(value, Mapping):
        return {str(name): _plain_value(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_value(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        if getattr(sys.modules.get(module), name, None) is not value:
            raise UserError(
                f"{key}: {value!r} has no name to find it by. Define it at the top level, with def or class."
            )
        return f"{module}:{name}"
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"{key}: a {type(value).__name__} can't be a setting. Data goes in a file, given by its path.")


@contextmanager
def _without_log_propagation() -> Iterator[None]:
    """Keeps rlhf's messages from the caller's root logger, which would print them a second time."""
    log = logging.getLogger("rlhf")
    earlier, log.propagate = log.propagate, False
    try:
        yield
    finally:
        log.propagate = earlier
