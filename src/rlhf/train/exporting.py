"""From a checkpoint to a model folder."""

from pathlib import Path

from rlhf.algorithms.base import AVERAGE
from rlhf.models.assembly import assemble
from rlhf.strategies.state import load_tensors, weight_names, weights_of
from rlhf.train.checkpoints import DESCRIPTION, STATE

ADAPTER = "adapter"


def write_model(checkpoint: Path, folder: Path) -> None:
    """A LoRA run's adapter and a moving average each go in a folder of their own inside."""
    _write(checkpoint, "", folder)
    if weight_names(checkpoint / STATE, f"{AVERAGE}/"):
        _write(checkpoint, f"{AVERAGE}/", folder / AVERAGE)


def _write(checkpoint: Path, prefix: str, folder: Path) -> None:
    state = checkpoint / STATE
    assemble(
        checkpoint / DESCRIPTION,
        weight_names(state, prefix),
        lambda model: load_tensors({prefix + key: weight for key, weight in weights_of(model).items()}, state),
        folder,
        folder / ADAPTER,
    )
