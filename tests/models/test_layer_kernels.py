import copy
import functools
from collections import Counter
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from rlhf.kernels.backends import Kernels
from rlhf.models.layer_kernels import look_alikes, set_layer_kernels
from rlhf.models.packing import pack
from rlhf.models.probe import choose_recomputation
from rlhf.types import Branch, Group
from support import tiny
from support.comparison import CPU, assert_equals_oracle, by_oracle

pytestmark = pytest.mark.parametrize("backend", ["cpu", "c", pytest.param("liger", marks=pytest.mark.kernels)])

MODULES = {"cpu": "rlhf.kernels.layers_cpu", "c": "rlhf.kernels.layers_c", "liger": "rlhf.kernels.liger"}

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
    module, calls = import_module(MODULES[backend]), Counter()
    model = tiny.language_model("llama", Kernels(layers=backend))
    for kernel in (module.rms_norm, module.rotary, module.swiglu):
        monkeypatch.setattr(module, kernel.__name__, lambda *a, k=kernel, **b: calls.update([k.__name__]) or k(*a, **b))
    model(pack([Group([1], [Branch([2])])], CPU), 1.0)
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


class OtherRMSNorm(LlamaRMSNorm):
    def __init__(self, formula):
        super().__init__(8)
        self.formula = formula

    def forward(self, x):
        return self.formula(x, self.weight)


class OtherMLP(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.formula = formula

    def forward(self, x):
        return self.formula(x, self.gate_proj, self.up_proj, self.down_proj)


def rms(x, epsilon=1e-6, dim=-1):
    return x * (x.square().mean(dim, keepdim=True) + epsilon).rsqrt()


def swiglu(x, gate, up, down):
    return down(F.silu(gate(x)) * up(x))


def is_replaced(module, backend):
    set_layer_kernels(module.eval(), backend)
    return "forward" in vars(module)


OTHER_NORMS = {
    "another epsilon": lambda x, w: rms(x, 2e-6) * w,
    "epsilon outside the root": lambda x, w: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * w,
    "centred": lambda x, w: rms(x - x.mean(-1, keepdim=True)) * w,
    "in groups": lambda x, w: rms(x.unflatten(-1, (2, -1))).flatten(-2) * w,
    "over a fixed dimension": lambda x, w: rms(x, dim=2) * w,
    "clamped input": lambda x, w: rms(x.clamp(-65504, 65504)) * w,
    "weight ignored": lambda x, w: rms(x),
    "weight squared": lambda x, w: rms(x) * w * w,
    "no gradient to the weight": lambda x, w: rms(x) * w.detach(),
    "no gradient through the root": lambda x, w: x * (x.detach().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
}
OTHER_MLPS = {
    "gelu": lambda x, gate, up, down: down(F.gelu(gate(x)) * up(x)),
    "swapped": lambda x, gate, up, down: swiglu(x, up, gate, down),
    "activation first": lambda x, gate, up, down: down(gate(F.silu(x)) * up(x)),
    "clamped": lambda x, gate, up, down: down(F.silu(gate(x).clamp(max=1e4)) * up(x)),
    "multiplier": lambda x, *layers: swiglu(x, *layers) * 1.001,
    "multipliers that only a bias shows": lambda x, gate, up, down: swiglu(x, gate, lambda x: up(2 * x) / 2, down),
    "residual": lambda x, *layers: x + swiglu(x, *layers),
    "a pair of results": lambda x, *layers: (swiglu(x, *layers), None),
    "no gradient to the gate": lambda x, gate, up, down: swiglu(x, lambda x: gate(x).detach(), up, down),
}


def test_the_same_formula_in_other_code_is_replaced(backend):
    assert is_replaced(OtherRMSNorm(lambda x, w: rms(x) * w), backend)
    assert is_replaced(OtherRMSNorm(lambda x, w: rms(x) * (1 + w)), backend)
    mlp = OtherMLP(swiglu)
    assert is_replaced(mlp, backend)
    x = torch.randn(1, 3, 4)
    torch.testing.assert_close(mlp(x=x), OtherMLP.forward(mlp, x))


def test_a_layer_that_computes_anything_else_keeps_its_own_forward(backend):
    assert not [name for name, formula in OTHER_NORMS.items() if is_replaced(OtherRMSNorm(formula), backend)]
    assert not [name for name, formula in OTHER_MLPS.items() if is_replaced(OtherMLP(formula), backend)]
    assert look_alikes(nn.Sequential(OtherMLP(OTHER_MLPS["gelu"]), LlamaRMSNorm(8))) == ["OtherMLP"]


def test_so_does_one_that_could_differ_later(backend):
    class GatedRMSNorm(LlamaRMSNorm):
        def forward(self, x, gate=None):
            return super().forward(x if gate is None else x * gate)

    with_weight = OtherMLP(lambda x, *layers: swiglu(x, *layers) * with_weight.scale)
    with_weight.scale = nn.Parameter(torch.ones(()))
    assert not is_replaced(with_weight, backend)
    assert not is_replaced(GatedRMSNorm(8), backend)


def test_a_forward_that_another_library_has_set_is_left_alone(backend):
    norm = LlamaRMSNorm(8)
    norm.forward = torch.neg
    for each in (backend, "torch"):
        set_layer_kernels(norm, each)
        assert norm.forward is torch.neg


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_choice_needs_no_weights_draws_no_random_numbers_and_ignores_modes(backend, mode):
    network = tiny.network("qwen3", num_hidden_layers=1).to("meta")
    random_state = torch.get_rng_state()
    with mode():
        set_layer_kernels(network, backend)
    assert replaced(network) == {"Qwen3RMSNorm", "Qwen3MLP", "Qwen3Attention"}
    assert torch.equal(torch.get_rng_state(), random_state)


def test_rope_is_replaced_through_a_decorator_but_only_in_the_call_that_was_compared(backend, monkeypatch):
    def decorated(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    class Attention(nn.Module):
        @decorated
        def forward(self, *inputs, **options):
            return apply_rotary_pos_emb(*inputs, **options)

    attention = Attention()
    assert is_replaced(attention, backend)
    kernels = import_module(MODULES[backend])
    monkeypatch.setattr(kernels, "rotary", lambda *_: "the kernel")
    inputs = *torch.randn(2, 1, 3, 3, 4), *torch.randn(2, 1, 3, 4)
    assert attention(*inputs) == "the kernel"
    torch.testing.assert_close(attention(*inputs, unsqueeze_dim=2), apply_rotary_pos_emb(*inputs, unsqueeze_dim=2))
