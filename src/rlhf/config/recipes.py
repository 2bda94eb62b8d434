"""A recipe is a YAML file of group choices and values. A run's own config.yaml is one."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlhf.config.groups import GROUPS, Choice, Groups, Tree, as_choice
from rlhf.errors import UserError, did_you_mean, missing_file


@dataclass(frozen=True)
class Recipe:
    """The options that a recipe chooses, by group, and the values that it sets."""

    choices: dict[str, Choice] = field(default_factory=dict)
    values: Tree = field(default_factory=dict)


def named_recipes(groups: Groups) -> dict[str, Path]:
    """Finds the recipes in the search path, by name. Of two with one name, the later folder's wins."""
    return {path.stem: path for folder in groups.folders for path in sorted(folder.glob("recipe/*.yaml"))}


def read_recipe(name: str, groups: Groups) -> Recipe:
    """Reads the recipe with this name or path."""
    path = _find(name, groups)
    try:
        values = OmegaConf.to_container(OmegaConf.create(text := path.read_text(encoding="utf-8-sig")))
    except (YAMLError, OmegaConfBaseException, UnicodeError, AssertionError) as error:
        raise UserError(f"recipe: {path} isn't a YAML mapping: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise UserError(f"recipe: {path} must be a mapping of settings.")
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and token.plain and re.fullmatch(r"[1-9]\d*(:[0-5]?\d)+", token.value):
            raise UserError(f"recipe: in {path}, YAML would read {token.value} as a number in base 60. Quote it.")
    values = cast(Tree, values)
    defaults = values.pop("defaults", None) or []
    choices: dict[str, Choice] = {}
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if entry != "_self_":
            choices |= _choices(entry, path)
    # `model: qwen7b` is a choice too, as it is on the command line.
    for group in GROUPS:
        if isinstance(values.get(group), str | list):
            choices[group] = as_choice(values.pop(group))
    return Recipe(choices, values)


def _choices(entry: Any, path: Path) -> dict[str, Choice]:
    """Reads one entry of a recipe's `defaults` list."""
    choices = {re.sub(r"^(override )?/?", "", str(k)): v for k, v in entry.items()} if isinstance(entry, dict) else {}
    if not choices or not choices.keys() <= set(GROUPS):
        raise UserError(
            f"recipe: in {path}, the default {entry} must be `group: option`, for one of {', '.join(GROUPS)}."
        )
    return {group: as_choice(choice) for group, choice in choices.items()}


def _find(name: str, groups: Groups) -> Path:
    known, path = named_recipes(groups), Path(name).expanduser()
    if name in known:
        return known[name]
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise missing_file("recipe", path)
    raise UserError(
        f"There is no recipe={name}.{did_you_mean(name, known)} Give one of {', '.join(known)}, or a YAML file."
    )
