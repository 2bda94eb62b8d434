"""Refuses a run that won't fit in memory, and finds overrides with which it would by estimating it again."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlhf.errors import UserError
from rlhf.generators.base import GeneratorSettings
from rlhf.generators.hf import HFGeneratorSettings
from rlhf.generators.vllm import VLLMSettings
from rlhf.memory.estimate import estimate
from rlhf.memory.hardware import in_gigabytes, named_gpu
from rlhf.memory.plan import Plan
from rlhf.models.pretrained import Pretrained
from rlhf.strategies.deepspeed import DeepSpeedSettings
from rlhf.strategies.fsdp import FSDPSettings

log = logging.getLogger(__name__)

SAFE_SHARE = 0.9  # of the memory; an estimate above it is too near the limit to trust
_LORA_RANK = 16
_GPUS_PER_NODE = 8
_MAX_PROCESSES = 1024
# The presets' parameters. They go by path, since a model.path that the user has set would win over a preset's name.
_PRESETS = {
    "Qwen/Qwen2.5-7B-Instruct": 7.62e9,
    "Qwen/Qwen2.5-1.5B-Instruct": 1.54e9,
    "Qwen/Qwen2.5-0.5B-Instruct": 0.494e9,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.135e9,
}
# Settings of SmolVLM's processor and of Qwen-VL's, the mildest first.
_FOR_FEWER_PATCHES = [("do_image_splitting", False), ("max_pixels", 1024**2), ("max_pixels", 512**2)]


@dataclass(frozen=True)
class Candidate:
    """A changed plan, and the command-line overrides that make those changes."""

    plan: Plan
    overrides: tuple[str, ...] = ()

    def then(self, *overrides: str, **changes: Any) -> "Candidate":
        """Returns a candidate with more overrides. `changes` are the fields of the plan that they set."""
        return Candidate(replace(self.plan, **changes), (*self.overrides, *overrides))

    @property
    def excess(self) -> float:
        return estimate(self.plan).excess(self.plan, SAFE_SHARE)


# Yields changed copies of a candidate, the mildest first, or nothing if its kind of change doesn't apply.
Variation = Callable[[Candidate], Iterator[Candidate]]


def advice(plan: Plan) -> dict[str, Candidate]:
    """Returns ways to make a run fit, by title. If one leaves the run's result the same, it is the only one."""
    start = Candidate(plan)
    if same := _first_that_fits([start]):
        return {"With the same result": same}
    variations: dict[str, Variation] = {
        "On more GPUs": _more_gpus,
        "With more GPUs for what is apart": _more_gpus_apart,
        "With vLLM, which needs its extra": _with_vllm,
        "In fp16, for GPUs without bf16": _in_fp16,
        "With offloading, which is slower": _with_offloading,
        "With LoRA, which needs its extra": _with_lora,
        "With the vision tower frozen": _with_frozen_tower,
        "With smaller images": _smaller_images,
        "With a smaller model": _smaller_models,
    }
    found = {title: candidate for title, vary in variations.items() if (candidate := _first_that_fits(vary(start)))}
    if plan.hardware.is_cpu and (candidate := _first_that_fits(_on_gpus(start))):
        found["On another machine, with GPUs of 80 GB, as this shows"] = candidate
    return found


def _first_that_fits(candidates: Iterable[Candidate]) -> Candidate | None:
    """Returns the first candidate that fits, with as many of the savings that keep its result as it needs."""
    savings: list[Variation] = [
        _with_gradient_checkpointing,
        _smaller_micro_batches,
        _smaller_cache,
        _smaller_image_cache,
        _smaller_engines,
        _through_host_memory,
        _with_context_parallelism,
    ]
    for candidate in candidates:
        for saving in savings:
            if candidate.excess:
                candidate = min([candidate, *saving(candidate)], key=lambda each: each.excess)
        if not candidate.excess:
            return candidate
    return None


def _with_gradient_checkpointing(candidate: Candidate) -> Iterator[Candidate]:
    model = candidate.plan.model.model_copy(update={"gradient_checkpointing": True})
    yield candidate.then("model.gradient_checkpointing=true", model=model)


def _smaller_micro_batches(candidate: Candidate) -> Iterator[Candidate]:
    for tokens in (8192, 4096, 2048, 1024, 512, 256):
        yield candidate.then(f"train.micro_batch_tokens={tokens}", micro_batch_tokens=tokens)


def _smaller_cache(candidate: Candidate) -> Iterator[Candidate]:
    if not isinstance(candidate.plan.generator, HFGeneratorSettings):
        return
    for tokens in (32768, 16384, 8192, 4096, 2048):
        generator = candidate.plan.generator.model_copy(update={"max_cache_tokens": tokens})
        yield candidate.then(f"generator.max_cache_tokens={tokens}", generator=generator)


