"""Writes a checkpoint's tensors in a thread, while training goes on.

These are the steps of torch's `dcp.save`, with the writing of each rank's file moved to a thread. `dcp.async_save`
would also run collectives there, and have every replica copy all of its tensors, where here it copies those it writes.
"""

import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from rlhf import durable
from rlhf.protocols import Ranks
from rlhf.storage.manifests import STATE, Checksums, compute_checksums
from rlhf.strategies.state import tensor_writer


class _Copies(DefaultSavePlanner):
    """Gives the writer the tensors as they were when they were copied to host memory."""

    def copy(self, plan: SavePlan) -> None:
        live: Any = super().resolve_data
        self._copies = {item.index: live(item).detach().to("cpu", copy=True) for item in plan.items}
        self.state_dict = {}

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        copied: Tensor = self._copies.pop(write_item.index)
        return copied


class BackgroundWrite:
    """The tensors of the checkpoint `path`, on their way into its `draft`. All ranks call each method together."""

    def __init__(self, tensors: dict[str, Tensor], draft: Path, path: Path, ranks: Ranks) -> None:
        self._draft, self._path, self._ranks = draft, path, ranks
        self._writer, planner = tensor_writer(draft / STATE), _Copies()
        self._writer.per_thread_copy_ahead = 0  # which is for tensors on a GPU
        self._written = Future[tuple[Any, Checksums]]()

        @durable.writing(path)
        def plan_own() -> SavePlan:
            planner.set_up_planner(tensors, self._writer.storage_meta(), is_coordinator=ranks.index == 0)
            self._writer.set_up_storage_writer(ranks.index == 0, rank=ranks.index)
            return self._writer.prepare_local_plan(planner.create_local_plan())

        def start(plans: list[SavePlan]) -> None:
            plans, self._index = planner.create_global_plan(plans)
            planner.copy(own := planner.finish_plan(self._writer.prepare_global_plan(plans)[ranks.index]))
            threading.Thread(target=self._write, args=(own, planner), name="checkpoint", daemon=True).start()

        plans = ranks.gather(plan_own)
        ranks.each(lambda: start(plans))

    def _write(self, plan: SavePlan, planner: _Copies) -> None:
        try:
            with durable.writing(self._path):
                results = self._writer.write_data(plan, planner).wait()
            names = {f"{STATE}/{result.storage_data.relative_path}" for result in results}
            self._written.set_result((results, compute_checksums(self._draft, names)))
        except Exception as error:
            self._written.set_exception(error)

    def is_done(self) -> bool:
        return all(self._ranks.gather(self._written.done))

    def wait(self) -> Checksums:
        """Waits for every rank's file, writes their index, and returns the checksums of those files."""
        written = self._ranks.gather(self._written.result)
        self._ranks.first(
            durable.writing(self._path)(lambda: self._writer.finish(self._index, [r for r, _ in written]))
        )
        return {name: checksum for _, checksums in written for name, checksum in checksums.items()}
