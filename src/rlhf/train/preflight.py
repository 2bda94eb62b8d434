"""Describes a job to the estimates of memory and disk, so that one that can't fit is refused before it starts."""

import copy
import logging
import os
from dataclasses import replace
from typing import Any

from rlhf import durable
from rlhf.algorithms.base import AlgorithmSettings, RunContext
from rlhf.errors import UserError
from rlhf.memory.advice import expect_to_fit
from rlhf.memory.hardware import Hardware, this_machine
from rlhf.memory.images import ImageLoad
from rlhf.memory.plan import Plan, RewardModel
from rlhf.memory.tuning import tuned, warn_of_idle_engines
from rlhf.models.classifier import ClassifierConfig
from rlhf.models.expert_parallel import expect_divisible_experts
from rlhf.models.pretrained import Pretrained
from rlhf.models.tensor_parallel import split_blocks
from rlhf.protocols import Workload
from rlhf.rewards.model import ModelRewardSettings
from rlhf.storage.disk_space import (
    Disk,
    DiskPlan,
    bytes_in,
    checkpoint_bytes,
    export_bytes,
    free_bytes,
    nearest_existing,
)
from rlhf.storage.run_folder import RunFolder
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.ddp import DDPSettings
from rlhf.strategies.whole_weights import measure_state
from rlhf.train.job import Job

log = logging.getLogger(__name__)


def plan_memory(job: Job, context: RunContext, workload: Workload, hardware: Hardware, processes: int) -> Plan:
    algorithm, nodes = job.algorithm, getattr(job.cluster, "nodes", 0)
    requirements = algorithm.requirements(context.pretrained) if isinstance(algorithm, AlgorithmSettings) else None
    if requirements is not None:
        context.pretrained.expect_trainable()
    per_node = processes // nodes if nodes else min(processes, int(os.environ.get("LOCAL_WORLD_SIZE", processes)))
    policy = context.pretrained if requirements or workload.rollouts else None
    return Plan(
        hardware=job.memory.limited(hardware),
        nodes=processes // per_node,
        processes_per_node=per_node,
        can_add_nodes=nodes > 0,
        apart=job.cluster.roles_apart,
        strategy=job.strategy if requirements else DDPSettings(precision=job.strategy.precision, context_parallel=1),
        optimizer_state=measure_state(job.optimizer) if requirements and not job.optimizer.updates_shards else None,
        model=job.model,
        policy=policy,
        requirements=requirements,
        reward_models={
            name: RewardModel(
                ClassifierConfig(
                    f"reward.{name}", entry.path, entry.revision, entry.trust_remote_code
                ).count_parameters(),
                *(entry.precision, entry.offload),
            )
            for name, entry in job.reward.items()
            if isinstance(entry, ModelRewardSettings)
        },
        generator=context.generator,
        has_episodes=context.has_episodes,
        engines_are_apart=job.engines_are_apart,
        is_asynchronous=isinstance(algorithm, AlgorithmSettings) and algorithm.is_asynchronous,
        batch_size=job.train.batch_size,
        micro_batch_tokens=job.train.micro_batch_tokens,
        saves_in_background=job.checkpoint.background,
        workload=workload,
        images=None if policy is None else ImageLoad.of(workload, policy),
    )


def check_memory(job: Job, context: RunContext, workload: Workload, may_tune: bool) -> tuple[StrategySettings, bool]:
    """Refuses a real run that won't fit on its device. Returns its strategy, and whether it saves in the background."""
    hardware, processes = this_machine(context.ranks.device), context.ranks.size
    if job.memory.hardware and hardware.is_cpu:
        log.warning("memory.hardware is for dry runs. This run is on %s.", hardware.name)
    expect_splittable(job, context)
    if not job.memory.check:
        return job.strategy.chosen(processes), job.checkpoint.background is True
    expect_to_fit(plan := plan_memory(job, context, workload, hardware, processes), is_binding=True)
    warn_of_idle_engines(plan)
    plan = tuned(plan) if may_tune else plan
    return plan.strategy.chosen(processes), plan.saves_in_background is True


def expect_splittable(job: Job, context: RunContext) -> None:
    """Refuses tensor or expert parallelism that a model's form doesn't allow, for which no weights are needed."""
    dims = job.strategy.dims
    if not isinstance(job.algorithm, AlgorithmSettings) or dims.tensor == dims.expert == 1:
        return
    policy, needs = context.pretrained, job.algorithm.requirements(context.pretrained)
    others = [model for role, model in {**needs.frozen, **needs.trained}.items() if role not in job.cluster.roles_apart]
    if dims.expert > 1 and not policy.size.experts:
        raise UserError(f"strategy.expert_parallel: {job.given_model_path} has no experts. Remove the setting.")
    for model in [policy, *others]:
        network = model.meta_network(copy.deepcopy(model.config))
        if dims.tensor > 1:
            split_blocks(network, dims.tensor)
        if dims.expert > 1:
            expect_divisible_experts(network, dims.expert)


def plan_disks(
    job: Job, algorithm: AlgorithmSettings[Any], policy: Pretrained, folder: RunFolder, steps: int
) -> list[Disk]:
    """Returns what the run needs of each disk. There are two where checkpoints/ links to another file system."""
    described = policy, algorithm.requirements(policy), algorithm.heads in ("scores", "steps")
    numbers = ((path.name.removeprefix("step-"), path) for path in folder.checkpoints.glob("step-*"))
    saved = dict(sorted((int(number), path) for number, path in numbers if number.isdecimal()))
    steps_done, settings = max(saved, default=0), job.checkpoint
    is_exported = steps_done >= steps and folder.model.exists()
    plan = DiskPlan(
        checkpoint=checkpoint_bytes(*described, measure_state(job.optimizer)),
        export=0 if is_exported else export_bytes(*described, job.model.save_dtype),
        existing=tuple(bytes_in([path]) for path in saved.values()),
        steps_done=steps_done,
        steps=steps,
        every=settings.every,
        saves_by_time=settings.every_minutes is not None,
        keep=settings.keep,
        keeps_best=settings.keep_best is not None,
    )
    in_bf16 = min(plan.export, export_bytes(*described, "bf16"))
    # What a killed run left half-written is deleted before its like is written again.
    leftovers = bytes_in(folder.checkpoints.glob(f"step-*{durable.PARTIAL}"))
    model_leftovers = bytes_in(folder.path.glob(f"{folder.model.name}{durable.PARTIAL}"))
    if nearest_existing(folder.checkpoints).stat().st_dev == nearest_existing(folder.path).stat().st_dev:
        return [Disk(folder.path, free_bytes(folder.path) + leftovers + model_leftovers, plan, in_bf16)]
    return [
        Disk(folder.checkpoints, free_bytes(folder.checkpoints) + leftovers, replace(plan, export=0), 0),
        Disk(folder.path, free_bytes(folder.path) + model_leftovers, replace(plan, checkpoint=0, existing=()), in_bf16),
    ]
