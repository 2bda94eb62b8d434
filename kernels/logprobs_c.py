"""The fused head on a CPU, with the work on each slice's logits as one compiled loop."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .c_compiler import kernel
from .head import BackwardInputs, SliceKernel, SoftmaxStats, VocabSlice
from .matmul import product


class CSliceKernel(SliceKernel):
    """Reads each slice's logits in the type that the product gave them. A soft cap is left to torch."""

    def softmax_stats(self, hidden: Tensor, slices: Iterator[VocabSlice], targets: Tensor) -> SoftmaxStats:
        if self.transform.softcap is not None:
            return super().softmax_stats(hidden, slices, targets)
        stats = SoftmaxStats(
            *(torch.full((len(hidden),), first, dtype=torch.float32) for first in (-torch.inf, 0, 0, 0))
        )
        for part in slices:
            self._run("add_to_stats", hidden, part, targets, *stats)
        return stats

    def logit_gradient(self, hidden: Tensor, part: VocabSlice, targets: Tensor, saved: BackwardInputs) -> Tensor:
        if self.transform.softcap is not None:
            return super().logit_gradient(hidden, part, targets, saved)
        per_token = (None if each is None else each.float().contiguous() for each in saved)
        return self._run("logit_gradient", hidden, part, targets, *per_token)

    def _run(self, name: str, hidden: Tensor, part: VocabSlice, targets: Tensor, *per_token: Tensor | None) -> Tensor:
        """Computes a slice's logits, runs a kernel on them, and returns what it has left in their place."""
        logits = product(hidden, part.rows, None if part.bias is None else part.bias.to(hidden.dtype)).contiguous()
        tokens, width = logits.shape
        fields = [logits, targets.long().reshape(tokens).contiguous(), *per_token, part.span.start, width]
        kernel("logprobs.c", name, logits.dtype)(tokens, width, [*fields, float(self.transform.scale)])
        return logits
