"""Starts composed jobs, for the command line and the Python API alike."""

import itertools
from collections.abc import Sequence
from functools import partial

from rlhf.cluster.base import Launch, in_turn
from rlhf.config.layers import Composition
from rlhf.config.validation import recorded, validate
from rlhf.train import assembly
from rlhf.train.dry_run import dry_run


def start(compositions: Sequence[Composition]) -> list[str]:
    """All are validated before the first starts. Returns the folders of those that failed."""
    jobs = [(validate(composition), composition) for composition in compositions]
    failed: list[Launch] = []
    for cluster, alike in itertools.groupby(jobs, lambda pair: None if pair[0].dry_run else pair[0].cluster):
        launches = [
            Launch(
                partial(dry_run, job) if job.dry_run else partial(assembly.run, job, recorded(composition, job)),
                *(job.processes, job.output_dir),
                tuple(name for entry in job.reward.values() if (name := getattr(entry, "api_key_env", None))),
            )
            for job, composition in alike
        ]
        failed += in_turn(launches, lambda launch: launch.work()) if cluster is None else cluster.run(launches)
    return [launch.output_dir for launch in failed]
