"""Which rows each step gets."""

import math
import random
from collections.abc import Mapping
from typing import Any

from rlhf.seeds import derive_seed


class RowOrder:
    """Every row once an epoch, shuffled anew each time. An epoch's last batch may be short."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._seed = seed
        self.steps_per_epoch = math.ceil(rows / batch_size)
        self.restore({"epoch": 0, "offset": 0})

    def take(self) -> list[int]:
        if self._offset >= self._rows:
            self.restore({"epoch": self._epoch + 1, "offset": 0})
        batch = self._shuffled[self._offset : self._offset + self._batch_size]
        self._offset += len(batch)
        return batch

    def state(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "offset": self._offset}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epoch: int = state["epoch"]
        self._offset: int = state["offset"]
        self._shuffled = list(range(self._rows))
        random.Random(derive_seed(self._seed, "order", self._epoch)).shuffle(self._shuffled)
