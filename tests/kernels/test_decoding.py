import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.decoding import shared_prompt_attention
from rlhf.kernels.kv_cache import CacheLength, LayerCache, RowLayout


def plain(query, keys, values, options):
    keys, values = (states[-(options.window or len(keys)) :] for states in (keys, values))
    keys, values = (states.repeat_interleave(len(query) // keys.shape[1], dim=1) for states in (keys, values))
    scores = torch.einsum("hw,khw->hk", query, keys) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    return torch.einsum("hk,khw->hw", scores.softmax(-1), values)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.kernels)])
@settings(max_examples=25)
@given(
    prompts=st.lists(st.tuples(st.sampled_from([1, 7, 150]), st.integers(1, 2)), min_size=1, max_size=2),
    earlier=st.sampled_from([0, 3, 131]),
    group=st.sampled_from([1, 7, 17]),
    widths=st.sampled_from([(8, 8), (24, 40), (64, 64)]),
    window=st.sampled_from([None, 1, 5, 140]),
    softcap=st.sampled_from([None, 1.5]),
)
def test_two_steps_equal_attention_over_each_whole_sequence(backend, prompts, earlier, group, widths, window, softcap):
    torch.manual_seed(0)
    lengths, slots = map(list, zip(*prompts, strict=True))
    options, layout = AttentionOptions(0.3, window, softcap, backend), RowLayout.of(lengths, slots, torch.device("cpu"))
    shared = [tuple(torch.randn(length, 2, width) for width in widths) for length in lengths]
    own = [torch.randn(sum(slots), earlier + 2, 2, width) for width in widths]
    cache = LayerCache(shared, sum(slots) + 1, earlier + 3)
    for cached, states in zip(cache.own, own, strict=True):
        cached.fill_(torch.nan)[:-1, :, :earlier] = states[:, :earlier].transpose(1, 2)
    for at in (earlier, earlier + 1):
        query, written = torch.randn(sum(slots), 2 * group, widths[0], 2)[..., 0], CacheLength(at, torch.tensor(at))
        found = shared_prompt_attention(query, own[0][:, at], own[1][:, at], cache, layout, written, options)
        for row, prompt in enumerate(layout.prompt.tolist()):
            whole = (torch.cat([old, new[row, : at + 1]]) for old, new in zip(shared[prompt], own, strict=True))
            torch.testing.assert_close(found[row], plain(query[row], *whole, options), atol=2e-5, rtol=1e-4)
