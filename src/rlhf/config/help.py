"""The text of --help, made from the YAML files and their comments."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from rlhf.config.composition import Composition
from rlhf.config.groups import GROUPS, LIST_GROUPS, Choice, Groups, Tree
from rlhf.config.recipes import named_recipes
from rlhf.settings import leaves

_USAGE = """\
usage: python -m rlhf.run [flags] [key=value ...]

Post-trains a language model. Each key=value chooses a group's option or gives a setting.

flags:
  -m, --multirun          sweep: a job for each of key=a,b
  -cd, --config-dir DIR   a folder of your own options, recipes and experiments
  -c, --cfg job           print the composed settings and stop
  -h, --help              show this, for the options given
  --hydra-help            show Hydra's other flags, and its launchers and sweepers

examples:
  python -m rlhf.run recipe=quickstart
  python -m rlhf.run algorithm=grpo model=qwen7b
  python -m rlhf.run model.path=./my-model data.train=prompts.jsonl reward=function reward.function.path=my.py:score
  python -m rlhf.run -m recipe=quickstart seed=0,1,2
  python -m rlhf.run reward=[math,format] --help"""


@dataclass(frozen=True)
class YamlKey:
    """A key of a YAML file. `default` is as it is written there, or None if the key holds others."""

    key: str
    default: str | None
    comment: str


@dataclass(frozen=True)
class Option:
    """What one file says: the options of its group that it starts from, its choices in other groups, and its keys."""

    parents: list[str]
    choices: dict[str, str | None]
    lines: list[YamlKey]


def describe(composition: Composition, groups: Groups) -> str:
    """Returns the text of --help: the usage, each group's options, and every setting with its value and comment."""
    lines = [_USAGE, "", "groups (* is chosen):"]
    for group in GROUPS:
        choice = composition.choices[group]
        chosen = [choice] if isinstance(choice, str) else choice
        options = " ".join(f"{option}*" if option in chosen else option for option in groups.options(group))
        lines.append(f"  {group:<10} {options}{'  (several at once: [a,b])' if group in LIST_GROUPS else ''}")
    lines += [f"  {'recipe':<10} {' '.join(named_recipes(groups))}, or the path of a YAML file", "", "settings:"]
    values = {group: composition.values[group] for group in GROUPS} | composition.values
    return "\n".join([*lines, *_settings(values, composition, groups)])


def describe_rewards(composition: Composition, groups: Groups) -> str:
    """Returns the part of --help on the `reward` keys, for a command that has no other settings."""
    return "\n".join(["settings:", *_settings({"reward": composition.values["reward"]}, composition, groups)])


def _settings(values: Tree, composition: Composition, groups: Groups) -> Iterator[str]:
    comments = descriptions(composition.choices | {group: groups.options(group) for group in LIST_GROUPS}, groups)
    for key, value in leaves(values):
        if not key.endswith("_target_"):
            setting = f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
            yield f"  {setting:<40}  {comments.get(_documented_key(key, composition), '')}".rstrip()


def _documented_key(key: str, composition: Composition) -> str:
    """Returns the key whose comment describes this one. A reward entry is described by the file of its kind."""
    found = re.fullmatch(r"reward\.([^.]+)\.(.+)", key)
    return f"reward.{composition.values['reward'][found[1]]['kind']}.{found[2]}" if found else key


def descriptions(choices: Mapping[str, Choice], groups: Groups) -> dict[str, str]:
    """Returns each key's comment under these choices of options.

    The choices matter: `algorithm.gamma` is a discount in one option and a margin in another.
    """
    lines = common_lines(groups)
    for group, choice in choices.items():
        for name in [choice] if isinstance(choice, str) else choice:
            lines += _inherited(group, name, groups)
    return {line.key: line.comment for line in lines if line.comment}


def common_lines(groups: Groups) -> list[YamlKey]:
    """Returns the keys of conf/config.yaml, which every run has."""
    lines = _read(groups.folders[0] / "config.yaml", "").lines
    return [line for line in lines if line.key.partition(".")[0] != "hydra"]


def read_option(group: str, name: str, groups: Groups) -> Option:
    """Reads an option's file. One that a plugin makes in Python has none, and says nothing."""
    prefix = f"{group}.{name}." if group in LIST_GROUPS else f"{group}."
    paths = (folder / group / f"{name}.yaml" for folder in groups.folders)
    return next((_read(path, prefix) for path in paths if path.is_file()), Option([], {}, []))


def _inherited(group: str, name: str, groups: Groups) -> list[YamlKey]:
    """Returns an option's keys, after those of the options that it starts from."""
    option = read_option(group, name, groups)
    parents = (parent for parent in option.parents if parent != name)  # a namesake is in another folder
    return [line for parent in parents for line in _inherited(group, parent, groups)] + option.lines


def _read(path: Path, prefix: str) -> Option:
    text = path.read_text(encoding="utf-8")
    defaults = (yaml.safe_load(text) or {}).get("defaults") or []
    named = (entry.partition("@")[0] for entry in defaults if isinstance(entry, str) and entry != "_self_")
    parents = [entry.rpartition("/")[2] for entry in named]
    choices = {key.rpartition("/")[2]: entry[key] for entry in defaults if isinstance(entry, dict) for key in entry}
    lines = _lines(yaml.compose(text), text, "" if text.startswith("# @package _global_") else prefix)
    return Option(parents, choices, list(lines))


def _lines(node: yaml.Node | None, text: str, prefix: str) -> Iterator[YamlKey]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        if key.value not in ("defaults", "_target_"):
            is_branch = isinstance(value, yaml.MappingNode) and value.value
            default = None if is_branch else text[value.start_mark.index : value.end_mark.index]
            yield YamlKey(prefix + key.value, default, text.splitlines()[key.start_mark.line].partition("  # ")[2])
            yield from _lines(value, text, f"{prefix}{key.value}.")
