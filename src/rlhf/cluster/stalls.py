"""Notices when no rank makes progress, and reports what each of them is doing."""

import json
import logging
import math
import time
from collections import defaultdict

import torch.distributed as dist
from tqdm import tqdm

from rlhf.cluster.rank_info import RankInfo

log = logging.getLogger(__name__)


class Stalls:
    """Publishes this rank's activity in the ranks' shared store, and reads the others' when nothing moves."""

    def __init__(self, store: dist.Store, rank_info: RankInfo, warn_minutes: float, stop_minutes: float | None) -> None:
        self.is_waiting = False
        self._store = store
        self._rank_info = rank_info
        self._warn_after = 60 * warn_minutes
        self._stop_after = 60 * (stop_minutes or math.inf)
        self.activity = self._published = ""
        self._next_check_at = self._published_at = 0.0
        self.note("start-up")

    def note(self, activity: str) -> None:
        """Records that this rank has made progress, and in which activity."""
        is_new, self.activity, self._progressed_at = activity != self.activity, activity, time.time()
        if is_new:
            self._publish()

    def _publish(self) -> None:
        status = json.dumps([self.activity, self.is_waiting, self._progressed_at])
        if status != self._published:
            self._published = status
            self._store.set(f"status/{self._rank_info.rank}", status)

    def status(self, rank: int) -> tuple[str, bool, float]:
        """Returns a rank's activity, whether it is waiting for the others, and when it last made progress."""
        key = f"status/{rank}"
        activity, is_waiting, progressed_at = (
            json.loads(self._store.get(key)) if self._store.check([key]) else ("", False, 0)
        )
        return activity or "start-up", is_waiting, progressed_at

    def poll(self) -> str | None:
        """Warns of a stall, and returns its report once it has lasted long enough to end the run."""
        now, patience = time.time(), min(self._warn_after, self._stop_after)
        if now - self._published_at > patience / 10:  # seldom, because a file store only ever grows
            self._published_at = now
            self._publish()
        if now < max(self._next_check_at, self._progressed_at + patience):
            return None
        statuses = [self.status(rank) for rank in range(self._rank_info.size)]
        progressed_at = max(progressed_at for *_, progressed_at in statuses)
        warnings = int(max(0, now - progressed_at) // self._warn_after)
        self._next_check_at = progressed_at + min((warnings + 1) * self._warn_after, self._stop_after)
        ranks = defaultdict(list)
        for rank, (activity, is_waiting, _) in enumerate(statuses):
            ranks[f"{'waiting for the others' if is_waiting else 'busy'} in {activity}"].append(str(rank))
        report = f"No progress for {tqdm.format_interval(now - progressed_at)}." + "".join(
            f"\n  rank {', '.join(numbers)}: {doing}" for doing, numbers in ranks.items()
        )
        if now - progressed_at >= self._stop_after:
            return f"{report}\nIf that is no hang, raise cluster.timeout_minutes."
        if warnings and self._store.add(f"stall/{progressed_at}/{warnings}", 1) == 1:
            log.warning("%s", report)
        return None
