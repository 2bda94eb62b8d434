from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rlhf.models.micro_batches import MicroBatchPlanner, tokens_in
from rlhf.models.packing import row_length
from rlhf.types import Branch, Group, branches_of

SHAPES = st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 30), min_size=1, max_size=4)), max_size=20)


def groups_of(shapes):
    return [Group([n] * prompt, [Branch([0] * each) for each in lengths]) for n, (prompt, lengths) in enumerate(shapes)]


def plans(groups, lanes, context_parallel, max_tokens):
    size = lanes * context_parallel
    ranks = [SimpleNamespace(index=index, size=size) for index in range(size)]
    return [MicroBatchPlanner(rank, context_parallel, max_tokens).plan(groups) for rank in ranks]


@given(SHAPES, st.integers(1, 5), st.integers(1, 3), st.integers(1, 200))
def test_ranks_keep_step_and_every_branch_counts_once(shapes, lanes, context_parallel, max_tokens):
    groups = groups_of(shapes)
    planned = plans(groups, lanes, context_parallel, max_tokens)
    for together in zip(*planned, strict=True):
        assert {one.most_branches for one in together} == {max(len(branches_of(one.groups)) for one in together)}
        for index, one in enumerate(together):
            leader = together[index - index % context_parallel]
            assert (one.groups, one.is_filler) == (leader.groups, leader.is_filler)
            assert row_length(one.groups) <= max_tokens or len(branches_of(one.groups)) == 1
    counted = [one for plan in planned[::context_parallel] for one in plan if not one.is_filler]
    assert counted == [one for plan in planned for one in plan if one.is_reported]
    assert sorted(id(b) for one in counted for b in branches_of(one.groups)) == sorted(map(id, branches_of(groups)))


@given(SHAPES, st.integers(2, 5))
def test_ranks_differ_by_no_more_than_one_group(shapes, lanes):
    groups = groups_of(shapes)
    loads = [tokens_in([one for one in plan if not one.is_filler]) for plan in plans(groups, lanes, 1, 10_000)]
    assert max(loads) - min(loads) <= max((row_length([group]) for group in groups), default=0)


def test_work_is_balanced_by_tokens_and_not_by_rows():
    groups = groups_of([(length, [1]) for length in (60, 20, 20, 20)])
    assert [tokens_in(plan) for plan in plans(groups, 2, 1, 100)] == [60, 60]
