"""Ranks that are threads, so that code with collectives can be tested on many layouts in a moment."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


class ThreadRank:
    """Values go through pickle, as they do between processes."""

    device = torch.device("cpu")

    def __init__(self, index, slots, barrier):
        self.index, self.size, self._slots, self._barrier = index, len(slots), slots, barrier

    def gather(self, work):
        self._slots[self.index] = pickle.dumps(work())
        self._barrier.wait()
        results = list(map(pickle.loads, self._slots))
        self._barrier.wait()
        return results

    def exchange(self, outgoing):
        sent = enumerate(self.gather(lambda: outgoing))
        incoming = {rank: theirs[self.index] for rank, theirs in sent if self.index in theirs}
        return incoming | ({self.index: outgoing[self.index]} if self.index in outgoing else {})

    def each(self, work):
        return work()

    def barrier(self):
        self._barrier.wait()


def on_ranks(size, work):
    """Calls `work(ranks)` on that many ranks at once, and returns their results."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def run(index):
        try:
            return work(ThreadRank(index, slots, barrier))
        except threading.BrokenBarrierError as error:
            return error
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(run, range(size)))
    assert not barrier.broken, "the ranks made different calls"
    return results


def one_rank():
    return ThreadRank(0, [None], threading.Barrier(1))
