"""A curriculum, which draws a prompt less often while it is always solved or never solved."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from rlhf.data.order import RowOrder
from rlhf.protocols import Ranks
from rlhf.seeds import derive_seed
from rlhf.settings import Settings
from rlhf.shares import gather_all
from rlhf.types import Group, Metrics


class CurriculumSettings(Settings):
    """The `algorithm.curriculum` keys."""

    weight: Annotated[float, Field(ge=0.01, le=1)] = 1.0

    @property
    def is_on(self) -> bool:
        return self.weight < 1


class Curriculum:
    """Remembers which prompts' latest groups had equal rewards, and passes them over at random when their turn comes.

    Every rank holds the same record. It changes only at the end of a step, so a step that fails leaves it as it was.
    """

    def __init__(self, settings: CurriculumSettings, rows: int, batch_size: int, seed: int, ranks: Ranks) -> None:
        self._weight, self._seed, self._ranks = settings.weight, seed, ranks
        self._batch_size = min(batch_size, rows)
        self._was_constant = torch.zeros(rows, dtype=torch.bool)
        self._seen: dict[int, bool] = {}

    def take(self, order: RowOrder) -> list[int]:
        """Returns the next batch of `order` without the rows that are passed over, filled up from those that follow."""
        return list(islice(self._drawn_rows(order), self._batch_size))

    def _drawn_rows(self, order: RowOrder) -> Iterator[int]:
        while True:
            (row,) = order.take(1)
            luck = random.Random(derive_seed(self._seed, "curriculum", *order.state().values())).random()
            if luck < self._weight or not self._was_constant[row]:
                yield row

    def observe(self, is_constant: Mapping[int, bool]) -> None:
        """Notes, by row, whether this rank's groups of a batch had equal rewards. All ranks call this together."""
        self._seen.update(gather_all(self._ranks, list(is_constant.items())))

    def on_step_end(self, groups: Sequence[Group], metrics: Metrics) -> Metrics:
        self._was_constant[list(self._seen)] = torch.tensor(list(self._seen.values()), dtype=torch.bool)
        self._seen.clear()
        return {"curriculum/constant_prompts": int(self._was_constant.sum()) / len(self._was_constant)}

    def state(self) -> dict[str, Tensor]:
        return {"was_constant": self._was_constant}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Does nothing, since `state` gave the live tensor and the checkpoint was read straight into it."""
