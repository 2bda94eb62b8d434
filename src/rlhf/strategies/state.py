"""Saves and loads a checkpoint's tensors with torch's distributed checkpoints.

Tensors are keyed by parameter name, so a checkpoint doesn't depend on the strategy or on the number of ranks.
"""

import io
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata

from rlhf.errors import UserError, first_line
from rlhf.protocols import Model
from rlhf.strategies.loss_scale import LOSS_SCALE
from rlhf.strategies.mesh import local

_INDEX = ".metadata"
WEIGHT = "weight"
RESUME_FROM_EARLIER = "Move that checkpoint away to resume from an earlier one, or give a new output_dir."


def weights_of(model: Model) -> dict[str, Tensor]:
    """Returns a model's live weights under the keys that they have in a checkpoint."""
    return {f"{WEIGHT}/{name}": tensor.detach() for name, tensor in model.stored().items()}


def _first_not_finite(state: Mapping[str, Tensor]) -> str | None:
    """Returns the key of a tensor whose part on this rank isn't finite, if there is one.

    A weight that has no optimizer state may be infinite, since some models store limits or masks in such buffers.
    """
    trained = {key.rpartition("/")[2] for key in state if "step" in key.split("/")[:-1]}
    for key, tensor in state.items():
        own = local(tensor)
        if own.is_floating_point() and own.numel():
            *parts, name = key.split("/")
            extremes = torch.stack(own.aminmax())  # they carry any NaN, and need no copy of the tensor
            is_buffer = WEIGHT in parts and name not in trained
            if extremes.isnan().any() or (extremes.isinf().any() and not is_buffer):
                return key
    return None


def expect_finite_to_save(state: Mapping[str, Tensor]) -> None:
    if key := _first_not_finite(state):
        raise UserError(
            f"Training has diverged: {key} isn't finite. Nothing was saved, and earlier checkpoints are untouched.\n"
            "Try strategy.precision=fp32, or a lower optimizer.lr (to resume with it, checkpoint.allow_changes=true)."
        )


def expect_finite_to_resume(state: Mapping[str, Tensor], checkpoint: Path) -> None:
    if key := _first_not_finite(state):
        raise UserError(f"Can't resume from {checkpoint}: its {key} isn't finite.\n{RESUME_FROM_EARLIER}")


class _ExplainingFileSystem(FileSystem):
    """Raises the system's own error for a failed write, which torch.save would hide behind "unexpected pos"."""

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        try:
            with super().create_stream(path, mode) as stream:
                yield stream
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise OSError(cause.errno, cause.strerror, os.fspath(path)) from error


def tensor_writer(folder: Path) -> FileSystemWriter:
    writer = FileSystemWriter(folder)
    writer.fs = _ExplainingFileSystem()
    return writer


def save_tensors(tensors: dict[str, Tensor], folder: Path, alone: bool) -> None:
    """Writes this rank's part of the tensors, together with the other ranks unless `alone`.

    A failure on one rank is raised on all.
    """
    try:
        with _quiet():
            dcp.save(tensors, storage_writer=tensor_writer(folder), no_dist=alone)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise _cause(error) from None


class _Reader(FileSystemReader):
    """Reads a checkpoint's index only once, since that of many ranks takes seconds."""

    @cached_property
    def _index(self) -> Metadata:
        return super().read_metadata()

    @property
    def keys(self) -> Set[str]:
        return self._index.state_dict_metadata.keys()

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index


def tensor_loader(folder: Path) -> Callable[[dict[str, Tensor]], None]:
    """Returns what fills tensors in place from a checkpoint. A rank reads its own shards, without a collective."""
    reader = _Reader(folder)

    def load(tensors: dict[str, Tensor]) -> None:
        try:
            with _quiet():
                # A run that goes on in fp16 after another precision starts with the first loss scale.
                wanted = {k: t for k, t in tensors.items() if not k.endswith(LOSS_SCALE) or k in reader.keys}
                dcp.load(wanted, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            raise _unreadable(folder, _cause(error)) from error

    return load


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    tensor_loader(folder)(tensors)


def weight_names(folder: Path, prefix: str = "") -> set[str]:
    """Returns the names of the weights that a checkpoint holds under a prefix."""
    try:
        keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise _unreadable(folder, error) from error
    return {key.removeprefix(f"{prefix}{WEIGHT}/") for key in keys if key.startswith(f"{prefix}{WEIGHT}/")}


def incomplete_file(folder: Path) -> str | None:
    """Returns the name of a file that is shorter than the folder's index says, or of the index if that is damaged."""
    try:
        entries = FileSystemReader(folder).read_metadata().storage_data.values()
        ends = sorted((entry.offset + entry.length, entry.relative_path) for entry in entries)
    except OSError:
        raise
    except Exception:  # a damaged pickle can raise anything
        return _INDEX
    sizes = {name: end for end, name in ends}
    return next((name for name, size in sizes.items() if (folder / name).stat().st_size < size), None)


def _unreadable(folder: Path, cause: Exception) -> UserError:
    if missing := re.match(r"Missing key in checkpoint state_dict: (.+)\.", str(cause)):
        return UserError(
            f"Can't load {folder}: it has no {missing[1]}, which this run's settings need.\n"
            f"Undo the change, or begin a new run from its weights with model.path={folder.parent}."
        )
    retry = "Run the same command again once it can be read. If it never can: " if isinstance(cause, OSError) else ""
    return UserError(f"Can't load {folder}: {first_line(cause)}\n{retry}{RESUME_FROM_EARLIER}")


def _quiet() -> AbstractContextManager[Any]:
    """Hides torch's warning that it is running in one process, which it gives even when told so."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _cause(error: dcp.api.CheckpointException) -> Exception:
    """Returns the first rank's failure. torch wraps a request to stop too, which is raised as it was."""
    causes = []
    for cause, _ in error.failures.values():
        if not isinstance(cause, Exception):
            raise cause
        causes.append(cause)
    return causes[0]
