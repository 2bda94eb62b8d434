"""Turns a command line into the jobs that it asks for, before Hydra starts any. Nothing here imports torch."""

import argparse
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig, OmegaConf

from rlhf.config.composition import JOB_ID, Composition, hydra_output_dir, resolve_config, with_output_dir
from rlhf.config.groups import search_path
from rlhf.config.help import describe
from rlhf.config.loader import Loader
from rlhf.config.overrides import read_override
from rlhf.errors import UserError


class CommandPlan:
    """The jobs of one command, composed as Hydra will compose them."""

    def __init__(self, loader: Loader, lines: Sequence[str], may_sweep: bool = True) -> None:
        self.loader, self.lines = loader, list(lines)
        self.sweep = loader.read_sweep(lines) if may_sweep else None
        self._jobs = [[*loader.hydra_overrides(lines), *job] for job in self.sweep.jobs] if self.sweep else [self.lines]
        if self.sweep:
            self.lines.append("hydra.mode=MULTIRUN")
            self._jobs = [[*job, "hydra.mode=MULTIRUN"] for job in self._jobs]
        self._configs = [loader.compose(job) for job in self._jobs]
        self.folders: list[Path] = []  # those that Hydra will make

    @property
    def hydra(self) -> DictConfig:
        """Hydra's own keys, as the first job has them."""
        hydra: DictConfig = self._configs[0][0].hydra
        return hydra

    @property
    def task_lines(self) -> list[str]:
        """The first job's overrides in Hydra's grammar, without those of Hydra's own keys."""
        return list(map(str, OmegaConf.to_container(self.hydra.overrides.task) or ()))

    def settings(self) -> list[Composition]:
        """Returns each job's settings as they were given, complete or not."""
        return self._resolved(fill_output_dir=False)

    def jobs(self) -> list[Composition]:
        """Returns each job with its folder, and refuses one that lacks a setting or holds a secret."""
        jobs = self._resolved(fill_output_dir=True)
        for job in jobs:
            job.check_complete()
            job.refuse_secrets()
        for folder, count in Counter(job.values["output_dir"] for job in jobs).items():
            if count > 1 and JOB_ID not in folder:
                raise UserError(
                    f"{count} jobs would share the folder {folder}. Leave hydra.sweep.subdir unset, "
                    "or put ${hydra.job.num} in it."
                )
        for repo, count in Counter(job.values.get("hub", {}).get("repo") for job in jobs).items():
            if repo and count > 1:
                raise UserError(
                    f"{count} jobs would push to {repo}. Name each its own, as in 'hub.repo={repo}-${{seed}}'."
                )
        if self.sweep and any("wandb" in job.values["logger"] for job in jobs):
            parents = [folder.resolve().parent for folder in self.folders]
            self.loader.sweep_name = Path(os.path.commonpath(parents)).name
            return self._resolved(fill_output_dir=True)
        return jobs

    def _resolved(self, fill_output_dir: bool) -> list[Composition]:
        jobs, self.folders = [], []
        for number, (lines, (config, data_is_default)) in enumerate(zip(self._jobs, self._configs, strict=True)):
            self.loader.place_in_sweep(config, lines)
            with self.loader.resolving(config, number) as hydra:
                job = resolve_config(config, hydra, data_is_default)
                jobs.append(with_output_dir(job, hydra) if fill_output_dir else job)
                self.folders.append(Path(*hydra_output_dir(hydra)))
        return jobs


def skipping_argparse_help_check() -> AbstractContextManager[object]:
    """Turns off a check of Python 3.14's argparse, which refuses the help text of one of Hydra 1.3's flags."""
    return patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True)


def read_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Reads the arguments with Hydra's own parser, except that flags may stand between the settings."""
    with skipping_argparse_help_check():
        parser = get_args_parser()
    parser.prog, parser.usage = "python -m rlhf.run", "%(prog)s [flags] [key=value ...]. --help lists them."
    flags = parser.parse_intermixed_args(arguments)
    flags.config_dir = flags.config_dir and Path(flags.config_dir).expanduser().absolute()
    return flags


def make_loader(flags: argparse.Namespace) -> Loader:
    return Loader(search_path(flags.config_dir, flags.config_path), flags.config_name or "config", flags.overrides)


def plan_command(flags: argparse.Namespace) -> CommandPlan:
    return CommandPlan(make_loader(flags), [*flags.overrides, *["hydra.mode=MULTIRUN"] * flags.multirun])


def print_help_or_config(flags: argparse.Namespace, planned: CommandPlan) -> bool:
    """Answers --help and `--cfg job`, which is always resolved, and says whether either was asked for."""
    if flags.help:
        print(describe(planned.settings()[0], planned.loader.groups))
    elif flags.cfg == "job" and flags.package is None:
        print("---\n".join(OmegaConf.to_yaml(job.values) for job in planned.settings()), end="")
    else:
        return False
    return True


def plan(arguments: Sequence[str]) -> list[Composition]:
    """Returns the jobs of a command line, each with its folder. It has none if it only asks to be shown things."""
    flags = read_flags(arguments)
    planned = plan_command(flags)
    return [] if print_help_or_config(flags, planned) or flags.cfg or flags.info else planned.jobs()


def compose_rewards(arguments: Sequence[str]) -> Composition:
    """Composes the rewards alone, for a command that has no other settings."""
    keys = (read_override(argument).key for argument in arguments)
    if others := [key for key in keys if key.partition(".")[0] != "reward"]:
        raise UserError(f"{others[0]}: this command takes only reward=... and reward.* keys. --help lists its flags.")
    (whole,) = CommandPlan(Loader(search_path()), arguments).settings()
    return Composition(whole.choices, {"reward": whole.values["reward"]})
