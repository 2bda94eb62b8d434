"""From the command line to the jobs that it asks for. Nothing here imports torch."""

import argparse
import os
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from omegaconf import OmegaConf

from rlhf.config.groups import Groups
from rlhf.config.help import describe
from rlhf.config.layers import Composition, compose
from rlhf.config.overrides import expand_sweep, read_overrides
from rlhf.errors import UserError
from rlhf.redaction import holds_secret
from rlhf.settings import leaves


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m rlhf.run", description="Post-trains a language model.", add_help=False)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="a group's option, or a setting")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep: a job for each of key=a,b")
    parser.add_argument("-cd", "--config-dir", type=Path, help="a folder of your own options and recipes")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed settings and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; we always do
    parser.add_argument("-h", "--help", action="store_true", help="show this, for the options given")
    return parser


def plan(arguments: Sequence[str]) -> list[Composition]:
    """Each job has its folder. There are no jobs if the command only asked to be shown something."""
    parser = _parser()
    flags = parser.parse_intermixed_args(arguments)
    groups = Groups(flags.config_dir and flags.config_dir.expanduser())
    overrides = read_overrides(flags.settings)
    named = expand_sweep(overrides) if flags.multirun else {"": overrides}
    jobs = {name: compose(job, groups) for name, job in named.items()}
    if flags.help:
        print(parser.format_help(), describe(next(iter(jobs.values())), groups), sep="\n")
        return []
    if flags.cfg:
        print("---\n".join(OmegaConf.to_yaml(job.values) for job in jobs.values()), end="")
        return []
    return placed(jobs)


def placed(jobs: Mapping[str, Composition]) -> list[Composition]:
    """Checks the jobs and gives each its folder. Those of a sweep have names."""
    for job in jobs.values():
        job.check_complete()
        _refuse_secrets(job)
    dated = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"
    for name, job in jobs.items():
        given = job.values["output_dir"]
        job.values["output_dir"] = str(Path(dated if given in (None, "") else str(given), name))
    if any(jobs):
        _group_in_wandb(list(jobs.values()))
    return list(jobs.values())


def _refuse_secrets(job: Composition) -> None:
    for key, value in leaves(job.values):
        if holds_secret(key, value):
            raise UserError(
                f"{key} holds a password or key, which config.yaml would keep. Leave it in an environment variable, "
                "for your code to read or a reward's api_key_env to name."
            )


def _group_in_wandb(sweep: Sequence[Composition]) -> None:
    folder = os.path.commonpath([Path(job.values["output_dir"]).expanduser().resolve().parent for job in sweep])
    for job in sweep:
        if (entry := job.values["logger"].get("wandb")) and entry["group"] is None:
            entry["group"] = Path(folder).name
