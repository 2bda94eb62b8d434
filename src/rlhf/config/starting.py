"""Starts one composed job, for the command line and the Python API alike."""

import logging
from functools import partial
from pathlib import Path

from rlhf.cluster.base import Launch
from rlhf.config.composition import Composition
from rlhf.config.validation import as_recipe, validate
from rlhf.dry_run import dry_run
from rlhf.errors import AlreadyReportedError, UserError
from rlhf.out_of_memory import Fallbacks, free_memory
from rlhf.train import assembly
from rlhf.train.job import Job

log = logging.getLogger(__name__)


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
        while _needs_restart(job, make_launch(composition, job)):
            free_memory()
            log.warning("Starting again from the last checkpoint, after running out of memory.")


def _needs_restart(job: Job, launch: Launch) -> bool:
    """Runs the job once, and tells whether it ended to start again with less memory. Any other failure is raised."""
    fallbacks = Fallbacks(Path(job.output_dir).expanduser())
    known = len(fallbacks.read())
    try:
        job.cluster.run(launch)
    except (UserError, AlreadyReportedError) as error:
        is_signalled = isinstance(error, AlreadyReportedError) and error.exit_status > 128
        if is_signalled or not any(each.needs_restart for each in fallbacks.read()[known:]):
            raise
        if isinstance(error, UserError):
            log.warning("%s", error)
        return True
    return False
