"""Starts engines, hands out prompts to them, sends them weights, and replaces those that die.

Each engine is owned by one rank, which alone speaks to it. So there is no controller, and all ranks call the pool's
methods together.
"""

import itertools
import logging
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from rlhf.errors import UserError, WorkerLostError
from rlhf.generators.base import EnginePlan, GeneratorSettings
from rlhf.generators.transfer import call_live_engines
from rlhf.models.language_model import LanguageModel
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import Handle, Progress, Ranks, ResourcePool, WeightProvider, WeightSender
from rlhf.rollout.engine_connection import EngineConnection, EngineTask
from rlhf.rollout.orders import Rollout, SeededPrompt, log_time_spent, set_decoder, with_prompt_images
from rlhf.rollout.shutdown import close_workers
from rlhf.rollout.worker import EngineWorker
from rlhf.shares import gather_all, share_index, share_range
from rlhf.types import SampledGroup, T

log = logging.getLogger(__name__)

OWN_MEMORY_SHARE = 0.85
FREE_MEMORY_SHARE = 0.8  # beside a trainer, whose memory at rest still grows a little


@dataclass(frozen=True)
class PendingRollout:
    """A rollout that the engines work on. `tasks` are those of this rank's engines."""

    tasks: dict[int, EngineTask]
    counts: list[int]  # of the prompts that came from each rank
    prompts: Sequence[SeededPrompt]  # this rank's


