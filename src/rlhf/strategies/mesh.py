"""Arranges the ranks for every kind of parallelism, in one place.

`shard_size` neighbouring ranks hold one copy of a model, and further such groups are its replicas. Within a copy, the
nearest neighbours share tensors or experts. The ranks that share a row are neighbours too, with the tensor-parallel
ones innermost.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from rlhf.protocols import Model, Ranks
from rlhf.types import Index, ParallelDims


class Split:
    """A way to hold a weight: the ranks of `group` each compute with one part, and FSDP shards that part further."""

    def __init__(self, ranks: Ranks, shard_size: int, parts: int) -> None:
        layout = torch.arange(ranks.size).view(-1, shard_size // parts, parts).transpose(1, 2)
        self._mesh = DeviceMesh(ranks.device.type, layout, mesh_dim_names=("replica", "part", "shard"))["part", "shard"]
        self.group = self._mesh.get_group("part")
        self.placement = ShardPlacementResult(Shard(0), FSDPMeshInfo(self._mesh["shard"], shard_mesh_dim=0))

    def as_whole(self, shard: DTensor, dim: int) -> DTensor:
        """Describes FSDP's shard of a part as a shard of the whole weight, with the same memory.

        `DTensor.from_local` would copy an offloaded shard to the GPU.
        """
        shape = [side * self.group.size() if at == dim else side for at, side in enumerate(shard.shape)]
        whole = torch.empty(shape, dtype=shard.dtype, device="meta")
        spec = DTensorSpec(self._mesh, (Shard(dim), Shard(0)), TensorMeta(whole.shape, whole.stride(), whole.dtype))
        return DTensor(shard.detach().to_local(), spec, requires_grad=False)  # type: ignore[attr-defined]


class Mesh:
    """The process groups of one rank. A kind of parallelism that isn't in use has None."""

    def __init__(self, ranks: Ranks, dims: ParallelDims) -> None:
        shard_size, device = dims.shard_size or ranks.size, ranks.device.type
        copies = init_device_mesh(device, (ranks.size // shard_size, shard_size), mesh_dim_names=("replica", "shard"))
        self.shard = copies["shard"]
        self.replica_group = copies.get_group("replica") if shard_size < ranks.size else None
        self.context_group: ProcessGroup | None = None
        if dims.context > 1:
            shape = ranks.size // (dims.context * dims.tensor), dims.context, dims.tensor
            self.context_group = init_device_mesh(device, shape).get_group(1)
        splits = {parts: Split(ranks, shard_size, parts) for parts in sorted({dims.tensor, dims.expert} - {1})}
        self.tensor, self.expert = splits.get(dims.tensor), splits.get(dims.expert)


class SplitWeights:
    """Turns tensor and expert parallelism on in a model, and knows which of its weights they split, and how."""

    def __init__(self, model: Model, mesh: Mesh) -> None:
        names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        self._splits: dict[str, tuple[Split, int]] = {}
        for split, turn_on in [(mesh.tensor, model.split_tensors), (mesh.expert, model.split_experts)]:
            if split is not None:
                self._splits |= {names[weight]: (split, dim) for weight, dim in turn_on(split.group).items()}

    def part_shape(self, name: str, whole: torch.Size) -> list[int]:
        """Returns the shape of what one rank computes with."""
        shape = list(whole)
        if name in self._splits:
            split, dim = self._splits[name]
            shape[dim] //= split.group.size()
        return shape

    def placement(self, name: str) -> ShardPlacementResult | None:
        return self._splits[name][0].placement if name in self._splits else None

    def as_whole(self, name: str, shard: Tensor) -> DTensor:
        """Describes FSDP's shard of a weight, or of its gradient or moment, as a shard of the whole tensor."""
        assert isinstance(shard, DTensor)
        if name not in self._splits:
            return shard
        split, dim = self._splits[name]
        return split.as_whole(shard, dim)


def own_index(sharded: Any) -> Index:
    """Returns where in the whole of a DTensor this rank's shard lies."""
    (chunk,) = sharded.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
