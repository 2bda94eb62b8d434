"""The config groups, and the options that Hydra's search path offers for each."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlhf.errors import UserError, did_you_mean

CONF = "pkg://rlhf.conf"
GROUPS = ("algorithm", "model", "data", "reward", "environment", "strategy", "generator", "cluster", "logger")
# These take several options at once, and each makes an entry under the group's key.
LIST_GROUPS = ("reward", "logger")

Tree = dict[str, Any]
Choice = str | list[str]

_OTHER_OPTIONS_HINT = {
    "model": " Any other model goes in model.path=NAME_OR_FOLDER.",
    "data": " Any other data goes in data.train=FILE_OR_NAME.",
    "hydra/launcher": " Each other is a package: hydra-joblib-launcher, or hydra-submitit-launcher of the extra slurm.",
    "hydra/sweeper": " Each other is a package, such as hydra-optuna-sweeper.",
}


def search_path(config_dir: Path | None = None, config_path: str | None = None) -> ConfigSearchPath:
    """Lists where Hydra looks: in --config-path, in conf/, where search-path plugins say, and in --config-dir."""
    if config_dir is not None and not config_dir.is_dir():
        raise UserError(f"--config-dir: there is no folder {config_dir}.")
    if config_path is not None and "://" not in config_path:
        config_path = f"file://{Path(config_path).expanduser().resolve()}"
    path = create_config_search_path(config_path or CONF)
    last = SearchPathQuery(provider="schema")
    if config_path is not None:
        path.prepend("rlhf", CONF, last)
    if config_dir is not None:
        path.prepend("command-line", f"file://{config_dir.resolve()}", last)
    return path


class Groups:
    """Answers which options exist and what they hold. `overrides` may extend the search path by `hydra.searchpath`."""

    def __init__(
        self, path: ConfigSearchPath | None = None, config_name: str = "config", overrides: Sequence[str] = ()
    ) -> None:
        self._loader = ConfigLoaderImpl(path or search_path())
        is_ours = config_name == "config" and self._loader.get_sources()[1].full_path() == CONF
        with composing():  # our own config.yaml adds nothing to the search path, and takes time to read
            primary = None if is_ours else config_name
            _, self._repository = self._loader._parse_overrides_and_create_caching_repo(primary, list(overrides))

    @property
    def folders(self) -> list[Path]:
        """The folders of the search path, conf/ first."""
        sources = [each for each in self._repository.get_sources() if each.provider != "hydra" and each.available()]
        return [
            Path(str(files(source.path.replace("/", "."))) if source.scheme() == "pkg" else source.path)
            for source in sorted(sources, key=lambda source: source.full_path() != CONF)
            if source.scheme() in ("pkg", "file")
        ]

    def version(self) -> tuple[object, ...] | None:
        """Returns a cache key that changes with any file of conf/, or None if the search path has other folders."""
        if len(folders := self.folders) > 1:
            return None
        paths = (Path(root, name) for root, _, names in os.walk(folders[0]) for name in names)
        return tuple((str(path), path.stat().st_mtime_ns) for path in paths if path.suffix == ".yaml")

    def exists(self, group: str) -> bool:
        return self._repository.group_exists(group)

    def options(self, group: str) -> list[str]:
        return self._repository.get_group_options(group)

    def defaults(self, choices: Mapping[str, Choice]) -> Tree:
        """Returns the values that these choices give, before any recipe or setting."""
        more = [each.full_path() for each in self._repository.get_sources() if "hydra.searchpath" in each.provider]
        overrides = [self.override(group, choice) for group, choice in choices.items()]
        overrides.append(f"hydra.searchpath={json.dumps(more, ensure_ascii=False)}")
        with composing():
            return unresolved_settings(self._loader.load_configuration("config", overrides, RunMode.RUN))

    def override(self, group: str, choice: Choice) -> str:
        """Writes a choice as Hydra takes it. An option that doesn't exist is answered with the nearest name."""
        if not isinstance(choice, str) and group in GROUPS and group not in LIST_GROUPS:
            raise UserError(f"{group} takes one option. To try several, write -m {group}=a,b.")
        for name in [choice] if isinstance(choice, str) else choice:
            if not self._repository.config_exists(f"{group}/{name}"):
                options = self.options(group)
                raise UserError(
                    f"There is no {group}={name}.{did_you_mean(name, options)} "
                    f"The options are {', '.join(options)}.{_OTHER_OPTIONS_HINT.get(group, '')}"
                )
        return f"{group}={choice if isinstance(choice, str) else '[' + ','.join(choice) + ']'}"


def unresolved_settings(config: DictConfig) -> Tree:
    """Returns a config without Hydra's own keys, as plain values whose interpolations are still unresolved."""
    return cast(Tree, OmegaConf.to_container(OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"])))


@contextmanager
def composing() -> Iterator[None]:
    """Turns Hydra's complaints about a user's files and arguments into a message without a traceback."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        texts = [str(each).strip().partition("\n\n")[0] for each in (error, error.__cause__) if each]
        raise UserError(f"Can't compose the configuration: {' '.join(' '.join(texts).split())}") from error


def as_choice(value: object) -> Choice:
    """Reads the value given for a group as one option's name, or as a list of them."""
    if value is None:
        return []
    return [str(name) for name in value] if isinstance(value, Sequence) and not isinstance(value, str) else str(value)
