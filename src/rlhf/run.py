"""The entry point: python -m rlhf.run --help"""

import logging
import os
import sys
from collections.abc import Sequence

from rlhf.config.command_line import plan
from rlhf.errors import Stopped, UserError

log = logging.getLogger("rlhf")

_INTERRUPTED = 130


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status, which is 0 only if every job was done."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return _run_jobs(arguments)
    except UserError as error:
        log.error("%s", error)
        return 1
    except Stopped as stop:
        log.error("%s", stop)
        return stop.exit_status
    except KeyboardInterrupt:
        log.error("Interrupted.")
        return _INTERRUPTED
    finally:
        log.removeHandler(handler)


def _run_jobs(arguments: Sequence[str]) -> int:
    if not (compositions := plan(arguments)):
        return 0
    # These import torch, which help and mistyped keys shouldn't wait for.
    from rlhf.config.validation import recorded, validate
    from rlhf.train.job import run

    jobs = [validate(composition) for composition in compositions]
    failed = []
    for job, composition in zip(jobs, compositions, strict=True):
        try:
            run(job, recorded(composition, job))
        except (UserError, OSError) as error:
            log.error("%s", error)
            failed.append(job.output_dir)
    if failed and len(jobs) > 1:
        log.error("%d of %d jobs failed: %s", len(failed), len(jobs), " ".join(failed))
    return 1 if failed else 0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return label + super().format(record)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
