"""Finds run folders, and reads their settings and metrics."""

import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray
from yaml import YAMLError

from rlhf.errors import UserError, first_line
from rlhf.redaction import redacted_settings
from rlhf.settings import leaves

FloatArray = NDArray[np.float64]

_METRICS = "metrics.jsonl"
_MAX_MAGNITUDE = 1e300  # so that sums and ranges stay finite


class Run:
    """The settings and metrics of one run, finished or not, as read from its folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.settings = _read_settings(folder / "config.yaml")
        self.is_training = not (folder / "outputs.jsonl").is_file()
        self.step = 0
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value...
        self._bytes_read = self._lines_read = 0

    def read_new_lines(self) -> bool:
        """Reads what metrics.jsonl has gained since the last call, and says whether there was anything.

        No line is parsed twice, which keeps the report of a long run cheap to refresh.
        """
        before = self._lines_read
        with (path := self.folder / _METRICS).open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written
                    break
                self._bytes_read, self._lines_read = self._bytes_read + len(line), self._lines_read + 1
                try:
                    if line.strip():
                        self._add(json.loads(line, parse_int=float))
                except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
                    raise UserError(
                        f"{path}, line {self._lines_read}: this is no record of a step. Remove it."
                    ) from error
        return self._lines_read > before

    def _add(self, record: dict[str, Any]) -> None:
        if (step := int(record.pop("step"))) < 0:
            raise ValueError(step)
        self.step = step
        for name, value in record.items():
            if value is None or isinstance(value, float):
                self._points[name].extend((step, math.nan if value is None else value))

    @property
    def sweep_direction(self) -> str | None:
        """Whether the sweeper that started this run was to `minimize` or to `maximize`, if it was told."""
        with suppress(OSError, YAMLError, LookupError, TypeError):
            sweep = yaml.safe_load((self.folder.parent / "multirun.yaml").read_text(encoding="utf-8"))
            return str(sweep["hydra"]["sweeper"]["direction"])
        return None

    @property
    def metrics(self) -> list[str]:
        return list(self._points)

    def curve(self, metric: str) -> tuple[FloatArray, FloatArray]:
        """Returns a metric's steps and values. A value that wasn't finite is NaN."""
        steps, values = np.array(self._points.get(metric, ()), dtype=np.float64).reshape(-1, 2).T
        return steps, np.where(np.isfinite(values), values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), np.nan)

    def finite_values(self, metric: str) -> FloatArray:
        """Returns a metric's values, without those that were NaN or infinite."""
        values = self.curve(metric)[1]
        return values[~np.isnan(values)]

    def start_and_end(self, metric: str) -> tuple[float, float] | None:
        """Returns a metric's means over the first and the last fifth of the run, or None if it has no finite value.

        Evaluations are few, so for their metrics it returns the first and the last value.
        """
        if not len(values := self.finite_values(metric)):
            return None
        count = 1 if metric.startswith("eval/") else math.ceil(len(values) / 5)
        return float(values[:count].mean()), float(values[-count:].mean())


def _read_settings(path: Path) -> dict[str, Any]:
    """Reads a config.yaml, without its secrets, into the dotted keys that the command line takes."""
    try:
        tree = redacted_settings(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except (YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}\nMend it, or move it away.") from error
    return {key.removeprefix("defaults."): value for key, value in leaves(tree) if value != {}}


def find_runs(given: Sequence[Path]) -> list[Run]:
    """Reads the runs in these folders of runs or sweeps. Each is named by as much of its path as sets it apart."""
    folders: dict[Path, Path] = {}
    for path in given:
        if not path.is_dir():
            cause = f"{path} is a file" if path.exists() else f"There is no folder {path}"
            raise UserError(f"{cause}. Give the output_dir of a run or a sweep.")
        if not (found := _runs_in(path, depth=2)):
            raise UserError(f"{path} holds no run: there is no {_METRICS}. Give the output_dir of a run or a sweep.")
        folders |= {folder.resolve(): folder for folder in found}
    common = os.path.commonpath([folder.parent for folder in folders])
    runs = [Run(folder, str(full.relative_to(common))) for full, folder in folders.items()]
    for run in runs:
        run.read_new_lines()
    return runs


def _runs_in(folder: Path, depth: int) -> list[Path]:
    if (folder / _METRICS).is_file():
        return [folder]
    inside = sorted(filter(Path.is_dir, folder.iterdir()), key=_natural_sort_key) if depth else []
    return [run for each in inside for run in _runs_in(each, depth - 1)]


def _natural_sort_key(path: Path) -> list[str | float]:
    """Sorts the numbers in a name by value: seed=2 comes before seed=10, and lr=3e-6 before lr=1e-5."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", path.name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]
