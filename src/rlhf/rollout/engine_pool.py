"""Starts engines, hands out prompts to them, sends them weights, and replaces those that die.

Each engine is owned by one rank, which alone speaks to it. So there is no controller, and all ranks call the pool's
methods together.
"""

import logging
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlhf.errors import UserError, WorkerLostError
from rlhf.generators.base import EnginePlan, GeneratorSettings
from rlhf.generators.transfer import call_live_engines
from rlhf.models.language_model import LanguageModel
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Handle, Progress, Ranks, ResourcePool, WeightProvider, WeightSender
from rlhf.rollout.shutdown import close_workers
from rlhf.rollout.worker import RolloutWorker, SeededPrompt
from rlhf.shares import gather_all, locate, share_index

log = logging.getLogger(__name__)

OWN_MEMORY_SHARE = 0.85
FREE_MEMORY_SHARE = 0.8  # beside a trainer, whose memory at rest still grows a little


@dataclass
class EngineTask:
    """One engine's consecutive share of a rollout."""

    prompts: list[SeededPrompt] = field(default_factory=list)
    senders: list[int] = field(default_factory=list)  # the rank that each prompt came from
    version: int = field(init=False)  # of the weights that the engine had
    handle: Handle = field(init=False)
    future: Future[Any] = field(init=False)


@dataclass(frozen=True)
class PendingRollout:
    """A call of a `RolloutWorker` method that the engines work on. `tasks` are those of this rank's engines."""

    method: str
    argument: Any
    tasks: dict[int, EngineTask]


