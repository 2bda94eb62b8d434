"""Dynamic loss scaling, which keeps small gradients from rounding to 0 in fp16 (Micikevicius et al., 2018).

torch's `GradScaler` skips an update that overflows. Here it is computed again with a smaller scale, so none is lost.
"""

import torch

from rlhf.errors import GradientOverflow

LOSS_SCALE = "loss_scale"  # its key in a checkpoint
_FIRST, _BACKOFF, _GROWTH, _UPDATES_TO_GROW = 2.0**16, 4, 2, 200


class LossScale:
    """The factor by which a loss is multiplied. `state` holds it, and the number of updates since it last changed."""

    def __init__(self) -> None:
        self.state = torch.tensor([_FIRST, 0])
        self._lowered_by = 1  # in the update that is under way

    @property
    def value(self) -> float:
        return float(self.state[0]) / self._lowered_by

    def update(self, is_finite: bool) -> None:
        """Notes how an update has gone, and raises `GradientOverflow` if it is to be computed again.

        A gradient that isn't finite even without scaling has another cause, and leaves the scale as it was.
        """
        if not is_finite and self.value > 1:
            self._lowered_by *= _BACKOFF
            raise GradientOverflow
        if is_finite:
            updates = 1 + (int(self.state[1]) if self._lowered_by == 1 else 0)
            grows = updates >= _UPDATES_TO_GROW and self.value < _FIRST**2
            self.state.copy_(torch.tensor([self.value * _GROWTH, 0] if grows else [self.value, updates]))
        self._lowered_by = 1
