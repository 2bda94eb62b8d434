"""`dry_run=true`: all of a run that comes before its weights, and a page on what would follow."""

import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from torch.distributed import HashStore

from rlhf.algorithms.base import AlgorithmSettings, InferenceSettings, RunContext
from rlhf.algorithms.rollouts import prompt_format
from rlhf.cluster.hosts import NodeHosts
from rlhf.cluster.rank_info import RankInfo
from rlhf.cluster.ranks import OneRank
from rlhf.data.shapes.completions import response_of
from rlhf.errors import UserError
from rlhf.kernels.backends import dtype_of
from rlhf.memory.hardware import UNNAMED_GPU, Hardware, named_gpu, this_machine
from rlhf.memory.plan import Plan
from rlhf.models.kernel_choice import kernel_candidates
from rlhf.protocols import Workload
from rlhf.rewards.user_code import forget_user_code
from rlhf.strategies.single import SingleSettings
from rlhf.train import preview
from rlhf.train.checkpoints import Checkpoints
from rlhf.train.disk import disks_of, expect_disk_space
from rlhf.train.hub_sharing import share_hub_answers
from rlhf.train.inference import Mark, Outputs, steps_in_all
from rlhf.train.job import Job
from rlhf.train.memory import expect_room, plan_of
from rlhf.train.preparation import build_context, resume_point
from rlhf.train.progress import ProgressDisplay
from rlhf.train.run_folder import RunFolder
from rlhf.types import Prompt, Response, StepInfo

log = logging.getLogger(__name__)


def dry_run(job: Job) -> None:
    """It fills the caches of data and of configurations, and writes nothing else. Faults wait for the page's end."""
    forget_user_code()
    ranks, faults = OneRank(RankInfo(), HashStore(), stall_minutes=math.inf), list[str]()
    hardware, generator = _hardware(job, ranks.device), job.generator
    folder = RunFolder(Path(job.output_dir).expanduser(), has_adapter=job.model.lora.rank > 0)
    with _noting(faults):
        job.cluster.check()
    with _noting(faults):
        generator = generator.chosen(hardware.device)
    with _noting(faults):
        dtype = dtype_of(job.strategy.precision, hardware.has_bf16)
        kernel_candidates(job.model.kernels.model_dump(), hardware.device, dtype)
    with _noting(faults):
        _expect_writable(folder.path)
    share_hub_answers(job, ranks)
    with ExitStack() as resources:
        progress, strategy = ProgressDisplay(ranks.note, is_shown=True), SingleSettings(precision="fp32")
        context = build_context(job, strategy, ranks, progress, folder, resources, generator, NodeHosts(ranks))
        workload, steps = _work(job, context, folder, resources, faults)
        plan = plan_of(job, context, workload, hardware, job.processes)
        _show([f"Dry run for {job.output_dir}"])
        _show(preview.lengths(workload.sets))
        _show(preview.examples(workload.rows, plan.policy.tokenizer if plan.policy else None))
        with _noting(faults):
            _try_rewards(job, context, workload, steps)
        _show(_summary(job, plan, steps))
        _show(preview.memory(plan))
        with _noting(faults):
            expect_room(plan, job.memory.check)
        if isinstance(job.algorithm, AlgorithmSettings):
            disks = disks_of(job, job.algorithm, context.pretrained, folder, steps)
            _show(preview.disk(disks))
            with _noting(faults):
                expect_disk_space(disks, job.memory.check and not _is_for_another_machine(job))
            with _noting(faults):
                if job.algorithm.generates:
                    generator.check_transfer(hardware.device, is_shared=not job.engines_are_apart)
    if faults:
        raise UserError("\n".join(faults))
    if math.isinf(plan.capacity):
        log.warning("To learn whether that fits, name the cluster's GPU, as in memory.hardware=h100.")
    log.info("The dry run found no fault.")


@contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        faults.append(str(error))


