"""Runs on this machine."""

import logging
import os

import torch
from pydantic import PositiveInt, field_validator

from rlhf.errors import UserError
from rlhf.settings import Settings

log = logging.getLogger(__name__)


class LocalSettings(Settings):
    processes: PositiveInt | None

    @field_validator("processes")
    @classmethod
    def _one_process(cls, processes: int | None) -> int | None:
        if processes not in (None, 1):
            raise ValueError("only strategy=single is available, and it runs one process")
        return processes

    def device(self) -> torch.device:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise UserError("Started as one of several ranks, but strategy=single runs one process. Drop the launcher.")
        if torch.cuda.device_count() > 1:
            log.warning("%d GPUs are visible, and strategy=single uses the first.", torch.cuda.device_count())
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
