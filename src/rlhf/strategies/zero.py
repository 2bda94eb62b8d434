"""DeepSpeed's ZeRO. Weights and gradients stay fp32, and the model's own autocast gives the mixed precision."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as fragments
from torch import Tensor, nn

from rlhf.protocols import Model, ModelSpec, Ranks
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy
from rlhf.strategies.learner import BaseLearner, MetaModel
from rlhf.strategies.optimizer import MOMENTS, OptimizerSettings, initial_state
from rlhf.strategies.state import WEIGHT

deepspeed.logger.setLevel(logging.ERROR)
warnings.filterwarnings(
    "ignore", r".*torch\.distributed\.\w+_tensor. is deprecated", FutureWarning
)  # DeepSpeed's calls
# On a CPU it would compile this at start-up, although only inference uses it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# Elements. DeepSpeed's default buckets take 2 GB whatever the model's size.
_LARGEST_BUCKET = 200_000_000


class ZeroStrategy(DistributedStrategy):
    def __init__(
        self,
        settings: DistributedSettings,
        ranks: Ranks,
        optimizer: OptimizerSettings,
        *,
        stage: int,
        offload_optimizer: bool,
        offload_parameters: bool,
    ) -> None:
        super().__init__(settings, ranks, optimizer, offload=offload_parameters)
        self._stage, self._offload_optimizer, self._offload_parameters = stage, offload_optimizer, offload_parameters
        deepspeed.init_distributed(auto_mpi_discovery=False)

    def train(self, spec: ModelSpec) -> "ZeroLearner":
        if self._stage < 3:
            model = self.load_whole(spec)
            return ZeroLearner(model, self._config(model), self)
        model = spec.load_once(self.ranks, self.compute_dtype)
        return Zero3Learner(model, self._config(model), self)

    def _config(self, model: Model) -> dict[str, Any]:
        def offload(wanted: bool) -> dict[str, Any]:
            return {"device": "cpu" if wanted else "none", "pin_memory": self.ranks.device.type != "cpu"}

        layer = max(sum(weight.numel() for weight in part.parameters()) for part in model.layers() or [model])
        bucket = min(layer, _LARGEST_BUCKET)
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self.optimizer.max_grad_norm or 0.0,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {
                "stage": self._stage,
                "overlap_comm": False,
                "offload_optimizer": offload(self._offload_optimizer),
                "offload_param": offload(self._offload_parameters),
                "reduce_bucket_size": bucket,
                "stage3_prefetch_bucket_size": bucket,
                "stage3_max_live_parameters": 2 * bucket,
                "stage3_max_reuse_distance": 0,
                "stage3_param_persistence_threshold": 0,
                # Like recomputing, it keeps autograd from holding gathered weights. It breaks the selective kind.
                "memory_efficient_linear": model.recomputation in (False, "long"),
                "sub_group_size": 2 * bucket,
            },
        }


class ZeroLearner(BaseLearner):
    """Stages 1 and 2, where every rank has the whole weights."""

    def __init__(self, model: Model, config: dict[str, Any], strategy: ZeroStrategy) -> None:
        self._ranks = strategy.ranks
        self._adam = strategy.optimizer.build(model)
        self._engine, self._zero, _, _ = deepspeed.initialize(model=model, optimizer=self._adam, config=config)
        super().__init__(strategy.place(model, self._engine))
        self._stored = model.stored()
        self._create_moments()

    def _create_moments(self) -> None:
        """DeepSpeed waits for the first step, but a checkpoint is loaded before it."""
        for flat in self._zero.single_partition_of_fp32_groups:
            self._adam.state[flat] = initial_state(flat)
        self._zero._lazy_init_hp_params_optimizer_state()

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._ranks.size)  # DeepSpeed takes the mean over ranks

    def step(self, lr: float) -> float:
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.nan

    def close(self) -> None:
        self._engine.destroy()

    def _entries(self) -> Iterator[tuple[int, str, str]]:
        """A checkpoint's tensors as owning rank, part and name. Each is held whole by one rank, in host memory."""
        for number, name in enumerate(self._stored):
            for part in (WEIGHT, *MOMENTS) if name in self._weights else (WEIGHT,):
                yield number % self._ranks.size, part, name

    def _whole(self, name: str) -> Tensor:
        return self._stored[name].detach()

    def weights(self) -> dict[str, Tensor]:
        return self._gathered(entry for entry in self._entries() if entry[1] == WEIGHT)

    def state(self) -> dict[str, Tensor]:
        steps = next(iter(self._adam.state.values()))["step"]
        return self._gathered(self._entries()) | {f"step/{name}": steps.to("cpu", copy=True) for name in self._weights}

    def _gathered(self, entries: Iterator[tuple[int, str, str]]) -> dict[str, Tensor]:
        state = {}
        for owner, part, name in entries:
            weight = self._stored[name]
            whole = self._whole(name) if part == WEIGHT else fragments.safe_get_full_optimizer_state(weight, part)
            if owner == self._ranks.index:
                state[f"{part}/{name}"] = whole.to("cpu", copy=True)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Frozen weights and buffers are as the model's files have them, so they are left alone."""
        for owner, part, name in self._entries():
            if (weight := self._weights.get(name)) is not None:
                whole = torch.empty(getattr(weight, "ds_shape", weight.shape), device=self.device)
                if owner == self._ranks.index:
                    whole.copy_(state[f"{part}/{name}"])
                dist.broadcast(whole, src=owner)
                self._set(weight, part, whole)
        for moments in self._adam.state.values():
            moments["step"].copy_(state[f"step/{next(iter(self._weights))}"])

    def _set(self, weight: Any, part: str, whole: Tensor) -> None:
        if part == WEIGHT:
            fragments.safe_set_full_fp32_param(weight, whole)
            weight.data.copy_(whole)
        else:
            fragments.safe_set_full_optimizer_state(weight, whole, part)


