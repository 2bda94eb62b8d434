"""The text of --help, made from the YAML files and their comments."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from rlhf.config.groups import GROUPS, LIST_GROUPS, Groups, Tree
from rlhf.config.layers import Composition
from rlhf.config.recipes import named_recipes
from rlhf.settings import leaves

_EXAMPLES = """\
examples:
  python -m rlhf.run recipe=quickstart
  python -m rlhf.run algorithm=grpo model=qwen7b
  python -m rlhf.run model.path=./my-model data.train=prompts.jsonl reward=function reward.function.path=my.py:score
  python -m rlhf.run -m recipe=quickstart seed=0,1,2
  python -m rlhf.run reward=[math,format] --help"""


def describe(composition: Composition, groups: Groups) -> str:
    lines = [_EXAMPLES, "", "groups (* is chosen):"]
    for group in GROUPS:
        choice = composition.choices[group]
        chosen = [choice] if isinstance(choice, str) else choice
        options = " ".join(f"{option}*" if option in chosen else option for option in groups.options(group))
        lines.append(f"  {group:<10} {options}{'  (several at once: [a,b])' if group in LIST_GROUPS else ''}")
    lines += [f"  {'recipe':<10} {' '.join(named_recipes(groups))}, or the path of a YAML file", "", "settings:"]
    values = {group: composition.values[group] for group in GROUPS} | composition.values
    return "\n".join([*lines, *_settings(values, composition, groups)])


def describe_rewards(composition: Composition, groups: Groups) -> str:
    return "\n".join(["settings:", *_settings({"reward": composition.values["reward"]}, composition, groups)])


def _settings(values: Tree, composition: Composition, groups: Groups) -> Iterator[str]:
    comments = {key: text for folder in groups.folders for key, text in _comments_in(folder)}
    for key, value in leaves(values):
        if not key.endswith("_target_"):
            setting = f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
            yield f"  {setting:<40}  {comments.get(_general(key, composition), '')}".rstrip()


def _general(key: str, composition: Composition) -> str:
    """A reward entry is described by its kind's file."""
    found = re.fullmatch(r"reward\.([^.]+)\.(.+)", key)
    return f"reward.{composition.values['reward'][found[1]]['kind']}.{found[2]}" if found else key


def _comments_in(folder: Path) -> Iterator[tuple[str, str]]:
    files = dict.fromkeys(folder.glob("config.yaml"), "")
    for group in GROUPS:
        for path in folder.glob(f"{group}/*.yaml"):
            files[path] = f"{group}.{path.stem}." if group in LIST_GROUPS else f"{group}."
    for path, prefix in files.items():
        text = path.read_text(encoding="utf-8")
        is_global = text.startswith("# @package _global_")
        yield from _comments(yaml.compose(text), text.splitlines(), "" if is_global else prefix)


def _comments(node: yaml.Node | None, lines: list[str], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        if comment := lines[key.start_mark.line].partition("  # ")[2]:
            yield prefix + key.value, comment
        yield from _comments(value, lines, f"{prefix}{key.value}.")
