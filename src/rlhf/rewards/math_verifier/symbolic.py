"""Compares answers by algebra in a worker process, which is this module run as a program.

SymPy can hang where no exception reaches it, so the worker dies when an answer runs out of time, and is replaced.
"""

import json
import logging
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence

from rlhf.errors import UserError

_MAX_TIMER_SECONDS = 1e8  # the system's timers overflow not far above


class SymbolicVerifier:
    """The handle to the worker process, which starts when it is first needed."""

    def __init__(self, timeout_seconds: float) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(timeout_seconds)]
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def decide(self, pairs: Sequence[tuple[str, str]]) -> list[bool | None]:
        """Returns whether each answer equals its label, or None if it ran out of time or crashed the worker."""
        verdicts: list[bool | None] = []
        with self._lock:
            try:
                while len(verdicts) < len(pairs):
                    verdicts += self._send(pairs[len(verdicts) :])
            except BaseException:
                self.close()  # or the replies still to come would be read as those of the next call
                raise
        return verdicts

    def _send(self, pairs: Sequence[tuple[str, str]]) -> Iterator[bool | None]:
        """Yields the worker's verdicts, and ends with None if the worker dies.

        All pairs are sent at once, since waking the worker for each would take as long as comparing it.
        """
        if self._worker is None or self._worker.poll() is not None:
            self._start()
        assert self._worker is not None
        assert self._worker.stdin is not None
        assert self._worker.stdout is not None
        print(json.dumps(pairs), file=self._worker.stdin, flush=True)
        for _ in pairs:
            if not (reply := self._worker.stdout.readline()):
                self.close()
                yield None
                return
            yield bool(json.loads(reply))

    def _start(self) -> None:
        """Starts a new worker, and waits until it is ready."""
        self.close()
        with tempfile.TemporaryFile("w+") as stderr:
            pipe = subprocess.PIPE
            self._worker = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=stderr, text=True)
            assert self._worker.stdout is not None
            if self._worker.stdout.readline() != "ready\n":
                self.close()
                stderr.seek(0)
                cause = stderr.read().strip().rpartition("\n")[2]
                raise UserError(f"The maths verifier can't start: {cause}\nReinstall math-verify.")

    def close(self) -> None:
        if self._worker is not None:
            with self._worker as worker:
                worker.kill()
            self._worker = None


def _run_worker(timeout_seconds: float) -> None:
    """Reads lines of pairs from stdin, and prints a line with the verdict for each pair."""
    from rlhf.rewards.math_verifier.equivalence import equivalent  # only the worker needs Math-Verify and SymPy

    logging.disable()
    equivalent(r"\frac{x}{2}", "x/2")  # the first call builds the parser, which mustn't count against an answer's time
    print("ready", flush=True)
    # With no handler the alarm ends the process, even within a huge power that holds the GIL.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for line in sys.stdin:
        for answer, label in json.loads(line):
            signal.setitimer(signal.ITIMER_REAL, min(timeout_seconds, _MAX_TIMER_SECONDS))
            verdict = equivalent(answer, label)
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _run_worker(float(sys.argv[1]))
