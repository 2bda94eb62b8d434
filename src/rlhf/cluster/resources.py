"""Finds room for engines on the trainer's own nodes, where each is a subprocess of one rank."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from rlhf.cluster.handles import ProcessHandle
from rlhf.errors import UserError
from rlhf.protocols import Handle, Ranks


def visibility(places: Sequence[int], environment: Mapping[str, str], is_rocm: bool) -> dict[str, str]:
    """Returns the variables that show a subprocess only these of our GPUs.

    ROCR_VISIBLE_DEVICES acts beneath the other two, and so stays as it is.
    """
    names = ["HIP_VISIBLE_DEVICES"] * is_rocm + ["CUDA_VISIBLE_DEVICES"]
    ours = next((environment[name].split(",") for name in names if name in environment), None)
    return dict.fromkeys(names, ",".join(str(place) if ours is None else ours[place].strip() for place in places))


class NodeResources:
    """Puts the same number of engines on each node: on the ranks' GPUs if they are shared, or else on the rest."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._on_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))

    def address(self) -> str:
        return "127.0.0.1"

    def engine_gpus(self, is_shared: bool) -> tuple[int, int]:
        each = self._on_a_node if is_shared else max(0, torch.cuda.device_count() - self._on_a_node)
        return each * self._ranks.size // self._on_a_node, each

    def place_engines(self, count: int, gpus: int, is_shared: bool) -> list[tuple[int, Callable[[], Handle]]]:
        nodes, there_are = self._ranks.size // self._on_a_node, self.engine_gpus(is_shared)[0]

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
        places: list[tuple[int, Callable[[], Handle]]] = []
        for engine in range(count):
            node, slot = divmod(engine, count // nodes)
            first = slot * gpus + (0 if is_shared else self._on_a_node)
            owner = first if is_shared and gpus else slot * self._on_a_node // (count // nodes)
            shown = visibility(range(first, first + gpus), os.environ, torch.version.hip is not None)
            places.append((node * self._on_a_node + owner, partial(ProcessHandle, shown)))
        return places

    def start_workers(self, role: str, build: Callable[[Ranks], object]) -> list[Handle]:
        raise UserError(f"cluster.apart.{role} needs Ray. Choose cluster=ray or cluster=slurm.")
