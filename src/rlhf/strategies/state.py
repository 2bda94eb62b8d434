"""A checkpoint's tensors, keyed by parameter name so that they don't depend on how a model was placed."""

import pickle
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from rlhf.errors import UserError, first_line
from rlhf.protocols import Model

WEIGHT = "weight"


def weights_of(model: Model) -> dict[str, Tensor]:
    return {f"{WEIGHT}/{name}": tensor.detach() for name, tensor in model.stored().items()}


def save_tensors(tensors: dict[str, Tensor], folder: Path, alone: bool) -> None:
    """Each rank writes its part. A failure on one is raised on all."""
    try:
        with _quiet():
            dcp.save(tensors, checkpoint_id=folder, no_dist=alone)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise OSError(_cause(error)) from error


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fills them in place. A rank reads its own shards, without a collective."""
    try:
        with _quiet():
            dcp.load(tensors, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise _unreadable(folder, _cause(error)) from error


def weight_names(folder: Path, prefix: str = "") -> set[str]:
    try:
        keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise _unreadable(folder, first_line(error)) from error
    return {key.removeprefix(f"{prefix}{WEIGHT}/") for key in keys if key.startswith(f"{prefix}{WEIGHT}/")}


def _unreadable(folder: Path, cause: str) -> UserError:
    return UserError(
        f"Can't load {folder}: {cause}\n"
        "Move that checkpoint away to resume from an earlier one, or give a new output_dir."
    )


def _quiet() -> AbstractContextManager[Any]:
    """torch warns that it is running in one process even when told so."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _cause(error: dcp.api.CheckpointException) -> str:
    """torch wraps whatever is raised, a request to stop included, which is passed on as it was."""
    for cause, _ in error.failures.values():
        if not isinstance(cause, Exception):
            raise cause
    return "; ".join(first_line(cause) for cause, _ in error.failures.values())
