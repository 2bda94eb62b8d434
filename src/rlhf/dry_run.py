"""`dry_run=true` does all that a run does before it loads weights, and prints a page on what would follow."""

import itertools
import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.distributed import HashStore
from transformers import PreTrainedTokenizerBase

from rlhf.algorithms.base import AlgorithmSettings, InferenceSettings, RunContext
from rlhf.cluster.rank_info import RankInfo
from rlhf.cluster.ranks import OneRank
from rlhf.data.chat import detokenize
from rlhf.data.shapes.completions import response_of
from rlhf.errors import UserError
from rlhf.images.image import Image, measured
from rlhf.kernels.backends import dtype_of
from rlhf.memory.advice import expect_to_fit
from rlhf.memory.estimate import estimate
from rlhf.memory.hardware import GB, UNNAMED_GPU, Hardware, in_gigabytes, named_gpu, this_machine
from rlhf.memory.images import images_of, sampled_images
from rlhf.memory.plan import Plan
from rlhf.memory.tuning import tuned, warn_of_idle_engines
from rlhf.models.kernel_choice import kernel_candidates
from rlhf.protocols import Rows, Workload
from rlhf.storage.disk_space import Disk, expect_disk_space
from rlhf.storage.run_folder import RunFolder
from rlhf.strategies.single import SingleSettings
from rlhf.train.callbacks import Callbacks
from rlhf.train.checkpoints import Checkpoints
from rlhf.train.inference import Outputs, Written, steps_in_all
from rlhf.train.job import Job
from rlhf.train.preflight import expect_splittable, plan_disks, plan_memory
from rlhf.train.preparation import build_context, resume_point, share_hub_answers, with_resolved_model
from rlhf.train.progress import ProgressDisplay
from rlhf.types import Branch, Example, Prompt, Response, Scores, StepInfo
from rlhf.user_code.loading import forget_user_code

log = logging.getLogger(__name__)

_PERCENTILES = {"least": 0, "50%": 50, "90%": 90, "99%": 99, "most": 100}
_CHARACTERS_SHOWN = 600  # of a stretch of text
_PARTS_FIRST = ("process", "weights", "gradients", "optimizer", "activations")
_IMAGES_SHOWN = 4  # of a row


def dry_run(job: Job) -> None:
    """Prints the page, and then raises any faults that it met. It fills the caches, and writes nothing else."""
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
    job = with_resolved_model(job, folder, ranks)
    with ExitStack() as cleanup:
        progress, strategy = ProgressDisplay(ranks.note, is_shown=True), SingleSettings(precision="fp32")
        context = build_context(job, strategy, ranks, progress, folder, cleanup, generator)
        workload, steps = _workload_and_steps(job, context, folder, faults)
        with _noting(faults):
            expect_splittable(job, context)
        plan = plan_memory(job, context, workload, hardware, job.processes)
        plan = tuned(plan) if job.memory.check else plan
        _show([f"Dry run for {job.output_dir}"])
        _show(_lengths_section(workload.sets))
        if any(sample := sampled_images(workload.rows)):
            _show(_images_section(sample, len(workload.rows), plan))
        _show(_examples_section(workload.rows, plan.policy.tokenizer if plan.policy else None))
        with _noting(faults):
            _try_rewards(job, context, workload, steps)
        _show(_summary(job, plan, steps))
        _show(_memory_section(plan))
        warn_of_idle_engines(plan)
        with _noting(faults):
            expect_to_fit(plan, job.memory.check)
        if isinstance(job.algorithm, AlgorithmSettings):
            disks = plan_disks(job, job.algorithm, context.pretrained, folder, steps)
            _show(_disk_section(disks))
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
    """Returns the hardware that the run would have, which on a cluster needn't be like this machine's."""
    if job.memory.hardware:
        return named_gpu(job.memory.hardware)
    if (gpus := getattr(job.cluster, "gpus_per_node", None)) is None:
        return this_machine(device)
    return UNNAMED_GPU if gpus else this_machine(torch.device("cpu"))


def _is_for_another_machine(job: Job) -> bool:
    """Says whether the run is meant for other hardware, in which case a lack of disk space here is no fault."""
    hardware = job.memory.hardware, job.memory.gigabytes, getattr(job.cluster, "gpus_per_node", None)
    return any(each is not None for each in hardware)


def _expect_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"output_dir: {nearest} is no folder that you can write to. Give another.")


