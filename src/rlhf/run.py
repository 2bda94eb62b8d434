"""The entry point: python -m rlhf.run --help"""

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
    from rlhf.config.starting import start  # it imports torch, which help and mistyped keys shouldn't wait for

    if (failed := start(compositions)) and len(compositions) > 1:
        log.error("%d of %d jobs failed: %s", len(failed), len(compositions), " ".join(failed))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
