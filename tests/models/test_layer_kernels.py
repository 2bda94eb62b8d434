import copy
from collections import Counter
from importlib import import_module

import pytest
import torch

from rlhf.kernels.backends import Kernels
from rlhf.models.layer_kernels import set_layer_kernels
from rlhf.models.packing import pack
from rlhf.models.probe import choose_recomputation
from rlhf.types import Branch, Group
from support import tiny
from support.comparison import CPU, assert_equals_oracle, by_oracle

pytestmark = pytest.mark.parametrize("backend", ["cpu", pytest.param("liger", marks=pytest.mark.kernels)])

# Short, since the interpreter takes a token at a time.
GROUPS = [Group([5, 9, 30], [Branch([7, 8, 40]), Branch([11, 50, 6, 9])]), Group([60], [Branch([61, 20, 33])])]


def replaced(network):
    return {type(module).__name__ for module in network.modules() if "forward" in vars(module)} - {"Linear"}


def with_random_norms(network):
    torch.manual_seed(1)
    for name, weight in network.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, mean=0.5, std=0.3)
    return network


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"LlamaRMSNorm", "LlamaMLP", "LlamaAttention"}),
        ("qwen3", {"Qwen3RMSNorm", "Qwen3MLP", "Qwen3Attention"}),
        ("gemma2 with soft caps", {"Gemma2RMSNorm", "Gemma2Attention"}),  # its gate is a GELU
        ("cohere with a logit scale", {"CohereMLP"}),  # its RoPE interleaves, and its norm centres
        ("phi with a head bias", {"PhiAttention"}),  # it rotates a part of each head
        ("llama with dynamic rope", {"LlamaRMSNorm", "LlamaMLP", "LlamaAttention"}),
        ("gpt2", set()),
    ],
)
def test_what_is_replaced_equals_the_oracle_at_our_positions(backend, family, expected):
    model = tiny.language_model(family, Kernels(layers=backend))
    assert replaced(with_random_norms(model.network)) == expected
    assert_equals_oracle(model, with_random_norms(tiny.network(family)), [100], GROUPS)


def test_each_kernel_is_really_called(backend, monkeypatch):
    module, calls = import_module({"cpu": "rlhf.kernels.layers_cpu", "liger": "rlhf.kernels.liger"}[backend]), Counter()
    for kernel in (module.rms_norm, module.rotary, module.swiglu):
        monkeypatch.setattr(module, kernel.__name__, lambda *a, k=kernel, **b: calls.update([k.__name__]) or k(*a, **b))
    tiny.language_model("llama", Kernels(layers=backend))(pack([Group([1], [Branch([2])])], CPU), 1.0)
    assert calls == {"rms_norm": 5, "rotary": 2, "swiglu": 2}


def test_no_kernel_overwrites_what_selective_checkpointing_keeps(backend):
    model = tiny.language_model("llama", Kernels(layers=backend), num_hidden_layers=1)
    choose_recomputation(model, "selective")
    assert model.recomputation == "selective"
    assert_equals_oracle(model, tiny.network("llama", num_hidden_layers=1), [100], GROUPS)


def test_a_copy_runs_its_own_weights_and_can_be_set_back_alone(backend):
    network = tiny.language_model("llama", Kernels(layers=backend), num_hidden_layers=1).network
    twin = with_random_norms(copy.deepcopy(network))
    expected = by_oracle(with_random_norms(tiny.network("llama", num_hidden_layers=1)), GROUPS)
    twin.set_attn_implementation("eager")
    torch.testing.assert_close(by_oracle(twin, GROUPS), expected, atol=1e-5, rtol=1e-4)
    set_layer_kernels(twin, "torch")
    assert (len(replaced(twin)), len(replaced(network))) == (0, 3)
