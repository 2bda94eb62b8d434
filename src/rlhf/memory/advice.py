"""Overrides with which a run would fit. Each is found by estimating the run again."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings
from rlhf.generators.hf import HFGeneratorSettings
from rlhf.generators.vllm import VLLMSettings
from rlhf.memory.estimate import estimate
from rlhf.memory.hardware import in_gigabytes, named_gpu
from rlhf.memory.plan import Plan
from rlhf.strategies.deepspeed import DeepSpeedSettings
from rlhf.strategies.fsdp import FSDPSettings

log = logging.getLogger(__name__)

ROOMY = 0.9  # of the memory; an estimate above it is too near to trust
_LORA_RANK = 16
_GPUS_PER_NODE = 8
_MOST_PROCESSES = 1024
# By their paths, since a model.path that the user has set would win over the name of a preset.
_PRESETS = {
    "Qwen/Qwen2.5-7B-Instruct": 7.62e9,
    "Qwen/Qwen2.5-1.5B-Instruct": 1.54e9,
    "Qwen/Qwen2.5-0.5B-Instruct": 0.494e9,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.135e9,
}


@dataclass(frozen=True)
class Route:
    plan: Plan
    overrides: tuple[str, ...] = ()

    def then(self, *overrides: str, **changes: Any) -> "Route":
        return Route(replace(self.plan, **changes), (*self.overrides, *overrides))

    @property
    def excess(self) -> float:
        return estimate(self.plan).excess(self.plan, ROOMY)


Variation = Callable[[Route], Iterator[Route]]  # the mildest first


def advice(plan: Plan) -> dict[str, Route]:
    """By what each does. If the run fits with the same models on the same devices, that is all."""
    start = Route(plan)
    if same := _fitting(start, lambda route: iter([route])):
        return {"With the same result": same}
    variations: dict[str, Variation] = {
        "On more GPUs": _more_gpus,
        "With more GPUs for what is apart": _larger_teams,
        "With vLLM, which needs its extra": _with_vllm,
        "With offloading, which is slower": _offloaded,
        "With LoRA, which needs its extra": _adapted,
        "With a smaller model": _smaller,
    }
    found = {title: route for title, vary in variations.items() if (route := _fitting(start, vary))}
    if plan.hardware.is_cpu and (route := _fitting(start, _on_gpus)):
        found["On another machine, with GPUs of 80 GB, as this shows"] = route
    return found


def _fitting(start: Route, vary: Variation) -> Route | None:
    for route in vary(start):
        of_generation = _smaller_cache, _smaller_engines, _through_host_memory
        for lever in (_recomputing, _shorter_passes, *of_generation, _shared_sequences, _loaded_by_layers):
            if route.excess:
                route = min([route, *lever(route)], key=lambda each: each.excess)
        if not route.excess:
            return route
    return None


def _recomputing(route: Route) -> Iterator[Route]:
    model = route.plan.model.model_copy(update={"gradient_checkpointing": True})
    yield route.then("model.gradient_checkpointing=true", model=model)


def _shorter_passes(route: Route) -> Iterator[Route]:
    for tokens in (8192, 4096, 2048, 1024, 512, 256):
        yield route.then(f"train.micro_batch_tokens={tokens}", micro_batch_tokens=tokens)


def _smaller_cache(route: Route) -> Iterator[Route]:
    for tokens in (32768, 16384, 8192, 4096, 2048) if isinstance(route.plan.generator, HFGeneratorSettings) else ():
        generator = route.plan.generator.model_copy(update={"max_cache_tokens": tokens})
        yield route.then(f"generator.max_cache_tokens={tokens}", generator=generator)


def _smaller_engines(route: Route) -> Iterator[Route]:
    """vLLM then leaves room for the reward models that score in its process."""
    if isinstance(generator := route.plan.generator, VLLMSettings) and route.plan.is_asynchronous:
        for share in (percent / 100 for percent in range(80, 25, -5)):
            smaller = generator.model_copy(update={"options": generator.options | {"gpu_memory_utilization": share}})
            yield route.then(f"generator.options.gpu_memory_utilization={share}", generator=smaller)


def _through_host_memory(route: Route) -> Iterator[Route]:
    """Weights that go that way need no buffers on the GPUs."""
    if isinstance(generator := route.plan.generator, VLLMSettings):
        yield route.then("generator.transfer=host", generator=generator.model_copy(update={"transfer": "host"}))


def _shared_sequences(route: Route) -> Iterator[Route]:
    plan = route.plan
    for ranks in (2, 4, 8):
        if plan.requirements and plan.processes % ranks == 0 and plan.strategy.ranks_per_sequence < ranks:
            yield _with_strategy(route, context_parallel=ranks)


def _loaded_by_layers(route: Route) -> Iterator[Route]:
    """Also on one GPU, FSDP never holds a whole frozen model in fp32."""
    if _can_shard(plan := route.plan) and plan.processes == 1 and not plan.strategy.chosen(1).shards_weights:
        yield _with_fsdp(route)


def _with_strategy(route: Route, **keys: Any) -> Route:
    overrides = (f"strategy.{key}={'null' if value is None else str(value).lower()}" for key, value in keys.items())
    return route.then(*overrides, strategy=route.plan.strategy.model_copy(update=keys))


def _sharding(route: Route) -> Route:
    strategy = route.plan.strategy
    if isinstance(strategy, DeepSpeedSettings):
        return route if strategy.stage == 3 else _with_strategy(route, stage=3)
    if isinstance(strategy, FSDPSettings):
        return _with_strategy(route, shard_size=None) if strategy.shard_size else route
    return _with_fsdp(route)


def _with_fsdp(route: Route) -> Route:
    strategy = route.plan.strategy
    fsdp = FSDPSettings(
        precision=strategy.precision, context_parallel=strategy.ranks_per_sequence, shard_size=None, offload=False
    )
    return route.then("strategy=fsdp", strategy=fsdp)


def _can_shard(plan: Plan) -> bool:
    return plan.requirements is not None and not plan.hardware.is_cpu and not plan.model.lora.quantize


def _more_gpus(route: Route) -> Iterator[Route]:
    plan = route.plan
    has_only_engines = plan.requirements is None and isinstance(plan.generator, VLLMSettings)
    if not (has_only_engines or _can_shard(plan)):
        return
    sharded, here = route if has_only_engines else _sharding(route), plan.processes_per_node
    if plan.processes > 1 and sharded != route:
        yield sharded
    most_here = _GPUS_PER_NODE // 2 if plan.engines_are_apart else _GPUS_PER_NODE
    while not plan.can_add_nodes and 2 * here <= most_here:
        here *= 2
        yield sharded.then(f"cluster.processes={here}", processes_per_node=here)
    slurm = ["cluster=slurm", f"cluster.gpus_per_node={_GPUS_PER_NODE}", f"cluster.processes={here}"]
    nodes = plan.nodes
    while (nodes := 2 * nodes) * here <= _MOST_PROCESSES:
        overrides = [*([] if plan.can_add_nodes else slurm), f"cluster.nodes={nodes}"]
        yield sharded.then(*overrides, nodes=nodes, processes_per_node=here)


def _larger_teams(route: Route) -> Iterator[Route]:
    for factor in (2, 4, 8, 16) if route.plan.apart.keys() - {"reward"} and not route.plan.hardware.is_cpu else ():
        larger = {role: factor * count for role, count in route.plan.apart.items() if role != "reward"}
        overrides = (f"cluster.apart.{role}={count}" for role, count in larger.items())
        yield route.then(*overrides, apart={**route.plan.apart, **larger})


def _with_vllm(route: Route) -> Iterator[Route]:
    """Its engines spread a model over a node's GPUs, where `hf` needs it whole on each."""
    plan = route.plan
    if plan.hardware.is_cpu or not (plan.workload.rollouts and isinstance(plan.generator, HFGeneratorSettings)):
        return
    common = plan.generator.model_dump(include=set(GeneratorSettings.model_fields))
    generator = VLLMSettings(**common, tensor_parallel=None, transfer="auto", options={})
    yield (route := route.then("generator=vllm", generator=generator))
    yield from _more_gpus(route)


