"""Variable-length attention as flash-attn and torch document it, in plain torch. It stands in for a GPU."""

from itertools import pairwise

import torch


def _attend(query, key, value, query_starts, key_starts, most_queries, most_keys, scale, window, softcap, share=None):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    results = []
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        scores = torch.einsum("qhw,khw->hqk", query[slice(*queries)], key[slice(*keys)]) * scale
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        count, reach = scores.shape[1:]
        ahead = torch.arange(reach) - (torch.arange(count)[:, None] + reach - count)
        left, right = (reach if side == -1 else side for side in window)
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
        shares = scores.softmax(-1) if share is None else share(scores, slice(*queries))
        results.append(torch.einsum("hqk,khw->qhw", shares, value[slice(*keys)]))
    return torch.cat(results)


def flash_attn_varlen_func(
    *arguments, softmax_scale, causal=False, window_size=(-1, -1), softcap=0.0, deterministic=False
):
    return _attend(*arguments, softmax_scale, (window_size[0], 0 if causal else window_size[1]), softcap)


def varlen_attn(query, key, *arguments, scale, window_size=(-1, -1), enable_gqa=False):
    assert enable_gqa or query.shape[1] == key.shape[1]
    return _attend(query, key, *arguments, scale, window_size, 0.0)


def forward_operator(*arguments, is_causal, scale, window_size, enable_gqa):
    """As `torch_attn::_varlen_attn`, which also returns the log-sum-exp as [heads, tokens]."""
    logsumexps = []

    def share(scores, _):
        logsumexps.append(scores.logsumexp(-1))
        return scores.softmax(-1)

    assert is_causal == (window_size[1] == 0)
    return _attend(*arguments, scale, window_size, 0.0, share), torch.cat(logsumexps, dim=1), torch.zeros(2)


@torch.enable_grad()
def backward_operator(gradient, query, key, value, out, logsumexp, *bounds, is_causal, rng_state, scale, window_size):
    """FlashAttention's backward pass (arXiv:2205.14135), which trusts the `out` and `logsumexp` it gets."""
    inputs, masses = [each.detach().requires_grad_() for each in (query, key, value)], []

    def share(scores, queries):
        shares = (scores - logsumexp[:, queries, None]).exp()
        masses.append(shares.sum(-1).T)
        return shares

    attended = _attend(*inputs, *bounds, scale, window_size, 0.0, share)
    return torch.autograd.grad(
        (attended * gradient).sum() - (torch.cat(masses) * (gradient * out).sum(-1)).sum(), inputs
    )
