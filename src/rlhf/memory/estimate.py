"""Estimates the memory that a run takes on its fullest device, from the models' sizes alone.

A run goes through phases, such as loading, rollout and update, and each phase holds parts, such as weights, gradients
and the KV cache. The run fits if its largest phase does. docs/troubleshooting.md says how near that comes.
"""

import math
from dataclasses import dataclass

from rlhf.algorithms.base import Requirements
from rlhf.generators.hf import HFGeneratorSettings
from rlhf.generators.transfer import BUCKET_BYTES
from rlhf.kernels.backends import dtype_of
from rlhf.memory.activations import Pass, activation_bytes, encoding_bytes, heaviest_passes, trained_tower_bytes
from rlhf.memory.hardware import GB
from rlhf.memory.plan import Plan
from rlhf.models.pretrained import Pretrained
from rlhf.models.size import ModelSize
from rlhf.rollout.engine_pool import FREE_MEMORY_SHARE, OWN_MEMORY_SHARE
from rlhf.strategies.base import Footprint, StrategySettings
from rlhf.types import RolloutSize

Parts = dict[str, float]  # bytes, by the name that the dry run's table gives a part

_FP32 = 4  # bytes
_PROCESS_BYTES = {"cpu": 0.55 * GB, "cuda": 1.5 * GB}  # libraries, and a GPU's context and workspaces
_QUANTIZED_BYTES = 0.57  # four bits, and a scale for each block
_LOGIT_COPIES = 4  # that exist while a token is sampled
_TOWER = "tower's activations"


@dataclass(frozen=True)
class Estimate:
    """The bytes that a run needs on a device in each phase, and in a node's host memory."""

    phases: dict[str, Parts]
    host: float  # to load, offload, cache images and export

    @property
    def peak(self) -> float:
        return max(map(_total, self.phases.values()))

    def excess(self, plan: Plan, share: float = 1.0) -> float:
        """Returns the bytes that are needed beyond this share of the hardware's memory, which is 0 if the run fits.

        It is summed over the phases, so that the search for advice sees a gain in easing any one of them.
        """
        over = [_total(parts) - share * plan.capacity for parts in self.phases.values()]
        return sum(max(0.0, each) for each in [*over, self.host - share * plan.hardware.host_bytes])


def estimate(plan: Plan) -> Estimate:
    """Works out each phase of a run, in the order in which they come."""
    policy, requirements = plan.policy, plan.requirements
    kept_rewards, offloaded_rewards = _reward_models(plan)
    phases: dict[str, Parts] = {}
    # What stays on a trainer's device from one phase to the next.
    resident = _process(plan) | ({} if "reward" in plan.apart else kept_rewards)
    if policy is not None:
        if _loads_whole_policy(plan):
            phases["loading"] = resident | {"weights": _FP32 * plan.size(policy).parameters}
        if plan.hardware.is_cpu:
            resident |= {"image cache": _image_cache(plan)}
        if requirements is not None:
            resident |= _training_state(plan, policy, requirements)
            phases["update"] = resident | _sleeping_engine(plan) | _update(plan, policy, requirements)
            phases |= _phases_apart(plan, requirements)
        elif not _has_engines(plan):
            resident |= {"weights": _frozen_bytes(plan.size(policy), plan.dtype.itemsize, is_unsharded=True)}
        if plan.workload.rollouts:
            phases |= _generation_phases(plan, policy, resident, kept_rewards | offloaded_rewards)
    if "reward" in plan.apart:
        phases["reward apart"] = _process(plan) | kept_rewards | offloaded_rewards
    elif offloaded_rewards or not phases:
        phases["scoring"] = resident | _sleeping_engine(plan) | offloaded_rewards
    return Estimate(phases, _host_bytes(plan, _total(offloaded_rewards)))


def _total(parts: Parts) -> float:
    return sum(parts.values())


def _process(plan: Plan) -> Parts:
    return {"process": _PROCESS_BYTES[plan.hardware.device.type]}


def _has_engines(plan: Plan) -> bool:
    """Says whether generation has processes and weights of its own, rather than using the trainer's model."""
    return plan.engines_are_apart or not isinstance(plan.generator, HFGeneratorSettings)


def _sends_weights(plan: Plan) -> bool:
    return plan.requirements is not None and bool(plan.workload.rollouts) and _has_engines(plan)


