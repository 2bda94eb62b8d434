import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.kernels.attention import AttentionOptions, segment_attention
from rlhf.models.packing import micro_batches, pack, row_length
from rlhf.types import Branch, Group, TokenSequence, branches_of

CPU = torch.device("cpu")
tokens = st.lists(st.integers(0, 99), min_size=1, max_size=9)


@st.composite
def branches(draw, has_prompt):
    """Without a prompt, nothing predicts the first token."""
    token_ids = draw(tokens)
    if has_prompt and draw(st.booleans()):
        return Branch(token_ids)
    mask = draw(st.lists(st.booleans(), min_size=len(token_ids), max_size=len(token_ids)).filter(any))
    return Branch(token_ids, mask=mask) if has_prompt else Branch([7, *token_ids], mask=[False, *mask])


@st.composite
def related_groups(draw):
    """A prompt may be empty, or start with some or all of the one before."""
    drawn, prompt = [], []
    for _ in range(draw(st.integers(1, 5))):
        prompt = prompt[: draw(st.sampled_from([0, 3, 4, 6, None]))] + draw(tokens | st.just([]))
        drawn.append(Group(prompt, draw(st.lists(branches(bool(prompt)), min_size=1, max_size=5))))
    return drawn


groups = related_groups()


def sequences(some_groups):
    return [(group.prompt_ids, branch) for group in some_groups for branch in group.branches]


def pasts(some_groups):
    """Each target, after all the tokens before it."""
    return [
        (prompt + branch.token_ids[:place].tolist(), token)
        for prompt, branch in sequences(some_groups)
        for place, token in enumerate(branch.token_ids)
        if branch.mask is None or branch.mask[place]
    ]


def test_what_prompts_start_with_is_laid_out_once_and_nothing_after_the_last_target():
    prompts = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6, 7], [1, 2, 3, 4], [1, 2, 3]]
    row = [Group(prompt, [Branch([8, 9, 10], mask=[False, True, False])]) for prompt in prompts]
    assert pack(row, CPU).input_ids.tolist() == [1, 2, 3, 4, 5, 8, 6, 7, 8, 8, 1, 2, 3, 8]


@given(groups, st.integers(1, 80))
def test_rows_hold_every_branch_once_and_keep_the_limit(groups, limit):
    rows = micro_batches(groups, limit)
    assert [pair for row in rows for pair in sequences(row)] == sequences(groups)
    for row in rows:
        assert len(pack(row, CPU).input_ids) == row_length(row)
        assert row_length(row) <= limit or len(branches_of(row)) == 1


@given(groups, st.integers(1, 80))
def test_a_prompt_is_repeated_only_if_its_group_fits_in_no_row(groups, limit):
    pieces = [piece for row in micro_batches(groups, limit) for piece in row]
    for group in groups:
        copies = sum(piece.branches[0] in group.branches for piece in pieces)
        assert copies == 1 or row_length([group]) > limit


@given(groups, st.integers(1, 40))
def test_a_lower_fill_gives_shorter_rows_unless_a_start_would_be_repeated(groups, fill):
    rows = micro_batches(groups, 1000, fill)
    assert [pair for row in rows for pair in sequences(row)] == sequences(groups)
    for row in rows:
        saved = row_length(row[:-1]) + row_length(row[-1:]) - row_length(row)
        assert row_length(row) <= max(fill, 12 * saved) or len(row) == 1
    whole = [piece for row in rows for piece in row]
    assert all(group in whole for group in groups if row_length([group]) <= 1.5 * fill)


def test_a_long_start_lengthens_a_row_as_far_as_the_limit():
    def lengths(start, responses):
        groups = [Group([*range(start), n], [Branch([1] * 101) for _ in range(responses)]) for n in range(4)]
        return list(map(row_length, micro_batches(groups, 3000, 700)))

    assert lengths(20, 5) == [521] * 4
    assert lengths(400, 5) == [400 + 4 * 501]
    assert lengths(400, 10) == [400 + 2 * 1001] * 2
    assert lengths(20, 20) == [1021, 1021] * 4
    assert lengths(400, 20) == [2401] * 4


