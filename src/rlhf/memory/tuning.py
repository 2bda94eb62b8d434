"""Makes the choices that a user has left open, and that spend a GPU's spare memory on speed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlhf.memory.estimate import estimate
from rlhf.memory.plan import Plan
from rlhf.strategies.fsdp import FSDPSettings

_SHARE = 0.8  # of the memory; nobody has asked for these gains, so they leave room for an error of the estimate


def tuned(plan: Plan) -> Plan:
    """Returns the plan with each of the faster choices that still fits, the most valuable first."""
    if plan.hardware.is_cpu or plan.requirements is None or plan.capacity == float("inf"):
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
