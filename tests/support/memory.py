"""Watches the size of every tensor that torch makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen.update(leaf.shape for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result

    def most_elements(self):
        return max(shape.numel() for shape in self.seen)