@dataclass
class EnginePool:
    """All the engines of a run. They start when they are first needed. `is_shared` puts them on the trainer's GPUs."""

    settings: GeneratorSettings
    pretrained: Pretrained
    dtype: torch.dtype
    is_shared: bool
    is_deterministic: bool
    has_episodes: bool
    build_worker: Callable[[EnginePlan], EngineWorker]
    resources: Callable[[], ResourcePool]
    ranks: Ranks
    progress: Progress
    version: int = 0  # the number of times that the weights have changed
    _rollouts: int = 0
    _policy: WeightProvider | None = None
    _sender: WeightSender | None = None
    _sent_updates: int | None = None  # the policy's `updates` when the engines got the weights that they hold
    _is_ready: bool = False  # all engines are running, awake and have the current weights
    _places: Sequence[tuple[int, Callable[[], Handle]]] = ()
    _owned: dict[int, EngineConnection] = field(default_factory=dict)
    _restarts: int = 0
    _capacity: int = 0  # the responses that keep an engine busy
    _started: set[Handle] = field(default_factory=set)  # those that have a worker to close
    _stop_file: Path = field(default_factory=lambda: Path(tempfile.gettempdir(), f"rlhf-stop-{uuid.uuid4().hex}"))

    def load_weights(self, policy: WeightProvider) -> None:
        """Notes that the weights may have changed. They are sent when they are next needed."""
        self._policy, self._is_ready, self.version = policy, False, self.version + 1

    def start(self, rollout: Rollout, prompts: Sequence[SeededPrompt]) -> PendingRollout:
        """Spreads the ranks' prompts evenly over the engines and sets them to work.

        What an engine has no room for yet goes to whichever first has. But that depends on timing, as roundings then
        do, so it is only for episodes and for running ahead.
        """
        self.get_ready()
        self._rollouts += 1
        rollout, counts = replace(rollout, number=self._rollouts), self.ranks.gather(lambda: len(prompts))
        is_flexible = (self.has_episodes or rollout.is_ahead) and not self.is_deterministic
        engines, total = len(self._places), sum(counts)
        by_owner, spare = defaultdict[int, list[tuple[int, int, SeededPrompt]]](list), []
        for position, prompt in enumerate(prompts, sum(counts[: self.ranks.index])):
            engine = share_index(position, total, engines)
            earlier = position - share_range(total, engine, engines).start
            if is_flexible and engines > 1 and earlier * len(prompt[1]) >= self._capacity:
                spare.append((position, prompt))
            else:
                by_owner[self._places[engine][0]].append((engine, position, prompt))
        take_spare = partial(self._take_spare, gather_all(self.ranks, spare), rollout.number) if is_flexible else None
        tasks = {engine: EngineTask(rollout, {}, take_spare) for engine in self._owned}
        for engine, position, prompt in itertools.chain(*self.ranks.exchange(by_owner).values()):
            tasks[engine].own[position] = prompt
        for engine, task in tasks.items():
            self._owned[engine].assign(task)
        return PendingRollout(tasks, counts, prompts)

    def _take_spare(self, spare: Sequence[T], rollout: int) -> T | None:
        """Returns the next of a rollout's spare prompts that no engine of any rank has taken."""
        number = self.ranks.take_number(f"rollout/{rollout}") if spare else 0
        return spare[number] if number < len(spare) else None

    def finish(self, rollout: PendingRollout) -> list[SampledGroup]:
        """Waits for all engines, and returns the groups of this rank's prompts. A dead engine's task is done again."""
        while True:
            started = time.perf_counter()
            with self.progress.phase("generate", 0):
                lost = self.ranks.each(partial(_wait_for, rollout))
                seconds = time.perf_counter() - started
            if not gather_all(self.ranks, lost):
                break
            self._is_ready = False
            self.get_ready()
            for engine in lost:
                rollout.tasks[engine] = task = rollout.tasks[engine].again()
                self._owned[engine].assign(task)
        if self._plan.is_shared:
            self._sleep()
        shares = [task.future.result() for task in rollout.tasks.values()]
        log_time_spent(
            self.progress, seconds, gather_all(self.ranks, [each.time_spent for each in shares if each.groups])
        )
        senders = [rank for rank, count in enumerate(rollout.counts) for _ in range(count)]
        by_sender: dict[int, dict[int, SampledGroup]] = defaultdict(dict)
        for position, group in itertools.chain(*(share.groups.items() for share in shares)):
            by_sender[senders[position]][position] = group
        received = {
            position: group for part in self.ranks.exchange(by_sender).values() for position, group in part.items()
        }
        groups = [
            with_prompt_images(received[position], prompt.images)
            for position, (prompt, _) in zip(sorted(received), rollout.prompts, strict=True)
        ]
        set_decoder(groups, self.pretrained.tokenizer)
        return groups

    @property
    def _handles(self) -> list[Handle]:
        return [self._owned[engine].handle for engine in sorted(self._owned)]

    def _sleep(self) -> None:
        """Has the engines give their GPUs' memory back to the trainer, until they next get weights."""
        self._is_ready, self._sent_updates = False, None
        self.ranks.each(lambda: call_live_engines(self._handles, "sleep"))

    def get_ready(self) -> None:
        """Starts the engines that are missing and sends the weights. Responses that are under way go on with those.

        The ranks first wait for their engines over gloo, so that no GPU collective has to wait for a busy engine.
        """
        if self._is_ready:
            return
        with self.progress.phase("sync", 0):
            if not self._places:
                self._plan = self._place()
            torch.cuda.empty_cache()
            for cause in gather_all(self.ranks, self.ranks.each(self._remove_lost)):
                log.warning("%s\nIt is restarted, and its work is done again.", cause)
            rooms = gather_all(self.ranks, self.ranks.each(self._start_missing))
            self._capacity = min(rooms, default=self._capacity)
            if self._policy is not None:
                if rooms:
                    self._shut_down_sender()
                    self._sender = self.settings.build_weight_sender(
                        self._plan, self._policy, self._handles, self.ranks, self.pretrained
                    )
                assert self._sender is not None
                if rooms or self._sent_updates != self._policy.updates:
                    self._sender.send_weights()
                else:  # a resumed run would have no cache either
                    self.ranks.each(lambda: call_live_engines(self._handles, "clear_cache"))
                self._sent_updates = self._policy.updates
        for connection in self._owned.values():
            connection.resume(self.version)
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
        """Pauses this rank's engines, ends those that have failed, and returns the causes."""
        causes = []
        for engine, connection in list(self._owned.items()):
            connection.pause(when_idle=self.is_deterministic)
            if failure := connection.failure or connection.handle.submit("room").exception():
                if not isinstance(failure, WorkerLostError):
                    raise failure
                connection.fail(failure)
                with closing(self._owned.pop(engine).handle):
                    close_workers([connection.handle])  # one that raised an exception still lives
                self._restarts += 1
                if self._restarts > self.settings.max_restarts:
                    raise UserError(f"{failure}\ngenerator.max_restarts={self.settings.max_restarts} is used up.")
                causes.append(str(failure))
        return causes

    def _start_missing(self) -> list[int]:
        """Starts those of this rank's engines that aren't running, and returns the room that each of them has."""
        new = {
            engine: EngineConnection(make_handle(), self._stop_file)
            for engine, (owner, make_handle) in enumerate(self._places)
            if owner == self.ranks.index and engine not in self._owned
        }
        self._owned |= new
        starts = {each: each.handle.start(partial(self.build_worker, self._plan)) for each in new.values()}
        for connection, started in starts.items():
            started.result()
            self._started.add(connection.handle)
            connection.room = connection.handle.submit("room").result()
        return [connection.room for connection in new.values()]

    def _shut_down_sender(self) -> None:
        if self._sender is not None:
            self._sender.shutdown()

    def close(self) -> None:
        """Closes each engine's environments and rewards, and then ends its process whatever has come of that."""
        for connection in self._owned.values():
            connection.fail(UserError("The run has ended."))
        handles, self._owned = self._handles, {}
        with ExitStack() as ending:
            ending.callback(self._stop_file.unlink, missing_ok=True)
            for handle in handles:
                ending.callback(handle.close)
            ending.callback(self._shut_down_sender)
            with suppress(OSError):  # a full disk may be why the run ends
                self._stop_file.touch()
                close_workers([handle for handle in handles if handle in self._started])


def _wait_for(rollout: PendingRollout) -> list[int]:
    """Returns the numbers of this rank's engines that were lost before they finished. Any other error is raised."""
    for future in as_completed(task.future for task in rollout.tasks.values()):
        with suppress(WorkerLostError):
            future.result()
    return [engine for engine, task in rollout.tasks.items() if task.future.exception()]
