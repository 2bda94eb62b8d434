"""The entry point, a Hydra application: python -m rlhf.run --help"""

import os
import sys
from collections.abc import Sequence
from functools import partial

import hydra
from omegaconf import DictConfig

from rlhf.config.application import run_application
from rlhf.process_log import exit_status


@hydra.main(config_path="pkg://rlhf.conf", config_name="config", version_base="1.3")
def run(config: DictConfig) -> float | None:
    """Does one job, and returns its `sweep_metric` for a sweeper."""
    from rlhf.config.task import run_task  # it imports torch, which help and mistyped keys shouldn't wait for

    return run_task(config)


def main(arguments: Sequence[str]) -> int:
    """Runs the command, and returns its exit status, which is 0 only if every job was done."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    return exit_status(partial(run_application, run, arguments))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
