"""The config groups and their options, through Hydra."""

import copy
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlhf.errors import UserError, did_you_mean, first_line

CONF = Path(str(files("rlhf.conf")))
GROUPS = ("algorithm", "model", "data", "reward", "environment", "strategy", "generator", "cluster", "logger")
# These take several options at once, and each makes an entry under the group's key.
LIST_GROUPS = ("reward", "logger")

Tree = dict[str, Any]
Choice = str | list[str]

_OTHERWISE = {
    "model": " Any other model goes in model.path=NAME_OR_FOLDER.",
    "data": " Any other data goes in data.train=FILE_OR_NAME.",
}


class Groups:
    """`config_dir` holds the user's own options, in a folder for each group."""

    def __init__(self, config_dir: Path | None = None) -> None:
        if config_dir is not None and not config_dir.is_dir():
            raise UserError(f"--config-dir: there is no folder {config_dir}.")
        self.folders = [CONF] if config_dir is None else [CONF, config_dir]
        paths = [f"file://{folder.resolve()}" for folder in self.folders[1:]]
        self._search = f"hydra.searchpath={json.dumps(paths, ensure_ascii=False)}"

    def options(self, group: str) -> list[str]:
        return list(_options(group, self._search))

    def compose(self, choices: Mapping[str, Choice]) -> tuple[Tree, dict[str, Choice]]:
        """The defaults that these choices give, and the choice in every group."""
        arguments = [self._search]
        for group, choice in choices.items():
            self._check(group, choice)
            arguments.append(f"{group}={choice if isinstance(choice, str) else '[' + ','.join(choice) + ']'}")
        tree = copy.deepcopy(_composed(*arguments))
        chosen = tree.pop("hydra")["runtime"]["choices"]
        for group in LIST_GROUPS:
            tree.setdefault(group, {})
        return tree, {group: list(tree[group]) if group in LIST_GROUPS else chosen[group] for group in GROUPS}

    def _check(self, group: str, choice: Choice) -> None:
        if not isinstance(choice, str) and group not in LIST_GROUPS:
            raise UserError(f"{group} takes one option. To try several, write -m {group}=a,b.")
        options = self.options(group)
        for name in [choice] if isinstance(choice, str) else choice:
            if name not in options:
                raise UserError(
                    f"There is no {group}={name}.{did_you_mean(name, options)} "
                    f"The options are {', '.join(options)}.{_OTHERWISE.get(group, '')}"
                )


# Hydra takes a good part of a second each time, and a sweep asks the same for every job.
@functools.cache
def _options(group: str, search: str) -> list[str]:
    with _hydra():
        return sorted(
            GlobalHydra.instance().config_loader().get_group_options(group, config_name="config", overrides=[search])
        )


@functools.cache
def _composed(*arguments: str) -> Tree:
    with _hydra():
        return cast(Tree, OmegaConf.to_container(compose("config", list(arguments), return_hydra_config=True)))


@contextmanager
def _hydra() -> Iterator[None]:
    try:
        with initialize_config_module("rlhf.conf", version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(f"Can't compose the configuration: {first_line(error)}") from error


def as_choice(value: object) -> Choice:
    if value is None:
        return []
    return [str(name) for name in value] if isinstance(value, Sequence) and not isinstance(value, str) else str(value)
