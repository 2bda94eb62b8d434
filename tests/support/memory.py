"""Watches every operator that torch runs, and the size of what it makes."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls[func] += 1
        self.seen.update(leaf.shape for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result

    def most_elements(self):
        return max(shape.numel() for shape in self.seen)
