"""Runs a job's ranks on Ray. One actor a node holds the trainer's GPUs there, and starts a rank for each.

So a node's ranks see each other's GPUs, as NCCL and engines on the same GPUs need, and Ray sets their visibility.
"""

import json
import logging
import os
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rlhf.cluster.base import Launch
from rlhf.cluster.interruptions import SIGNALS, handling
from rlhf.cluster.launch import Node, start_ranks
from rlhf.cluster.network import SPANS_NODES
from rlhf.cluster.ray import OWN_CPUS, RaySettings
from rlhf.cluster.ray_variables import adopt_variables, variables_to_pass
from rlhf.errors import Killed, Reported, Stopped, UserError, first_line
from rlhf.messages import exit_status

log = logging.getLogger(__name__)

CONNECTION = "RLHF_RAY"  # how the ranks join the same cluster
_HELD = "RLHF_RAY_HELD"  # the run's bundles so far, with their nodes
_KILLED = -1


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    own: dict[str, Any] = {} if address else {"num_cpus": OWN_CPUS, "include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.WARNING, **own)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Can't join Ray at {address}: {first_line(error)}\nCheck cluster.address.") from error
    try:
        yield
    finally:
        time.sleep(1)  # for the ranks' last lines to arrive
        ray.shutdown()


def reserve(what: str, count: int, bundle: dict[str, float], strategy: str, wait_minutes: float) -> PlacementGroup:
    """What the cluster couldn't give even if this run had it to itself is refused at once."""
    nodes = {node["NodeID"]: Counter(node["Resources"]) for node in ray.nodes() if node["Alive"]}
    scarce = "GPU" if "GPU" in bundle else "CPU"
    sizes = ", ".join(f"{node[scarce]:g}" for node in nodes.values())
    for node, taken in (held := json.loads(os.environ.get(_HELD, "[]"))):
        nodes.get(node, Counter()).subtract(taken)
    room = [min(int(node[name] // amount) for name, amount in bundle.items()) for node in nodes.values()]
    asked = f"{what} {count} x {bundle[scarce]:g} {scarce}s, {count * bundle[scarce]:g} in all"
    if sum(map(bool, room) if strategy == "STRICT_SPREAD" else room) < count:
        ours = f", of which the run's other parts take {sum(taken.get(scarce, 0) for _, taken in held):g}" * bool(held)
        raise UserError(
            f"{asked}, but the Ray cluster has {ray.cluster_resources().get(scarce, 0):g} ({sizes} on its nodes)"
            f"{ours}.\nAsk for less, or add nodes."
        )
    group = ray.util.placement_group([bundle] * count, strategy)
    if not group.wait(60 * wait_minutes):
        ray.util.remove_placement_group(group)
        raise UserError(
            f"{asked}, but only {ray.available_resources().get(scarce, 0):g} of the Ray cluster's are free.\n"
            "Ask for less, or raise cluster.wait_minutes."
        )
    held += [(node, bundle) for node in ray.util.placement_group_table(group)["bundles_to_node_id"].values()]
    os.environ[_HELD] = json.dumps(held)
    return group


def in_bundle(
    kind: "type[Actor]", group: PlacementGroup, index: int, bundle: dict[str, float], variables: Sequence[str] = ()
) -> Any:
    """Starts an actor in a bundle of the group. `variables` names more environment variables for it to get."""
    options = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
    remote: Any = ray.remote(kind)
    actor = remote.options(**options, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
    actor.enter.remote(Path.cwd(), variables_to_pass(variables))
    return actor


def _has_working_dir() -> bool:
    return bool(ray.get_runtime_context().runtime_env.get("working_dir"))


class Actor:
    """The base of our Ray actors, whose first call is `enter`."""

    def enter(self, folder: Path, variables: Mapping[str, str]) -> None:
        """Takes on the command's variables and, unless Ray has brought a working directory along, its folder."""
        adopt_variables(variables)
        if not _has_working_dir() and folder.is_dir():
            os.chdir(folder)


def free_port() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as free:
        return address, free.getsockname()[1]


class _Trainer(Actor):
    def place(self) -> tuple[str, int, str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid(), *free_port()

    def run(self, processes: int, work: Callable[[], None], node: Node, held: str) -> int:
        os.environ[_HELD] = held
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


def run_on_nodes(settings: RaySettings, launch: Launch) -> None:
    if _has_working_dir() and not Path(launch.output_dir).expanduser().is_absolute():
        raise UserError(
            f"output_dir: {launch.output_dir} would be in the job's working directory, which Ray deletes. "
            "Give an absolute path that all nodes share."
        )
    for restart in range(settings.max_restarts + 1):
        if restart:
            log.warning("A trainer died. Restart %d of %d, from the last checkpoint.", restart, settings.max_restarts)
        if _KILLED not in (statuses := _attempt(settings, launch)):
            if max(statuses):
                raise Reported(max(statuses))
            return
    raise UserError("A trainer died, and no restart is left. The same command goes on from the last checkpoint.")


def _attempt(settings: RaySettings, launch: Launch) -> list[int]:
    processes, stops = launch.processes // settings.nodes, list[int]()
    bundle: dict[str, float] = {"CPU": processes} | ({"GPU": processes} if settings.node_gpus else {})
    if not settings.node_gpus and settings.gpus_per_node is None and ray.cluster_resources().get("GPU"):
        raise UserError("The Ray cluster has GPUs, but this machine has none to go by. Set cluster.gpus_per_node.")
    group = reserve("The trainer asks for", settings.nodes, bundle, "STRICT_SPREAD", settings.wait_minutes)
    held = os.environ.pop(_HELD)
    try:
        variables = [*settings.variables, *launch.variables]
        actors = [in_bundle(_Trainer, group, index, bundle, variables) for index in range(settings.nodes)]
        places = ray.get([actor.place.remote() for actor in actors])
        nodes = [Node(index, settings.nodes, *places[0][2:]) for index in range(settings.nodes)]
        with handling(SIGNALS, lambda number, _: stops.append(number)):
            runs = [a.run.remote(processes, launch.work, n, held) for a, n in zip(actors, nodes, strict=True)]
            statuses = _wait(runs, stops, places)
    except RayActorError:
        statuses = [_KILLED]
    finally:
        ray.util.remove_placement_group(group)
    if stops:
        raise Stopped(signal.Signals(stops[0]))
    return statuses


def _wait(runs: list[Any], stops: Sequence[int], places: Sequence[tuple[str, int, str, int]]) -> list[int]:
    """Passes a signal on, and waits for the save unless Ctrl-C is pressed again."""
    statuses: list[int] = []
    is_passed_on = False
    while runs and _KILLED not in statuses and signal.SIGINT not in stops[1:]:
        if stops and not is_passed_on:
            is_passed_on = True
            for node, process, *_ in places:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                ray.remote(_terminate).options(num_cpus=0, scheduling_strategy=there).remote(process)
        done, runs = ray.wait(runs, timeout=0.2)
        statuses += ray.get(done)
    return statuses


def _terminate(process: int) -> None:
    os.kill(process, signal.SIGTERM)
