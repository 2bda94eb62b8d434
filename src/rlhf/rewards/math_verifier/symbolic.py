"""Asks a worker process whether two answers are equal, and replaces the worker when an answer outlasts it."""

import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence

from rlhf.errors import UserError


class SymbolicVerifier:
    def __init__(self, timeout_seconds: float) -> None:
        self._command = [sys.executable, "-P", "-m", "rlhf.rewards.math_verifier.symbolic_worker", str(timeout_seconds)]
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def decide(self, pairs: Sequence[tuple[str, str]]) -> list[bool | None]:
        """For each answer and label. None if that answer ran out of time or brought the worker down."""
        verdicts: list[bool | None] = []
        with self._lock:
            try:
                while len(verdicts) < len(pairs):
                    verdicts += self._ask(pairs[len(verdicts) :])
            except BaseException:
                self.close()  # its replies would be taken for those to the next question
                raise
        return verdicts

    def _ask(self, pairs: Sequence[tuple[str, str]]) -> Iterator[bool | None]:
        """All go at once, since waking the worker for each would take as long as comparing."""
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
        self.close()
        with tempfile.TemporaryFile("w+") as complaints:
            pipe = subprocess.PIPE
            self._worker = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=complaints, text=True)
            assert self._worker.stdout is not None
            if self._worker.stdout.readline() != "ready\n":
                self.close()
                complaints.seek(0)
                cause = complaints.read().strip().rpartition("\n")[2]
                raise UserError(f"The maths verifier can't start: {cause}\nReinstall math-verify.")

    def close(self) -> None:
        if self._worker is not None:
            with self._worker as worker:
                worker.kill()
            self._worker = None
