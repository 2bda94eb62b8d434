"""`logger=wandb` sends the settings, the metrics and some samples to Weights & Biases.

The library runs in a subprocess, wandb_worker.py. There it can't take over the run's signal handlers, can't record its
output or command line, which may hold secrets, and can't keep it from exiting.
"""

import json
import logging
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rlhf.errors import UserError, require
from rlhf.loggers.base import LoggedRun, LoggerSettings
from rlhf.redaction import redact, redacted_settings
from rlhf.reporting.samples import display_texts
from rlhf.types import Metrics

log = logging.getLogger(__name__)

_WORKER = Path(__file__).with_name("wandb_worker.py")
_TEXT_COLUMNS = ("prompt", "completion", "label", "answer")
_NUMBER_COLUMNS = {"group": int, "reward": float, "advantage": float, "finished": bool}


class WandbSettings(LoggerSettings):
    """The `logger.wandb` keys."""

    project: str | None
    entity: str | None
    name: str | None
    group: str | None
    every: PositiveInt
    samples_every: PositiveInt
    samples: NonNegativeInt
    finish_seconds: PositiveFloat

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        require("wandb", "wandb", "logger=wandb")
        if self.project is not None and (len(self.project) > 128 or set(self.project) & set("/\\#?%:")):
            raise UserError("logger.wandb.project takes up to 128 characters, and none of / \\ # ? % :. Rename it.")
        return self

    @property
    def seconds_to_close(self) -> float:
        return self.finish_seconds

    def build(self, run: LoggedRun) -> "WandbLogger":
        return WandbLogger(self, run)


class WandbLogger:
    """Starts the worker process, and talks to it in JSON lines over its stdin and stdout."""

    def __init__(self, settings: WandbSettings, run: LoggedRun) -> None:
        self._settings, self._run = settings, run
        setup = {
            "arguments": _init_arguments(settings, run),
            "trainer_pid": os.getpid(),
            "seconds": settings.finish_seconds,
        }
        self._worker = subprocess.Popen(
            [sys.executable, "-P", _WORKER],  # -P, or `import wandb` would find this file
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_worker_environment(),
            start_new_session=True,  # with no terminal to prompt at
        )
        self._send(setup)
        start = self._receive()
        if start["online_error"]:
            log.warning("logger.wandb can't go online: %s.", redact(start["online_error"]).rstrip("."))
        if start["is_offline"]:
            log.info("wandb is offline. To upload the run: wandb sync %s", run.folder / "wandb")
        elif start["url"]:
            log.info("wandb: %s", redact(start["url"]))

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        settings = self._settings
        numbers = self._run.metrics_to_log(step, settings.every, metrics)
        rows = (
            list(map(_table_row, samples[: settings.samples])) if self._run.is_due(step, settings.samples_every) else []
        )
        if numbers or rows:
            self._send({"metrics": numbers | {"step": step}, "rows": rows})

    def close(self, has_failed: bool) -> None:
        self._send({"exit_code": int(has_failed)})
        self._receive()
        self._worker.communicate()

    def _send(self, message: Mapping[str, Any]) -> None:
        assert self._worker.stdin is not None
        try:
            self._worker.stdin.write(json.dumps(message, default=str).encode() + b"\n")
            self._worker.stdin.flush()
        except BrokenPipeError:
            self._receive()  # raises the cause

    def _receive(self) -> dict[str, Any]:
        """Waits for the worker's next answer, and raises if the worker has failed or died."""
        assert self._worker.stdout is not None
        answer: dict[str, Any] = json.loads(self._worker.stdout.readline() or '{"error": "its process has ended"}')
        if "error" in answer:
            with suppress(OSError):
                self._worker.communicate()
            raise RuntimeError(answer["error"])
        return answer


def _init_arguments(settings: WandbSettings, run: LoggedRun) -> dict[str, Any]:
    """Returns the arguments of `wandb.init`. A resumed run keeps its wandb id, and a fresh start gets a new one."""
    folder = run.folder.resolve()
    (identifier := folder / "wandb" / "id.txt").parent.mkdir(exist_ok=True)
    if run.resumed_step is None or not (identifier.exists() and identifier.read_text().strip()):
        identifier.write_text(secrets.token_hex(8))
    return {
        "id": identifier.read_text().strip(),
        "dir": str(folder),
        "project": settings.project or os.environ.get("WANDB_PROJECT") or "rlhf",
        "entity": settings.entity,
        "name": redact(settings.name or os.environ.get("WANDB_NAME") or folder.name),
        "group": settings.group and redact(settings.group),
        "config": redacted_settings(run.config),
    }


def _worker_environment() -> dict[str, str]:
    variables = {"WANDB_ERROR_REPORTING": "false", **os.environ}
    variables.pop("WANDB_SERVICE", None)  # it would tie the worker to a wandb that the user's own code has started
    if url := variables.get("WANDB_BASE_URL"):  # wandb signs in with its key, and copies this URL to its logs
        variables["WANDB_BASE_URL"] = re.sub(r"(?<=://)[^/]*@", "", url)
    return variables


def _table_row(line: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a sample into a row of the `samples` table. Each column keeps one type, as wandb requires."""
    shown = display_texts(line)
    return {name: shown.get(name) for name in _TEXT_COLUMNS} | {
        name: kind(line[name]) if isinstance(line.get(name), int | float) else None
        for name, kind in _NUMBER_COLUMNS.items()
    }