def _workload_and_steps(job: Job, context: RunContext, folder: RunFolder, faults: list[str]) -> tuple[Workload, int]:
    """Prepares the data as the run would, and logs where the run would resume."""
    if isinstance(job.algorithm, InferenceSettings):
        work = job.algorithm.inference(context)
        written = Written()
        with _noting(faults):
            if (
                written := Outputs(folder, job.identity(work.fingerprint)).read_progress(job.checkpoint.allow_changes)
            ).rows:
                log.info("The run would resume after row %d.", written.rows)
        batch_size = job.algorithm.rows_per_step(job.train.batch_size, len(work))
        return work.workload(), steps_in_all(written, len(work), batch_size, job.train.steps)
    source = job.algorithm.source(context)
    steps = job.train.length(source.order.steps_per_epoch)
    identity = job.identity(source.fingerprint)
    checkpoints = Checkpoints(folder.checkpoints, job.checkpoint, identity, lambda *_: None, context.ranks)
    with _noting(faults):
        if position := resume_point(job, steps, folder, checkpoints):
            log.info("The run would resume after step %d.", position.step)
    with _noting(faults):
        job.algorithm.trial(context)
    with _noting(faults):
        Callbacks(job.callbacks)
    with _noting(faults):
        if job.hub.repo:
            job.hub.expect_token()
    return source.workload(steps), steps


def _try_rewards(job: Job, context: RunContext, workload: Workload, steps: int) -> None:
    if job.reward and workload.rewards is not None and (responses := _trial_responses(job, context, workload)):
        _show(_scores_section(list(job.reward), responses, workload.rewards.trial(responses, StepInfo(0, steps))))