def _smaller_image_cache(candidate: Candidate) -> Iterator[Candidate]:
    for gigabytes in (1, 0.5, 0.25, 0) if candidate.plan.images else ():
        model = candidate.plan.model.model_copy(update={"image_cache_gb": gigabytes})
        yield candidate.then(f"model.image_cache_gb={gigabytes}", model=model)


def _smaller_engines(candidate: Candidate) -> Iterator[Candidate]:
    """Lowers vLLM's share of its GPUs, which leaves room for the reward models that score in its process."""
    if isinstance(generator := candidate.plan.generator, VLLMSettings) and candidate.plan.is_asynchronous:
        for share in (percent / 100 for percent in range(80, 25, -5)):
            smaller = generator.model_copy(update={"options": generator.options | {"gpu_memory_utilization": share}})
            yield candidate.then(f"generator.options.gpu_memory_utilization={share}", generator=smaller)


def _through_host_memory(candidate: Candidate) -> Iterator[Candidate]:
    """Sends the weights to vLLM through host memory, which needs no buffers on the GPUs."""
    if isinstance(generator := candidate.plan.generator, VLLMSettings):
        yield candidate.then("generator.transfer=host", generator=generator.model_copy(update={"transfer": "host"}))


def _with_context_parallelism(candidate: Candidate) -> Iterator[Candidate]:
    plan, dims = candidate.plan, candidate.plan.strategy.dims
    for ranks in (2, 4, 8):
        if plan.requirements and plan.processes % (ranks * dims.tensor) == 0 and dims.context < ranks:
            yield _with_strategy(candidate, context_parallel=ranks)


def _with_strategy(candidate: Candidate, **keys: Any) -> Candidate:
    overrides = (f"strategy.{key}={'null' if value is None else str(value).lower()}" for key, value in keys.items())
    return candidate.then(*overrides, strategy=candidate.plan.strategy.model_copy(update=keys))


def _fully_sharded(candidate: Candidate) -> Candidate:
    """Shards the weights over all processes, with the run's own library if it has chosen one."""
    strategy = candidate.plan.strategy
    if isinstance(strategy, DeepSpeedSettings):
        return candidate if strategy.stage == 3 else _with_strategy(candidate, stage=3)
    if isinstance(strategy, FSDPSettings):
        return _with_strategy(candidate, shard_size=None) if strategy.shard_size else candidate
    return _with_fsdp(candidate)


def _with_fsdp(candidate: Candidate) -> Candidate:
    strategy = candidate.plan.strategy
    fsdp = FSDPSettings(
        precision=strategy.precision, context_parallel=strategy.dims.context, shard_size=None, offload=False
    )
    return candidate.then("strategy=fsdp", strategy=fsdp)


def _can_shard(plan: Plan) -> bool:
    return plan.requirements is not None and not plan.hardware.is_cpu and not plan.model.lora.quantize


def _more_gpus(candidate: Candidate) -> Iterator[Candidate]:
    """Doubles the GPUs again and again, first within a node and then by adding nodes."""
    plan = candidate.plan
    has_only_engines = plan.requirements is None and isinstance(plan.generator, VLLMSettings)
    if not (has_only_engines or _can_shard(plan)):
        return
    sharded, per_node = candidate if has_only_engines else _fully_sharded(candidate), plan.processes_per_node
    if plan.processes > 1 and sharded != candidate:
        yield sharded
    max_per_node = _GPUS_PER_NODE // 2 if plan.engines_are_apart else _GPUS_PER_NODE
    while not plan.can_add_nodes and 2 * per_node <= max_per_node:
        per_node *= 2
        yield sharded.then(f"cluster.processes={per_node}", processes_per_node=per_node)
    slurm = ["cluster=slurm", f"cluster.gpus_per_node={_GPUS_PER_NODE}", f"cluster.processes={per_node}"]
    nodes = plan.nodes
    while (nodes := 2 * nodes) * per_node <= _MAX_PROCESSES:
        overrides = [*([] if plan.can_add_nodes else slurm), f"cluster.nodes={nodes}"]
        yield sharded.then(*overrides, nodes=nodes, processes_per_node=per_node)


def _more_gpus_apart(candidate: Candidate) -> Iterator[Candidate]:
    """Gives more GPUs to a critic or reference model that has its own. A reward model isn't sharded."""
    sharded = {role: count for role, count in candidate.plan.apart.items() if role != "reward"}
    if not sharded or candidate.plan.hardware.is_cpu:
        return
    for factor in (2, 4, 8, 16):
        larger = {role: factor * count for role, count in sharded.items()}
        overrides = (f"cluster.apart.{role}={count}" for role, count in larger.items())
        yield candidate.then(*overrides, apart={**candidate.plan.apart, **larger})


def _with_vllm(candidate: Candidate) -> Iterator[Candidate]:
    """Generates with vLLM, which spreads a model over a node's GPUs where `hf` needs it whole on each."""
    plan = candidate.plan
    if plan.hardware.is_cpu or not (plan.workload.rollouts and isinstance(plan.generator, HFGeneratorSettings)):
        return
    common = plan.generator.model_dump(include=set(GeneratorSettings.model_fields))
    generator = VLLMSettings(**common, tensor_parallel=None, transfer="auto", options={})
    yield (candidate := candidate.then("generator=vllm", generator=generator))
    yield from _more_gpus(candidate)


