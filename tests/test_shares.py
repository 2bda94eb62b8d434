import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.annotators.references import mismatched
from rlhf.shares import even_out, gather_all, gather_on_first, moments, own_share, share_index, share_range
from rlhf.types import Branch, Group
from support.ranks import on_ranks

SIZES = st.lists(st.integers(0, 6), min_size=1, max_size=5)


def uneven_shares(sizes):
    numbers = itertools.count()
    return [list(itertools.islice(numbers, size)) for size in sizes]


@given(st.integers(0, 40), st.integers(1, 9))
def test_even_shares_cover_every_position_once_and_in_order(total, count):
    shares = [share_range(total, index, count) for index in range(count)]
    assert list(itertools.chain(*shares)) == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert all(share_index(position, total, count) == index for index, own in enumerate(shares) for position in own)


@given(SIZES, st.integers(0, 12))
def test_moving_and_gathering_keep_the_order(sizes, limit):
    shares, whole = uneven_shares(sizes), list(range(sum(sizes)))

    def check(ranks):
        own = shares[ranks.index]
        assert gather_all(ranks, own) == whole
        assert even_out(ranks, own) == own_share(ranks, whole)
        assert gather_on_first(ranks, own, limit) == ([] if ranks.index else whole[:limit])

    on_ranks(len(sizes), check)


@given(SIZES.filter(lambda sizes: sum(sizes) > 1))
def test_moments_are_those_of_all_the_numbers_and_equal_on_any_number_of_ranks(sizes):
    generator = torch.Generator().manual_seed(0)
    tensors = [1e3 + torch.randn(1 + number % 4, generator=generator) for number in range(sum(sizes))]
    shares, whole = uneven_shares(sizes), torch.cat(tensors).double()
    found = on_ranks(len(sizes), lambda ranks: moments(ranks, [tensors[n] for n in shares[ranks.index]]))
    assert set(found) == set(on_ranks(1, lambda ranks: moments(ranks, tensors)))
    assert (found[0].mean, found[0].sample_variance) == pytest.approx((whole.mean().item(), whole.var().item()))


@given(SIZES)
def test_kto_pairs_each_prompt_with_the_next_rows_response_across_ranks(sizes):
    shares, total = uneven_shares(sizes), sum(sizes)

    def pairs(ranks):
        groups = [Group([row], [Branch([row, 99])]) for row in shares[ranks.index]]
        return [group.sequence(group.branches[0]) for group in mismatched(groups, 2, ranks)]

    expected = [[row, (row + 1) % total] for row in range(total)] if total > 1 else []
    assert list(itertools.chain(*on_ranks(len(sizes), pairs))) == expected
