"""A checkpoint's tensors, keyed by parameter name so that they don't depend on how a model was placed."""

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from rlhf.errors import UserError, first_line


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, a tied one under its first name only, and the buffers that belong in a model's files."""
    stored = model.state_dict()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {f"weight/{name}": tensor.detach() for name, tensor in tensors if name in stored}


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    try:
        with _quiet():
            dcp.save(tensors, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise OSError(_cause(error)) from error


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fills them in place."""
    try:
        with _quiet():
            dcp.load(tensors, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise UserError(
            f"Can't load {folder}: {_cause(error)}\n"
            "Move that checkpoint away to resume from an earlier one, or give a new output_dir."
        ) from error


def _quiet() -> AbstractContextManager[Any]:
    """torch warns that it is running in one process even when told so."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _cause(error: dcp.api.CheckpointException) -> str:
    """torch wraps whatever is raised, a request to stop included, which is passed on as it was."""
    for cause, _ in error.failures.values():
        if not isinstance(cause, Exception):
            raise cause
    return "; ".join(first_line(cause) for cause, _ in error.failures.values())
