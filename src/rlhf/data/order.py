"""Decides which rows of the training set each step gets."""

import math
import random
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from rlhf.errors import UserError
from rlhf.seeds import derive_seed


class RowOrder:
    """A resumable batch sampler that gives every row's index once an epoch, shuffled by the seed and the epoch.

    An epoch's last batch may be short. `blend` gives each data source's number of rows and its weight. A blended epoch
    has the same length, but the sources share it by weight, and each goes through all of its rows before repeating one.
    """

    def __init__(self, rows: int, batch_size: int, seed: int, blend: Sequence[tuple[int, float]] | None = None) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self._seed = seed
        self._blend = blend
        if blend is not None and 0 in (shares := self._shares(blend)):
            raise UserError(
                f"data.weights: source {shares.index(0) + 1} would get none of {rows} rows. Raise its weight."
            )
        self._shuffled: tuple[int, list[int]] | None = None
        self.steps_per_epoch = math.ceil(rows / batch_size)
        self.restore({"epoch": 0, "offset": 0})

    def take(self, count: int | None = None) -> list[int]:
        """Returns the row indices of the next batch, or of one of `count` rows, and advances past them."""
        if self._offset >= self._rows:
            self.restore({"epoch": self._epoch + 1, "offset": 0})
        batch = self._of_epoch(self._epoch)[self._offset : self._offset + (count or self._batch_size)]
        self._offset += len(batch)
        return batch

    def at(self, batch: int) -> list[int]:
        """Returns the row indices of a run's batch number `batch`, counted from 0, without advancing."""
        epoch, place = divmod(batch, self.steps_per_epoch)
        return self._of_epoch(epoch)[place * self._batch_size : (place + 1) * self._batch_size]

    def state(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "offset": self._offset}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epoch: int = state["epoch"]
        self._offset: int = state["offset"]

    def _of_epoch(self, epoch: int) -> list[int]:
        """Returns an epoch's row indices in their shuffled order. The latest epoch's are cached."""
        if self._shuffled is None or self._shuffled[0] != epoch:
            rows = list(range(self._rows)) if self._blend is None else self._blended(self._blend, epoch)
            self._shuffled = epoch, self._mixed(rows, "order", epoch)
        return self._shuffled[1]

    def _shares(self, blend: Sequence[tuple[int, float]]) -> list[int]:
        """Returns how many rows of an epoch each data source supplies."""
        weights = [weight for _, weight in blend]
        ends = [round(self._rows * sum(weights[:count]) / sum(weights)) for count in range(len(weights) + 1)]
        return [end - start for start, end in pairwise(ends)]

    def _blended(self, blend: Sequence[tuple[int, float]], epoch: int) -> list[int]:
        """Returns each data source's rows for an epoch, continuing from where the last epoch left that source."""
        rows, first = [], 0
        for source, ((size, _), share) in enumerate(zip(blend, self._shares(blend), strict=True)):
            start, stop = epoch * share, (epoch + 1) * share
            for lap in range(start // size, math.ceil(stop / size)):
                mixed = self._mixed(list(range(first, first + size)), "source", source, lap)
                rows += mixed[max(0, start - lap * size) : stop - lap * size]
            first += size
        return rows

    def _mixed(self, rows: list[int], *place: int | str) -> list[int]:
        """Shuffles `rows` in place, with a seed derived from the run's seed and `place`, and returns them."""
        random.Random(derive_seed(self._seed, *place)).shuffle(rows)
        return rows
