"""What the heaviest pass of an update keeps for its backward pass."""

import math
from collections.abc import Iterable, Iterator

from rlhf.algorithms.base import Requirements
from rlhf.kernels.backends import REFERENCE, why_unavailable
from rlhf.memory.plan import Plan
from rlhf.models.micro_batches import pass_limits
from rlhf.models.packing import micro_batches, row_length
from rlhf.models.recompute import MOST_KEPT, recomputation_for
from rlhf.models.size import ModelSize
from rlhf.types import Branch, Example, Group, Prompt

_PASSES_TRIED = 4


def pass_lengths(plan: Plan, requirements: Requirements) -> list[int]:
    """Tokens on a device, in passes of the longest rows and of rows of all lengths. Responses run to their limit."""
    sharers = plan.strategy.chosen(plan.processes).ranks_per_sequence
    most, fill = pass_limits(plan.micro_batch_tokens, plan.hardware.device, sharers)
    rows, shares = plan.workload.rows, plan.processes // sharers * requirements.mini_batches
    count = math.ceil(min(plan.batch_size, len(rows)) / shares)
    passes = []
    for places in (range(count), range(0, len(rows), len(rows) // count)[:count]):
        groups = (group for place in places for group in _groups(rows[place], plan, requirements))
        passes += micro_batches(list(_filling(groups, _PASSES_TRIED * most)), most, fill, requirements.splits_groups)
    documents = plan.workload.documents[: math.ceil(requirements.documents * sharers / plan.processes)]
    passes += micro_batches([group for document in documents for group in document.groups], most, fill)
    return [math.ceil(row_length(one) / sharers) for one in passes]


def _groups(row: Example | Prompt, plan: Plan, requirements: Requirements) -> list[Group]:
    if isinstance(row, Example):
        return row.groups
    responses = requirements.kept_responses or plan.workload.rollouts[0].samples
    if requirements.splits_groups:
        responses = min(responses, math.ceil(plan.batch_size * responses / requirements.mini_batches))
    return [Group(row.token_ids, [Branch([0] * plan.generator.max_new_tokens)] * responses)]


def _filling(groups: Iterable[Group], tokens: int) -> Iterator[Group]:
    for group in groups:
        yield group
        if (tokens := tokens - row_length([group])) <= 0:
            return


def activation_bytes(plan: Plan, size: ModelSize, tokens: int, residual_bytes: int) -> float:
    """A layer's outputs are about as many as its weights over its width, since most matrices have that for one side."""
    each, device = plan.dtype.itemsize, plan.hardware.device
    stream, inner = size.layers * size.width, size.active / size.width
    whole = each * (inner + 3 * stream) + 2 * residual_bytes * stream
    if plan.model.kernels.layers == REFERENCE or (
        device.type != "cpu" and why_unavailable("liger", device, plan.dtype)
    ):
        whole += each * inner / 3 + 12 * stream
    if plan.model.lora.rank and device.type == "cpu":
        whole += each * inner  # an adapter's small saved tensors split the heap's holes that its outputs could reuse
    recomputation = recomputation_for(plan.model.gradient_checkpointing, device, is_packed=True)
    if not recomputation or (recomputation == "long" and tokens * stream <= MOST_KEPT):
        return tokens * whole
    products = each * (2 * inner / 3 + 3 * stream) if recomputation == "selective" else 0
    return tokens * (products + residual_bytes * stream + 2 * whole / size.layers)
