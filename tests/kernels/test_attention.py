"""The arguments of the variable-length calls, given to a plain version of their documented meaning."""

import inspect
import sys

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.backends import Kernels
from rlhf.models.packing import pack
from rlhf.types import Branch, Group
from support import tiny, varlen
from support.comparison import CPU, assert_equals_oracle, some_groups
from support.layouts import UNEVEN, settings
from support.memory import TensorShapes

pytestmark = pytest.mark.kernels

CAPPED, SINKS = "gemma2 with soft caps", "gpt_oss, a moe with sinks"
# A CPU has no variable-length kernel, so a run is made to take the stand-in.
WITH_FLASH_ATTN = """
import sys
from rlhf.kernels.backends import Kernels
from rlhf.models import inspection
from support import varlen
sys.modules["flash_attn"] = varlen
inspection.choose_kernels = lambda *_: Kernels(attention="flash_attn")
"""


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", varlen)
    monkeypatch.setattr("rlhf.kernels.attention.varlen_attn", varlen.varlen_attn)
    monkeypatch.setattr("rlhf.kernels.attention_sinks._forward", varlen.forward_operator)
    monkeypatch.setattr("rlhf.kernels.attention_sinks._backward", varlen.backward_operator)


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        (b, family)
        for b in ("flash_attn", "varlen")
        for family in tiny.PACKED
        if (b, family) not in [("varlen", CAPPED), ("flash_attn", SINKS)]
    ],
)
def test_one_call_reproduces_the_models_forward_and_gradient(stand_ins, backend, family):
    assert_equals_oracle(tiny.language_model(family, Kernels(attention=backend)), tiny.network(family))


def test_the_stand_in_has_torchs_keywords_and_defaults():
    real, ours = (inspect.signature(each).parameters for each in (varlen_attn, varlen.varlen_attn))
    assert all(real[name].default == ours[name].default for name in ("window_size", "enable_gqa"))
    assert list(real)[:7] == ["query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k"]


def test_torchs_call_never_drops_a_soft_cap(stand_ins):
    with pytest.raises(NotImplementedError, match="soft cap"):
        tiny.language_model(CAPPED, Kernels(attention="varlen"))(pack(some_groups(), CPU), 1.0)


def test_flash_attn_never_drops_the_sinks(stand_ins):
    with pytest.raises(NotImplementedError, match="sinks"):
        tiny.language_model(SINKS, Kernels(attention="flash_attn"))(pack(some_groups(), CPU), 1.0)


def test_torchs_real_operators_take_the_arguments_for_sinks():
    meta = torch.device("meta")
    inputs = [torch.empty(size, device=meta, requires_grad=True) for size in ((9, 4, 8), (9, 2, 8), (9, 2, 8), 4)]
    options = AttentionOptions(0.3, 5, backend="varlen", sinks=inputs[3])
    attended = pack([Group([1] * 4, [Branch([1] * 3), Branch([1] * 4)])], meta).attend(*inputs[:3], options)
    assert [each.shape for each in torch.autograd.grad(attended.sum(), inputs)] == [each.shape for each in inputs]


def test_torchs_real_call_takes_the_arguments_and_no_tensor_grows_with_the_square():
    meta, length = torch.device("meta"), 20_000
    model = tiny.language_model("mistral with a window", Kernels(attention="varlen")).to(meta)
    with TensorShapes() as shapes:
        model(pack([Group([1] * length, [Branch([1] * length)] * 2)], meta), 1.0).logprobs.sum().backward()
    assert shapes.most_elements() < length**2 / 50


@pytest.mark.parametrize("layout", ["fsdp context", "fsdp context on three"])
def test_it_works_under_context_parallelism(runner, layout):
    given = [*UNEVEN, f"model.path={tiny.save(CAPPED, runner.path / 'start')}", "generator.max_new_tokens=9"]
    alone = runner.train(*given, name="alone")
    runner.launch(*given, *settings(layout), before=WITH_FLASH_ATTN).assert_close_run(alone)
    assert "attention=flash_attn" in runner.err
