"""Asks a worker process whether two answers are equal, and replaces the worker when an answer outlasts it."""

import json
import subprocess
import sys
import tempfile
import threading

from rlhf.errors import UserError


class SymbolicVerifier:
    def __init__(self, timeout_seconds: float) -> None:
        self._command = [sys.executable, "-P", "-m", "rlhf.rewards.symbolic_worker", str(timeout_seconds)]
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def decide(self, answer: str, label: str) -> bool | None:
        """None if this answer ran out of time or brought the worker down."""
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                self._start()
            assert self._worker is not None
            assert self._worker.stdin is not None
            assert self._worker.stdout is not None
            print(json.dumps([answer, label]), file=self._worker.stdin, flush=True)
            reply = self._worker.stdout.readline()
            if not reply:
                self.close()
                return None
            return bool(json.loads(reply))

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
