"""Lays the recipe's values and then the command line's over the groups' defaults, checking every key."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config.groups import GROUPS, LIST_GROUPS, Choice, Groups, Tree, as_choice
from rlhf.config.overrides import Override
from rlhf.config.recipes import Recipe, read_recipe
from rlhf.errors import UserError, did_you_mean, first_line
from rlhf.settings import leaves

# What a data preset says about its own sources means nothing for another.
_OF_TRAIN = ("weights", "subset", "split", "revision", "holdout", "encoding", "delimiter", "header", "columns")
_OF_EVAL = ("eval_subset", "eval_split", "eval_revision", "eval_rows")
_BELONGS_TO = {
    "train": (*_OF_TRAIN, "eval", *_OF_EVAL),
    "eval": _OF_EVAL,
}
# These score a task of the user's own, so the default data is surely not what was meant.
_OWN_REWARDS = ("function", "remote", "judge", "environment")
_ENTRY_KIND = re.compile(r"reward\.([^.]+)\.kind")

OmegaConf.register_new_resolver("rlhf.if", lambda given, then, otherwise: then if given else otherwise, replace=True)


@dataclass(frozen=True)
class Composition:
    choices: dict[str, Choice]
    values: Tree
    data_is_default: bool

    def check_complete(self) -> None:
        if missing := [key for key, value in leaves(self.values) if value == "???"]:
            raise UserError(f"{' and '.join(missing)} must be set. Add --help to this command to see how.")
        for name, entry in self.values["reward"].items():
            if entry["kind"] in _OWN_REWARDS and self.data_is_default:
                raise UserError(
                    f"reward.{name} is your own, so it needs your own data: add data.train=FILE, "
                    f"or data={self.choices['data']} if that is what it scores."
                )


def compose(overrides: Sequence[Override], groups: Groups) -> Composition:
    typed = {override.key: override for override in overrides}
    recipe_name = typed.pop("recipe").value() if "recipe" in typed else None
    recipe = Recipe() if recipe_name is None else read_recipe(str(recipe_name), groups)
    picked = {group: _choice(typed.pop(group)) for group in GROUPS if group in typed}
    recipe_values = {key: value for key, value in recipe.values.items() if key not in picked}
    defaults, choices = groups.compose(recipe.choices | picked)
    layers = _Layers(defaults, groups)
    layers.apply(recipe_values)
    layers.apply_typed(list(typed.values()))
    values = layers.resolved()
    # Entries under other names come back from their `kind`.
    kept = {group: [name for name in choices[group] if name in values[group]] for group in LIST_GROUPS}
    return Composition(choices | kept, values, "data" not in recipe.choices | picked and not layers.names_data)


def compose_rewards(overrides: Sequence[Override], groups: Groups) -> Composition:
    """For a command that has no other settings."""
    if others := [override.key for override in overrides if override.key.partition(".")[0] != "reward"]:
        raise UserError(f"{others[0]}: this command takes only reward=... and reward.* keys. --help lists its flags.")
    whole = compose(overrides, groups)
    return Composition(whole.choices, {"reward": whole.values["reward"]}, data_is_default=False)


def _choice(override: Override) -> Choice:
    return [] if override.text is None else as_choice(override.value())


class _Layers:
    def __init__(self, defaults: Tree, groups: Groups) -> None:
        self._defaults = defaults
        self._values = copy.deepcopy(defaults)
        self._groups = groups
        self.names_data = False

    def apply_typed(self, overrides: Sequence[Override]) -> None:
        # An entry's kind decides which keys it has, wherever it stands on the command line.
        for override in overrides:
            if (found := _ENTRY_KIND.fullmatch(override.key)) and override.text is not None:
                self._add_reward(found[1], override.text)
        known = dict(leaves(self._defaults))
        layer: Tree = {}
        for override in overrides:
            if override.text is None:
                self._remove(override.key)
                continue
            value = override.value(known.get(override.key))
            for name in reversed(override.key.split(".")):
                value = {name: value}
            layer = _merged(layer, value)
        self.apply(layer)

    def apply(self, layer: Tree) -> None:
        for key, kind in leaves(layer):
            if found := _ENTRY_KIND.fullmatch(key):
                self._add_reward(found[1], str(kind))
        self._check(layer, self._defaults, "")
        for source in _BELONGS_TO.keys() & layer.get("data", {}).keys():
            self.names_data |= source == "train"
            if layer["data"][source] != self._defaults["data"][source]:
                self._forget_preset(source)
        self._values = _merged(self._values, layer)

    def _forget_preset(self, source: str) -> None:
        data, preset = self._values["data"], self._defaults["data"]
        for name in _BELONGS_TO[source]:
            if data[name] == preset[name]:
                data[name] = dict.fromkeys(data[name]) if name == "columns" else None

    def _add_reward(self, name: str, kind: str) -> None:
        if self._values["reward"].get(name, {}).get("kind") != kind:
            (entry,) = self._groups.compose({"reward": kind})[0]["reward"].values()
            self._defaults["reward"][name] = entry
            self._values["reward"][name] = copy.deepcopy(entry)

    def _remove(self, key: str) -> None:
        group, _, name = key.partition(".")
        if group not in LIST_GROUPS or name not in self._values[group]:
            raise UserError(f"~{key}: only an entry of reward or logger can be removed. To clear a setting: {key}=null")
        del self._values[group][name], self._defaults[group][name]

    def _check(self, layer: Tree, defaults: Tree, prefix: str) -> None:
        for name, value in layer.items():
            key = f"{prefix}{name}"
            if name not in defaults:
                raise UserError(self._unknown(next(leaves({key: value}))[0]))
            # Below a default that has no keys, such as data.eval, the keys are the user's.
            if isinstance(defaults[name], dict) and (defaults[name] or key in LIST_GROUPS):
                if not isinstance(value, dict):
                    raise UserError(f"{key} holds several settings. Set them one by one: {', '.join(defaults[name])}.")
                self._check(value, defaults[name], f"{key}.")

    def _unknown(self, key: str) -> str:
        group, _, rest = key.partition(".")
        entry = rest.partition(".")[0]
        if group == "hydra":
            return f"There is no setting {key}. Use output_dir for folders, and --config-dir for search paths."
        if group in LIST_GROUPS and entry not in self._defaults[group] and entry in self._groups.options(group):
            both = ",".join([*self._defaults[group], entry])
            return f"{key} needs {group}={entry}, or {group}=[{both}] to keep what is there."
        if group in GROUPS and group not in LIST_GROUPS and (owners := self._options_with(group, key)):
            return f"{key} needs {' or '.join(f'{group}={option}' for option in owners)}."
        known = [name for name, _ in leaves(self._defaults) if not name.endswith("_target_")]
        elsewhere = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
        hint = did_you_mean(key, [*known, *GROUPS, "recipe"])
        if group == "reward" and entry not in self._defaults[group]:
            hint += f" A reward of your own starts with reward.{entry}.kind=KIND."
        elif elsewhere:
            hint = did_you_mean(key, elsewhere) or f" Did you mean {elsewhere[0]}?"
        return f"There is no setting {key}.{hint} --help lists them all."

    def _options_with(self, group: str, key: str) -> list[str]:
        options = self._groups.options(group)
        return [option for option in options if key in dict(leaves(self._groups.compose({group: option})[0]))]

    def resolved(self) -> Tree:
        try:
            return cast(Tree, OmegaConf.to_container(OmegaConf.create(self._values), resolve=True))
        except OmegaConfBaseException as error:
            raise UserError(
                f"{error.full_key}: {first_line(error)}\nTo mean the characters ${{ write \\${{."
            ) from error


def _merged(base: Tree, layer: Tree) -> Tree:
    merged = dict(base)
    for name, value in layer.items():
        both_branches = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], value) if both_branches else value
    return merged
