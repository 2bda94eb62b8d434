"""Estimates the activations that a micro-batch keeps for its backward pass."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rlhf.algorithms.base import Requirements
from rlhf.images.image import Image
from rlhf.kernels.backends import REFERENCE, why_unavailable
from rlhf.memory.images import images_in_groups
from rlhf.memory.plan import Plan
from rlhf.models.micro_batches import pass_limits
from rlhf.models.packing import micro_batches, row_length
from rlhf.models.recompute import MOST_KEPT, recomputation_for
from rlhf.models.size import ModelSize
from rlhf.types import Branch, Example, Group, Prompt

_MICRO_BATCHES_TRIED = 4


class Pass(NamedTuple):
    """What one device computes of a micro-batch."""

    tokens: int
    images: list[Image]


def heaviest_passes(plan: Plan, requirements: Requirements) -> list[Pass]:
    """Packs the run's heaviest rows into micro-batches, as an update would."""
    context_ranks = plan.strategy.chosen(plan.processes).ranks_per_sequence
    max_tokens, fill = pass_limits(plan.micro_batch_tokens, plan.hardware.device, context_ranks)
    rows, splits = plan.workload.rows, plan.processes // context_ranks * requirements.mini_batches
    count = math.ceil(min(plan.batch_size, len(rows)) / splits)
    batches = []
    # The rows are sorted, longest first. The second choice takes rows of all lengths, which may pack more tightly.
    for indices in (range(count), range(0, len(rows), len(rows) // count)[:count]):
        groups = (group for index in indices for group in _largest_groups(rows[index], plan, requirements))
        tried = list(_take_tokens((_scaled(group, plan) for group in groups), _MICRO_BATCHES_TRIED * max_tokens))
        batches += micro_batches(tried, max_tokens, fill, requirements.splits_groups)
    documents = plan.workload.documents[: math.ceil(requirements.documents * context_ranks / plan.processes)]
    batches += micro_batches([group for document in documents for group in document.groups], max_tokens, fill)
    return [Pass(math.ceil(row_length(one) / context_ranks), images_in_groups(one)) for one in batches]


def _scaled(group: Group, plan: Plan) -> Group:
    """Returns the group with only that share of its prompt's image tokens which the plan's smaller images have."""
    if plan.images is None or (scale := plan.images.scale) == 1:
        return group
    kept = [each for place, each in enumerate(group.prompt_ids) if each >= 0 or place * scale % 1 < scale]
    return Group(kept, group.branches)


def _largest_groups(row: Example | Prompt, plan: Plan, requirements: Requirements) -> list[Group]:
    """Returns the groups that a row becomes in an update, if every response runs to its limit."""
    if isinstance(row, Example):
        return row.groups
    responses = requirements.kept_responses or plan.workload.rollouts[0].samples
    if requirements.splits_groups:
        responses = min(responses, math.ceil(plan.batch_size * responses / requirements.mini_batches))
    return [Group(row.token_ids, [Branch([0] * plan.generator.max_new_tokens, images=row.images)] * responses)]


def _take_tokens(groups: Iterable[Group], tokens: int) -> Iterator[Group]:
    """Yields groups until they hold this many tokens."""
    for group in groups:
        yield group
        if (tokens := tokens - row_length([group])) <= 0:
            return


def activation_bytes(plan: Plan, size: ModelSize, tokens: int, residual_bytes: int) -> float:
    """Returns the decoder's activations in a micro-batch, given the run's kernels and gradient checkpointing.

    `residual_bytes` is the size of one number in the residual stream.
    """
    device = plan.hardware.device
    is_unfused = plan.model.kernels.layers == REFERENCE or (
        device.type != "cpu" and bool(why_unavailable("liger", device, plan.dtype))
    )
    decoder = _Layers(size.layers, size.width, size.active, residual_bytes, is_unfused)
    return sum(decoder.kept_and_recomputed(plan, size, tokens))


def trained_tower_bytes(plan: Plan, size: ModelSize, images: Iterable[Image], residual_bytes: int) -> float:
    """Returns a trained vision tower's activations for a micro-batch's images, each of which has a pass of its own."""
    if plan.images is None or not size.vision_layers:
        return 0
    tower = _Layers(size.vision_layers, size.vision_width, size.vision_active, residual_bytes)
    passes = [tower.kept_and_recomputed(plan, size, plan.images.patches(image)) for image in images]
    return sum(kept for kept, _ in passes) + max((recomputed for _, recomputed in passes), default=0)


def encoding_bytes(plan: Plan, size: ModelSize) -> float:
    """Returns what a vision tower holds while it encodes the largest image without gradients: one layer's outputs."""
    if plan.images is None or not size.vision_layers:
        return 0
    tower = _Layers(size.vision_layers, size.vision_width, size.vision_active, plan.dtype.itemsize)
    return plan.images.patches(plan.images.largest) * tower.bytes_per_token(plan.dtype.itemsize) / tower.depth


class _Layers(NamedTuple):
    """The layers of a decoder, or those of a vision tower, whose tokens are an image's patches.

    This needs no knowledge of the architecture: a token's outputs in a layer are about as many as the layer's weights
    divided by the width, since most matrices have that width on one side.
    """

    depth: float
    width: float
    active: float
    residual_bytes: int
    is_unfused: bool = False

    def bytes_per_token(self, itemsize: int) -> float:
        """Returns what one token leaves in all the layers, without checkpointing."""
        residuals, outputs = self.depth * self.width, self.active / self.width
        # Unfused norms and activation functions keep their intermediate values too.
        unfused = itemsize * outputs / 3 + 12 * residuals if self.is_unfused else 0
        return itemsize * (outputs + 3 * residuals) + 2 * self.residual_bytes * residuals + unfused

    def kept_and_recomputed(self, plan: Plan, size: ModelSize, tokens: float) -> tuple[float, float]:
        """Returns the bytes that a pass keeps until its backward pass, and those that recomputing adds for a while."""
        itemsize, device = plan.dtype.itemsize, plan.hardware.device
        residuals, outputs = self.depth * self.width, self.active / self.width
        all_kept = self.bytes_per_token(itemsize)
        if plan.model.lora.rank and device.type == "cpu":
            # An adapter's small saved tensors fragment the heap, so that its outputs' memory can't be reused.
            all_kept += itemsize * outputs
        recomputation = recomputation_for(plan.model.gradient_checkpointing, device, is_packed=True)
        is_short = tokens * self.width * (size.layers + size.vision_layers) <= MOST_KEPT
        if not recomputation or (recomputation == "long" and is_short):
            return tokens * all_kept, 0
        products = itemsize * (2 * outputs / 3 + 3 * residuals) if recomputation == "selective" else 0
        return tokens * (products + self.residual_bytes * residuals), tokens * 2 * all_kept / self.depth
