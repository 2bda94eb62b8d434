"""Starts a Ray cluster inside a Slurm allocation, for a job whose nodes don't all run the same thing.

Such a job has one Slurm task on each node.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.cluster.base import Launch
from rlhf.cluster.ray import RaySettings
from rlhf.cluster.ray_setup import OWN_CPUS, prepare_for_ray
from rlhf.errors import UserError

_SECONDS_TO_GATHER = 600


def run_on_ray(settings: RaySettings, launch: Launch, job: Any, port: int) -> None:
    """Runs in each task. The first node starts Ray's head and runs the job, and the others join until that ends."""
    prepare_for_ray(is_one_machine=job.num_nodes == 1)
    head = "127.0.0.1" if job.num_nodes == 1 else job.hostnames[0]
    if job.node:
        _wait_until(lambda: _is_listening(head, port), "Ray's head")
        with _ray_node(f"--address={head}:{port}") as node:
            while node.poll() is None and _is_listening(head, port):
                time.sleep(5)
        return
    with _ray_node("--head", f"--port={port}", "--include-dashboard=false") as node:
        import ray

        from rlhf.cluster.ray_actors import connected
        from rlhf.cluster.ray_nodes import run_on_nodes

        _wait_until(lambda: node.poll() is not None or _is_listening(head, port), "Ray's head")
        if node.returncode is not None:
            raise UserError("Ray's head didn't start. See the first task's log.")
        with connected(f"{head}:{port}"):
            _wait_until(lambda: len(ray.nodes()) >= job.num_nodes, "the other nodes")
            run_on_nodes(settings.trainer_nodes, launch)


@contextmanager
def _ray_node(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a Ray node within the block. It avoids `ray stop`, which would end every Ray on the machine."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--num-cpus={OWN_CPUS}", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as node:
        try:
            yield node
        finally:
            node.terminate()


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=60).close()
    except OSError:
        return False
    return True


def _wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    while not condition():
        if time.monotonic() > deadline:
            raise UserError(f"Waited {_SECONDS_TO_GATHER} s for {what} to start. See each task's log.")
        time.sleep(1)