@dataclass
class EnginePool:
    """All the engines of a run. They start when they are first needed. `is_shared` puts them on the trainer's GPUs."""

    settings: GeneratorSettings
    pretrained: Pretrained
    dtype: torch.dtype
    is_shared: bool
    build_worker: Callable[[EnginePlan], RolloutWorker]
    resources: Callable[[], ResourcePool]
    ranks: Ranks
    progress: Progress
    _policy: WeightProvider | None = None
    _sender: WeightSender | None = None
    _is_ready: bool = False  # all engines are running, awake and have the current weights
    _places: Sequence[tuple[int, Callable[[], Handle]]] = ()
    _owned: dict[int, Handle] = field(default_factory=dict)
    _failures: dict[Handle, WorkerLostError] = field(default_factory=dict)
    _started: set[Handle] = field(default_factory=set)  # those that have a worker to close
    _stop_file: Path = field(default_factory=lambda: Path(tempfile.gettempdir(), f"rlhf-stop-{uuid.uuid4().hex}"))

    def load_weights(self, policy: WeightProvider) -> None:
        """Notes that the weights have changed. They are sent when they are next needed."""
        self._policy, self._is_ready = policy, False

    def start(self, method: str, prompts: Sequence[SeededPrompt], argument: Any, version: int = 0) -> PendingRollout:
        """Spreads the ranks' prompts evenly over the engines and sets them to work. `version` numbers the weights."""
        self._get_ready()
        start, total = locate(self.ranks, len(prompts))
        by_owner: dict[int, list[tuple[int, SeededPrompt]]] = defaultdict(list)
        for position, prompt in enumerate(prompts, start):
            engine = share_index(position, total, len(self._places))
            by_owner[self._places[engine][0]].append((engine, prompt))
        rollout = PendingRollout(method, argument, defaultdict(EngineTask))
        for sender, received in self.ranks.exchange(by_owner).items():
            for engine, prompt in received:
                rollout.tasks[engine].prompts.append(prompt)
                rollout.tasks[engine].senders.append(sender)
        self.submit(rollout, rollout.tasks, version)
        return rollout

    def submit(self, rollout: PendingRollout, engines: Iterable[int], version: int) -> None:
        """Gives these of this rank's engines their tasks, for the first time or again with the current weights."""
        self._get_ready()
        for engine in engines:
            task = rollout.tasks[engine]
            task.version, task.handle = version, self._owned[engine]
            task.future = task.handle.submit("run", self._stop_file, rollout.method, task.prompts, rollout.argument)

    def finish(self, rollout: PendingRollout, version: int = 0) -> list[EngineTask]:
        """Waits for all engines, and returns this rank's tasks in order. A dead engine's task is done again."""
        while True:
            with self.progress.phase("generate", 0):
                lost = self.ranks.each(partial(self._wait_for, rollout))
            if not gather_all(self.ranks, lost):
                break
            self._is_ready = False
            self.submit(rollout, lost, version)
        if self._plan.is_shared:
            self._sleep()
        return list(rollout.tasks.values())

    def _sleep(self) -> None:
        """Has the engines give their GPUs' memory back to the trainer, until they next get weights."""
        self._is_ready = False
        self.ranks.each(lambda: call_live_engines(list(self._owned.values()), "sleep"))

    def _wait_for(self, rollout: PendingRollout) -> list[int]:
        """Returns the numbers of this rank's engines that were lost before they finished."""
        return [engine for engine, task in rollout.tasks.items() if not self._survives(task.handle, task.future)]

    def _survives(self, handle: Handle, call: Future[Any]) -> bool:
        """Waits for a call, and notes it if the engine is lost. Any other error is raised."""
        try:
            call.result()
        except WorkerLostError as failure:
            self._failures.setdefault(handle, failure)
            return False
        return True

    def _get_ready(self) -> None:
        """Starts the engines that are missing and sends the weights.

        The ranks first wait for their engines over gloo, so that no GPU collective has to wait for a long generation.
        """
        if self._is_ready:
            return
        with self.progress.phase("sync", 0):
            if not self._places:
                self._plan = self._place()
            torch.cuda.empty_cache()
            for cause in gather_all(self.ranks, self.ranks.each(self._remove_lost)):
                log.warning("%s\nIt is restarted, and its work is done again.", cause)
            has_new = any(self.ranks.gather(self._start_missing))
            if self._policy is not None:
                if has_new:
                    self._shut_down_sender()
                    self._sender = self.settings.build_weight_sender(
                        self._plan, self._policy, [self._owned[engine] for engine in sorted(self._owned)], self.ranks
                    )
                assert self._sender is not None
                self._sender.send_weights()
        self._is_ready = True

    def _place(self) -> EnginePlan:
        """Decides how many engines there are and where, and returns what each needs to know in order to start."""
        resources = self.resources()
        gpus, count, share = 0, self.settings.engines or self.ranks.size, OWN_MEMORY_SHARE
        if self.ranks.device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = min(self.ranks.gather(partial(torch.cuda.mem_get_info, self.ranks.device)))
            share = FREE_MEMORY_SHARE * free / total if self.is_shared else share
            in_all, on_a_node = resources.engine_gpus(self.is_shared)
            gpus = self.ranks.each(
                lambda: self.settings.gpus_per_engine(self.pretrained, int(share * total), on_a_node)
            )
            count = self.settings.engines or max(1, in_all // gpus)
        self._places = resources.place_engines(count, gpus, self.is_shared)
        where = f"{gpus} GPUs each, {'shared' if self.is_shared else 'their own'}" if gpus else "CPUs"
        log.info("Starting %d %s engines, on %s.", count, self.settings.name, where)
        address = "" if self.is_shared else self.ranks.each(resources.address)
        if self._policy is None:
            return EnginePlan(gpus, self.dtype, False, share, None, address)
        model, _ = self._policy.parts()
        assert isinstance(model, LanguageModel)
        is_tied = model.network.get_output_embeddings().weight is model.network.get_input_embeddings().weight
        return EnginePlan(gpus, self.dtype, self.is_shared, share, is_tied, address)

    def _remove_lost(self) -> list[str]:
        """Waits until this rank's engines are all idle, ends those that have failed, and returns the causes."""
        causes = []
        for engine, handle in list(self._owned.items()):
            self._survives(handle, handle.submit("ping"))
            if handle in self._failures:
                with closing(self._owned.pop(engine)):
                    close_workers([handle])  # one that raised an exception still lives
                if len(self._failures) > self.settings.max_restarts:
                    raise UserError(
                        f"{self._failures[handle]}\ngenerator.max_restarts={self.settings.max_restarts} is used up."
                    )
                causes.append(str(self._failures[handle]))
        return causes

    def _start_missing(self) -> bool:
        """Starts those of this rank's engines that aren't running, and says whether there were any."""
        new = {
            engine: make_handle()
            for engine, (owner, make_handle) in enumerate(self._places)
            if owner == self.ranks.index and engine not in self._owned
        }
        self._owned |= new
        starts = {handle: handle.start(partial(self.build_worker, self._plan)) for handle in new.values()}
        for handle, started in starts.items():
            started.result()
            self._started.add(handle)
        return bool(new)

    def _shut_down_sender(self) -> None:
        if self._sender is not None:
            self._sender.shutdown()

    def close(self) -> None:
        """Closes each engine's environments and rewards, and then ends its process whatever has come of that."""
        handles, self._owned = list(self._owned.values()), {}
        with ExitStack() as ending:
            ending.callback(self._stop_file.unlink, missing_ok=True)
            for handle in handles:
                ending.callback(handle.close)
            ending.callback(self._shut_down_sender)
            with suppress(OSError):  # a full disk may be why the run ends
                self._stop_file.touch()
                close_workers([handle for handle in handles if handle in self._started])