def _in_fp16(candidate: Candidate) -> Iterator[Candidate]:
    plan = candidate.plan
    if not (plan.hardware.is_cpu or plan.hardware.has_bf16 or isinstance(plan.strategy, DeepSpeedSettings)):
        yield _with_strategy(candidate, precision="fp16")


def _with_offloading(candidate: Candidate) -> Iterator[Candidate]:
    if not _can_shard(candidate.plan):
        return
    candidate = _fully_sharded(candidate)
    if isinstance(candidate.plan.strategy, DeepSpeedSettings):
        yield (candidate := _with_strategy(candidate, offload_optimizer=True))
        yield _with_strategy(candidate, offload_parameters=True)
    else:
        yield _with_strategy(candidate, offload=True)


def _with_lora(candidate: Candidate) -> Iterator[Candidate]:
    """Trains a LoRA adapter, and then also quantizes the base model."""

    def changed(candidate: Candidate, override: str, **keys: Any) -> Candidate:
        lora = candidate.plan.model.lora.model_copy(update=keys)
        return candidate.then(override, model=candidate.plan.model.model_copy(update={"lora": lora}))

    if (plan := candidate.plan).requirements is None or plan.policy is None:
        return
    if not plan.model.lora.rank:
        yield (candidate := changed(candidate, f"model.lora.rank={_LORA_RANK}", rank=_LORA_RANK))
    if not (plan.shards_weights or plan.model.lora.quantize or plan.policy.is_an_adapter):
        yield changed(candidate, "model.lora.quantize=true", quantize=True)


def _with_frozen_tower(candidate: Candidate) -> Iterator[Candidate]:
    if candidate.plan.model.trains_vision and candidate.plan.requirements:
        model = candidate.plan.model.model_copy(update={"freeze_vision": True})
        yield candidate.then("model.freeze_vision=true", model=model)


def _smaller_images(candidate: Candidate) -> Iterator[Candidate]:
    """Tries those settings for fewer patches that the model's processor has, by measuring the largest image again."""
    if (images := candidate.plan.images) is None:
        return
    model = candidate.plan.model
    for key, value in _FOR_FEWER_PATCHES:
        with suppress(UserError):  # the processor has no such setting
            changed = model.model_copy(update={"processor_kwargs": model.processor_kwargs | {key: value}})
            processor = Pretrained(changed).processor
            if processor and (smaller := images.shrunk_like(processor.measured(images.largest))).scale < 1:
                yield candidate.then(f"++model.processor_kwargs.{key}={str(value).lower()}", images=smaller)


def _smaller_models(candidate: Candidate) -> Iterator[Candidate]:
    """Tries the smaller presets. Their files aren't fetched: the model at hand is scaled down to their sizes."""
    if candidate.plan.images:  # none of them has a vision tower
        return
    parameters = candidate.plan.policy.size.parameters if candidate.plan.policy else 0
    unpinned = ["model.revision=null"] * (candidate.plan.model.revision is not None)
    for path, smaller in _PRESETS.items():
        if smaller < SAFE_SHARE * parameters:
            yield candidate.then(f"model.path={path}", *unpinned, scale=smaller / parameters)


def _on_gpus(candidate: Candidate) -> Iterator[Candidate]:
    """Moves a run from the CPU to one or more H100s, as a dry run."""
    unlimited = ["memory.gigabytes=null"] * candidate.plan.hardware.is_size_given
    candidate = candidate.then("dry_run=true", "memory.hardware=h100", *unlimited, hardware=named_gpu("h100"))
    yield candidate
    yield from _more_gpus(candidate)


def expect_to_fit(plan: Plan, is_binding: bool) -> None:
    """Warns of a run that may not fit, with advice. If `is_binding`, one that surely won't fit is refused."""
    if not (needs := estimate(plan)).excess(plan, SAFE_SHARE):
        return
    hardware = plan.hardware
    if needs.peak / plan.capacity >= needs.host / hardware.host_bytes:
        need = f"{in_gigabytes(needs.peak)} GB a process, and {hardware.name} has {in_gigabytes(plan.capacity)}"
    else:
        need = f"{in_gigabytes(needs.host)} GB of the node's own memory, which is {in_gigabytes(hardware.host_bytes)}"
    options = [f"  {title}: {' '.join(candidate.overrides)}" for title, candidate in advice(plan).items()]
    lines = "\n".join(["These would fit:", *options] if options else ["It needs smaller models, or shorter rows."])
    if is_binding and needs.excess(plan):
        raise UserError(f"This run won't fit: it needs about {need}. {lines}\nTo try all the same: memory.check=false")
    log.warning("This run may not fit: it needs about %s. %s", need, lines)