def _sends_only_adapter(plan: Plan) -> bool:
    has_gpus, policy = not plan.hardware.is_cpu, plan.policy
    return policy is not None and bool(plan.generator.adapter_room(policy, plan.model.lora, plan.dtype, has_gpus))


def _loads_whole_policy(plan: Plan) -> bool:
    """Says whether the policy comes to the trainer's device whole and in fp32, to have an adapter merged into it."""
    return plan.policy is not None and plan.policy.is_an_adapter and not plan.shards_weights


def _sleeping_engine(plan: Plan) -> Parts:
    """A colocated engine drops its weights and cache while the trainer works, but keeps its context on the GPU."""
    is_colocated = _sends_weights(plan) and not (plan.engines_are_apart or plan.hardware.is_cpu)
    return {"sleeping engine": _PROCESS_BYTES["cuda"]} if is_colocated else {}


def _reward_models(plan: Plan) -> tuple[Parts, Parts]:
    """Returns the reward models that stay on the device, and the offloaded ones that come to it only to score."""
    kept, offloaded = Parts(), Parts()
    for name, model in plan.reward_models.items():
        weights = model.parameters * dtype_of(model.precision, plan.hardware.has_bf16).itemsize
        (offloaded if model.is_offloaded and not plan.hardware.is_cpu else kept)[f"reward.{name}"] = weights
    return kept, offloaded


def _footprint(plan: Plan, strategy: StrategySettings, processes: int, can_offload: bool = True) -> Footprint:
    """Returns the bytes that one parameter takes on each device, under this strategy."""
    can_offload = can_offload and not plan.hardware.is_cpu
    return strategy.chosen(processes).footprint(processes, plan.dtype.itemsize, can_offload)._replace(ranks=processes)


def _trainer_footprint(plan: Plan, can_offload: bool = True) -> Footprint:
    return _footprint(plan, plan.strategy, plan.processes, can_offload)


def _frozen_bytes(size: ModelSize, bytes_per_weight: float, is_unsharded: bool) -> float:
    """Returns the size of a model that isn't trained. Unless it is sharded, its embeddings stay in fp32."""
    uncast = max(0.0, _FP32 - bytes_per_weight) * size.head if is_unsharded else 0
    return bytes_per_weight * size.parameters + uncast


def _weights_and_optimizer(plan: Plan, model: Pretrained, footprint: Footprint) -> Parts:
    """Returns what a trained model holds between updates. Under LoRA, its weights include the frozen base."""
    size, trained = plan.size(model), plan.trained_parameters(model)
    base = footprint.base * plan.frozen_towers(model)
    if plan.model.lora.rank:
        base = _frozen_bytes(size, footprint.base, is_unsharded=not footprint.gathered)
        base -= (footprint.base - _QUANTIZED_BYTES) * size.linear if plan.model.lora.quantize else 0
    return {"weights": base + footprint.weights * trained, "optimizer": _optimizer(plan, model, footprint)}


def _optimizer(plan: Plan, model: Pretrained, footprint: Footprint) -> float:
    """Returns what the optimizer holds on the rank that holds most.

    Any optimizer but AdamW has a weight's state whole on one rank, and the first rank has the largest weight.
    """
    size, trained = plan.size(model), plan.trained_parameters(model)
    if (state := plan.optimizer_state) is None or not footprint.optimizer:  # in which case it is offloaded
        return footprint.optimizer * trained
    whole = state.total(trained, size.in_layers(trained))
    largest = 0 if plan.model.lora.rank else state.elsewhere * size.head
    return largest + (whole - largest) / footprint.ranks + footprint.optimizer_extra * trained


def _training_state(plan: Plan, policy: Pretrained, requirements: Requirements, can_offload: bool = True) -> Parts:
    """Returns what stays between steps: the policy, its optimizer and moving average, and any reference or critic."""
    footprint = _trainer_footprint(plan, can_offload)
    parts = _weights_and_optimizer(plan, policy, footprint)
    if requirements.has_average:
        parts["average"] = footprint.weights * plan.trained_parameters(policy)
    is_unsharded = plan.processes == 1 and not footprint.gathered
    for role, model in requirements.frozen.items():
        if role not in plan.apart and not (requirements.is_reference_the_start and plan.model.lora.rank):
            parts[role] = _frozen_bytes(plan.size(model), footprint.frozen, is_unsharded)
    for role, model in requirements.trained.items():
        if role not in plan.apart:
            parts[role] = _total(_weights_and_optimizer(plan, model, footprint))
    return parts


