"""Qwen2.5's large attention logits, imitated by a tiny Qwen2: right fast paths must pass, and wrong ones must not."""

import copy
import sys
from dataclasses import replace

import pytest
import torch

from rlhf.errors import UserError
from rlhf.kernels.decoding import shared_prompt_attention
from rlhf.kernels.head import LogitTransform
from rlhf.models import attention, probe
from rlhf.models.kernel_choice import Candidates, choose_kernels
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.packing import pack
from support import tiny, varlen
from support.comparison import CPU
from support.oracle import relative_error

FAST = FastPaths(packed_attention=True, fused_head=LogitTransform(1.0, None))
WINDOW = {"use_sliding_window": True, "sliding_window": tiny.WINDOW, "max_window_layers": 0, "head_dim": 32}
RIGHT = varlen.flash_attn_varlen_func
WRONG = {
    "no window": lambda *given, window_size, **rest: RIGHT(*given, **rest),
    "no gradient for keys": lambda query, key, *given, **rest: RIGHT(query, key.detach(), *given, **rest),
    "a wrong scale": lambda query, *given, **rest: RIGHT(query * 1.1, *given, **rest),
}


def qwen(seed=0, layers=2, key_bias=300.0, key_gain=1.0):
    network = tiny.network("qwen2", seed, num_hidden_layers=layers, **WINDOW)
    for layer in network.model.layers:
        layer.self_attn.k_proj.bias.data.normal_(std=key_bias)
        layer.self_attn.k_proj.weight.data *= key_gain
    return network


def is_taken(network, part, backend, dtype=torch.float32):
    try:
        choose_kernels(network, FAST, {part: Candidates([backend], is_explicit=True)}, CPU, dtype)
    except UserError as error:
        assert "differ" in str(error)  # noqa: PT017
        return False
    return True


def test_packed_attention_is_taken_where_rounding_alone_moves_the_plain_pass_by_more_than_the_tolerance():
    moved = []
    for seed in range(6):
        network = qwen(seed, layers=12)
        batch = pack(probe.probe_groups(network), CPU)
        with torch.no_grad():
            both = (LanguageModel(each, FAST) for each in (network, copy.deepcopy(network).double()))
            moved.append(relative_error(*(model.states_one_by_one(batch).double() for model in both)))
        random_state = torch.get_rng_state()
        assert probe.choose_paths(network) == FAST
        assert torch.get_rng_state().equal(random_state)
    assert max(moved) > 1e-4


@pytest.mark.parametrize("layers", [2, 12])
@pytest.mark.parametrize("fault", [{"window": None}, {"scale": 1.1 * 32**-0.5}, {"softcap": 500.0}], ids=str)
def test_wrong_packed_attention_is_refused_all_the_same(monkeypatch, caplog, fault, layers):
    options = attention.AttentionOptions
    monkeypatch.setattr(attention, "AttentionOptions", lambda *given: replace(options(*given), **fault))
    assert not probe.choose_paths(qwen(layers=layers)).packed_attention
    assert "packed and separate sequences give different results" in caplog.text


def test_a_head_that_is_a_little_off_is_refused_all_the_same(caplog):
    network = qwen()
    forward = network.forward

    def rescaling(*given, **rest):
        with network.lm_head.register_forward_pre_hook(lambda _, states: states[0] * 1.01):
            return forward(*given, **rest)

    network.forward = rescaling
    assert probe.choose_paths(network).fused_head is None
    assert "between its body and its head" in caplog.text


@pytest.mark.parametrize(
    ("large", "dtype"),
    [({}, torch.float32), ({}, torch.bfloat16), ({"key_bias": 0.2, "key_gain": 100}, torch.float32)],
    ids=["biases", "biases in bf16", "weights"],
)
def test_right_kernels_are_taken_and_wrong_ones_are_not(monkeypatch, large, dtype):
    monkeypatch.setitem(sys.modules, "flash_attn", varlen)
    network = qwen(**large)
    before = copy.deepcopy(network.state_dict())
    assert is_taken(network, "layers", "cpu", dtype)
    assert is_taken(network, "attention", "flash_attn", dtype)
    for name, wrong in WRONG.items():
        monkeypatch.setattr(varlen, "flash_attn_varlen_func", wrong)
        assert not is_taken(network, "attention", "flash_attn", dtype), name
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("gain", [1.0, 1.02])
def test_a_decoding_kernel_is_judged_likewise(monkeypatch, gain):
    def scaling_first(query, *given):
        *rest, options = given
        return gain * shared_prompt_attention(query * options.scale, *rest, replace(options, scale=1.0))

    network = tiny.network("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12}, **WINDOW)
    for layer in network.model.layers:
        # All keys share a large part, in a channel that the position embedding hardly turns, so they nearly tie.
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            shared = 300 * (torch.arange(projection.out_features) % 32 == 31)
            projection.register_forward_hook(lambda _, __, output, shared=shared: output + shared)
    monkeypatch.setattr("rlhf.models.kernel_choice.shared_prompt_attention", scaling_first)
    assert is_taken(network, "decoding", "torch") == (gain == 1)
