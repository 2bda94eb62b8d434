"""Holds a model's packed passes to the plain oracle."""

import random

import torch

from rlhf.models.packing import micro_batches, pack
from rlhf.types import Branch, Group
from support import oracle, tiny

CPU = torch.device("cpu")
TEMPERATURE = 0.7


def some_groups():
    draw = random.Random(1)

    def ids(count):
        return draw.choices(range(len(tiny.TOKENS)), k=count)

    shapes = [(30, [25, 1, 14]), (1, [20, 2]), (9, [40, 7, 7, 3])]
    return [Group(ids(prompt), [Branch(ids(length)) for length in lengths]) for prompt, lengths in shapes]


def weighted(logprobs):
    return (logprobs * torch.arange(len(logprobs)).cos()).sum()


def by_oracle(network, groups):
    pairs = [(group.prompt_ids, branch.token_ids.tolist()) for group in groups for branch in group.branches]
    return torch.cat([oracle.logprobs(network, *pair, TEMPERATURE) for pair in pairs])


def assert_equals_oracle(model, plain, limits=(1, 45, 70, 10_000), groups=None):
    groups = groups or some_groups()
    expected = by_oracle(plain, groups)
    weighted(expected).backward()
    for limit in limits:
        model.zero_grad()
        found = torch.cat([model(pack(row, CPU), TEMPERATURE).logprobs for row in micro_batches(groups, limit)])
        weighted(found).backward()
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        assert oracle.relative_error(oracle.gradient(model), oracle.gradient(plain)) < 1e-4