def _update(plan: Plan, policy: Pretrained, requirements: Requirements) -> Parts:
    """Returns what an update adds. The policy and the critic are updated in turn, so only the larger counts."""
    models = [policy, *(model for role, model in requirements.trained.items() if role not in plan.apart)]
    footprint, passes = _trainer_footprint(plan), heaviest_passes(plan, requirements)
    return max((_forward_backward(plan, model, footprint, passes) for model in models), key=_total)


def _forward_backward(plan: Plan, model: Pretrained, footprint: Footprint, passes: list[Pass]) -> Parts:
    """Returns what one model needs for the heaviest of these passes."""
    size = plan.size(model)
    # Weights are gathered whole, and their gradient is whole before it is accumulated or sharded.
    in_use, trained = size.head, plan.trained_parameters(model)
    in_layers = size.linear + size.experts
    split_off = in_layers - size.linear / footprint.dims.tensor - size.experts / footprint.dims.expert
    if footprint.gathered:
        in_use += size.parameters - in_layers - size.head + 2 * size.largest_layer * (1 - split_off / (in_layers or 1))
    unreduced = footprint.unreduced * (trained if plan.model.lora.rank else trained - split_off)
    towers = size.tower_linear if footprint.gathered and plan.model.sees_images else 0  # gathered all at once
    whole_gradients = 0 if plan.model.lora.rank else _FP32 * (in_use + towers * plan.model.trains_vision)
    return {
        "gradients": footprint.gradients * trained + unreduced + whole_gradients,
        **max((_activations(plan, size, each, footprint.gathered or _FP32) for each in passes), key=_total),
        "copy of weights": footprint.gathered * (in_use + towers),
    }


def _activations(plan: Plan, size: ModelSize, one: Pass, residual_bytes: int) -> Parts:
    """Returns the peak of one pass. A frozen tower is done before the decoder starts, so only the larger counts."""
    decoder = {"activations": activation_bytes(plan, size, one.tokens, residual_bytes)}
    if plan.model.trains_vision:
        return decoder | {_TOWER: trained_tower_bytes(plan, size, one.images, residual_bytes)}
    return max(decoder, {_TOWER: encoding_bytes(plan, size)}, key=_total)


def _image_cache(plan: Plan) -> float:
    """Returns the host memory in which one process keeps frozen towers' features. Models with one tower share it."""
    if plan.images is None or plan.policy is None or (plan.requirements is None and _has_engines(plan)):
        return 0
    frozen, trained = (plan.requirements.frozen, plan.requirements.trained) if plan.requirements else ({}, {})
    models = [model for role, model in frozen.items() if role not in plan.apart]
    if not (plan.model.trains_vision and plan.requirements):
        models += [plan.policy, *(model for role, model in trained.items() if role not in plan.apart)]
    token_bytes = plan.images.tokens * plan.images.scale * (_trainer_footprint(plan).gathered or _FP32)
    wanted = {id(model.feature_cache): token_bytes * plan.size(model).features_per_token for model in models}
    return sum(min(each, plan.model.image_cache_gb * GB) for each in wanted.values())


def _phases_apart(plan: Plan, requirements: Requirements) -> dict[str, Parts]:
    """Returns a phase for each critic or reference model that has devices of its own."""
    phases = {}
    for role, model in {**requirements.frozen, **requirements.trained}.items():
        if processes := plan.apart.get(role):
            footprint = _footprint(plan, plan.strategy.without_group_sizes(), processes)
            if role in requirements.frozen:
                parts = {role: _frozen_bytes(plan.size(model), footprint.frozen, is_unsharded=processes == 1)}
            else:
                parts = {role: _total(_weights_and_optimizer(plan, model, footprint))}
                parts |= _forward_backward(plan, model, footprint, heaviest_passes(plan, requirements))
            phases[f"{role} apart"] = _process(plan) | parts
    return phases


