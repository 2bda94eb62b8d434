"""Keeps GPUs busy: spends their spare memory on speed, and warns of a step that gives them too little to do."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlhf.memory.estimate import estimate
from rlhf.memory.plan import Plan
from rlhf.rollout.engine_pool import OWN_MEMORY_SHARE
from rlhf.strategies.fsdp import FSDPSettings

log = logging.getLogger(__name__)

_FEWEST_RESPONSES = 32  # of an engine, whose decoding step reads all weights however few rows it has
_SHARE = 0.8  # of the memory; nobody has asked for these gains, so they leave room for an error of the estimate


def tuned(plan: Plan) -> Plan:
    """Returns the plan with each of the faster choices that still fits, the most valuable first."""
    if plan.hardware.is_cpu or plan.requirements is None or math.isinf(plan.capacity):
        return plan
    for keys in _faster_strategies(plan):
        plan = _if_it_fits(plan, replace(plan, strategy=plan.strategy.model_copy(update=keys)))
    return _if_it_fits(plan, replace(plan, saves_in_background=True)) if plan.saves_in_background == "auto" else plan


def _faster_strategies(plan: Plan) -> Iterator[dict[str, Any]]:
    if not isinstance(strategy := plan.strategy, FSDPSettings) or plan.processes == 1:
        return
    splits_a_node = not any(plan.processes_per_node % size for size in (strategy.dims.tensor, strategy.dims.expert))
    if strategy.shard_size is None and plan.nodes > 1 and splits_a_node:
        yield {"shard_size": plan.processes_per_node}
    if strategy.sync_gradients == "auto":
        yield {"sync_gradients": "update"}


def _if_it_fits(plan: Plan, faster: Plan) -> Plan:
    return plan if estimate(faster).excess(faster, _SHARE) else faster


def warn_of_idle_engines(plan: Plan) -> None:
    """Warns if a step's responses are spread so thinly over GPUs that fewer would generate them about as fast."""
    if plan.hardware.is_cpu or plan.policy is None or plan.requirements is None or not plan.workload.rollouts:
        return
    room, step = int(OWN_MEMORY_SHARE * min(plan.capacity, 1e15)), plan.workload.rollouts[0]
    gpus = plan.generator.gpus_per_engine(plan.policy, room, plan.processes_per_node)
    engines, responses = plan.generator.engines or plan.processes // gpus, step.prompts * step.samples
    if engines > 1 and responses < _FEWEST_RESPONSES * engines:
        log.warning(
            "A step has only %d responses for %d engines, which leaves their GPUs mostly idle. For %d each, "
            "set train.batch_size=%d, or use fewer GPUs.",
            *(responses, engines, _FEWEST_RESPONSES, math.ceil(_FEWEST_RESPONSES * engines / step.samples)),
        )
