"""The pass over the config after Hydra: lays a user's files, the recipe and the command line over the groups' values.

A plain merge would accept a mistyped key, and would leave a data preset's subset and evaluation set beside other data.
"""

import copy
import re
from collections.abc import Collection, Sequence

from rlhf.config.groups import GROUPS, LIST_GROUPS, Groups, Tree
from rlhf.config.overrides import Override
from rlhf.errors import UserError, did_you_mean
from rlhf.settings import leaves

# What a data preset says about its own sources means nothing for another.
_TRAIN_SOURCE_KEYS = ("weights", "subset", "split", "revision", "holdout", "encoding", "delimiter", "header", "columns")
_EVAL_SOURCE_KEYS = ("eval_subset", "eval_split", "eval_revision", "eval_rows")
_KEYS_OF_SOURCE = {
    "train": (*_TRAIN_SOURCE_KEYS, "eval", *_EVAL_SOURCE_KEYS),
    "eval": _EVAL_SOURCE_KEYS,
}
_ENTRY_KIND = re.compile(r"reward\.([^.]+)\.kind")


class LayeredSettings:
    """A job's settings while one layer after another is checked and merged into the defaults.

    `mentioned` are the top-level keys that some interpolation reads, such as `paths` in `${paths.data}`. The user may
    add those, though they are no settings of ours.
    """

    def __init__(self, defaults: Tree, groups: Groups, mentioned: Collection[str] = ()) -> None:
        self.values: Tree = copy.deepcopy(defaults) | {group: {} for group in LIST_GROUPS if group not in defaults}
        own = dict.fromkeys(key for key in mentioned if key not in self.values and key != "hydra")
        self._defaults: Tree = copy.deepcopy(self.values) | own
        self._groups = groups
        self.names_data = False

    def apply_typed(self, overrides: Sequence[Override]) -> None:
        """Applies the command line's overrides as one layer, and then its removals (`~key`)."""
        # An entry's kind decides which keys it has, wherever it stands on the command line.
        for override in overrides:
            if (found := _ENTRY_KIND.fullmatch(override.key)) and override.text is not None:
                self._add_reward(found[1], override.text)
        known = dict(leaves(self._defaults))
        layer: Tree = {}
        for override in overrides:
            if override.text is None:
                continue
            value = override.value(known.get(override.key))
            for name in reversed(override.key.split(".")):
                value = {name: value}
            layer = _merged(layer, value)
        self.apply(layer)
        for override in overrides:
            if override.text is None:
                self._remove(override.key)

    def apply(self, layer: Tree) -> None:
        """Merges a layer into the values, and refuses a key that doesn't exist."""
        for key, kind in leaves(layer):
            if found := _ENTRY_KIND.fullmatch(key):
                self._add_reward(found[1], str(kind))
        self._check(layer, self._defaults, "")
        for source in _KEYS_OF_SOURCE.keys() & layer.get("data", {}).keys():
            self.names_data |= source == "train"
            if layer["data"][source] != self._defaults["data"][source]:
                self._forget_preset(source)
        self.values = _merged(self.values, layer)

    def _forget_preset(self, source: str) -> None:
        """Clears what the data preset said about `data.train` or `data.eval`, now that the user has replaced that."""
        data, preset = self.values["data"], self._defaults["data"]
        for name in _KEYS_OF_SOURCE[source]:
            if data[name] == preset[name]:
                data[name] = dict.fromkeys(data[name]) if name == "columns" else None

    def _add_reward(self, name: str, kind: str) -> None:
        """Starts the entry `reward.NAME` from the defaults of its kind."""
        if self.values["reward"].get(name, {}).get("kind") != kind:
            (entry,) = self._groups.defaults({"reward": kind})["reward"].values()
            self._defaults["reward"][name] = entry
            self.values["reward"][name] = copy.deepcopy(entry)

    def _remove(self, key: str) -> None:
        """Applies `~key`: deletes a reward, a logger or a key of the user's own, and sets any other key to null."""
        *path, name = key.split(".")
        values, defaults = self.values, self._defaults
        for step in path:
            values, defaults = (node if isinstance(node := each.get(step), dict) else {} for each in (values, defaults))
        if name not in values:
            raise UserError(self._unknown_key_message(key))
        if name not in defaults or ".".join(path) in LIST_GROUPS:
            del values[name]
        elif isinstance(defaults[name], dict) and defaults[name]:
            raise UserError(f"~{key}: it holds several settings. Clear them one by one: {', '.join(defaults[name])}.")
        else:
            values[name] = {} if defaults[name] == {} else None

    def _check(self, layer: Tree, defaults: Tree, prefix: str) -> None:
        for name, value in layer.items():
            key = f"{prefix}{name}"
            if name not in defaults:
                raise UserError(self._unknown_key_message(next(leaves({key: value}))[0]))
            # Below a default that has no keys, such as data.eval, the keys are the user's.
            if isinstance(defaults[name], dict) and (defaults[name] or key in LIST_GROUPS):
                if not isinstance(value, dict):
                    raise UserError(f"{key} holds several settings. Set them one by one: {', '.join(defaults[name])}.")
                self._check(value, defaults[name], f"{key}.")

    def _unknown_key_message(self, key: str) -> str:
        """Explains that a key doesn't exist, with the likeliest thing that the user meant."""
        group, _, rest = key.partition(".")
        entry = rest.partition(".")[0]
        if group == "hydra":
            return f"A recipe can't hold {key}. Put it on the command line, or in a file for +experiment=NAME."
        if key == "experiment":
            return "There is no folder experiment/ in the search path. Name the folder above it with --config-dir."
        if self._groups.exists(group) and group not in GROUPS:
            return f"There is no setting {key}. A file of {group}/ that sets ours starts with `# @package _global_`."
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
        return [option for option in options if key in dict(leaves(self._groups.defaults({group: option})))]


def _merged(base: Tree, layer: Tree) -> Tree:
    merged = dict(base)
    for name, value in layer.items():
        both_branches = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], value) if both_branches else value
    return merged
