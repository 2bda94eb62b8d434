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
from rlhf.redaction import settings_in
from rlhf.settings import leaves

Numbers = NDArray[np.float64]

_METRICS = "metrics.jsonl"
_LARGEST = 1e300  # so that sums and ranges stay finite


class Run:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.settings = _settings(folder / "config.yaml")
        self.trains = not (folder / "outputs.jsonl").is_file()
        self.step = 0
        self._points: dict[str, array[float]] = defaultdict(lambda: array("d"))  # steps and values by turns
        self._bytes = self._lines = 0

    def read(self) -> bool:
        """Takes in only the lines that are new, which keeps a long run's report cheap. Says whether there were any."""
        before = self._lines
        with (path := self.folder / _METRICS).open("rb") as file:
            file.seek(self._bytes)
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written
                    break
                self._bytes, self._lines = self._bytes + len(line), self._lines + 1
                try:
                    if line.strip():
                        self._add(json.loads(line, parse_int=float))
                except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
                    raise UserError(f"{path}, line {self._lines}: this is no record of a step. Remove it.") from error
        return self._lines > before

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

    def curve(self, metric: str) -> tuple[Numbers, Numbers]:
        """Steps and values, of which those that weren't finite are NaN."""
        steps, values = np.array(self._points.get(metric, ()), dtype=np.float64).reshape(-1, 2).T
        return steps, np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)

    def values(self, metric: str) -> Numbers:
        """The finite ones."""
        values = self.curve(metric)[1]
        return values[~np.isnan(values)]

    def change(self, metric: str) -> tuple[float, float] | None:
        """The means of the first and the last fifth; of an evaluation's metric, its first and last values."""
        if not len(values := self.values(metric)):
            return None
        count = 1 if metric.startswith("eval/") else math.ceil(len(values) / 5)
        return float(values[:count].mean()), float(values[-count:].mean())


def _settings(path: Path) -> dict[str, Any]:
    """Under the keys that the command line takes."""
    try:
        tree = settings_in(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except (YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}\nMend it, or move it away.") from error
    return {key.removeprefix("defaults."): value for key, value in leaves(tree) if value != {}}


def find_runs(given: Sequence[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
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
        run.read()
    return runs


def _runs_in(folder: Path, depth: int) -> list[Path]:
    if (folder / _METRICS).is_file():
        return [folder]
    inside = sorted(filter(Path.is_dir, folder.iterdir()), key=_by_numbers) if depth else []
    return [run for each in inside for run in _runs_in(each, depth - 1)]


def _by_numbers(path: Path) -> list[str | float]:
    """seed=2 comes before seed=10, and lr=3e-6 before lr=1e-5."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", path.name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]
