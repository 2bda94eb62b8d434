"""Keeps the keys and values of finished turns, so that an episode's next turn computes only what is new.

Sequences are found by their tokens, in a radix tree. So what they start with is held once, and a request needs no name
for its episode.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from rlhf.models.packing import Integers, shared_ids


@dataclass(eq=False)
class _Node:
    """A run of tokens that continues its parent's."""

    token_ids: Integers
    states: Tensor | None  # [tokens, the keys and values of all layers side by side]. The root has none
    output: Tensor | None = None  # the model's at the last token, if a prompt ended there
    last_used: int = 0
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first tokens

    def split(self, length: int) -> None:
        """Keeps the first `length` tokens, and makes a child of the rest. Each gets memory that can be freed alone."""
        assert self.states is not None
        rest = _Node(self.token_ids[length:], self.states[length:].clone(), self.output, self.last_used, self.children)
        self.token_ids, self.states, self.output = self.token_ids[:length], self.states[:length].clone(), None
        self.children = {int(rest.token_ids[0]): rest}


class PrefixCache:
    """The cached states of token sequences. `tokens` counts what it holds."""

    def __init__(self) -> None:
        self.tokens = 0
        self._root = _Node(np.arange(0), None)
        self._clock = itertools.count(1)

    def _path(self, token_ids: Integers) -> Iterator[tuple[_Node, int]]:
        """Yields the nodes that the tokens start with, each with the number of its tokens that match."""
        node, start = self._root, 0
        while start < len(token_ids) and (child := node.children.get(int(token_ids[start]))):
            length = shared_ids(child.token_ids, token_ids[start:])
            yield child, length
            if length < len(child.token_ids):
                return
            node, start = child, start + length

    def find(self, token_ids: Integers) -> tuple[list[Tensor], Tensor | None]:
        """Returns the states of the longest cached prefix, in parts, and the output if all tokens are cached with it.

        Without that output the last token is left out, since it must be computed to get one.
        """
        path = list(self._path(token_ids))
        parts = [node.states[:length] for node, length in path if node.states is not None]
        if sum(map(len, parts)) < len(token_ids):
            return parts, None
        last, length = path[-1]
        if last.output is not None and length == len(last.token_ids):
            return parts, last.output
        return [*parts[:-1], parts[-1][:-1]], None

    def add(
        self, token_ids: Integers, states_from: Callable[[int], Tensor], output: Tensor | None, is_spare: bool
    ) -> None:
        """Adds a sequence. `states_from` gives the states from a position on, and is asked only for the missing ones.

        A spare sequence is evicted first, since the rows that are decoding it have a copy.
        """
        node, start, now = self._root, 0, 0 if is_spare else next(self._clock)
        for node, length in list(self._path(token_ids)):
            if length < len(node.token_ids):
                node.split(length)
            node.last_used, start = now, start + length
        if start < len(token_ids):
            parent, node = node, _Node(token_ids[start:], states_from(start), last_used=now)
            parent.children[int(token_ids[start])] = node
            self.tokens += len(token_ids) - start
        node.output = node.output if output is None else output

    def shrink(self, max_tokens: int) -> None:
        """Evicts the ends of sequences, those that were used longest ago first, until `max_tokens` are left."""
        while self.tokens > max(0, max_tokens):
            parent, leaf = min(self._leaves(), key=lambda pair: pair[1].last_used)
            del parent.children[int(leaf.token_ids[0])]
            self.tokens -= len(leaf.token_ids)

    def _leaves(self) -> Iterator[tuple[_Node, _Node]]:
        parents = [self._root]
        while parents:
            parent = parents.pop()
            parents += parent.children.values()
            yield from ((parent, child) for child in parent.children.values() if not child.children)
