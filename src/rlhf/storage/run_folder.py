"""The folder that a run writes to, its `output_dir`. docs/run-folder.md describes the files."""

import fcntl
import json
import logging
import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf import durable
from rlhf.errors import UserError
from rlhf.images.illustrated import Illustrated
from rlhf.images.image import Image, with_placeholders
from rlhf.images.store import store_image
from rlhf.storage.exporting import ADAPTER
from rlhf.storage.manifests import MANIFEST
from rlhf.types import Branch, Group, Metrics, TokenSequence

log = logging.getLogger(__name__)

_STEP_FILE = "step.txt"
_SECONDS_TO_APPEAR = 70  # NFS remembers for a minute that a file was missing
_HEADER = "# The settings of a run of rlhf. To resume or repeat it: python -m rlhf.run recipe=THIS_FILE\n"

Evaluations = dict[int, Metrics]  # by step


class RunFolder:
    """Knows where a run's files are, and writes its config.yaml, metrics, samples and final model.

    It refuses a folder in which it would overwrite files that no run has written.
    """

    def __init__(self, path: Path, has_adapter: bool) -> None:
        self.path = path
        self.model = path / "model"
        self.start = path / "start"  # the export of a checkpoint that the run began from
        self._adapter = path / ADAPTER
        self._lock = path / ".lock"
        self.checkpoints = path / "checkpoints"
        self.outputs = path / "outputs.jsonl"
        self.progress = path / "progress.json"
        self._config = path / "config.yaml"
        self._metrics = path / "metrics.jsonl"
        self._samples = path / "samples.jsonl"
        self._rounds = path / "rounds"
        self._images = path / "images"
        self._ending = path / ".ending"
        if path.exists() and not path.is_dir():
            raise UserError(f"output_dir: {path} is a file. Give a folder.")
        ours = self._config.is_file() and self._config.read_bytes().startswith(_HEADER.encode())
        if not ours and not any(self.checkpoints.glob(f"step-*/{MANIFEST}")):
            outputs = [self._config, self._metrics, self._samples, self.model, *[self._adapter] * has_adapter]
            for entry in [*outputs, *self.checkpoints.glob("step-*"), *self._rounds.glob("round-*.jsonl")]:
                if entry.exists():
                    raise UserError(f"output_dir: {entry} is no run's, and would be overwritten. Give another folder.")

    @property
    def has_trained(self) -> bool:
        """Whether the folder holds a checkpoint or a trained model."""
        return self.model.exists() or any(self.checkpoints.glob(f"step-*/{MANIFEST}"))

    @contextmanager
    def locked(self) -> Iterator[str]:
        """Makes the folder and keeps other runs out. The lock ends with the process, however that ends.

        It yields a token by which the other ranks can tell that they see the same folder.
        """
        with durable.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("ab", buffering=0)
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise UserError(
                    f"output_dir: {self.path} is in use by another run. Stop it, or give another."
                ) from error
            except OSError as error:
                log.warning("Can't lock %s (%s), so take care to start no second run in it.", self.path, error.strerror)
            token = secrets.token_hex()
            with durable.writing(self._lock):
                lock.truncate(0)
                lock.write(token.encode())
                os.fsync(lock)
            yield token

    def expect_shared(self, token: str) -> None:
        """Checks that this rank sees the folder that rank 0 has locked, by the token in the lock file.

        Rank 0 must not call this: closing that file anywhere in its process would release its lock.
        """
        self.wait_for(lambda: self._lock.exists() and self._lock.read_text() == token)

    def wait_for(self, has_appeared: Callable[[], bool]) -> None:
        """Waits until this rank sees something that rank 0 has written to the folder."""
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not has_appeared():
            if time.monotonic() > deadline:
                raise UserError(f"output_dir: {self.path} isn't the folder that rank 0 sees. Give one that all share.")
            time.sleep(0.5)

    def open(self, config: str, resumed_step: int | None) -> Evaluations:
        """Writes config.yaml, drops whatever was logged after the resumed step, and returns the evaluations left."""
        if resumed_step is None:
            self._set_aside_another_run(_HEADER + config)
        with durable.writing(self._config):
            durable.write_text(self._config, _HEADER + config)
        last_step = -1 if resumed_step is None else resumed_step
        self._invalidate_model_after(last_step)
        _truncate_after(self._samples, last_step)
        for path in self._rounds.glob("round-*.jsonl"):
            if (number := path.stem.removeprefix("round-")).isdecimal() and int(number) > last_step:
                path.unlink()
        return {line["step"]: line for line in _truncate_after(self._metrics, last_step)}

    def mark_ending(self, step: int) -> None:
        """Notes that a callback has ended the run, so that it still ends there if it is cut off before its export."""
        with durable.writing(self._ending):
            durable.write_text(self._ending, str(step))

    def was_ending_at(self, step: int) -> bool:
        """Tells whether the run was ending at this step. A note of any other step is dropped."""
        if not (was := step > 0 and self._ending.exists() and self._ending.read_text() == str(step)):
            self.forget_ending()
        return was

    def forget_ending(self) -> None:
        self._ending.unlink(missing_ok=True)

    def _invalidate_model_after(self, step: int) -> None:
        """A model of a step that will be trained again loses its step.txt, so that the run's end replaces it."""
        marker = self.model / _STEP_FILE
        if marker.exists() and (saved := marker.read_text()).isdecimal() and int(saved) > step:
            marker.unlink()

    def _set_aside_another_run(self, config: str) -> None:
        """Moves away the logs of a run with other settings. The same settings would write the same lines again."""
        has_lines = self._metrics.exists() and b'"time/step"' in self._metrics.read_bytes()
        if has_lines and self._config.read_text(encoding="utf-8") != config:
            aside = Path(tempfile.mkdtemp(prefix="abandoned-", dir=self.path))
            for path in filter(Path.exists, (self._metrics, self._samples, self._rounds, self._config)):
                path.rename(aside / path.name)
            log.warning("A run with other settings ended here before its first checkpoint. Its logs are in %s.", aside)

    def save_model(self, step: int, export: Callable[[Path], None], has_dtype: Callable[[Path], bool]) -> None:
        """Writes model/, unless it is of this step and type already. Files that the user added to it are kept."""
        marker = self.model / _STEP_FILE
        if marker.exists() and marker.read_text() == str(step) and has_dtype(self.model):
            return
        with durable.new_folder(self.model) as draft:
            export(draft)
            if (draft / ADAPTER).exists():
                _copy_users_files(self._adapter, draft / ADAPTER)
                durable.publish(draft / ADAPTER, self._adapter)
            (draft / _STEP_FILE).write_text(str(step))
            _copy_users_files(self.model, draft)

    def log(self, step: int, metrics: Metrics) -> None:
        append_lines(self._metrics, [{"step": step, **metrics}])

    def log_samples(self, step: int, groups: Sequence[Group]) -> list[dict[str, Any]]:
        """Appends a line to samples.jsonl for each response, and returns those lines."""
        lines = [
            {"step": step, "group": index, **self.with_image_files(branch.record)}
            | {"prompt_ids": with_placeholders(group.prompt_ids, branch.images)}
            | {"completion_ids": with_placeholders(branch.token_ids.tolist(), branch.images)}
            | ({} if branch.mask is None else {"completion_mask": list(map(int, branch.mask))})
            | ({"sequences": [_sequence_line(each, branch) for each in branch.sequences]} if branch.sequences else {})
            for index, group in enumerate(groups)
            for branch in group.branches
        ]
        append_lines(self._samples, lines)
        return lines

    def keep_round(self, step: int, lines: Sequence[Mapping[str, Any]]) -> None:
        """Writes the responses that a round trained on to rounds/round-N.jsonl."""
        with durable.writing(path := self._rounds / f"round-{step}.jsonl"):
            self._rounds.mkdir(exist_ok=True)
            durable.write_text(path, _jsonl(self.with_image_files(lines)))

    def with_image_files(self, value: Any) -> Any:
        """Returns lines with a path in place of each image. One that has no file is written to images/."""
        if isinstance(value, Image):
            with durable.writing(self._images):
                return value.path or str(store_image(value, self._images))
        if isinstance(value, dict):
            return {key: self.with_image_files(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.with_image_files, value))
        return str(value) if isinstance(value, Illustrated) else value

    def sync(self) -> None:
        """Flushes the logs to the disk, so that no crash leaves a checkpoint without the lines that lead up to it."""
        for path in (self._metrics, self._samples):
            with durable.writing(path):
                durable.sync(path)


