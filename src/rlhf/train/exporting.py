"""From a checkpoint to a model folder."""

from pathlib import Path

from rlhf.models.assembly import assemble
from rlhf.strategies.state import load_tensors, weight_names, weights_of
from rlhf.train.checkpoints import DESCRIPTION, STATE

ADAPTER = "adapter"


def write_model(checkpoint: Path, folder: Path) -> None:
    """A LoRA run's adapter goes in a folder of its own inside."""
    state = checkpoint / STATE
    assemble(
        checkpoint / DESCRIPTION,
        weight_names(state),
        lambda model: load_tensors(weights_of(model), state),
        folder,
        folder / ADAPTER,
    )
