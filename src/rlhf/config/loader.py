"""Hydra's config loader, with our pass over the arguments before it and our pass over the config after it.

Every composition goes through the loader. So `--cfg`, `--info`, callbacks, sweepers and launched jobs all see the
values that the run will use, which would not hold if the passes stood round the task function.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rlhf.config import submitit_keys
from rlhf.config.composition import as_launched, follow_output_dir, interpolating
from rlhf.config.groups import GROUPS, LIST_GROUPS, Groups, Tree, as_choice, composing, unresolved_settings
from rlhf.config.layers import LayeredSettings
from rlhf.config.overrides import Override, read_override
from rlhf.config.recipes import Recipe, read_recipe
from rlhf.config.sweeps import Sweep, is_sweep
from rlhf.errors import UserError


@dataclass(frozen=True)
class _ComposedFiles:
    """What Hydra makes of the files: its own keys, conf/ with the chosen options, and each file laid over those."""

    hydra: DictConfig
    defaults: Tree
    layers: list[Tree]
    chooses_data: bool


# This serves a script that composes many jobs, since each reading of conf/ takes 0.2 s.
_builtin_files_cache: dict[object, _ComposedFiles] = {}


class Loader(ConfigLoaderImpl):
    """Composes the jobs of one command.

    It reads each file once, and is pickled along with a job that a launcher sends elsewhere. So editing a file doesn't
    change a job that is already queued.
    """

    def __init__(self, path: ConfigSearchPath, config_name: str = "config", arguments: Sequence[str] = ()) -> None:
        super().__init__(path)
        setup_globals()
        self.config_name = config_name
        self.groups = Groups(path, config_name, [each for each in arguments if "hydra.searchpath=" in each[:19]])
        self.sweep: Sweep | None = None
        self.sweep_name: str | None = None
        self.launcher: str | None = None  # the class that takes the place of the chosen launcher
        self._added_by_hydra = {"hydra.mode=RUN"} - set(arguments)  # unless typed, it would only reread the files
        self._typed: dict[str, Override] = {}
        self._recipes: dict[str, Recipe] = {}
        self._files: dict[tuple[str, ...], _ComposedFiles] = {}
        self._resolved: dict[str, Any] = defaultdict(dict)

    def for_hydra(self, override: Override) -> str:
        """Writes an argument in Hydra's grammar, and remembers how it was typed."""
        self._typed[line := override.for_hydra()] = override
        return line

    def typed(self, line: str) -> Override:
        """Returns an argument as the user typed it, given the line that Hydra has for it."""
        return self._typed.get(line) or read_override(line)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Composes a job. For a whole sweep it composes the first job, and lists the sweep as its overrides."""
        if config_name is None:  # --hydra-help
            return super().load_configuration(None, [], run_mode)
        if not validate_sweep_overrides:  # Hydra asks only for the mode
            return self._config_before_sweep(self._read(overrides))
        if run_mode == RunMode.RUN or (sweep := self.read_sweep(overrides)) is None:
            return self.compose(overrides)[0]
        config, _ = self.compose([*self.hydra_overrides(overrides), *sweep.jobs[0]])
        config.hydra.overrides.task = sweep.lines
        # As in Hydra, a file that only some jobs choose has no say in which jobs there are.
        config.hydra.sweeper = self._config_before_sweep(self._read(overrides)).hydra.sweeper
        if self.launcher is not None:
            config.hydra.launcher._target_ = self.launcher
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = super().load_sweep_config(master_config, sweep_overrides)
        self.place_in_sweep(config, sweep_overrides)
        return config

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> Any:
        return super().compute_defaults_list(config_name, self._choices(self._read(overrides)), run_mode)

    def hydra_overrides(self, lines: Sequence[str]) -> list[str]:
        """Returns the overrides of Hydra's own keys."""
        return [line for line in lines if self.typed(line).is_hydra_key]

    def read_sweep(self, lines: Sequence[str]) -> Sweep | None:
        """Returns the sweep that the command asks for, by -m, by a file's `hydra.mode` or by choosing a sweeper."""
        typed = self._read(lines)
        hydra = self._config_before_sweep(typed).hydra
        if not is_sweep(hydra):
            return None
        task = [self._swept_line(each, lines) for each in typed.values() if not each.is_hydra_key]
        with composing():
            self.sweep = Sweep(task, hydra.sweeper, self, self.typed)
        return self.sweep

    def _config_before_sweep(self, typed: dict[str, Override]) -> DictConfig:
        """Returns a config of Hydra's own keys alone, which no swept value has a part in."""
        chosen = (each for each in typed.values() if each.key == "recipe" or self._is_for_hydra(each))
        fixed = {each.key: each for each in chosen if each.is_hydra_key or not _may_be_swept(each)}
        return self._read_files(self._choices(fixed)).hydra

    def get_group_options(self, group_name: str, *arguments: Any, **keywords: Any) -> list[str]:
        """Hydra's `glob()` asks without the command's `hydra.searchpath`."""
        if arguments or keywords:
            return super().get_group_options(group_name, *arguments, **keywords)
        return self.groups.options(group_name)

    def _swept_line(self, override: Override, lines: Sequence[str]) -> str:
        """Writes an argument in Hydra's grammar with each of its swept values quoted separately."""
        if override.is_sweep_function:
            return override.as_typed()
        is_read = override in (self._typed.get(line) for line in lines)
        first, *others = map(self.for_hydra, [override] if is_read else override.choices())
        return ",".join([first, *(line.partition("=")[2] for line in others)])

    def place_in_sweep(self, config: DictConfig, job: Sequence[str]) -> None:
        """Names the job's folder by its swept values, and its group in wandb by the sweep's folder."""
        if self.sweep is not None and OmegaConf.is_missing(config.hydra.sweep, "subdir"):
            config.hydra.sweep.subdir = self.sweep.subdir(job)
        if self.sweep_name is not None and "wandb" in config.logger and config.logger.wandb.group is None:
            config.logger.wandb.group = self.sweep_name

    @contextmanager
    def resolving(self, config: DictConfig, number: int = 0) -> Iterator[DictConfig]:
        """Resolves a job ahead of its launch. What `${now:}` gives here, it gives in every later composition."""
        OmegaConf.set_cache(config, self._resolved)
        with as_launched(config, number) as hydra:
            yield hydra
        self._resolved = OmegaConf.get_cache(config)

    def compose(self, lines: Sequence[str]) -> tuple[DictConfig, bool]:
        """Returns one job's config, and whether its data is only the default."""
        typed = self._read(lines)
        recipe, files = self._recipe(typed), self._read_files(self._choices(typed))
        settings = [each for key, each in typed.items() if not self._is_for_hydra(each) and key != "recipe"]
        # A group that is chosen on the command line drops the recipe's keys for that group.
        recipe_values = {key: value for key, value in recipe.values.items() if key not in GROUPS or key not in typed}
        config = copy.deepcopy(files.hydra)
        texts = str([files.defaults, files.layers, recipe.values, lines, OmegaConf.to_container(config)])
        layers = LayeredSettings(files.defaults, self.groups, mentioned=re.findall(r"\$\{([\w-]+)[.}]", texts))
        for layer in [*files.layers, recipe_values]:
            layers.apply(copy.deepcopy(layer))
        layers.apply_typed(settings)
        with interpolating():
            for key, value in layers.values.items():
                config[key] = value
            for group in LIST_GROUPS:  # entries under other names come back from their `kind`
                entries = [name for name in files.defaults.get(group, ()) if name in layers.values[group]]
                config.hydra.runtime.choices[group] = entries
            self._record_overrides(config, [each for each in typed.values() if not each.is_hydra_key])
        OmegaConf.set_struct(config, True)
        OmegaConf.set_cache(config, self._resolved)
        if config.hydra.launcher._target_ in (submitit_keys.SLURM_PLUGIN, submitit_keys.LOCAL_PLUGIN):
            with interpolating():
                submitit_keys.apply_launcher_keys(config, typed)
        if layers.values["output_dir"] is not None:
            follow_output_dir(config)
        return config, not ("data" in typed or "data" in recipe.choices or files.chooses_data or layers.names_data)

    def _record_overrides(self, config: DictConfig, task: Sequence[Override]) -> None:
        """Fills in the keys in which Hydra records a job's overrides, as its own loader would have."""
        config.hydra.runtime.cwd = str(Path.cwd())
        lines = config.hydra.overrides.task = list(map(self.for_hydra, task))
        style = config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(
            OverridesParser.create().parse_overrides(lines), style.exclude_keys, style.item_sep, style.kv_sep
        )

    def _read(self, lines: Sequence[str]) -> dict[str, Override]:
        """Parses arguments into overrides by key. The last of several with one key wins."""
        return {each.key: each for each in (self.typed(line) for line in lines if line not in self._added_by_hydra)}

    def _is_for_hydra(self, override: Override) -> bool:
        """Says whether Hydra applies an override itself, as it does its own keys and the choice of an option."""
        group = override.key.partition("@")[0]
        return override.is_hydra_key or (group != "recipe" and "." not in group and self.groups.exists(group))

    def _recipe(self, typed: dict[str, Override]) -> Recipe:
        if "recipe" not in typed or typed["recipe"].text is None or (value := typed["recipe"].value()) is None:
            return Recipe()
        if (name := str(value)) not in self._recipes:
            self._recipes[name] = read_recipe(name, self.groups)
        return self._recipes[name]

    def _choices(self, typed: dict[str, Override]) -> list[str]:
        """Returns the overrides that Hydra applies itself: the choices of options, and its own keys."""
        choices = self._recipe(typed).choices
        lines = [self.groups.override(group, choice) for group, choice in choices.items() if group not in typed]
        for each in filter(self._is_for_hydra, typed.values()):
            if each.key in GROUPS:
                lines.append(self.groups.override(each.key, [] if each.text is None else as_choice(each.value())))
            else:
                if each.text is not None and not each.key.startswith("hydra.") and each.value() is not None:
                    self.groups.override(each.key.partition("@")[0], as_choice(each.value()))
                lines.append(each.as_typed())
        return lines

    def _read_files(self, choices: Sequence[str]) -> _ComposedFiles:
        """Composes the YAML files for these choices, or takes the result from a cache."""
        if (key := tuple(choices)) not in self._files:
            version = None if self.hydra_overrides(choices) else self.groups.version()
            shared = _builtin_files_cache if version else {}
            if (whole_key := (self.config_name, key, version)) not in shared:
                shared[whole_key] = self._compose_files(choices)
            self._files[key] = shared[whole_key]
        return self._files[key]

    def _compose_files(self, choices: Sequence[str]) -> _ComposedFiles:
        self._later: tuple[list[Tree], bool] = [], False
        with composing():
            config = super().load_configuration(self.config_name, list(choices), RunMode.RUN)
        if missing := [group for group in GROUPS if group not in config and group not in LIST_GROUPS]:
            raise UserError(
                f"{self.config_name}.yaml leaves {missing[0]} without an option. "
                "Start it from ours, with `defaults: [config, _self_]`."
            )
        if config.hydra.launcher._target_ == submitit_keys.SLURM_PLUGIN:
            config.hydra.runtime.choices.cluster = "slurm"
        return _ComposedFiles(OmegaConf.masked_copy(config, ["hydra"]), unresolved_settings(config), *self._later)

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        """Keeps apart the files that come after our groups, such as an experiment, so that they can be checked."""
        merge = super()._compose_config_from_defaults_list
        is_ours = [(each.config_path or "").partition("/")[0] in GROUPS for each in defaults]
        if not any(is_ours):
            return merge(defaults, repo)
        end = len(defaults) - is_ours[::-1].index(True)
        chosen = (choice for each in defaults[end:] for choice in repo.load_config(each.config_path).defaults_list)
        chooses_data = any(getattr(choice, "group", "") in ("data", "/data") for choice in chosen)
        config, later = merge(defaults[:end], repo), [merge([each], repo) for each in defaults[end:]]
        self._later = list(map(unresolved_settings, later)), chooses_data
        if config.hydra.launcher._target_ == submitit_keys.SLURM_PLUGIN:
            submitit_keys.start_from_slurm(config, self.groups)
        for each in later:
            config.merge_with(OmegaConf.masked_copy(each, ["hydra"]))
        return config


def _may_be_swept(override: Override) -> bool:
    return override.is_sweep_function or len(override.choices()) > 1
