"""Estimates the activations that a micro-batch keeps for its backward pass."""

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

_MICRO_BATCHES_TRIED = 4


def micro_batch_lengths(plan: Plan, requirements: Requirements) -> list[int]:
    """Packs the run's heaviest rows as an update would, and returns each micro-batch's tokens on one device."""
    context_ranks = plan.strategy.chosen(plan.processes).ranks_per_sequence
    max_tokens, fill = pass_limits(plan.micro_batch_tokens, plan.hardware.device, context_ranks)
    rows, splits = plan.workload.rows, plan.processes // context_ranks * requirements.mini_batches
    count = math.ceil(min(plan.batch_size, len(rows)) / splits)
    batches = []
    # The rows are sorted, longest first. The second choice takes rows of all lengths, which may pack more tightly.
    for indices in (range(count), range(0, len(rows), len(rows) // count)[:count]):
        groups = (group for index in indices for group in _largest_groups(rows[index], plan, requirements))
        tried = list(_take_tokens(groups, _MICRO_BATCHES_TRIED * max_tokens))
        batches += micro_batches(tried, max_tokens, fill, requirements.splits_groups)
    documents = plan.workload.documents[: math.ceil(requirements.documents * context_ranks / plan.processes)]
    batches += micro_batches([group for document in documents for group in document.groups], max_tokens, fill)
    return [math.ceil(row_length(one) / context_ranks) for one in batches]


def _largest_groups(row: Example | Prompt, plan: Plan, requirements: Requirements) -> list[Group]:
    """Returns the groups that a row becomes in an update, if every response runs to its limit."""
    if isinstance(row, Example):
        return row.groups
    responses = requirements.kept_responses or plan.workload.rollouts[0].samples
    if requirements.splits_groups:
        responses = min(responses, math.ceil(plan.batch_size * responses / requirements.mini_batches))
    return [Group(row.token_ids, [Branch([0] * plan.generator.max_new_tokens)] * responses)]


def _take_tokens(groups: Iterable[Group], tokens: int) -> Iterator[Group]:
    """Yields groups until they hold this many tokens."""
    for group in groups:
        yield group
        if (tokens := tokens - row_length([group])) <= 0:
            return


def activation_bytes(plan: Plan, size: ModelSize, tokens: int, residual_bytes: int) -> float:
    """Returns the activations of a micro-batch, given the run's kernels and gradient checkpointing.

    It needs no knowledge of the architecture: a token's outputs in a layer are about as many as the layer's weights
    divided by the model's width, since most matrices have that width on one side. `residual_bytes` is the size of one
    number in the residual stream.
    """
    itemsize, device = plan.dtype.itemsize, plan.hardware.device
    # These count the numbers that one token has over all layers, and `all_kept` its bytes without checkpointing.
    residuals, outputs = size.layers * size.width, size.active / size.width
    all_kept = itemsize * (outputs + 3 * residuals) + 2 * residual_bytes * residuals
    if plan.model.kernels.layers == REFERENCE or (
        device.type != "cpu" and why_unavailable("liger", device, plan.dtype)
    ):
        # Unfused norms and activation functions keep their intermediate values too.
        all_kept += itemsize * outputs / 3 + 12 * residuals
    if plan.model.lora.rank and device.type == "cpu":
        # An adapter's small saved tensors fragment the heap, so that its outputs' memory can't be reused.
        all_kept += itemsize * outputs
    recomputation = recomputation_for(plan.model.gradient_checkpointing, device, is_packed=True)
    if not recomputation or (recomputation == "long" and tokens * residuals <= MOST_KEPT):
        return tokens * all_kept
    products = itemsize * (2 * outputs / 3 + 3 * residuals) if recomputation == "selective" else 0
    return tokens * (products + residual_bytes * residuals + 2 * all_kept / size.layers)
