import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.decoding import shared_prompt_attention
from rlhf.kernels.kv_cache import CacheLength, CacheShape, LayerCache, RowLayout


def plain(query, keys, values, options):
    keys, values = (states[-(options.window or len(keys)) :] for states in (keys, values))
    keys, values = (states.repeat_interleave(len(query) // keys.shape[1], dim=1) for states in (keys, values))
    scores = torch.einsum("hw,khw->hk", query, keys) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None]], dim=1)
    return torch.einsum("hk,khw->hw", scores.softmax(-1)[:, : len(keys)], values)


@pytest.mark.parametrize("backend", ["torch", "c", pytest.param("triton", marks=pytest.mark.kernels)])
@settings(max_examples=25)
@given(
    prompts=st.lists(st.tuples(st.sampled_from([1, 7, 150]), st.integers(1, 2)), min_size=1, max_size=2),
    earlier=st.lists(st.sampled_from([0, 3, 131]), min_size=4, max_size=4) | st.just([3] * 4),
    group=st.sampled_from([1, 7, 17]),
    widths=st.sampled_from([(8, 8), (24, 40), (64, 64)]),
    window=st.sampled_from([None, 1, 5, 140]),
    softcap=st.sampled_from([None, 1.5]),
    has_sinks=st.booleans(),
)
def test_two_steps_equal_attention_over_each_whole_sequence(
    backend, prompts, earlier, group, widths, window, softcap, has_sinks
):
    torch.manual_seed(0)
    lengths, slots = map(list, zip(*prompts, strict=True))
    rows = [prompt for prompt, count in enumerate(slots) for _ in range(count)]
    options = AttentionOptions(0.3, window, softcap, backend, 3 * torch.randn(2 * group) if has_sinks else None)
    layout = RowLayout.of(lengths, rows, torch.device("cpu"))
    shared, earlier = [tuple(torch.randn(n, 2, width) for width in widths) for n in lengths], earlier[: len(rows)]
    own = [torch.randn(len(rows), max(earlier) + 2, 2, width) for width in widths]
    cache = LayerCache.of(shared, len(rows), 1)
    cache.resize(CacheShape(len(shared) + 1, max(lengths) + 2, len(rows) + 1, max(earlier) + 3))
    for cached, states in zip(cache.own, own, strict=True):
        cached.fill_(1e4)  # what earlier rows have left behind
        for row, count in enumerate(earlier):
            cached[row, :, :count] = states[row, :count].transpose(0, 1)
    for at in (torch.tensor(earlier), torch.tensor(earlier) + 1):
        query = torch.randn(len(rows), 2 * group, widths[0], 2)[..., 0]
        written = CacheLength(at, int(at.max()), len(set(earlier)) == 1)
        key, value = (states[range(len(rows)), at] for states in own)
        found = shared_prompt_attention(query, key, value, cache, layout, written, options)
        for row, prompt in enumerate(rows):
            whole = (torch.cat([old, new[row, : at[row] + 1]]) for old, new in zip(shared[prompt], own, strict=True))
            torch.testing.assert_close(found[row], plain(query[row], *whole, options), atol=2e-5, rtol=1e-4)
