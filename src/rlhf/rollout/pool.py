"""Workers in processes of their own. One rank starts each and speaks to it; all ranks call these methods together."""

import itertools
import logging
import tempfile
import uuid
from collections.abc import Callable, Sequence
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
from rlhf.protocols import Host, Hosts, Progress, Ranks, WeightProvider, WeightSender
from rlhf.rollout.shutdown import close_workers
from rlhf.rollout.worker import Work, Worker

log = logging.getLogger(__name__)

OWN_MEMORY_SHARE = 0.85
FREE_MEMORY_SHARE = 0.8  # beside a trainer, whose memory at rest still grows a little


@dataclass
class Order:
    """Work that was handed out in consecutive shares, by engine, with the version of the weights that each had."""

    method: str
    argument: Any
    shares: dict[int, Work]
    versions: dict[int, int] = field(default_factory=dict)
    pending: dict[int, tuple[Host, Callable[[], Any]]] = field(default_factory=dict)


@dataclass
class Pool:
    settings: GeneratorSettings
    pretrained: Pretrained
    dtype: torch.dtype
    is_shared: bool
    make_worker: Callable[[EnginePlan], Worker]
    hosts: Hosts
    ranks: Ranks
    progress: Progress
    _policy: WeightProvider | None = None
    _sender: WeightSender | None = None
    _is_current: bool = False
    _places: Sequence[tuple[int, Callable[[], Host]]] = ()
    _mine: dict[int, Host] = field(default_factory=dict)
    _losses: dict[Host, WorkerLostError] = field(default_factory=dict)
    _started: set[Host] = field(default_factory=set)  # those that have a worker to close
    _stop_file: Path = field(default_factory=lambda: Path(tempfile.gettempdir(), f"rlhf-stop-{uuid.uuid4().hex}"))

    def load_weights(self, policy: WeightProvider) -> None:
        """They are sent when they are next needed."""
        self._policy, self._is_current = policy, False

    def start(self, method: str, work: Work, argument: Any, version: int) -> Order:
        self._prepare()
        count = len(self._places)
        shares = {n: work[len(work) * n // count : len(work) * (n + 1) // count] for n in range(count)}
        order = Order(method, argument, {engine: share for engine, share in shares.items() if share})
        self._hand_out(order, list(order.shares), version)
        return order

    def finish(self, order: Order, version: int) -> list[Any]:
        """A result for each share. What a dead engine was doing is done again by the one that replaces it."""
        results: dict[int, Any] = {}
        while True:
            with self.progress.phase("generate", 0):
                for theirs in self.ranks.gather(partial(self._await, order)):
                    results |= theirs
            if not (missing := [engine for engine in order.shares if engine not in results]):
                break
            self._is_current = False
            self._prepare()
            self._hand_out(order, missing, version)
        if self._plan.is_shared:
            self._sleep()
        return [results[engine] for engine in order.shares]

    def _sleep(self) -> None:
        self._is_current = False
        self.ranks.each(lambda: call_live_engines(list(self._mine.values()), "sleep"))

    def _hand_out(self, order: Order, engines: Sequence[int], version: int) -> None:
        order.versions |= dict.fromkeys(engines, version)
        for engine in self._mine.keys() & engines:
            host = self._mine[engine]
            result = host.submit("run", self._stop_file, order.method, order.shares[engine], order.argument)
            order.pending[engine] = host, result

    def _await(self, order: Order) -> dict[int, Any]:
        results = {}
        while order.pending:
            engine, (host, result) = order.pending.popitem()
            try:
                results[engine] = result()
            except WorkerLostError as loss:
                self._losses.setdefault(host, loss)
        return results

    def _prepare(self) -> None:
        """The ranks wait for their engines at a meeting, so that no collective has to wait for a long generation."""
        if self._is_current:
            return
        with self.progress.phase("sync", 0):
            if not self._places:
                self._plan = self._planned()
            torch.cuda.empty_cache()
            for cause in itertools.chain(*self.ranks.gather(self._bury)):
                log.warning("%s\nIt is restarted, and its work is done again.", cause)
            has_new = any(self.ranks.gather(self._start_missing))
            if self._policy is not None:
                if has_new:
                    self._hang_up()
                    self._sender = self.settings.build_weight_sender(
                        self._plan, self._policy, [*self._mine.values()], self.ranks
                    )
                assert self._sender is not None
                self._sender.send_weights()
        self._is_current = True

    def _planned(self) -> EnginePlan:
        gpus, count, share = 0, self.settings.engines or self.ranks.size, OWN_MEMORY_SHARE
        if self.ranks.device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = min(self.ranks.gather(partial(torch.cuda.mem_get_info, self.ranks.device)))
            share = FREE_MEMORY_SHARE * free / total if self.is_shared else share
            in_all, on_a_node = self.hosts.gpus(self.is_shared)
            gpus = self.ranks.each(
                lambda: self.settings.gpus_per_engine(self.pretrained, int(share * total), on_a_node)
            )
            count = self.settings.engines or max(1, in_all // gpus)
        self._places = self.hosts.place(count, gpus, self.is_shared)
        where = f"{gpus} GPUs each, {'shared' if self.is_shared else 'their own'}" if gpus else "CPUs"
        log.info("Starting %d %s engines, on %s.", count, self.settings.name, where)
        address = "" if self.is_shared else self.ranks.each(self.hosts.address)
        if self._policy is None:
            return EnginePlan(gpus, self.dtype, False, share, None, address)
        model, _ = self._policy.parts()
        assert isinstance(model, LanguageModel)
        is_tied = model.network.get_output_embeddings().weight is model.network.get_input_embeddings().weight
        return EnginePlan(gpus, self.dtype, self.is_shared, share, is_tied, address)

    def _bury(self) -> list[str]:
        """Returns once this rank's engines are all idle, with the causes of any deaths."""
        news = []
        for engine, host in list(self._mine.items()):
            try:
                host.submit("is_idle")()
            except WorkerLostError as loss:
                self._losses.setdefault(host, loss)
            if host in self._losses:
                with closing(self._mine.pop(engine)):
                    close_workers([host])  # one that raised an exception still lives
                if len(self._losses) > self.settings.max_restarts:
                    raise UserError(
                        f"{self._losses[host]}\ngenerator.max_restarts={self.settings.max_restarts} is used up."
                    )
                news.append(str(self._losses[host]))
        return news

    def _start_missing(self) -> bool:
        owned = [(n, new) for n, (owner, new) in enumerate(self._places) if owner == self.ranks.index]
        fresh = {engine: new() for engine, new in owned if engine not in self._mine}
        self._mine |= fresh
        starts = {host: host.submit("__init__", partial(self.make_worker, self._plan)) for host in fresh.values()}
        for host, result in starts.items():
            result()
            self._started.add(host)
        return bool(fresh)

    def _hang_up(self) -> None:
        if self._sender is not None:
            self._sender.shutdown()

    def close(self) -> None:
        """Closes each engine's environments and rewards, and then ends its process whatever has come of that."""
        hosts, self._mine = list(self._mine.values()), {}
        with ExitStack() as ending:
            ending.callback(self._stop_file.unlink, missing_ok=True)
            for host in hosts:
                ending.callback(host.close)
            ending.callback(self._hang_up)
            with suppress(OSError):  # a full disk may be why the run ends
                self._stop_file.touch()
                close_workers([host for host in hosts if host in self._started])
