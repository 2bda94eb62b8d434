"""The memory that a run takes on its fullest device, by phase and part. docs/dry-run.md says how near it comes."""

import math
from dataclasses import dataclass

from rlhf.algorithms.base import Requirements
from rlhf.generators.hf import HFGeneratorSettings
from rlhf.generators.transfer import BUCKET_BYTES
from rlhf.kernels.backends import dtype_of
from rlhf.memory.activations import activation_bytes, pass_lengths
from rlhf.memory.hardware import GB
from rlhf.memory.plan import Plan
from rlhf.models.pretrained import Pretrained
from rlhf.models.size import ModelSize
from rlhf.rollout.pool import FREE_MEMORY_SHARE, OWN_MEMORY_SHARE
from rlhf.strategies.base import Footprint, StrategySettings
from rlhf.types import RolloutSize

Parts = dict[str, float]

_PROCESS = {"cpu": 0.55 * GB, "cuda": 1.5 * GB}  # libraries, and a GPU's context and workspaces
_QUANTIZED_BYTES = 0.57  # four bits, and a scale for each block
_LOGIT_COPIES = 4  # while a token is drawn


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, Parts]
    host: float  # what a node needs of its own memory, to load, offload and export

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    def excess(self, plan: Plan, share: float = 1.0) -> float:
        """Over this share of the hardware's memory, summed so that easing any one phase counts."""
        over = [sum(parts.values()) - share * plan.capacity for parts in self.phases.values()]
        return sum(max(0.0, each) for each in [*over, self.host - share * plan.hardware.host_bytes])


def estimate(plan: Plan) -> Estimate:
    process = {"process": _PROCESS[plan.hardware.device.type]}
    rewards, offloaded = _reward_models(plan)
    phases: dict[str, Parts] = {}
    rest = process | ({} if "reward" in plan.apart else rewards)
    sends_weights = plan.requirements is not None and bool(plan.workload.rollouts) and _has_engines(plan)
    # An engine drops its weights and its cache to sleep, but its process keeps its context on the GPU.
    is_sleeping = sends_weights and not (plan.engines_are_apart or plan.hardware.is_cpu)
    sleeping = {"sleeping engine": _PROCESS["cuda"]} if is_sleeping else {}
    if (policy := plan.policy) is not None:
        strategy, size = plan.strategy.chosen(plan.processes), plan.size(policy)
        if not (
            strategy.shards_weights or plan.model.lora.quantize or (plan.requirements is None and _has_engines(plan))
        ):
            phases["loading"] = rest | {"weights": 4 * size.parameters}
        if plan.requirements is not None:
            rest |= _state(plan, policy, plan.requirements, can_offload=not plan.hardware.is_cpu)
            phases["update"] = rest | sleeping | _update(plan, policy, plan.requirements)
            phases |= {f"{role} apart": process | parts for role, parts in _apart(plan, plan.requirements).items()}
        elif not _has_engines(plan):
            rest |= {"weights": _frozen(size, plan.dtype.itemsize, is_whole=True)}
        if plan.workload.rollouts:
            beside = (
                rest if not plan.engines_are_apart else process | (rewards | offloaded if plan.is_asynchronous else {})
            )
            engine = _generation(plan, policy, beside)
            sending, receiving = _transfer_buffers(plan, size, engine) if sends_weights else (0.0, 0.0)
            if plan.engines_are_apart:
                phases["engine"] = beside | engine | {"transfer buffers": receiving}
                woken = {"transfer buffers": sending}
            else:
                phases["rollout"] = beside | engine
                woken = sleeping | {"copy of weights": engine["copy of weights"]}
                woken |= {"transfer buffers": sending + receiving}
            if sends_weights:
                phases["transfer"] = rest | woken
    if "reward" in plan.apart:
        phases["reward apart"] = process | rewards | offloaded
    elif offloaded or not phases:
        phases["scoring"] = rest | sleeping | offloaded
    return Estimate(phases, _host(plan, sum(offloaded.values())))


def _reward_models(plan: Plan) -> tuple[Parts, Parts]:
    """Those that stay on the device, and those that come to it only to score."""
    kept, offloaded = Parts(), Parts()
    for name, model in plan.reward_models.items():
        weights = model.parameters * dtype_of(model.precision, plan.hardware.has_bf16).itemsize
        (offloaded if model.is_offloaded and not plan.hardware.is_cpu else kept)[f"reward.{name}"] = weights
    return kept, offloaded