def _show(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(["", *lines]).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _hardware(job: Job, device: torch.device) -> Hardware:
    """A cluster's GPUs needn't be like this machine's."""
    if job.memory.hardware:
        return named_gpu(job.memory.hardware)
    if (gpus := getattr(job.cluster, "gpus_per_node", None)) is None:
        return this_machine(device)
    return UNNAMED_GPU if gpus else this_machine(torch.device("cpu"))


def _is_for_another_machine(job: Job) -> bool:
    """Such a run may have another disk too, so a lack of space here is no fault."""
    hardware = job.memory.hardware, job.memory.gigabytes, getattr(job.cluster, "gpus_per_node", None)
    return any(each is not None for each in hardware)


def _expect_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"output_dir: {nearest} is no folder that you can write to. Give another.")


def _work(
    job: Job, context: RunContext, folder: RunFolder, resources: ExitStack, faults: list[str]
) -> tuple[Workload, int]:
    """And its steps."""
    if isinstance(job.algorithm, InferenceSettings):
        work = job.algorithm.inference(context, resources)
        mark = Mark()
        with _noting(faults):
            if (mark := Outputs(folder, job.identity(work.fingerprint)).written(job.checkpoint.allow_changes)).rows:
                log.info("The run would resume after row %d.", mark.rows)
        return work.workload(), steps_in_all(mark, len(work), job.train.batch_size, job.train.steps)
    source = resources.enter_context(closing(job.algorithm.source(context)))
    steps = job.train.length(source.steps_per_epoch)
    identity = job.identity(source.fingerprint)
    checkpoints = Checkpoints(folder.checkpoints, job.checkpoint, identity, lambda *_: None, context.ranks)
    with _noting(faults):
        if position := resume_point(job, steps, folder, checkpoints):
            log.info("The run would resume after step %d.", position.step)
    with _noting(faults):
        job.algorithm.trial(context)
    return source.workload(steps), steps


def _try_rewards(job: Job, context: RunContext, workload: Workload, steps: int) -> None:
    if workload.rewards is not None and (responses := _trial_responses(job, context, workload)):
        _show(preview.scores(list(job.reward), responses, workload.rewards.trial(responses, StepInfo(0, steps))))


def _trial_responses(job: Job, context: RunContext, workload: Workload) -> list[Response]:
    """A completion of the data's if they are to be scored, else one that gives the label and one that doesn't."""
    form = prompt_format(context) if getattr(job.algorithm, "tokenize", True) else None
    if not workload.rollouts:
        given = next(([row] for row in workload.rows if row[1] is not None), [])
        return [response_of(prompt, text, form) for prompt, text in given]
    row = workload.rows[len(workload.rows) // 2]
    prompt = row if isinstance(row, Prompt) else row[0]
    answer = str(0 if prompt.label is None else prompt.label).rpartition("####")[2].strip()
    return [response_of(prompt, text, form) for text in (f"The answer is \\boxed{{{answer}}}.", "I can't say.")]


def _summary(job: Job, plan: Plan, steps: int) -> Iterator[str]:
    yield "Run"
    if plan.policy is not None:
        trained = f", of which {plan.trained_parameters(plan.policy):,.0f} are trained" if plan.requirements else ""
        adapter = plan.trained_parameters(plan.policy) if job.model.lora.rank else 0
        yield f"  {job.model.path} has {plan.policy.size.parameters + adapter:,.0f} parameters{trained}."
    responses = [f"with {_counted(rollout.samples, 'response')} each" for rollout in plan.workload.rollouts[:1]]
    rows = min(job.train.batch_size, len(plan.workload.sets["train"].lengths))
    yield "  " + ", ".join([f"{_counted(steps, 'step')} of {_counted(rows, 'row')}", *responses]) + "."
    chosen = [f"strategy={job.strategy.chosen(plan.processes).name}"] * (plan.requirements is not None)
    chosen += [f"generator={plan.generator.name}"] * bool(plan.workload.rollouts)
    yield "  " + ", ".join([_counted(plan.processes, "process", "es"), *chosen]) + "."


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
