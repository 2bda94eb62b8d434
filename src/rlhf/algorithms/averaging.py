"""An exponential moving average of the policy's weights."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from rlhf.protocols import Learner
from rlhf.types import Group, Metrics


class MovingAverage:
    """A callback that updates the average after each step. Each rank averages only its own shard of the weights."""

    def __init__(self, policy: Learner, decay: float) -> None:
        self._policy = policy
        self._decay = decay
        self._average = {name: weight.clone() for name, weight in policy.weights().items()}

    def on_step_end(self, groups: Sequence[Group], metrics: Metrics) -> Metrics:
        for name, weight in self._policy.weights().items():
            if weight.is_floating_point():
                self._average[name].lerp_(weight, 1 - self._decay)
        return {}

    def state(self) -> dict[str, Tensor]:
        return dict(self._average)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Does nothing, since `state` gave the live tensors and the checkpoint was read straight into them."""