def _trial_responses(job: Job, context: RunContext, workload: Workload) -> list[Response]:
    """Returns a completion from the data if those are scored, or else one with the label and one without."""
    form = context.prompt_format() if getattr(job.algorithm, "tokenize", True) else None
    if not workload.rollouts:
        given = next(([row] for row in workload.rows if row[1] is not None), [])
        return [response_of(prompt, text, form) for prompt, text in given]
    row = workload.rows[len(workload.rows) // 2]
    if not images_of(row) and images_of(workload.rows[0]):  # a reward that looks at images is tried on one
        row = workload.rows[0]
    prompt = row if isinstance(row, Prompt) else row[0]
    answer = str(0 if prompt.label is None else prompt.label).rpartition("####")[2].strip()
    return [response_of(prompt, text, form) for text in (f"The answer is \\boxed{{{answer}}}.", "I can't say.")]


def _summary(job: Job, plan: Plan, steps: int) -> Iterator[str]:
    yield "Run"
    if plan.policy is not None:
        trained = f", of which {plan.trained_parameters(plan.policy):,.0f} are trained" if plan.requirements else ""
        adapter = plan.trained_parameters(plan.policy) if job.model.lora.rank else 0
        yield f"  {job.given_model_path} has {plan.policy.size.parameters + adapter:,.0f} parameters{trained}."
    responses = [f"with {_counted(rollout.samples, 'response')} each" for rollout in plan.workload.rollouts[:1]]
    train = plan.workload.sets.get("train")  # `evaluate` has none, and takes all its rows at once
    rows = len(plan.workload.rows) if train is None else min(job.train.batch_size, len(train.lengths))
    yield "  " + ", ".join([f"{_counted(steps, 'step')} of {_counted(rows, 'row')}", *responses]) + "."
    chosen = [f"strategy={job.strategy.chosen(plan.processes).name}"] * (plan.requirements is not None)
    chosen += [
        f"strategy.{key}={value}"
        for key, value in plan.strategy
        if value != getattr(job.strategy, key, value) and plan.requirements
    ]
    chosen += [f"generator={plan.generator.name}"] * bool(plan.workload.rollouts)
    yield "  " + ", ".join([_counted(plan.processes, "process", "es"), *chosen]) + "."


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()


def _lengths_section(sets: Mapping[str, Rows]) -> Iterator[str]:
    yield "Data, with the rows' lengths in tokens"
    table = [["", "rows", "dropped", *_PERCENTILES]]
    for name, rows in sets.items():
        table.append([name, f"{len(rows.lengths):,}", f"{rows.dropped:,}", *_percentiles(rows.lengths)])
    yield from _table(table)


def _percentiles(counts: ArrayLike) -> list[str]:
    points = np.percentile(np.asarray(counts), list(_PERCENTILES.values()), method="inverted_cdf")
    return [f"{round(point):,}" for point in points]


def _images_section(sample: Sequence[Sequence[Image]], rows: int, plan: Plan) -> Iterator[str]:
    """Counts the images in `sample`, which has those of some of the run's `rows`."""
    yield f"Images, in {f'a sample of {len(sample):,} of ' * (len(sample) < rows)}this run's {_counted(rows, 'row')}"
    images = [image for row in sample for image in row]
    counts: dict[str, Sequence[float]] = {"images in a row": [len(row) for row in sample]}
    if all(image.tokens for image in images):
        counts["their tokens in a row"] = [sum(measured(image).count for image in row) for row in sample]
        counts["tokens of an image"] = [measured(image).count for image in images]
    if plan.images is not None:
        counts["patches of an image"] = [plan.images.patches(image) for image in images]
    yield from _table([["", *_PERCENTILES], *([name, *_percentiles(each)] for name, each in counts.items())])


def _examples_section(rows: Sequence[Any], tokenizer: PreTrainedTokenizerBase | None) -> Iterator[str]:
    """Shows the median, shortest and longest of `rows`, which come longest first."""
    yield "Rows of this run" + (", with the trained tokens in [[ ]]" if isinstance(rows[0], Example) else "")
    for place, title in {len(rows) // 2: "median", len(rows) - 1: "shortest", 0: "longest"}.items():
        if isinstance(row := rows[place], Example):
            assert tokenizer is not None
            yield f"  The {title}: {_shown(row.origin)}"
            for group in row.groups:
                yield f"    prompt    {_spelt(group.prompt_ids, tokenizer)}"
                yield from (f"    reply     {_marked(branch, tokenizer)}" for branch in group.branches)
        else:
            prompt, completion = (row, None) if isinstance(row, Prompt) else row
            yield f"  The {title}: {_shown(prompt.origin)}"
            parts = {"prompt": prompt.text, "reply": completion, "label": prompt.label}
            yield from (f"    {name:<9} {_shown(str(part))}" for name, part in parts.items() if part is not None)
        yield from (f"    image     {_described(image)}" for image in images_of(row)[:_IMAGES_SHOWN])
        if more := len(images_of(row)[_IMAGES_SHOWN:]):
            yield f"              and {more} more"


def _described(image: Image) -> str:
    tokens = f", {_counted(image.tokens.count, 'token')}" if image.tokens else ""
    return f"{_shown(str(image.path))}: {image.size[0]} x {image.size[1]} pixels{tokens}"


def _spelt(token_ids: Iterable[int], tokenizer: PreTrainedTokenizerBase) -> str:
    """Decodes token ids, with a count in the place of each stretch of an image's tokens."""
    stretches = (list(stretch) for _, stretch in itertools.groupby(token_ids, lambda each: min(each, 0)))
    return _shown(
        "".join(
            f"<{len(ids)} image tokens>" if ids[0] < 0 else detokenize(tokenizer, ids, keep_special_tokens=True)
            for ids in stretches
        )
    )


def _marked(branch: Branch, tokenizer: PreTrainedTokenizerBase) -> str:
    mask = [True] * len(branch.token_ids) if branch.mask is None else branch.mask.tolist()
    tokens = zip(branch.token_ids.tolist(), mask, strict=True)
    stretches = []
    for is_trained, stretch in itertools.groupby(tokens, lambda token: token[1]):
        text = _spelt((token_id for token_id, _ in stretch), tokenizer)
        stretches.append(f"[[{text}]]" if is_trained else text)
    return "".join(stretches) + (f"  labels {_shown(str(list(branch.labels)))}" if branch.labels else "")


def _shown(text: str) -> str:
    """Shortens a text to one line, with nothing in it that a terminal would act on."""
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[: _CHARACTERS_SHOWN // 2]} ... {text[-_CHARACTERS_SHOWN // 2 :]}"
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def _scores_section(names: Sequence[str], responses: Sequence[Response], found: Mapping[str, Scores]) -> Iterator[str]:
    yield f"Rewards, tried on {_shown(responses[0].prompt.origin)}"
    table = [["", *(f'"{_shown(response.text[:40])}"' for response in responses)]]
    for name in dict.fromkeys([*names, *found]):
        values = found[name].values if name in found else ["not called"] * len(responses)
        table.append([name, *(f"{value:g}" if isinstance(value, float) else str(value) for value in values)])
    yield from _table(table)


def _memory_section(plan: Plan) -> Iterator[str]:
    needs, dtype = estimate(plan), str(plan.dtype).removeprefix("torch.")
    limit = f", which has {in_gigabytes(plan.capacity)}" if math.isfinite(plan.capacity) else ""
    yield f"Memory in GB for each process, computing in {dtype} on {plan.hardware.name}{limit}"
    phases = needs.phases.values()
    used = [name for parts in phases for name, size in parts.items() if size]
    names = dict.fromkeys([*(name for name in _PARTS_FIRST if name in used), *used])
    table = [[name, *(f"{parts[name] / GB:.2f}" if parts.get(name) else "" for parts in phases)] for name in names]
    totals = ["total", *(f"{sum(parts.values()) / GB:.2f}" for parts in phases)]
    yield from _table([["", *needs.phases], *table, totals])
    if plan.requirements is not None and not plan.hardware.is_cpu:
        cache = ", cache images" * (plan.images is not None)
        yield f"  A node needs {in_gigabytes(needs.host)} GB of host memory to load, offload{cache}, save and export."


def _disk_section(disks: Sequence[Disk]) -> Iterator[str]:
    for each in disks:
        plan = each.plan
        free = f", where {in_gigabytes(each.free)} are free" if math.isfinite(each.free) else ""
        yield f"Disk in GB for {each.path}{free}"
        sizes = {
            "one checkpoint": plan.checkpoint,
            "exported model": plan.export,
            "checkpoints there already": sum(plan.existing),
            "free space needed, at least": plan.least,
            "free space needed, at most": plan.most,
        }
        yield from _table([[name, f"{size / GB:.2f}"] for name, size in sizes.items() if size or "needed" in name])
