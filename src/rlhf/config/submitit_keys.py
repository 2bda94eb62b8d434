"""Reads the keys of Hydra's submitit launcher as those of `cluster`, so that both spellings describe one job."""

import re
from collections.abc import Collection
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from rlhf.config.groups import Groups, Tree
from rlhf.config.overrides import escaped
from rlhf.errors import UserError

_PLUGIN = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
SLURM_PLUGIN, LOCAL_PLUGIN = f"{_PLUGIN}.SlurmLauncher", f"{_PLUGIN}.LocalLauncher"
# These have no key in `cluster`, and go to submitit as they are.
PASSTHROUGH_KEYS = ("submitit_folder", "stderr_to_stdout", "array_parallelism", "setup", "srun_args")
_REQUEUES = 20  # as in conf/cluster/slurm.yaml
_CLUSTER_KEYS = {
    "nodes": "nodes",
    "gpus_per_node": "gpus_per_node",
    "tasks_per_node": "processes",
    "cpus_per_task": "cpus_per_process",
    "partition": "partition",
    "account": "account",
    "timeout_min": "time",
    "signal_delay_s": "save_seconds",
    "max_num_timeout": "max_requeues",
}


def start_from_slurm(config: DictConfig, groups: Groups) -> None:
    """Makes `hydra/launcher=submitit_slurm` choose `cluster=slurm`, with the plugin's documented defaults.

    The one exception is requeueing. The plugin leaves it off until an application can resume, which this one can.
    """
    launcher, slurm = config.hydra.launcher, groups.defaults({"cluster": "slurm"})["cluster"]
    launcher.max_num_timeout = launcher.max_num_timeout or _REQUEUES
    if config.cluster._target_ == slurm["_target_"]:
        return
    if not config.cluster._target_.endswith(".LocalSettings"):
        raise UserError(
            "hydra/launcher=submitit_slurm takes the place of another cluster, so drop the choice of cluster. "
            "For a Ray inside the allocation, set cluster.spare_nodes or cluster.apart."
        )
    plugin, local = _defaults(launcher), cast(Tree, OmegaConf.to_container(config.cluster))
    slurm |= {"gpus_per_node": 0, "time": plugin["timeout_min"], "save_seconds": plugin["signal_delay_s"]}
    config.cluster = slurm | local | {"_target_": slurm["_target_"]}


def apply_launcher_keys(config: DictConfig, typed: Collection[str]) -> None:
    """Copies the launcher's keys that were set into `cluster`, unless the command line gives that key of `cluster`."""
    launcher = config.hydra.launcher
    values, defaults = cast(Tree, OmegaConf.to_container(launcher, resolve=True)), _defaults(launcher)
    defaults |= {"name": config.hydra.job.name, "max_num_timeout": _REQUEUES}
    given = {key: value for key, value in values.items() if value != defaults.get(key) and key not in PASSTHROUGH_KEYS}
    if launcher._target_ == LOCAL_PLUGIN:
        given = {key: value for key, value in given.items() if key == "tasks_per_node"}
    for key, value in _as_cluster_keys(given).items():
        if f"cluster.{key}" not in typed:
            OmegaConf.update(config.cluster, key, escaped(value), force_add=True)


def _as_cluster_keys(given: Tree) -> Tree:
    """Translates the launcher's keys into those of `cluster`. One that has no counterpart becomes an sbatch option."""
    given = dict(given)
    options = given.pop("additional_parameters", {})
    if gpus := given.pop("gpus_per_task", None):  # the ranks of a node must see each other's GPUs
        given["gpus_per_node"] = gpus * given.get("tasks_per_node", 1)
    if found := re.search(r"(?:^|,)gpu(?::[^:,]+)?:(\d+)", given.get("gres", "")):
        given["gpus_per_node"] = int(found[1])
    if given.get("gpus_per_node") and "cpus_per_task" in given and "tasks_per_node" not in given:
        # These were meant for the node's one task, and a rank is a task here.
        given["cpus_per_gpu"] = max(1, given.pop("cpus_per_task") // given["gpus_per_node"])
    if "mem_gb" in given:
        given["mem"] = f"{given.pop('mem_gb')}G"
    if "name" in given:
        given["job_name"] = given.pop("name")
    keys = {_CLUSTER_KEYS.get(key, f"options.{key}"): value for key, value in given.items()}
    return keys | {f"options.{key}": value for key, value in options.items()}


def _defaults(launcher: DictConfig) -> dict[str, Any]:
    return cast(Tree, OmegaConf.to_container(OmegaConf.structured(OmegaConf.get_type(launcher))))
