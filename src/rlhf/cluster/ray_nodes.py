"""Runs a job's ranks on Ray. One actor a node holds the trainer's GPUs there, and starts a rank for each.

So a node's ranks see each other's GPUs, as NCCL and engines on the same GPUs need, and Ray sets their visibility.
"""

import json
import logging
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlhf.cluster.base import Launch
from rlhf.cluster.interruptions import SIGNALS, handling_signals
from rlhf.cluster.launch import Node, start_ranks
from rlhf.cluster.network import SPANS_NODES
from rlhf.cluster.ray_actors import CONNECTION, HELD, Actor, free_port, has_working_dir, in_bundle, reserve
from rlhf.cluster.ray_setup import TrainerNodes
from rlhf.errors import AlreadyReportedError, Killed, Stopped, UserError
from rlhf.process_log import exit_status

log = logging.getLogger(__name__)

_KILLED = -1


class _NodeActor(Actor):
    """The Ray actor that holds the trainer's GPUs on one node, and starts the ranks there."""

    def locate(self) -> tuple[str, int, str, int]:
        """Returns this actor's Ray node and process id, and an address and port at which ranks could meet."""
        return ray.get_runtime_context().get_node_id(), os.getpid(), *free_port()

    def run(self, processes: int, work: Callable[[], None], node: Node, held: str) -> int:
        """Runs the node's ranks, and returns their exit status, or `_KILLED` if one of them was killed."""
        os.environ[HELD] = held
        context = ray.get_runtime_context()
        os.environ[CONNECTION] = json.dumps({"address": context.gcs_address, "runtime_env": dict(context.runtime_env)})
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's is for the whole actor
        os.environ.update({SPANS_NODES: "1"} if len(ray.nodes()) > 1 else {})

        def start() -> int | None:
            try:
                start_ranks(processes, work, node)
            except Killed:
                return _KILLED
            return None

        return exit_status(start)


def run_on_nodes(trainer: TrainerNodes, launch: Launch) -> None:
    """Runs a job on Ray, and restarts it from its last checkpoint when a rank or a node dies."""
    if has_working_dir() and not Path(launch.output_dir).expanduser().is_absolute():
        raise UserError(
            f"output_dir: {launch.output_dir} would be in the job's working directory, which Ray deletes. "
            "Give an absolute path that all nodes share."
        )
    for restart in range(trainer.max_restarts + 1):
        if restart:
            log.warning("A trainer died. Restart %d of %d, from the last checkpoint.", restart, trainer.max_restarts)
        if _KILLED not in (statuses := _attempt(trainer, launch)):
            if max(statuses):
                raise AlreadyReportedError(max(statuses))
            return
    raise UserError("A trainer died, and no restart is left. The same command goes on from the last checkpoint.")


def _attempt(trainer: TrainerNodes, launch: Launch) -> list[int]:
    """Reserves the nodes, runs the job once, and returns the nodes' exit statuses."""
    processes, signals = launch.processes // trainer.count, list[int]()
    bundle: dict[str, float] = {"CPU": processes} | ({"GPU": processes} if trainer.gpus else {})
    if trainer.gpus is None and ray.cluster_resources().get("GPU"):
        raise UserError("The Ray cluster has GPUs, but this machine has none to go by. Set cluster.gpus_per_node.")
    group = reserve("The trainer asks for", trainer.count, bundle, "STRICT_SPREAD", trainer.wait_minutes)
    held = os.environ.pop(HELD)
    try:
        variables = [*trainer.variables, *launch.variables]
        actors = [in_bundle(_NodeActor, group, index, bundle, variables) for index in range(trainer.count)]
        locations = ray.get([actor.locate.remote() for actor in actors])
        nodes = [Node(index, trainer.count, *locations[0][2:]) for index in range(trainer.count)]
        with handling_signals(SIGNALS, lambda number, _: signals.append(number)):
            runs = [a.run.remote(processes, launch.work, n, held) for a, n in zip(actors, nodes, strict=True)]
            statuses = _wait(runs, signals, locations)
    except RayActorError:
        statuses = [_KILLED]
    finally:
        ray.util.remove_placement_group(group)
    if signals:
        raise Stopped(signal.Signals(signals[0]))
    return statuses


def _wait(runs: list[Any], signals: Sequence[int], locations: Sequence[tuple[str, int, str, int]]) -> list[int]:
    """Waits for the nodes. A signal is forwarded to them, and they may save unless Ctrl-C is pressed again."""
    statuses: list[int] = []
    is_forwarded = False
    while runs and _KILLED not in statuses and signal.SIGINT not in signals[1:]:
        if signals and not is_forwarded:
            is_forwarded = True
            for node, process, *_ in locations:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                ray.remote(_terminate).options(num_cpus=0, scheduling_strategy=there).remote(process)
        done, runs = ray.wait(runs, timeout=0.2)
        statuses += ray.get(done)
    return statuses


def _terminate(process: int) -> None:
    os.kill(process, signal.SIGTERM)
