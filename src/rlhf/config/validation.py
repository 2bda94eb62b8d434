"""Turns composed values into typed settings, and those into the text of a run's config.yaml."""

from typing import Any

from hydra.utils import get_class
from omegaconf import OmegaConf
from pydantic import ValidationError

from rlhf.config.composition import Composition
from rlhf.config.groups import Tree
from rlhf.config.overrides import escaped
from rlhf.errors import UserError, first_line
from rlhf.rewards.base import RewardSettings
from rlhf.settings import Settings
from rlhf.train.job import Job


def validate(composition: Composition) -> Job:
    """Checks a job's values and builds its typed settings. Top-level keys of the user's own are left out."""
    job = _build(Job, {key: value for key, value in composition.values.items() if key in Job.model_fields}, "")
    assert isinstance(job, Job)
    return job


def validate_rewards(composition: Composition) -> dict[str, RewardSettings]:
    entries: dict[str, RewardSettings] = _with_components(composition.values["reward"], "reward.")
    return entries


def _build(kind: type[Settings], node: Tree, prefix: str) -> Settings:
    values = {name: _with_components(value, f"{prefix}{name}.") for name, value in node.items() if name != "_target_"}
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError(_error_message(error, values, prefix)) from error


def _with_components(node: Any, prefix: str) -> Any:
    """Replaces each mapping that has a `_target_` with an instance of the settings class that it names."""
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: _with_components(value, f"{prefix}{name}.") for name, value in node.items()}
    try:
        kind = get_class(node["_target_"])
    except (ImportError, ValueError) as error:
        raise UserError(f"{prefix}_target_: {first_line(error)} {first_line(error.__cause__ or error)}") from error
    if not issubclass(kind, Settings):
        raise UserError(f"{prefix}_target_: {node['_target_']} must derive from its group's settings class.")
    return _build(kind, node, prefix)


def _error_message(error: ValidationError, values: Tree, prefix: str) -> str:
    """Rewrites pydantic's errors as one line for each setting, under the key that the command line takes."""
    complaints: dict[str, list[str]] = {}
    for problem in error.errors():
        # The rest of a location names list items and the members of a union.
        given: Any = values
        path = []
        for name in problem["loc"]:
            if not isinstance(given, dict) or (name not in given and problem["type"] != "missing"):
                break
            path.append(str(name))
            given = given.get(name)
        complaint = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        shown = "null" if given is None else given
        complaints.setdefault(f"{prefix}{'.'.join(path)}={shown}", []).append(complaint)
    return "\n".join(f"{setting}: {', or '.join(texts)}." for setting, texts in complaints.items())


def as_recipe(composition: Composition, job: Job) -> str:
    """Returns the text of config.yaml, a recipe that gives this job again.

    It names the chosen options rather than their classes, so that the classes are free to move.
    """
    defaults = [{group: choice} for group, choice in composition.choices.items()]
    values = escaped(job.model_dump(mode="json", serialize_as_any=True))
    return OmegaConf.to_yaml({"defaults": defaults, **values})
