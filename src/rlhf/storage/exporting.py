"""Exports the weights in a checkpoint as a model folder that transformers can load."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rlhf.algorithms.base import AVERAGE
from rlhf.models.export import export_dtype, export_model
from rlhf.models.settings import SaveDtype
from rlhf.storage.manifests import DESCRIPTION, STATE
from rlhf.strategies.state import WEIGHT, tensor_loader, weight_names

ADAPTER = "adapter"


def write_model(checkpoint: Path, folder: Path, save_dtype: SaveDtype | None = None) -> None:
    """Exports a checkpoint, by default with the `model.save_dtype` that its run had when the checkpoint was saved.

    A LoRA run's adapter and a moving average each go in a folder of their own inside `folder`.
    """
    dtype = export_dtype(checkpoint / DESCRIPTION, save_dtype)
    write_weights(checkpoint, folder, dtype)
    if weight_names(checkpoint / STATE, f"{AVERAGE}/"):
        write_weights(checkpoint, folder / AVERAGE, dtype, f"{AVERAGE}/")


def has_dtype(checkpoint: Path, folder: Path, save_dtype: SaveDtype) -> bool:
    """Tells whether the model in `folder` states the type that an export of this checkpoint would have."""
    try:
        stated = json.loads((folder / "config.json").read_text(encoding="utf-8")).get("dtype")
    except (FileNotFoundError, ValueError):
        return False
    return f"torch.{stated}" == str(export_dtype(checkpoint / DESCRIPTION, save_dtype))


def write_weights(checkpoint: Path, folder: Path, dtype: torch.dtype = torch.float32, prefix: str = "") -> None:
    """Exports the weights whose keys in the checkpoint follow `prefix`, which by default are the policy's."""
    state = checkpoint / STATE
    load = tensor_loader(state)
    with without_importing_deepspeed():
        export_model(
            checkpoint / DESCRIPTION,
            weight_names(state, prefix),
            lambda weights: load({f"{prefix}{WEIGHT}/{name}": weight for name, weight in weights.items()}),
            dtype,
            folder,
            folder / ADAPTER,
        )


@contextmanager
def without_importing_deepspeed() -> Iterator[None]:
    """Makes DeepSpeed look uninstalled, unless the run has imported it already.

    `save_pretrained` has accelerate import it, only to see whether it wraps the model. That is slow, and it warns.
    """
    if "deepspeed" in sys.modules:
        yield
        return
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Python's own way to say that a module is absent
    try:
        yield
    finally:
        del sys.modules["deepspeed"]