def _generation_phases(plan: Plan, policy: Pretrained, resident: Parts, rewards: Parts) -> dict[str, Parts]:
    """Returns the phase of generating, and that of sending the new weights to the engines if there are any."""
    # What shares a device with the generator. Asynchronous engines score their own responses.
    beside = resident
    if plan.engines_are_apart:
        beside = _process(plan) | (rewards if plan.is_asynchronous else {})
    size = plan.size(policy)
    if isinstance(plan.generator, HFGeneratorSettings):
        caches = (_hf_cache(plan, plan.generator, size, rollout) for rollout in plan.workload.rollouts)
        engine = max(caches, key=_total) | {"copy of weights": _hf_weight_copy(plan, size)}
    else:
        engine = _vllm_engine(plan, policy, beside)
    sending, receiving = _transfer_buffers(plan, size, engine) if _sends_weights(plan) else (0.0, 0.0)
    if plan.engines_are_apart:
        phases = {"engine": beside | engine | {"transfer buffers": receiving}}
        transfer = {"transfer buffers": sending}
    else:
        phases = {"rollout": beside | engine}
        transfer = _sleeping_engine(plan) | {"copy of weights": engine["copy of weights"]}
        transfer["transfer buffers"] = sending + receiving
    if _sends_weights(plan):
        phases["transfer"] = resident | transfer
    return phases


def _hf_cache(plan: Plan, generator: HFGeneratorSettings, size: ModelSize, rollout: RolloutSize) -> Parts:
    """Returns the KV cache and logits of the largest batch that `generator=hf` decodes. A prompt is cached once."""
    new_tokens = rollout.new_tokens or generator.max_new_tokens
    responses = math.ceil(rollout.prompts / plan.processes) * rollout.samples
    rows, whole = min(generator.max_rows, responses), rollout.prompt_tokens + new_tokens
    wanted = math.ceil(rows / rollout.samples) * rollout.prompt_tokens + rows * new_tokens
    if plan.has_episodes:  # each row continues a context of its own, and finished turns are kept
        wanted = rows * whole + responses * whole
    tokens = max(min(wanted, generator.max_cache_tokens), whole)
    logits = _LOGIT_COPIES * _FP32 * math.ceil(rows * tokens / wanted) * size.head / size.width
    cache = {"KV cache": plan.dtype.itemsize * size.cached_per_token * tokens, "activations": logits}
    cache[_TOWER] = encoding_bytes(plan, size)
    return cache | _recurrent_states(size, rows)


def _recurrent_states(size: ModelSize, rows: float) -> Parts:
    """Returns what a hybrid model's recurrent layers hold for so many rows, which is mostly in fp32."""
    return {"recurrent states": _FP32 * size.state_per_row * rows} if size.state_per_row else {}


def _hf_weight_copy(plan: Plan, size: ModelSize) -> float:
    """Returns the size of the weights that `generator=hf` copies in order to decode.

    A sharded model is gathered. The decoder's linear layers are then cast to bf16 or, on a CPU, laid out anew.
    """
    footprint, itemsize = _trainer_footprint(plan), plan.dtype.itemsize
    gathered = _FP32 if plan.engines_are_apart else footprint.gathered
    is_frozen = plan.requirements is None or plan.model.lora.rank > 0
    stored = gathered or (footprint.base if is_frozen else _FP32)
    is_copied = stored != itemsize or (plan.hardware.is_cpu and itemsize == _FP32)
    linear = size.head + (0 if plan.model.lora.quantize else size.linear - size.tower_linear)
    experts = size.experts if plan.model.lora.rank or stored != itemsize else 0  # merged, or cast
    return gathered * size.parameters + itemsize * (experts + (linear if is_copied else 0))


def _vllm_engine(plan: Plan, policy: Pretrained, beside: Parts) -> Parts:
    """Returns the least that vLLM needs. It fills its share of the device with cache, but one sequence must fit."""
    size, itemsize, generator = plan.size(policy), plan.dtype.itemsize, plan.generator
    share = OWN_MEMORY_SHARE if plan.engines_are_apart else FREE_MEMORY_SHARE
    room = share * (min(plan.capacity, 1e15) - _total(beside))  # an unnamed GPU's capacity is infinite
    gpus = 1 if plan.hardware.is_cpu else generator.gpus_per_engine(policy, int(room), plan.processes_per_node)
    tokens = max(one.prompt_tokens + (one.new_tokens or generator.max_new_tokens) for one in plan.workload.rollouts)
    engine = {
        "copy of weights": itemsize * size.parameters / gpus,
        "KV cache": itemsize * size.cached_per_token * tokens / gpus,
        _TOWER: encoding_bytes(plan, size),
    } | _recurrent_states(size, 1 / gpus)
    reserve = _total(engine) * (1 / share - 1) + _PROCESS_BYTES[plan.hardware.device.type]
    if plan.is_asynchronous and plan.reward_models and not plan.hardware.is_cpu and math.isfinite(plan.capacity):
        # The reward models load after vLLM has taken its whole share, so they must fit into what that leaves.
        taken = getattr(generator, "options", {}).get("gpu_memory_utilization", share) * plan.capacity
        reserve = max(reserve, taken - _total(engine) - beside["process"])
    return engine | {"engine's reserve": reserve}