def _copy_users_files(folder: Path, draft: Path) -> None:
    """Copies into a new export whatever the old one has beyond it, except for old weights."""
    for old in folder.glob("*"):
        if not (draft / old.name).exists() and not old.match("model*.safetensors*"):
            (shutil.copytree if old.is_dir() else shutil.copy2)(old, draft / old.name)


def _jsonl(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(_json_safe(record), allow_nan=False) + "\n" for record in records)


def append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = _jsonl(records)
    with durable.writing(path), path.open("a", encoding="utf-8") as file:
        file.write(lines)


def _json_safe(value: Any) -> Any:
    """Turns a value into plain JSON types. Strict JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _truncate_after(path: Path, step: int) -> list[dict[str, Any]]:
    """Cuts a log after a step, or at a line that a crash left unfinished, and returns the evaluations left in it."""
    evaluations = []
    kept = 0
    with durable.writing(path):
        path.touch()
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            if step < 0 or not line.endswith(b"\n"):
                break
            try:
                record = json.loads(line)
                if record["step"] > step:
                    break
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{path}, line {number}: this is no record of a step. Remove it to resume.") from error
            kept += len(line)
            if "time/eval" in record:
                evaluations.append(record)
        file.truncate(kept)
    return evaluations


def _sequence_line(sequence: TokenSequence, branch: Branch) -> dict[str, list[Any]]:
    return {"ids": with_placeholders(sequence.ids.tolist(), branch.images), "mask": sequence.mask.tolist()}
