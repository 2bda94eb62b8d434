"""All that a run has learnt, as one state for its checkpoints."""

from collections.abc import Mapping

from torch import Tensor

from rlhf.algorithms.base import Algorithm
from rlhf.protocols import Learner, Stateful


class TrainState:
    """The policy's keys stand alone, and those of every other part follow its name."""

    def __init__(self, policy: Learner, method: Algorithm) -> None:
        self._policy = policy
        self.apart = method.apart
        others = {name: trainee.learner for name, trainee in method.others.items()}
        self._parts: dict[str, Stateful] = {**others, **method.callbacks}

    def state(self) -> dict[str, Tensor]:
        state = self._policy.state()
        for name, part in self._parts.items():
            state |= {f"{name}/{key}": tensor for key, tensor in part.state().items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._policy.restore(state)
        for name, part in self._parts.items():
            part.restore({key.removeprefix(f"{name}/"): t for key, t in state.items() if key.startswith(f"{name}/")})
