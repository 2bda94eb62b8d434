"""What an algorithm is given, and what it gives the loop."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlhf.data.settings import DataSettings
from rlhf.generators.base import GeneratorSettings
from rlhf.models.passes import Passes
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Annotator, Learner, Objective, Progress, Ranks, Source, Strategy
from rlhf.rewards.base import RewardSettings
from rlhf.settings import Settings


@dataclass(frozen=True)
class Supplies:
    pretrained: Pretrained
    eos_token_ids: list[int]
    data: DataSettings
    rewards: Mapping[str, RewardSettings]
    generator: GeneratorSettings
    ranks: Ranks
    strategy: Strategy
    progress: Progress
    batch_size: int
    passes: Passes
    seed: int


@dataclass(frozen=True)
class Method:
    annotators: Sequence[Annotator]
    objective: Objective
    update_epochs: int
    mini_batches: int


class AlgorithmSettings(Settings):
    @abstractmethod
    def source(self, supplies: Supplies) -> Source:
        """Called before any weights load, so this is where mistakes are found."""

    @abstractmethod
    def method(self, supplies: Supplies, policy: Learner) -> Method: ...