def _transfer_buffers(plan: Plan, size: ModelSize, engine: Parts) -> tuple[float, float]:
    """Returns the most that sending weights holds on a trainer's device, and receiving them on an engine's."""
    if _sends_only_adapter(plan):
        return min(BUCKET_BYTES, _FP32 * plan.model.lora.rank * size.adapter_per_rank), 0
    itemsize, gathered = plan.dtype.itemsize, _trainer_footprint(plan).gathered
    largest = itemsize * size.head  # the embeddings are the largest single tensor of nearly every model
    layer = itemsize * max(size.head, size.largest_layer)
    # The weights are read a layer at a time, each while the one before is still held, and cast once they are gathered.
    reading = layer + itemsize * size.largest_layer + (gathered * size.head if gathered != itemsize else 0)
    # Each of an engine's GPUs makes its part of a layer anew.
    loading = layer * min(1, engine["copy of weights"] / (itemsize * size.parameters))
    buffer = max(BUCKET_BYTES, largest)
    match plan.generator.transfer_backend(not plan.hardware.is_cpu, not plan.engines_are_apart):
        case "ipc":  # both sides share one buffer, out of which the engine copies
            return reading + buffer, loading + buffer
        case "nccl":  # a chunk ends with the tensor that overfills it; two are in flight, and one is being packed
            return reading + 3 * (buffer + largest), loading + 2 * (buffer + largest)
        case _:
            return reading + min(BUCKET_BYTES, itemsize * size.parameters), loading


def _host_bytes(plan: Plan, offloaded_rewards: float) -> float:
    """Returns what a node needs of host memory: to load or export, or for what it holds in a run if that is more."""
    loaded, held = 0.0, offloaded_rewards + _image_cache(plan)
    if (policy := plan.policy) is not None and (requirements := plan.requirements) is not None:

        def on_device(can_offload: bool) -> float:
            gradients = _trainer_footprint(plan, can_offload).gradients * plan.trained_parameters(policy)
            return _total(_training_state(plan, policy, requirements, can_offload)) + gradients

        loaded = _loading_bytes(plan, policy)
        held += on_device(can_offload=False) - on_device(can_offload=True)
        if _sleeping_engine(plan) and _sends_only_adapter(plan):  # it keeps its weights on the host
            engines = _generation_phases(plan, policy, _training_state(plan, policy, requirements), {})
            held += engines["rollout"]["copy of weights"]
        if plan.saves_in_background is True:  # each rank copies its share of the weights and of Adam's two moments
            models = [policy, *requirements.trained.values()]
            held += (3 + requirements.has_average) * _FP32 * sum(map(plan.trained_parameters, models)) / plan.processes
    return plan.processes_per_node * _PROCESS_BYTES["cpu"] + max(loaded, plan.processes_per_node * held)


def _loading_bytes(plan: Plan, policy: Pretrained) -> float:
    """Returns the host memory that loading or exporting the policy takes on a node.

    One rank probes the embeddings and two layers in fp32, and then each reads a weight at a time. But transformers
    loads the whole of a model that isn't sharded and trains in fp32, and the base that an adapter is merged into.
    """
    size, is_cast = plan.size(policy), plan.model.lora.rank and plan.dtype.itemsize < _FP32
    probed = _FP32 * min(size.parameters, 2 * size.head + 2 * size.largest_layer + size.towers)
    if plan.model.lora.quantize:
        return _FP32 * (size.parameters - size.linear) + _QUANTIZED_BYTES * size.linear + probed
    if policy.is_an_adapter or not (plan.shards_weights or is_cast):
        return _FP32 * size.parameters * (1 if plan.shards_weights else plan.processes_per_node)
    return max(probed, plan.processes_per_node * _FP32 * max(size.head, size.largest_layer))