def _has_engines(plan: Plan) -> bool:
    return plan.engines_are_apart or not isinstance(plan.generator, HFGeneratorSettings)


def _footprint(plan: Plan, strategy: StrategySettings, processes: int, can_offload: bool = True) -> Footprint:
    return strategy.chosen(processes).footprint(
        processes, plan.dtype.itemsize, can_offload and not plan.hardware.is_cpu
    )


def _frozen(size: ModelSize, each: float, is_whole: bool) -> float:
    """A model that isn't sharded keeps its embeddings in fp32."""
    return each * size.parameters + (max(0.0, 4 - each) * size.head if is_whole else 0)


def _trained(plan: Plan, model: Pretrained, footprint: Footprint) -> Parts:
    size, trained, base = plan.size(model), plan.trained_parameters(model), 0.0
    if plan.model.lora.rank:
        base = _frozen(size, footprint.base, is_whole=not footprint.gathered)
        base -= (footprint.base - _QUANTIZED_BYTES) * size.linear if plan.model.lora.quantize else 0
    return {"weights": base + footprint.weights * trained, "optimizer": footprint.optimizer * trained}


def _state(plan: Plan, policy: Pretrained, requirements: Requirements, can_offload: bool) -> Parts:
    """What stays between steps."""
    footprint = _footprint(plan, plan.strategy, plan.processes, can_offload)
    parts = _trained(plan, policy, footprint)
    if requirements.has_average:
        parts["average"] = footprint.weights * plan.trained_parameters(policy)
    for role, model in requirements.frozen.items():
        if role not in plan.apart and not (requirements.is_reference_the_start and plan.model.lora.rank):
            parts[role] = _frozen(plan.size(model), footprint.frozen, plan.processes == 1 and not footprint.gathered)
    for role, model in requirements.trained.items():
        if role not in plan.apart:
            parts[role] = sum(_trained(plan, model, footprint).values())
    return parts


def _update(plan: Plan, policy: Pretrained, requirements: Requirements) -> Parts:
    """The models learn in turn, so only one has gradients and activations at a time."""
    models = [policy, *(model for role, model in requirements.trained.items() if role not in plan.apart)]
    footprint, lengths = _footprint(plan, plan.strategy, plan.processes), pass_lengths(plan, requirements)
    return max((_learning(plan, model, footprint, lengths) for model in models), key=lambda own: sum(own.values()))


def _learning(plan: Plan, model: Pretrained, footprint: Footprint, lengths: list[int]) -> Parts:
    size = plan.size(model)
    # Weights are gathered whole, and their gradient is whole before it is added to or divided.
    in_use = size.head + (size.parameters - size.linear - size.head + 2 * size.largest_layer) * bool(footprint.gathered)
    fresh = 0 if plan.model.lora.rank else 4 * in_use
    return {
        "gradients": footprint.gradients * plan.trained_parameters(model) + fresh,
        "activations": max(activation_bytes(plan, size, tokens, footprint.gathered or 4) for tokens in lengths),
        "copy of weights": footprint.gathered * in_use,
    }


def _apart(plan: Plan, requirements: Requirements) -> dict[str, Parts]:
    found = {}
    for role, model in {**requirements.frozen, **requirements.trained}.items():
        if processes := plan.apart.get(role):
            footprint = _footprint(plan, plan.strategy.without_group_sizes(), processes)
            if role in requirements.frozen:
                found[role] = {role: _frozen(plan.size(model), footprint.frozen, processes == 1)}
            else:
                held = {role: sum(_trained(plan, model, footprint).values())}
                found[role] = held | _learning(plan, model, footprint, pass_lengths(plan, requirements))
    return found


def _generation(plan: Plan, policy: Pretrained, beside: Parts) -> Parts:
    size, each, generator = plan.size(policy), plan.dtype.itemsize, plan.generator
    if isinstance(generator, HFGeneratorSettings):
        waves = (_wave(plan, generator, size, rollout) for rollout in plan.workload.rollouts)
        return max(waves, key=lambda own: sum(own.values())) | {"copy of weights": _decoding_copy(plan, size)}
    # vLLM fills its share of the device with its cache. What counts is that one sequence finds room.
    share = OWN_MEMORY_SHARE if plan.engines_are_apart else FREE_MEMORY_SHARE
    room = share * (min(plan.capacity, 1e15) - sum(beside.values()))
    gpus = 1 if plan.hardware.is_cpu else generator.gpus_per_engine(policy, int(room), plan.processes_per_node)
    tokens = max(one.prompt_tokens + (one.new_tokens or generator.max_new_tokens) for one in plan.workload.rollouts)
    engine = {
        "copy of weights": each * size.parameters / gpus,
        "KV cache": each * size.cached_per_token * tokens / gpus,
    }
    reserve = sum(engine.values()) * (1 / share - 1) + _PROCESS[plan.hardware.device.type]
    if plan.is_asynchronous and plan.reward_models and not plan.hardware.is_cpu and math.isfinite(plan.capacity):
        # The reward models load after vLLM has taken its whole share, so they must fit into what that leaves.
        taken = getattr(generator, "options", {}).get("gpu_memory_utilization", share) * plan.capacity
        reserve = max(reserve, taken - sum(engine.values()) - beside["process"])
    return engine | {"engine's reserve": reserve}


