"""Holds a job's estimated memory against its hardware's."""

import logging
import os

from rlhf.algorithms.base import AlgorithmSettings, RunContext
from rlhf.errors import UserError
from rlhf.memory.advice import ROOMY, advice
from rlhf.memory.estimate import estimate
from rlhf.memory.hardware import Hardware, in_gigabytes, this_machine
from rlhf.memory.plan import Plan, RewardModel
from rlhf.models.classifier import ClassifierConfig
from rlhf.protocols import Workload
from rlhf.rewards.model import ModelRewardSettings
from rlhf.strategies.ddp import DDPSettings
from rlhf.train.job import Job

log = logging.getLogger(__name__)


def plan_of(job: Job, context: RunContext, workload: Workload, hardware: Hardware, processes: int) -> Plan:
    algorithm, nodes = job.algorithm, getattr(job.cluster, "nodes", 0)
    requirements = algorithm.requirements(context.pretrained) if isinstance(algorithm, AlgorithmSettings) else None
    per_node = processes // nodes if nodes else min(processes, int(os.environ.get("LOCAL_WORLD_SIZE", processes)))
    return Plan(
        hardware=job.memory.limited(hardware),
        nodes=processes // per_node,
        processes_per_node=per_node,
        can_add_nodes=nodes > 0,
        apart=job.cluster.roles_apart,
        strategy=job.strategy if requirements else DDPSettings(precision=job.strategy.precision, context_parallel=1),
        model=job.model,
        policy=context.pretrained if requirements or workload.rollouts else None,
        requirements=requirements,
        reward_models={
            name: RewardModel(
                ClassifierConfig(f"reward.{name}", entry.path, entry.revision).count_parameters(),
                *(entry.precision, entry.offload),
            )
            for name, entry in job.reward.items()
            if isinstance(entry, ModelRewardSettings)
        },
        generator=context.generator,
        engines_are_apart=job.engines_are_apart,
        is_asynchronous=isinstance(algorithm, AlgorithmSettings) and algorithm.is_asynchronous,
        batch_size=job.train.batch_size,
        micro_batch_tokens=job.train.micro_batch_tokens,
        workload=workload,
    )


def check_memory(job: Job, context: RunContext, workload: Workload) -> None:
    """For a real run, on the device that it has."""
    hardware = this_machine(context.ranks.device)
    if job.memory.hardware and hardware.is_cpu:
        log.warning("memory.hardware is for dry runs. This run is on %s.", hardware.name)
    if job.memory.check:
        expect_room(plan_of(job, context, workload, hardware, context.ranks.size), is_binding=True)


def expect_room(plan: Plan, is_binding: bool) -> None:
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
