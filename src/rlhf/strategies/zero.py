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

from rlhf.protocols import EmptyModel, Model, ModelSpec, Ranks
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy
from rlhf.strategies.learner import BaseLearner, MetaModel
from rlhf.strategies.optimizer import MOMENTS, OptimizerSettings, initial_state, whole_shape
from rlhf.strategies.state import WEIGHT
from rlhf.strategies.whole_weights import WholeWeightOptimizer
from rlhf.types import WeightPart

deepspeed.logger.setLevel(logging.ERROR)
# DeepSpeed itself makes these calls.
warnings.filterwarnings("ignore", r".*torch\.distributed\.\w+_tensor. is deprecated", FutureWarning)
# On a CPU it would compile this at start-up, although only inference uses it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# In elements. DeepSpeed's default buckets take 2 GB whatever the model's size.
_LARGEST_BUCKET = 200_000_000
_GRADIENT = "gradient"


class ZeroStrategy(DistributedStrategy):
    """Trains a model with DeepSpeed's engine. Frozen models are sharded by FSDP2, as under the other strategies."""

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
            model = self.load_whole(spec, casts_frozen=False)
            return ZeroLearner(model, self._config(model), self)
        empty = self.build_empty(spec)
        return Zero3Learner(empty, self._config(empty.model), self)

    def _config(self, model: Model) -> dict[str, Any]:
        """Returns DeepSpeed's configuration, with buckets of the size of the model's largest layer."""

        def offload(wanted: bool) -> dict[str, Any]:
            return {"device": "cpu" if wanted else "none", "pin_memory": self.ranks.device.type != "cpu"}

        layer = max(sum(weight.numel() for weight in part.parameters()) for part in model.layers() or [model])
        bucket = min(layer, _LARGEST_BUCKET)
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self.optimizer.max_grad_norm or 0.0,
            "zero_allow_untested_optimizer": True,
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


class _GradientKeeper(torch.optim.Optimizer):
    """Takes the optimizer's place in DeepSpeed, which has only flat shards to offer, if it needs whole weights.

    It changes no weight. It keeps the summed and clipped gradient as its state, from where that can be gathered.
    """

    def __init__(self, model: Model) -> None:
        super().__init__([weight for weight in model.parameters() if weight.requires_grad], {"lr": 0.0})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in group["params"]:
                self.state[flat][_GRADIENT].copy_(flat.grad)


class ZeroLearner(BaseLearner):
    """Trains with ZeRO stage 1 or 2, where every rank has the whole weights and a shard of the optimizer state."""

    def __init__(self, model: Model, config: dict[str, Any], strategy: ZeroStrategy) -> None:
        self._ranks, settings = strategy.ranks, strategy.optimizer
        self._inner = settings.adamw(model) if settings.updates_shards else _GradientKeeper(model)
        self._engine, self._zero, _, _ = deepspeed.initialize(model=model, optimizer=self._inner, config=config)
        super().__init__(strategy.wrap(model, self._engine))
        self._stored = model.stored()
        # The state is made now. DeepSpeed would wait for the first step, but a checkpoint is loaded before it.
        flats = self._flat_shards()
        self._whole: WholeWeightOptimizer | None = None
        if settings.updates_shards:
            self._inner.state.update({flat: initial_state(flat) for flat in flats})
        else:
            self._inner.state.update({flat: {_GRADIENT: torch.zeros_like(flat)} for flat in flats})
            self._whole = WholeWeightOptimizer(settings, model, self, self._ranks, flats[0].device)
        self._link_state()

    def _flat_shards(self) -> list[Tensor]:
        return list(self._zero.single_partition_of_fp32_groups)

    def _link_state(self) -> None:
        """Lets DeepSpeed find each weight's part of the optimizer's state."""
        self._zero._lazy_init_hp_params_optimizer_state()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self._engine.backward(loss * self._ranks.size)  # DeepSpeed takes the mean over ranks

    def step(self, lr: float) -> float:
        for group in self._inner.param_groups:
            group["lr"] = lr
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        self.updates += 1
        if self._whole is not None:
            self._whole.step(lr)
        return float(self._engine.get_global_grad_norm())

    def whole_weight(self, name: str) -> Tensor:
        return self._full_tensor(name)

    def whole_gradient(self, name: str) -> Tensor:
        gradient: Tensor = fragments.safe_get_full_optimizer_state(self._weights[name], _GRADIENT)
        return gradient

    def set_whole_weight(self, name: str, whole: Tensor) -> None:
        self._load_tensor(self._weights[name], WEIGHT, whole)

    def close(self) -> None:
        self._engine.destroy()

    def _entries(self) -> Iterator[tuple[int, str, str]]:
        """Lists a checkpoint's tensors as (owning rank, weight or moment, parameter name).

        Each is saved and loaded whole by its owner, in host memory.
        """
        for number, name in enumerate(self._stored):
            for part in (WEIGHT, *MOMENTS) if name in self._weights and self._whole is None else (WEIGHT,):
                yield number % self._ranks.size, part, name

    def _full_tensor(self, name: str) -> Tensor:
        return self._stored[name].detach()

    def weights(self) -> dict[str, Tensor]:
        return self._gather(entry for entry in self._entries() if entry[1] == WEIGHT)

    def state(self) -> dict[str, Tensor]:
        if self._whole is not None:
            return self.weights() | self._whole.state()
        steps = next(iter(self._inner.state.values()))["step"]
        return self._gather(self._entries()) | {f"step/{name}": steps.to("cpu", copy=True) for name in self._weights}

    def _gather(self, entries: Iterator[tuple[int, str, str]]) -> dict[str, Tensor]:
        """Gathers the tensors of these entries, and returns those that this rank owns. All ranks call it together."""
        state = {}
        for owner, part, name in entries:
            weight = self._stored[name]
            full = self._full_tensor(name) if part == WEIGHT else fragments.safe_get_full_optimizer_state(weight, part)
            if owner == self._ranks.index:
                state[f"{part}/{name}"] = full.to("cpu", copy=True)
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Sends each loaded tensor from its owner to DeepSpeed on all ranks.

        Frozen weights and buffers are as the model's files have them, so they are left alone.
        """
        self.updates += 1
        for owner, part, name in self._entries():
            if (weight := self._weights.get(name)) is not None:
                full = torch.empty(whole_shape(weight), device=self.device)
                if owner == self._ranks.index:
                    full.copy_(state[f"{part}/{name}"])
                dist.broadcast(full, src=owner)
                self._load_tensor(weight, part, full)
        if self._whole is not None:
            self._whole.restore(state)
        else:
            for moments in self._inner.state.values():
                moments["step"].copy_(state[f"step/{next(iter(self._weights))}"])

    def _load_tensor(self, weight: Any, part: str, full: Tensor) -> None:
        if part == WEIGHT:
            fragments.safe_set_full_fp32_param(weight, full)
            weight.data.copy_(full)
        else:
            fragments.safe_set_full_optimizer_state(weight, full, part)


def _track_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Makes a layer's input need a gradient.

    ZeRO-3 frees a layer's weights once its input has a gradient, and too early if, as under LoRA, the input needs none.
    """
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()


