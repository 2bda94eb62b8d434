"""Ways to spread a run over processes, and settings that make spreading it hard."""

import pytest

from support.replay import ADAM

# Responses of many lengths, in several passes a rank. Step 4 ends the epoch with one prompt, so ranks are left idle.
UNEVEN = [
    *ADAM,
    f"generator.eos_token_ids=[{','.join(map(str, range(10, 24)))}]",
    "train.batch_size=3",
    "train.steps=5",
    "train.micro_batch_tokens=32",
    "optimizer.weight_decay=0.1",
    "optimizer.max_grad_norm=3",
]

_LAYOUTS = {
    "single": "strategy=single",
    "ddp": "strategy=ddp cluster.processes=2",
    "ddp on three": "strategy=ddp cluster.processes=3",
    "fsdp": "cluster.processes=2",
    "fsdp on one": "strategy=fsdp",
    "fsdp on three": "strategy=fsdp cluster.processes=3",
    "fsdp offloaded": "strategy=fsdp cluster.processes=2 strategy.offload=true",
    "fsdp synced once": "cluster.processes=2 strategy.sync_gradients=update",
    "hybrid": "strategy=fsdp cluster.processes=4 strategy.shard_size=2",
    "ddp context": "strategy=ddp cluster.processes=2 strategy.context_parallel=2",
    "fsdp context": "strategy=fsdp cluster.processes=2 strategy.context_parallel=2",
    "fsdp context on three": "strategy=fsdp cluster.processes=3 strategy.context_parallel=3",
    "fsdp context on four": "strategy=fsdp cluster.processes=4 strategy.context_parallel=4",
    "fsdp context twice": "strategy=fsdp cluster.processes=4 strategy.context_parallel=2",
    "tensor": "cluster.processes=2 strategy.tensor_parallel=2",
    "tensor sharded": "cluster.processes=4 strategy.tensor_parallel=2",
    "tensor hybrid": "cluster.processes=4 strategy.tensor_parallel=2 strategy.shard_size=2",
    "tensor context": "cluster.processes=4 strategy.tensor_parallel=2 strategy.context_parallel=2",
    "zero1": "strategy=deepspeed cluster.processes=2 strategy.stage=1",
    "zero2": "strategy=deepspeed cluster.processes=2",
    "zero3": "strategy=deepspeed cluster.processes=2 strategy.stage=3",
    "zero2 on one": "strategy=deepspeed",
    "zero3 on three": "strategy=deepspeed cluster.processes=3 strategy.stage=3",
    "zero1 offloaded": "strategy=deepspeed cluster.processes=2 strategy.stage=1 strategy.offload_optimizer=true",
    "zero2 offloaded": "strategy=deepspeed cluster.processes=2 strategy.offload_optimizer=true",
    "zero3 offloaded": "strategy=deepspeed cluster.processes=2 strategy.stage=3 strategy.offload_optimizer=true "
    "strategy.offload_parameters=true",
    "zero2 context": "strategy=deepspeed cluster.processes=2 strategy.context_parallel=2",
    "zero3 context": "strategy=deepspeed cluster.processes=2 strategy.stage=3 strategy.context_parallel=2",
}
_FOR_EXPERTS = {
    "expert": "cluster.processes=2 strategy.expert_parallel=2",
    "expert sharded": "cluster.processes=4 strategy.expert_parallel=2",
    "tensor expert": "cluster.processes=2 strategy.tensor_parallel=2 strategy.expert_parallel=2",
}


def settings(name):
    return (_LAYOUTS | _FOR_EXPERTS)[name].split()


def case(name, *values, more=()):
    """A test's parameters, the first of which are a layout's settings."""
    names = {name, *more}
    marks = [pytest.mark.ranks] if names != {"single"} else []
    marks += [pytest.mark.deepspeed for each in names if each.startswith("zero")]
    return pytest.param(
        settings(name), *map(settings, more), *values, id="-".join(map(str, (name, *more, *values))), marks=marks
    )


def layouts(*names):
    """Runs a test for these layouts, or for all that involve a process group."""
    return pytest.mark.parametrize("layout", [case(name) for name in names or list(_LAYOUTS)[1:]])
