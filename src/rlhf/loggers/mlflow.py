"""`logger=mlflow` sends the settings and the metrics to MLflow."""

import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Self

from filelock import FileLock
from pydantic import PositiveInt, model_validator

from rlhf.errors import require
from rlhf.loggers.base import LoggedRun, LoggerSettings
from rlhf.redaction import redact, redacted_settings
from rlhf.settings import leaves
from rlhf.types import Metrics

log = logging.getLogger(__name__)

_SQLITE = "sqlite:///"


class MLflowSettings(LoggerSettings):
    """The `logger.mlflow` keys."""

    tracking_uri: str | None
    experiment: str | None
    name: str | None
    every: PositiveInt

    @model_validator(mode="after")
    def _is_installed(self) -> Self:
        require("mlflow", "mlflow", "logger=mlflow")
        return self

    def build(self, run: LoggedRun) -> "MLflowLogger":
        return MLflowLogger(self, run)


class MLflowLogger:
    """Logs through a client of its own, so an MLflow run that the user's code has started is left alone."""

    def __init__(self, settings: MLflowSettings, run: LoggedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._settings, self._run, self._mlflow = settings, run, mlflow
        uri = settings.tracking_uri or mlflow.get_tracking_uri()
        # The jobs of a sweep would all make a new database's tables at once.
        with FileLock(f"{uri.removeprefix(_SQLITE)}.lock") if uri.startswith(_SQLITE) else nullcontext():
            self._client = mlflow.MlflowClient(uri)
            logged = self._open()
        self._id = logged.info.run_id
        # A parameter can't be changed, so a setting that a resumed run has changed becomes a tag.
        values = {_key(name): str(value) for name, value in leaves(redacted_settings(run.config))}
        before = logged.data.params
        new = [mlflow.entities.Param(name, value) for name, value in values.items() if name not in before]
        changed = [mlflow.entities.RunTag(f"resumed.{k}", v) for k, v in values.items() if before.get(k, v) != v]
        self._client.log_batch(self._id, params=new, tags=changed)
        log.info("MLflow: run %s at %s", self._id, redact(self._client.tracking_uri))

    def _open(self) -> Any:
        """Returns the MLflow run that a resumed run had, if this experiment has it, and otherwise a new one."""
        title = self._settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rlhf"
        with suppress(self._mlflow.MlflowException):  # it exists, or else the next call fails too
            self._client.create_experiment(title)
        if (found := self._client.get_experiment_by_name(title)) is None:
            raise RuntimeError(f"there is no experiment {title}, and it can't be made")
        experiment = found.experiment_id
        (file := self._run.folder / "mlflow" / "id.txt").parent.mkdir(exist_ok=True)
        if self._run.resumed_step is not None and file.exists():
            for earlier in self._client.search_runs([experiment], f"run_id = '{file.read_text().strip()}'"):
                self._client.update_run(earlier.info.run_id, status="RUNNING")
                return earlier
        new = self._client.create_run(
            experiment, run_name=redact(self._settings.name or self._run.folder.resolve().name)
        )
        file.write_text(new.info.run_id)
        return new

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        now, due = int(1000 * time.time()), self._run.metrics_to_log(step, self._settings.every, metrics)
        if due:
            points = [self._mlflow.entities.Metric(_key(name), value, now, step) for name, value in due.items()]
            self._client.log_batch(self._id, points)

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


def _key(name: str) -> str:
    """Spells a name in the characters that MLflow allows, so that pass@4 becomes pass_at_4."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
