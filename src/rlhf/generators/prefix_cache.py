"""Keeps the keys and values of finished turns, so that an episode's next turn computes only what is new.

Sequences are found by their tokens, in a radix tree. So what they start with is held once, and a request needs no name
for its episode. A model with recurrent layers can go on only from where a sequence was added with their states.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from rlhf.kernels.recurrence import State
from rlhf.models.packing import Integers, shared_ids

RecurrentStates = dict[nn.Module, State]  # of each recurrent layer


class Cached(NamedTuple):
    """A prefix's keys and values in parts, the recurrent states after it, and the output if it is the whole prompt."""

    parts: list[Tensor]
    recurrent: RecurrentStates
    output: Tensor | None


@dataclass(eq=False)
class _Node:
    """A run of tokens that continues its parent's."""

    token_ids: Integers
    states: Tensor | None  # [tokens, the keys and values of all layers side by side]. The root has none
    output: Tensor | None = None  # the model's at the last token, if a prompt ended there
    last_used: int = 0
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first tokens
    recurrent: RecurrentStates = field(default_factory=dict)  # after the last token, if a sequence ended there

    @property
    def size(self) -> int:
        """Its memory, counted in tokens."""
        recurrent = sum(each.nbytes for state in self.recurrent.values() for each in state.values())
        return 0 if self.states is None else len(self.states) + math.ceil(recurrent / self.states[0].nbytes)

    def split(self, length: int) -> None:
        """Keeps the first `length` tokens, and makes a child of the rest. Each gets memory that can be freed alone."""
        assert self.states is not None
        rest = _Node(self.token_ids[length:], self.states[length:].clone(), self.output, self.last_used, self.children)
        rest.recurrent, self.recurrent = self.recurrent, {}
        self.token_ids, self.states, self.output = self.token_ids[:length], self.states[:length].clone(), None
        self.children = {int(rest.token_ids[0]): rest}


class PrefixCache:
    """The cached states of token sequences. `tokens` counts what it holds."""

    def __init__(self, is_recurrent: bool) -> None:
        self._is_recurrent = is_recurrent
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

    def find(self, token_ids: Integers) -> Cached:
        """Returns the longest cached prefix. Without an output that lacks the last token, which has to give one."""
        path = list(self._path(token_ids))
        parts = [node.states[:length] for node, length in path if node.states is not None]
        for count in range(len(path), 0, -1):
            (node, length), is_all = path[count - 1], sum(map(len, parts[:count])) == len(token_ids)
            is_at_end = length == len(node.token_ids)
            output = node.output if is_all and is_at_end else None
            lacks_output = is_all and output is None
            if not self._is_recurrent:
                return Cached([*parts[:-1], parts[-1][:-1]] if lacks_output else parts, {}, output)
            if is_at_end and node.recurrent and not lacks_output:
                return Cached(parts[:count], node.recurrent, output)
        return Cached([], {}, None)

    def add(
        self,
        token_ids: Integers,
        states_from: Callable[[int], Tensor],
        recurrent: RecurrentStates,
        output: Tensor | None,
        is_spare: bool,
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
        self._set_recurrent(node, recurrent or node.recurrent)

    def _set_recurrent(self, node: _Node, recurrent: RecurrentStates) -> None:
        self.tokens -= node.size
        node.recurrent = recurrent
        self.tokens += node.size

    def shrink(self, max_tokens: int) -> None:
        """Evicts until `max_tokens` are left, what was used longest ago first.

        Recurrent states from which a sequence has gone on are dropped before the ends of sequences are.
        """
        while self.tokens > max(0, max_tokens):
            evictable = (pair for pair in self._nodes() if pair[1].recurrent or not pair[1].children)
            parent, node = min(evictable, key=lambda pair: (not pair[1].children, pair[1].last_used))
            if node.children:
                self._set_recurrent(node, {})
            else:
                del parent.children[int(node.token_ids[0])]
                self.tokens -= node.size

    def _nodes(self) -> Iterator[tuple[_Node, _Node]]:
        """Yields each node after its parent."""
        parents = [self._root]
        while parents:
            parent = parents.pop()
            parents += parent.children.values()
            yield from ((parent, child) for child in parent.children.values())
