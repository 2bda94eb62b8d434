"""Hydra accepts a launcher only from this package. The underscore keeps other applications from importing this one."""

from rlhf.config import slurm_launcher


class SlurmLauncher(slurm_launcher.SlurmLauncher):
    """Launches the jobs of `cluster=slurm` and of `hydra/launcher=submitit_slurm`."""
