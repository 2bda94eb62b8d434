"""Warns when LoRA can't reach something that the run needs to train, and gives the override that reaches it."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.models.lora import TrainedParts
from rlhf.models.peft_layers import vocabulary_layers

log = logging.getLogger(__name__)

# A row of the head counts as never learnt if another lies this near, as a share of the rows' median distance from their
# mean. In SmolLM2-135M `<|im_end|>` is at 0.02; in its instruction-tuned model it is at 0.2, and words are above 0.4.
_NEAREST_SHARE = 0.1
_ROWS_AT_ONCE = 256
_MOST_NAMED = 5


def warn_of_unlearnt_tokens(network: PreTrainedModel, parts: TrainedParts, targets: Mapping[int, str]) -> None:
    """Warns if the data asks for tokens, given by id and text, that the frozen head can't tell from others.

    Tokens that pretraining never saw end up with nearly the same row, and those that are added later start at the mean
    row. Whatever LoRA does to the hidden state, such a token can't become much likelier than its neighbours.
    """
    _, (name, head) = vocabulary_layers(network).items()
    if parts.trains_whole(name):
        return
    frozen = sorted(targets.keys() - parts.token_indices)
    if frozen and (unlearnt := _indistinct_rows(head.get_parameter("weight").detach(), frozen)):
        log.warning(
            "The data's replies hold %s%s, which the model seems never to have learnt: its head can hardly tell such a "
            "token from others, and LoRA leaves the head frozen. If one of them ends a reply, the model won't learn to "
            "stop. To train their rows, start a new run with 'model.lora.trainable_token_indices=[%s]'.",
            ", ".join(targets[index] for index in unlearnt[:_MOST_NAMED]),
            " and more" if unlearnt[_MOST_NAMED:] else "",
            ",".join(map(str, sorted({*parts.token_indices, *unlearnt}))),
        )


def _indistinct_rows(matrix: Tensor, indices: list[int]) -> list[int]:
    """Returns those of `indices` whose row of the matrix is nearly another row, or nearly the mean row."""
    mean = matrix.mean(0, keepdim=True)
    from_mean = torch.cdist(mean, matrix)[0]
    limit, found = _NEAREST_SHARE * from_mean.median(), []
    for chunk in torch.tensor(indices, device=matrix.device).split(_ROWS_AT_ONCE):
        from_others = torch.cdist(matrix[chunk], matrix).scatter_(1, chunk[:, None], torch.inf).amin(1)
        found += chunk[torch.minimum(from_others, from_mean[chunk]) <= limit].tolist()
    return found