def _transfer_buffers(plan: Plan, size: ModelSize, engine: Parts) -> tuple[float, float]:
    """The most that sending weights holds on a trainer's device, and that receiving them holds on an engine's."""
    each, gathered = plan.dtype.itemsize, _footprint(plan, plan.strategy, plan.processes).gathered
    largest = each * size.head  # the embeddings are the largest single tensor of nearly every model
    layer = each * max(size.head, size.largest_layer)
    # The weights are read a layer at a time, each while the one before is still held, and cast once they are gathered.
    reading = layer + each * size.largest_layer + (gathered * size.head if gathered != each else 0)
    # Each of an engine's GPUs makes its part of a layer anew.
    loading = layer * min(1, engine["copy of weights"] / (each * size.parameters))
    buffer = max(BUCKET_BYTES, largest)
    match plan.generator.transfer_backend(not plan.hardware.is_cpu, not plan.engines_are_apart):
        case "ipc":  # both sides share one buffer, out of which the engine copies
            return reading + buffer, loading + buffer
        case "nccl":  # a chunk ends with the tensor that overfills it; two are in flight, and one is being packed
            return reading + 3 * (buffer + largest), loading + 2 * (buffer + largest)
        case _:
            return reading + min(BUCKET_BYTES, each * size.parameters), loading


def _wave(plan: Plan, generator: HFGeneratorSettings, size: ModelSize, rollout: RolloutSize) -> Parts:
    new_tokens = rollout.new_tokens or generator.max_new_tokens
    rows = min(generator.max_rows, math.ceil(rollout.prompts / plan.processes) * rollout.samples)
    wanted = math.ceil(rows / rollout.samples) * rollout.prompt_tokens + rows * new_tokens
    tokens = max(min(wanted, generator.max_cache_tokens), rollout.prompt_tokens + new_tokens)
    logits = _LOGIT_COPIES * 4 * math.ceil(rows * tokens / wanted) * size.head / size.width
    return {"KV cache": plan.dtype.itemsize * size.cached_per_token * tokens, "activations": logits}


def _decoding_copy(plan: Plan, size: ModelSize) -> float:
    """A sharded model is gathered. Linear layers are then cast to bf16, or on a CPU laid out anew."""
    each, linear = plan.dtype.itemsize, size.head + (0 if plan.model.lora.quantize else size.linear)
    whole = 4 if plan.engines_are_apart else _footprint(plan, plan.strategy, plan.processes).gathered
    is_frozen = plan.requirements is None or plan.model.lora.rank > 0
    stored = whole or (_footprint(plan, plan.strategy, plan.processes).base if is_frozen else 4)
    is_copied = stored != each or (plan.hardware.is_cpu and each == 4)
    return whole * size.parameters + each * linear * is_copied


def _host(plan: Plan, offloaded_rewards: float) -> float:
    """Weights are read in fp32: by the first rank if they are to be sharded, else by all. The export is in fp32 too."""
    loaded, offloaded = 0.0, offloaded_rewards
    if plan.policy is not None and plan.requirements is not None:
        readers = 1 if plan.strategy.chosen(plan.processes).shards_weights else plan.processes_per_node
        loaded = 4 * plan.size(plan.policy).parameters * (1 if plan.model.lora.quantize else readers)
        for sign, can_offload in ((1, False), (-1, True)):
            gradients = _footprint(plan, plan.strategy, plan.processes, can_offload).gradients
            state = sum(_state(plan, plan.policy, plan.requirements, can_offload).values())
            offloaded += sign * (state + gradients * plan.trained_parameters(plan.policy))
    return plan.processes_per_node * _PROCESS["cpu"] + max(loaded, plan.processes_per_node * offloaded)
