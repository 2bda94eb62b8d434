"""Turns the config that Hydra has composed into one job's settings as plain values, with its `output_dir`."""

import copy
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlhf.config.groups import GROUPS, Choice, Tree
from rlhf.errors import UserError, first_line
from rlhf.redaction import holds_secret
from rlhf.settings import leaves

# These score a task of the user's own, so the default data is surely not what was meant.
_OWN_REWARDS = ("function", "remote", "judge", "environment", "code")
JOB_ID = "%j"  # stands for hydra.job.id until a launcher has given the job one, as it does in Slurm's paths

OmegaConf.register_new_resolver("rlhf.if", lambda given, then, otherwise: then if given else otherwise, replace=True)
OmegaConf.register_new_resolver("rlhf.token", lambda: secrets.token_hex(2), replace=True, use_cache=True)
OmegaConf.register_new_resolver("rlhf.path", lambda path: str(Path(str(path)).expanduser()), replace=True)


@dataclass(frozen=True)
class Composition:
    """The option that is chosen in each group, and every setting with its interpolations resolved."""

    choices: dict[str, Choice]
    values: Tree
    data_is_default: bool = False

    def check_complete(self) -> None:
        """Refuses a job that leaves a required key unset, or that pairs the user's reward with the default data."""
        if missing := [key for key, value in leaves(self.values) if value == "???"]:
            raise UserError(f"{' and '.join(missing)} must be set. Add --help to this command to see how.")
        evaluates = self.choices.get("algorithm") == "evaluate"
        key = "data.eval" if evaluates else "data.train"
        has_own_eval = evaluates and self.values["data"]["eval"] != self.values["data"]["train"]
        is_default = self.data_is_default and not has_own_eval
        for name, entry in self.values["reward"].items():
            if entry["kind"] in _OWN_REWARDS and is_default and self.choices["data"] != "environment":
                raise UserError(
                    f"reward.{name} is your own, so it needs your own data: add {key}=FILE, "
                    f"or data={self.choices['data']} if that is what it scores."
                )

    def refuse_secrets(self) -> None:
        """Refuses a job with a password or key in its settings, since they are written to config.yaml."""
        for key, value in leaves(self.values):
            if holds_secret(key, value):
                raise UserError(
                    f"{key} holds a password or key, which config.yaml would keep. Leave it in an environment "
                    "variable, for your code to read or a reward's api_key_env to name."
                )


def resolve_config(config: DictConfig, hydra: DictConfig, data_is_default: bool = False) -> Composition:
    """Resolves a job's config. `hydra` holds Hydra's own keys, which a running job gets apart from the rest."""
    values: Tree = {}
    with interpolating():
        for key in filter(lambda key: key != "hydra", config):
            value = "???" if OmegaConf.is_missing(config, key) else config[key]
            values[str(key)] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    chosen = cast(Tree, OmegaConf.to_container(hydra.runtime.choices))
    return Composition({group: chosen[group] for group in GROUPS}, values, data_is_default)


def hydra_output_dir(hydra: DictConfig) -> tuple[str, str]:
    """Returns the folder of the run or the sweep, and the job's own folder inside it."""
    with interpolating():
        if hydra.mode == RunMode.MULTIRUN:
            return str(hydra.sweep.dir), str(hydra.sweep.subdir)
        return str(hydra.run.dir), ""


def with_output_dir(composition: Composition, hydra: DictConfig) -> Composition:
    """Fills in `output_dir` with the job's folder. That is Hydra's, unless `output_dir` was made from Hydra's."""
    given, (parent, own) = composition.values["output_dir"], hydra_output_dir(hydra)
    if given not in (None, "") and Path(str(given)).expanduser() != Path(parent):
        parent, own = str(given), ""
    folder = Path(hydra.runtime.cwd if hydra.job.chdir else "", str(given or parent), own)
    composition.values["output_dir"] = str(folder)
    return composition


@contextmanager
def as_launched(config: DictConfig, number: int = 0, job_id: str = JOB_ID) -> Iterator[DictConfig]:
    """Gives `${hydra:...}` the values that it will have once a launcher starts the job, and yields Hydra's node."""
    config.hydra.job.num, config.hydra.job.id = number, job_id
    shared = HydraConfig.instance()
    earlier = shared.cfg
    try:
        if earlier is None:  # else this is someone else's Hydra application, whose values are the ones meant
            shared.set_config(config)
        OmegaConf.set_readonly(config.hydra, False)
        if OmegaConf.is_missing(config.hydra.runtime, "output_dir"):
            config.hydra.runtime.output_dir = os.path.abspath(Path(*hydra_output_dir(config.hydra)))  # noqa: PTH100
            if earlier is None:
                shared.set_config(config)
        yield config.hydra
    finally:
        shared.cfg = earlier
        OmegaConf.set_readonly(config.hydra, False)


def follow_output_dir(config: DictConfig) -> None:
    """Makes `output_dir` Hydra's folder too, unless it is unset or is itself made from Hydra's folder."""
    trial, mark = config, "HYDRAS_FOLDER"
    if OmegaConf.is_interpolation(config, "output_dir"):
        trial = copy.deepcopy(config)
        trial.hydra.run.dir = trial.hydra.sweep.dir = trial.hydra.sweep.subdir = trial.hydra.runtime.output_dir = mark
    with as_launched(trial) if trial is not config else nullcontext(), interpolating():
        given = OmegaConf.select(trial, "output_dir")
    if given not in (None, "") and mark not in str(given):
        config.hydra.run.dir = config.hydra.sweep.dir = "${rlhf.path:${output_dir}}"


@contextmanager
def interpolating() -> Iterator[None]:
    """Turns a `${...}` that can't be read or resolved into a message that names its key."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}\nTo mean the characters ${{ write \\${{.") from error
