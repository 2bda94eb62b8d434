"""What the trainer, engines and other models on Ray share: joining the cluster, reserving room, starting actors."""

import asyncio
import json
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlhf.cluster.interruptions import SIGNALS, keeping
from rlhf.cluster.ray_setup import OWN_CPUS
from rlhf.cluster.ray_variables import adopt_variables, variables_to_pass
from rlhf.errors import UserError, first_line

CONNECTION = "RLHF_RAY"  # how the ranks join the same cluster
HELD = "RLHF_RAY_HELD"  # the run's bundles so far, with their nodes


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
    for node, taken in (held := json.loads(os.environ.get(HELD, "[]"))):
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
    os.environ[HELD] = json.dumps(held)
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


def has_working_dir() -> bool:
    return bool(ray.get_runtime_context().runtime_env.get("working_dir"))


class Actor:
    """The base of our Ray actors, whose first call is `enter`."""

    def enter(self, folder: Path, variables: Mapping[str, str]) -> None:
        """Takes on the command's variables and, unless Ray has brought a working directory along, its folder."""
        # Ray turns on uvloop if it is installed, as it is with vLLM. uvloop swallows what a signal handler raises,
        # which is how time-outs and stop signals reach rewards and environments.
        asyncio.set_event_loop_policy(None)
        adopt_variables(variables)
        if not has_working_dir() and folder.is_dir():
            os.chdir(folder)


def free_port() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as free:
        return address, free.getsockname()[1]


def join() -> None:
    if not ray.is_initialized():
        with keeping(SIGNALS):  # Ray would put in a handler that exits without saving
            ray.init(**json.loads(os.environ[CONNECTION]), logging_level=logging.WARNING)
