"""Real processes that start quickly: they are forked from a server that has done the imports."""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from rlhf.run import main

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["support.preload"])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
_PATIENCE = 400 if "RLHF_TEST_ISOLATED" in os.environ else 120  # seconds after which a run counts as hung


def _run(arguments, folder, log, before, variables):
    os.environ.update(variables)
    # With more ranks than cores, this makes gloo three times as fast: its threads spin while they wait for a lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.setsid()
    os.chdir(folder)
    with log.open("a") as file, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.multiprocessing.start_processes = functools.partial(
        torch.multiprocessing.start_processes, start_method="fork"
    )
    exec(before, {})
    sys.exit(main(arguments))


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def members(session):
    """The processes of a session that still run."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, own_session, *_ = stat.read_text().rpartition(")")[2].split()
            if int(own_session) == session and state != "Z":
                found.append(int(stat.parent.name))
    return found


class Launch:
    def __init__(self, arguments, folder, before):
        self._log = Path(tempfile.mkdtemp(prefix="launch-", dir=folder), "stderr")
        self._log.touch()
        # A test's Ray cluster sets these, perhaps after an earlier test has started the server.
        variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH_")}
        self._process = _SERVER.Process(target=_run, args=(arguments, folder, self._log, before, variables))
        self._process.start()
        self.pid, self._is_over = self._process.pid, False

    @property
    def err(self):
        return self._log.read_text()

    def wait(self):
        """The exit status, once no process of the run is left."""
        self._process.join(_PATIENCE)
        assert self._process.exitcode is not None, self.err
        wait_until(lambda: not members(self.pid))
        self._is_over = True
        return self._process.exitcode

    def kill(self):
        if not self._is_over:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
