"""Processes beside the ranks, each of which keeps one object and does what its rank asks of it, in order."""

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
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlhf.cluster.rank_info import STORE
from rlhf.cluster.watch import explained
from rlhf.errors import AlreadyReportedError, UserError, WorkerLostError
from rlhf.process_log import show_log
from rlhf.protocols import Host, Ranks, Team

START_METHOD = "spawn"
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", STORE)

Outcome = tuple[Any, UserError | None]


class Tenant:
    """Lives in the host's process. Errors travel as text, since not every exception survives pickling."""

    def call(self, method: str, *args: Any) -> Outcome:
        try:
            return (self._move_in if method == "__init__" else getattr(self._object, method))(*args), None
        except (UserError, OSError) as error:
            return None, UserError(str(error))
        except AlreadyReportedError:  # by whichever of a team's members met it
            return None, UserError("A model that is placed apart failed, as shown above.")
        except Exception as error:
            if isinstance(advice := explained(error), UserError):
                return None, WorkerLostError(str(advice))
            return None, (UserError if method == "__init__" else WorkerLostError)(
                f"A process beside the trainer failed:\n{traceback.format_exc()}"
            )

    def _move_in(self, make: Callable[[], object]) -> None:
        show_log(logging.WARNING)
        self._object = make()


def unwrapped(outcome: Outcome) -> Any:
    result, error = outcome
    if error is not None:
        raise error
    return result


_TENANT = Tenant()


def _call(method: str, letter: Path) -> Outcome:
    with letter.open("rb") as file:
        args = pickle.load(file)
    letter.unlink()
    return _TENANT.call(method, *args)


def _prepare(variables: Mapping[str, str], threads: int, folder: str) -> None:
    """In a group of its own, which ends with the rank. Signals are for the rank, which must save before this goes."""
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    for name in [name for name in os.environ if name in _OF_A_RANK or name.startswith("TORCHELASTIC_")]:
        del os.environ[name]
    os.environ.update(variables)
    torch.set_num_threads(threads)

    def follow_the_rank() -> None:
        if (rank := multiprocessing.parent_process()) is not None:
            rank.join()
            shutil.rmtree(folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_the_rank, daemon=True).start()


class ProcessHost:
    """Arguments go through a private folder, since weights would take many times as long through a pipe."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        context = multiprocessing.get_context(START_METHOD)
        self._folder = tempfile.mkdtemp(prefix="rlhf-")
        self._executor = ProcessPoolExecutor(1, context, _prepare, (variables, torch.get_num_threads(), self._folder))
        self._executor.submit(int)
        (self._process,) = self._executor._processes.values()

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        future = None
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as letter:
            pickle.dump(args, letter, pickle.HIGHEST_PROTOCOL)
        with suppress(BrokenExecutor):
            future = self._executor.submit(_call, method, Path(letter.name))

        def result() -> Any:
            if future is None or isinstance(future.exception(), BrokenExecutor):
                raise WorkerLostError("An engine's process died. That is often the system running out of memory.")
            return unwrapped(future.result())

        return result

    def close(self) -> None:
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._executor.shutdown()
        shutil.rmtree(self._folder, ignore_errors=True)


def visibility(places: Sequence[int], environment: Mapping[str, str], is_rocm: bool) -> dict[str, str]:
    """Variables that show a process just these of our GPUs. ROCR's acts beneath the other two, and so stays."""
    names = ["HIP_VISIBLE_DEVICES"] * is_rocm + ["CUDA_VISIBLE_DEVICES"]
    ours = next((environment[name].split(",") for name in names if name in environment), None)
    return dict.fromkeys(names, ",".join(str(place) if ours is None else ours[place].strip() for place in places))


class NodeHosts:
    """On the ranks' own nodes, the same number on each: on the ranks' GPUs, or on those after them."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._on_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))

    def address(self) -> str:
        return "127.0.0.1"

    def is_apart(self, role: str) -> bool:
        return False

    def team(self, role: str, make: Callable[[Ranks], object]) -> Team:
        raise UserError(f"The {role} can be placed apart only on Ray.")

    def gpus(self, is_shared: bool) -> tuple[int, int]:
        each = self._on_a_node if is_shared else max(0, torch.cuda.device_count() - self._on_a_node)
        return each * self._ranks.size // self._on_a_node, each

    def place(self, count: int, gpus: int, is_shared: bool) -> list[tuple[int, Callable[[], Host]]]:
        nodes, there_are = self._ranks.size // self._on_a_node, self.gpus(is_shared)[0]

        def check() -> None:
            if count % nodes:
                raise UserError(f"generator.engines={count} must be a multiple of the {nodes} nodes.")
            if is_shared and 0 < count * gpus < there_are:  # CUDA IPC never frees what it offers to an idle GPU
                raise UserError(
                    f"{count} engines of {gpus} GPUs would leave some of the trainer's {there_are} without one. "
                    "Choose generator.engines and generator.tensor_parallel to fill them."
                )
            if count * gpus > there_are:
                raise UserError(
                    f"{count} engines of {gpus} GPUs need {count * gpus}, but there are {there_are} for them. "
                    "Lower generator.engines, generator.tensor_parallel or cluster.processes."
                )

        self._ranks.each(check)
        places: list[tuple[int, Callable[[], Host]]] = []
        for engine in range(count):
            node, slot = divmod(engine, count // nodes)
            first = slot * gpus + (0 if is_shared else self._on_a_node)
            owner = first if is_shared and gpus else slot * self._on_a_node // (count // nodes)
            shown = visibility(range(first, first + gpus), os.environ, torch.version.hip is not None)
            places.append((node * self._on_a_node + owner, partial(ProcessHost, shown)))
        return places
