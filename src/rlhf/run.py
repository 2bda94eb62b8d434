"""The entry point: python -m rlhf.run --help"""

import itertools
import logging
import os
import sys
from collections.abc import Sequence
from functools import partial

from rlhf.config.command_line import plan
from rlhf.messages import exit_status

log = logging.getLogger("rlhf")


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status, which is 0 only if every job was done."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    return exit_status(partial(_run_jobs, arguments))


def _run_jobs(arguments: Sequence[str]) -> int:
    if not (compositions := plan(arguments)):
        return 0
    # These import torch, which help and mistyped keys shouldn't wait for.
    from rlhf.cluster.base import Launch
    from rlhf.config.validation import recorded, validate
    from rlhf.train.assembly import run

    jobs = [validate(composition) for composition in compositions]
    launches = [
        (job.cluster, Launch(partial(run, job, recorded(composition, job)), job.processes, job.output_dir))
        for job, composition in zip(jobs, compositions, strict=True)
    ]
    failed = [
        launch.output_dir
        for cluster, alike in itertools.groupby(launches, lambda pair: pair[0])
        for launch in cluster.run([launch for _, launch in alike])
    ]
    if failed and len(jobs) > 1:
        log.error("%d of %d jobs failed: %s", len(failed), len(jobs), " ".join(failed))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