def _fill_shard(empty: EmptyModel, name: str, weight: Any, ranks: Ranks) -> None:
    """Fills this rank's run of a flattened weight, for which it reads the rows that the run lies in."""
    shard, shape = weight.ds_tensor.data.zero_(), weight.ds_shape
    start, row = min(ranks.index * len(shard), weight.ds_numel), shape[1:].numel()
    end = min(start + len(shard), weight.ds_numel)
    rows = range(start // row, math.ceil(end / row))
    found = torch.empty(len(rows), *shape[1:]) if shape else torch.empty(())
    empty.fill([WeightPart(name, (slice(rows.start, rows.stop),) if shape else (), found)])
    shard[: end - start] = found.flatten()[start - rows.start * row :][: end - start]


class Zero3Learner(ZeroLearner):
    """Trains with ZeRO stage 3, where the weights are sharded too."""

    def __init__(self, empty: EmptyModel, config: dict[str, Any], strategy: ZeroStrategy) -> None:
        model = empty.model
        self._meta_model = MetaModel(model)
        for weight in model.parameters():  # memory that is never touched until its turn comes to be cut up
            torch.utils.swap_tensors(weight, nn.Parameter(torch.empty(weight.shape), weight.requires_grad))
        deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            _fill_shard(empty, name, weight, strategy.ranks)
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
        self._unhook_all_but([model, *model.layers()])
        self._tensors: dict[str, Tensor] = {**dict(model.named_parameters()), **self._stored}

    def _unhook_all_but(self, modules: list[nn.Module]) -> None:
        """Takes DeepSpeed's hooks off the modules whose weights the whole model gathers.

        They would record each call in a trace that all ranks must share, but a rank calls a tower once for each image.
        """
        kept = {id(hooks) for module in modules for hooks in (module._forward_pre_hooks, module._forward_hooks)}
        offload = self._zero.parameter_offload
        for handle in [*offload.forward_hooks, *offload.backward_hooks]:
            if id(handle.hooks_dict_ref()) not in kept:
                handle.remove()

    def _flat_shards(self) -> list[Tensor]:
        return list(self._zero.fp32_partitioned_groups_flat)

    def _link_state(self) -> None:
        """Does nothing, since ZeRO-3 looks each weight's part up when it is asked for."""

    def _full_tensor(self, name: str) -> Tensor:
        tensor: Any = self._tensors[name]
        if not hasattr(tensor, "ds_tensor"):
            return super()._full_tensor(name)
        shard = tensor.ds_tensor.detach().to(self.device)
        padded: Tensor = shard.new_empty(len(shard) * self._ranks.size)
        dist.all_gather_single(padded, shard)
        return padded[: tensor.ds_numel].view(tensor.ds_shape)

    def replica(self) -> AbstractContextManager[Model]:
        return self._meta_model.materialized(self._full_tensor, self.device)

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        return self._wrapped.model, self._full_tensor

    def _load_tensor(self, weight: Any, part: str, full: Tensor) -> None:
        # DeepSpeed's own `safe_set_full` functions fail where the ranks don't divide a weight's size.
        padded = F.pad(full.flatten(), (0, -full.numel() % self._ranks.size))
        shard = padded.chunk(self._ranks.size)[self._ranks.index]
        if part == WEIGHT:
            fragments.safe_set_local_fp32_param(weight, shard)
            weight.ds_tensor.data.copy_(shard)
        else:
            fragments.safe_set_local_optimizer_state(weight, shard, part)
