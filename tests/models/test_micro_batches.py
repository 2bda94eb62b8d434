import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.models.micro_batches import MicroBatchPlanner
from rlhf.models.packing import row_length
from rlhf.models.runner import LocalRunner
from rlhf.shares import own_share
from rlhf.types import Branch, Group, TokenScores, branches_of
from support.ranks import on_ranks

SHAPES = st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 30), min_size=1, max_size=4)), max_size=20)


def groups_of(shapes):
    """Each branch repeats a token of its own."""
    tokens = itertools.count(100)
    return [
        Group([n] * prompt, [Branch([next(tokens)] * length) for length in lengths])
        for n, (prompt, lengths) in enumerate(shapes)
    ]


def names(groups):
    return [int(branch.token_ids[0]) for branch in branches_of(groups)]


def plans(groups, data_parallel, context_parallel, max_tokens):
    def plan(ranks):
        return MicroBatchPlanner(ranks, context_parallel, max_tokens).plan(own_share(ranks, groups))

    return on_ranks(data_parallel * context_parallel, plan)


def load(plan):
    return sum(row_length(each.groups) for each in plan if not each.is_filler)


@given(SHAPES, st.integers(1, 5), st.integers(1, 3), st.integers(1, 200))
def test_ranks_keep_step_and_every_branch_counts_once(shapes, data_parallel, context_parallel, max_tokens):
    groups = groups_of(shapes)
    planned = plans(groups, data_parallel, context_parallel, max_tokens)
    for together in zip(*planned, strict=True):
        assert {one.most_sequences for one in together} == {max(len(branches_of(one.groups)) for one in together)}
        for index, one in enumerate(together):
            leader = together[index - index % context_parallel]
            assert (names(one.groups), one.is_filler) == (names(leader.groups), leader.is_filler)
            assert row_length(one.groups) <= max_tokens or len(branches_of(one.groups)) == 1
    counted = [one for plan in planned[::context_parallel] for one in plan if not one.is_filler]
    assert counted == [one for plan in planned for one in plan if one.is_reported]
    assert sorted(name for one in counted for name in names(one.groups)) == names(groups)


@given(SHAPES, st.integers(2, 5))
def test_ranks_differ_by_no_more_than_one_group_or_a_hundredth(shapes, size):
    groups = groups_of(shapes)
    loads = list(map(load, plans(groups, size, 1, 10_000)))
    assert max(loads) - min(loads) <= max([max(loads) / 100, *(row_length([group]) for group in groups)])


def test_work_is_balanced_by_tokens_and_not_by_rows():
    groups = groups_of([(length, [1]) for length in (60, 20, 20, 20)])
    assert list(map(load, plans(groups, 2, 1, 100))) == [60, 60]


def test_shares_that_are_even_already_stay_where_they_are():
    planned = plans(groups_of([(5, [9, 9])] * 12), 4, 1, 50)
    assert [{origin.rank for one in plan for origin in one.origins} for plan in planned] == [{0}, {1}, {2}, {3}]


@given(SHAPES, st.integers(1, 4), st.integers(1, 2), st.integers(1, 200))
def test_outputs_return_to_the_branch_that_they_belong_to(shapes, data_parallel, context_parallel, max_tokens):
    def model(batch, temperature):
        return TokenScores(batch.targets.float(), torch.zeros(len(batch.targets)), -batch.targets.float())

    model.communicates = False

    def check(ranks):
        own, planner = own_share(ranks, groups), MicroBatchPlanner(ranks, context_parallel, max_tokens)
        outputs = LocalRunner(model, planner).outputs(own, 1.0, ["logprobs", "values"], lambda _: None)
        expected = [[branch.targets.tolist(), (-branch.targets).tolist()] for branch in branches_of(own)]
        assert [[tensor.tolist() for tensor in tensors] for tensors in outputs] == expected

    groups = groups_of(shapes)
    on_ranks(data_parallel * context_parallel, check)


def duration(planned):
    """The ranks wait for each other in every turn."""
    return sum(max(row_length(one.groups) for one in turn) for turn in zip(*planned, strict=True))


def test_a_rank_with_one_huge_sequence_neither_repeats_it_nor_leaves_the_rest_to_the_others():
    assert duration(plans(groups_of([(3000, [1])] + [(100, [1])] * 24), 2, 1, 800)) == 3000 + 800


def test_long_sequences_of_one_rank_run_at_the_same_time():
    assert duration(plans(groups_of([(90, [1])] * 2 + [(60, [1])] * 2), 2, 1, 100)) == 90 + 60


def test_a_start_that_all_prompts_share_takes_room_in_a_row_only_once():
    groups = [Group([*range(80), 90 + n], [Branch([n])]) for n in range(20)]
    assert [[row_length(one.groups) for one in plan] for plan in plans(groups, 2, 1, 100)] == [[90], [90]]
