"""Starts one composed job, for the command line and the Python API alike."""

from functools import partial

from rlhf.cluster.base import Launch
from rlhf.config.composition import Composition
from rlhf.config.validation import as_recipe, validate
from rlhf.dry_run import dry_run
from rlhf.train import assembly
from rlhf.train.job import Job


def make_launch(composition: Composition, job: Job) -> Launch:
    """Describes the job for its cluster, whose every rank is to run `assembly.run`."""
    keys = tuple(name for entry in job.reward.values() if (name := getattr(entry, "api_key_env", None)))
    return Launch(partial(assembly.run, job, as_recipe(composition, job)), job.processes, job.output_dir, keys)


def start(composition: Composition) -> None:
    """Runs the job on its cluster and waits for it. A dry run stays in this process."""
    job = validate(composition)
    if job.dry_run:
        dry_run(job)
    else:
        job.cluster.run(make_launch(composition, job))