def _track_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """ZeRO-3 frees a layer once its input has a gradient, and at once if, as under LoRA, it needs none."""
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()


class Zero3Learner(ZeroLearner):
    def __init__(self, model: Model, config: dict[str, Any], strategy: ZeroStrategy) -> None:
        self._hollow = MetaModel(model)
        for weight in model.parameters():
            if weight.is_meta:  # memory that is never touched until its turn comes to be received and cut up
                torch.utils.swap_tensors(weight, nn.Parameter(torch.empty(weight.shape), weight.requires_grad))
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=torch.float32)
        model.to(strategy.ranks.device)
        # As under FSDP, whole layers are gathered, and the rest stays for the whole pass: the fused head and tied
        # embeddings use a weight outside the module that owns it.
        in_layers = {id(weight) for layer in model.layers() for weight in layer.parameters()}
        for layer in model.layers():
            fragments.set_z3_leaf_module(layer, True)
            layer.register_forward_pre_hook(_track_input)
        for weight in model.parameters():
            if id(weight) not in in_layers:
                deepspeed.zero.register_external_parameter(model, weight)
        super().__init__(model, config, strategy)
        self._tensors: dict[str, Tensor] = {**dict(model.named_parameters()), **self._stored}

    def _create_moments(self) -> None:
        for flat in self._zero.fp32_partitioned_groups_flat:
            self._adam.state[flat] = initial_state(flat)

    def _whole(self, name: str) -> Tensor:
        tensor: Any = self._tensors[name]
        if not hasattr(tensor, "ds_tensor"):
            return super()._whole(name)
        shard = tensor.ds_tensor.detach().to(self.device)
        padded: Tensor = shard.new_empty(len(shard) * self._ranks.size)
        dist.all_gather_single(padded, shard)
        return padded[: tensor.ds_numel].view(tensor.ds_shape)

    def replica(self) -> AbstractContextManager[Model]:
        return self._hollow.filled(self._whole, self.device)

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        return self._placed.model, self._whole

    def _set(self, weight: Any, part: str, whole: Tensor) -> None:
        # DeepSpeed's own `safe_set_full` functions fail where the ranks don't divide a weight's size.
        shard = F.pad(whole.flatten(), (0, -whole.numel() % self._ranks.size)).chunk(self._ranks.size)[
            self._ranks.index
        ]
        if part == WEIGHT:
            fragments.safe_set_local_fp32_param(weight, shard)
            weight.ds_tensor.data.copy_(shard)
        else:
            fragments.safe_set_local_optimizer_state(weight, shard, part)