def _offloaded(route: Route) -> Iterator[Route]:
    if _can_shard(route.plan) and isinstance((route := _sharding(route)).plan.strategy, DeepSpeedSettings):
        yield (route := _with_strategy(route, offload_optimizer=True))
        yield _with_strategy(route, offload_parameters=True)
    elif _can_shard(route.plan):
        yield _with_strategy(route, offload=True)


def _adapted(route: Route) -> Iterator[Route]:
    def with_lora(route: Route, override: str, **keys: Any) -> Route:
        lora = route.plan.model.lora.model_copy(update=keys)
        return route.then(override, model=route.plan.model.model_copy(update={"lora": lora}))

    if (plan := route.plan).requirements is None or plan.policy is None:
        return
    if not plan.model.lora.rank:
        yield (route := with_lora(route, f"model.lora.rank={_LORA_RANK}", rank=_LORA_RANK))
    is_sharded = plan.strategy.chosen(plan.processes).shards_weights
    if not (is_sharded or plan.model.lora.quantize or plan.policy.is_an_adapter):
        yield with_lora(route, "model.lora.quantize=true", quantize=True)


def _smaller(route: Route) -> Iterator[Route]:
    """A preset's files aren't fetched: the model at hand is scaled down to its size."""
    parameters = route.plan.policy.size.parameters if route.plan.policy else 0
    unpinned = ["model.revision=null"] * (route.plan.model.revision is not None)
    for path, smaller in _PRESETS.items():
        if smaller < ROOMY * parameters:
            yield route.then(f"model.path={path}", *unpinned, scale=smaller / parameters)


def _on_gpus(route: Route) -> Iterator[Route]:
    unlimited = ["memory.gigabytes=null"] * route.plan.hardware.is_size_given
    route = route.then("dry_run=true", "memory.hardware=h100", *unlimited, hardware=named_gpu("h100"))
    yield route
    yield from _more_gpus(route)


def expect_to_fit(plan: Plan, is_binding: bool) -> None:
    if not (needs := estimate(plan)).excess(plan, ROOMY):
        return
    hardware = plan.hardware
    if needs.peak / plan.capacity >= needs.host / hardware.host_bytes:
        need = f"{in_gigabytes(needs.peak)} GB a process, and {hardware.name} has {in_gigabytes(plan.capacity)}"
    else:
        need = f"{in_gigabytes(needs.host)} GB of the node's own memory, which is {in_gigabytes(hardware.host_bytes)}"
    routes = [f"  {title}: {' '.join(route.overrides)}" for title, route in advice(plan).items()]
    lines = "\n".join(["These would fit:", *routes] if routes else ["It needs smaller models, or shorter rows."])
    if is_binding and needs.excess(plan):
        raise UserError(f"This run won't fit: it needs about {need}. {lines}\nTo try all the same: memory.check=false")
    log.warning("This run may not fit: it needs about %s. %s", need, lines)
