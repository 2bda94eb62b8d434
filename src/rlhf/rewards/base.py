"""What every entry under `reward` provides."""

from abc import abstractmethod

from rlhf.protocols import Reward
from rlhf.settings import Settings


class RewardSettings(Settings):
    kind: str
    weight: float

    @abstractmethod
    def build(self, name: str) -> Reward:
        """`name` is the entry's key under `reward`."""
