"""Handles to workers in a subprocess, and what all handles to other processes share.

A worker is any object that runs beside the trainer, such as an engine. `Handle` in protocols.py is the interface.
"""

import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from rlhf.cluster.rank_info import STORE
from rlhf.cluster.watch import explained
from rlhf.errors import AlreadyReportedError, UserError, WorkerDiedError, WorkerLostError
from rlhf.process_log import die, show_log

START_METHOD = "spawn"
START = "__init__"  # in place of a method's name, for the call that builds the worker
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", STORE)
_SECONDS_TO_NOTICE_A_DEATH = 2

Outcome = tuple[Any, UserError | None]  # a call's result or its error


class WorkerRunner:
    """Holds a worker in its own process and calls it. Errors go back as text, since not all survive pickling."""

    def call(self, method: str, *args: Any) -> Outcome:
        try:
            return (self._build if method == START else getattr(self._worker, method))(*args), None
        except (UserError, OSError) as error:
            return None, UserError(str(error))
        except AlreadyReportedError:  # by another rank of the same model
            return None, UserError("A model that is placed apart failed, as shown above.")
        except Exception as error:
            if isinstance(advice := explained(error), UserError):
                return None, WorkerLostError(str(advice))
            kind = UserError if method == START else WorkerLostError  # starting it again would fail again
            return None, kind(f"A process beside the trainer failed:\n{traceback.format_exc()}")

    def _build(self, build: Callable[[], object]) -> None:
        show_log(logging.WARNING)
        self._worker = build()


def unwrap(outcome: Future[Outcome], describe_death: Callable[[BaseException], str | None]) -> Future[Any]:
    """Turns the future of a `WorkerRunner`'s call into a future of the worker's own result.

    `describe_death` gives a message for an exception that means that the process has died, and None for any other.
    """
    unwrapped: Future[Any] = Future()

    def settle(_: object) -> None:
        if (failure := outcome.exception()) is not None:
            death = describe_death(failure)
            unwrapped.set_exception(failure if death is None else WorkerDiedError(death))
        elif (error := outcome.result()[1]) is not None:
            unwrapped.set_exception(error)
        else:
            unwrapped.set_result(outcome.result()[0])

    outcome.add_done_callback(settle)
    return unwrapped


def wait_for_all(role: str, futures: Sequence[Future[Any]]) -> list[Any]:
    """Returns the results of workers that the run can't do without, such as a critic's. Engines are restarted instead.

    The first error is raised at once, since the other workers may be waiting for ever for the one that failed. A death
    ends this process too, so that the launcher starts all ranks again from the last checkpoint.
    """

    def errors() -> list[BaseException]:
        return [error for future in futures if future.done() and (error := future.exception())]

    wait(futures, return_when=FIRST_EXCEPTION)
    if any(isinstance(error, WorkerLostError) for error in errors()):
        wait(futures, _SECONDS_TO_NOTICE_A_DEATH)  # the error may be only an echo of another worker's death
    for error in errors():
        if isinstance(error, WorkerDiedError):
            die(f"The {role} was lost: {error}")
    for error in errors():
        raise error
    return [future.result() for future in futures]


class ProcessHandle:
    """A handle to a worker in a subprocess, which gets these environment variables and ends with its parent.

    Arguments go through a private folder, since weights would take many times as long through a pipe.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        context = multiprocessing.get_context(START_METHOD)
        self._folder = tempfile.mkdtemp(prefix="rlhf-")
        self._executor = ProcessPoolExecutor(1, context, _set_up, (variables, torch.get_num_threads(), self._folder))
        self._executor.submit(int)  # the executor starts its process only at the first call
        (self._process,) = self._executor._processes.values()

    def start(self, build: Callable[[], object]) -> Future[None]:
        return self.submit(START, build)

    def submit(self, method: str, *args: Any) -> Future[Any]:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            pickle.dump(args, file, pickle.HIGHEST_PROTOCOL)
        try:
            outcome = self._executor.submit(_call, method, Path(file.name))
        except BrokenExecutor as error:
            (outcome := Future()).set_exception(error)
        return unwrap(outcome, _describe_death)

    def close(self) -> None:
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._executor.shutdown()
        shutil.rmtree(self._folder, ignore_errors=True)


def _describe_death(error: BaseException) -> str | None:
    is_death = isinstance(error, BrokenExecutor)
    return "An engine's process died. That is often the system running out of memory." if is_death else None


_RUNNER = WorkerRunner()  # used only in the subprocess


def _call(method: str, arguments: Path) -> Outcome:
    with arguments.open("rb") as file:
        args = pickle.load(file)
    arguments.unlink()
    return _RUNNER.call(method, *args)


def _set_up(variables: Mapping[str, str], threads: int, folder: str) -> None:
    """Readies a new subprocess. It ignores signals, because the rank must save the run before its workers go."""
    os.setpgid(0, 0)  # so that whatever the worker starts can be killed with it
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    for name in [name for name in os.environ if name in _RANK_VARIABLES or name.startswith("TORCHELASTIC_")]:
        del os.environ[name]
    os.environ.update(variables)
    torch.set_num_threads(threads)

    def end_with_the_parent() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            shutil.rmtree(folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