@given(groups)
def test_each_target_is_predicted_from_exactly_its_own_past(groups):
    batch = pack(groups, CPU)
    segments, past = batch.segments, []
    for queries, keys in zip(segments.query_lengths, segments.key_indices.split(segments.key_lengths), strict=True):
        past += [keys[: len(keys) - queries + offset + 1] for offset in range(queries)]
    found = [
        (batch.input_ids[past[place]].tolist(), int(t))
        for place, t in zip(batch.predictors, batch.targets, strict=True)
    ]
    assert found == pasts(groups)
    assert batch.position_ids.tolist() == [len(seen) - 1 for seen in past]


@given(groups, st.sampled_from([None, 1, 4]), st.sampled_from([None, 0.5]))
def test_segment_attention_equals_attention_token_by_token(groups, window, softcap):
    torch.manual_seed(0)
    query, key, value = torch.randn(100, 4, 3), torch.randn(100, 2, 3), torch.randn(100, 2, 3)
    batch = pack(groups, CPU)
    states = (table.requires_grad_()[batch.input_ids] for table in (query, key, value))
    found = segment_attention(*states, batch.segments, AttentionOptions(0.7, window, softcap))[batch.predictors]
    expected = []
    for past, _ in pasts(groups):
        seen = past[-(window or 99) :]
        scores = 0.7 * torch.einsum("hw,thw->ht", query[seen[-1]], key[seen].repeat_interleave(2, dim=1))
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        expected.append(torch.einsum("ht,thw->hw", scores.softmax(-1), value[seen].repeat_interleave(2, dim=1)))
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-5, rtol=1e-5)
    pull = torch.randn_like(found)
    gradients = (torch.autograd.grad(each, (query, key, value), pull) for each in (found, torch.stack(expected)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_on_a_cpu_attention_keeps_no_copy_of_a_prompt_for_each_response():
    batch, kept = pack([Group(list(range(50)), [Branch([1, 2]) for _ in range(30)])], CPU), []
    states = torch.randn(80, 2, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t):
        segment_attention(states, states, states, batch.segments, AttentionOptions(1.0))
    assert sum(kept) < 5 * states.numel()


@st.composite
def episode_groups(draw):
    """Each sequence starts with some or all of the prompt or of an earlier sequence, perhaps another episode's."""
    drawn = []
    for prompt in draw(st.lists(tokens, min_size=1, max_size=3)):
        starts, episodes = [prompt], []
        for _ in range(draw(st.integers(1, 3))):
            own = []
            for _ in range(draw(st.integers(1, 3))):
                ids = [*draw(st.sampled_from(starts))[: draw(st.sampled_from([0, 5, None]))], 7, *draw(tokens)]
                mask = [False, *draw(st.lists(st.booleans(), min_size=len(ids) - 2, max_size=len(ids) - 2)), True]
                starts.append(ids)
                own.append(TokenSequence(np.array(ids, np.int32), np.array(mask)))
            episodes.append(Branch(np.concatenate([ids[mask] for ids, mask in own]), sequences=own))
        drawn.append(Group(prompt, episodes))
    return drawn


@given(episode_groups())
def test_each_target_of_an_episode_is_predicted_after_its_own_sequence(some_groups):
    batch, seen = pack(some_groups, CPU), []
    segments = batch.segments
    for queries, keys in zip(segments.query_lengths, segments.key_indices.split(segments.key_lengths), strict=True):
        assert batch.position_ids[keys].tolist() == list(range(len(keys)))
        seen += [batch.input_ids[keys[: len(keys) - left]].tolist() for left in reversed(range(queries))]
    found = [(seen[place], target) for place, target in zip(batch.predictors, batch.targets.tolist(), strict=True)]
    whole = [sequence for branch in branches_of(some_groups) for sequence in branch.sequences]
    assert found == [(ids[:place].tolist(), ids[place]) for ids, mask in whole for place in np.flatnonzero(mask)]
    assert row_length(some_groups) == len(batch.input_ids)


def test_what_episodes_start_with_is_laid_out_once():
    def episode(*texts):
        own = [TokenSequence(np.array(list(t), np.int32), np.arange(len(t)) == len(t) - 1) for t in texts]
        return Branch([text[-1] for text in texts], sequences=own)

    group = Group(
        list(b"task"), [episode(b"task, call one.", b"helper: a."), episode(b"task, call two.", b"helper: b.")]
    )
    assert sorted(pack([group], CPU).input_ids.tolist()) == sorted(b"task, call onetwohelper: ab")
