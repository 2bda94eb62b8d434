"""Scores groups as they end, while the rest of a rollout is still being generated."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from rlhf.rewards.base import NothingScoredError
from rlhf.rewards.weighted import RewardWorker
from rlhf.types import SampledGroup, StepInfo
from rlhf.user_code.event_loop import ThreadCall


class EarlyScorer:
    """Keeps a queue of ended groups for each reward. Whenever a reward is free, it is called with all that wait for it.

    A reward that waits for a server or a sandbox works in a thread. The others may need the main thread, and get it
    when there is nothing to generate. Reward models would compete with the generator for its device, so they don't
    score early. `wake` is called, from any thread, when a call has ended.
    """

    def __init__(self, rewards: RewardWorker, wake: Callable[[], None]) -> None:
        self._rewards = rewards
        self._wake = wake
        early = [name for name, entry in rewards.entries.items() if not entry.loads_model]
        self._queues: dict[str, list[tuple[SampledGroup, StepInfo]]] = {name: [] for name in early}
        self._calls: dict[str, tuple[ThreadCall[None], list[SampledGroup]]] = {}

    def add(self, group: SampledGroup, step_info: StepInfo, may_block: bool) -> None:
        """Queues a group for the rewards that work in threads, and with `may_block` for the others too."""
        for name, queue in self._queues.items():
            if group.responses and (may_block or self._rewards.entries[name].waits):
                queue.append((group, step_info))

    def start_threads(self) -> None:
        """Sets each reward that is free to work, and raises the error of any that has failed."""
        for name, queue in self._queues.items():
            if name in self._calls and self._calls[name][0].future.done():
                self._calls.pop(name)[0].result()
            if queue and name not in self._calls and self._rewards.entries[name].waits:
                groups, step_info = self._take(name)
                call = ThreadCall(partial(self._score, name, groups, step_info))
                call.future.add_done_callback(lambda _: self._wake())
                self._calls[name] = call.start_thread(), groups

    def score_on_this_thread(self) -> bool:
        """Calls one of the rewards that need the main thread, and says whether any had something to score."""
        for name, queue in self._queues.items():
            if queue and not self._rewards.entries[name].waits:
                self._score(name, *self._take(name))
                return True
        return False

    def release(self, groups: Sequence[SampledGroup]) -> bool:
        """Says whether no thread has work left on these groups. If so, what they lack is now the caller's to score."""
        given = set(groups)
        queued = (
            group for name, queue in self._queues.items() for group, _ in queue if self._rewards.entries[name].waits
        )
        if not given.isdisjoint([*queued, *(group for _, called in self._calls.values() for group in called)]):
            return False
        for queue in self._queues.values():
            queue[:] = [each for each in queue if each[0] not in given]
        return True

    def _take(self, name: str) -> tuple[list[SampledGroup], StepInfo]:
        """Takes from a reward's queue the groups that belong to the same step as its first."""
        queue, step_info = self._queues[name], self._queues[name][0][1]
        self._queues[name] = [each for each in queue if each[1] != step_info]
        return [group for group, own in queue if own == step_info], step_info

    def _score(self, name: str, groups: list[SampledGroup], step_info: StepInfo) -> None:
        with suppress(NothingScoredError):  # a few groups can't show that, so they are tried again with all the rest
            self._rewards.fill_in(name, groups, step_info)
