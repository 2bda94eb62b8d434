"""Tiny models are too small for oneDNN, so these tests lower its threshold, and take any processor for AMD's."""

import pytest
import torch
from torch import nn

from rlhf.generators.prepacked import prepacked_weights
from rlhf.kernels import layers_cpu
from rlhf.kernels.backends import Kernels
from rlhf.kernels.matmul import suits_onednn
from rlhf.models.packing import pack
from rlhf.models.probe import choose_recomputation
from support import tiny
from support.comparison import CPU, assert_equals_oracle, by_oracle, some_groups
from support.layouts import UNEVEN, layouts
from support.memory import TensorShapes
from support.replay import ADAM, replay

pytestmark = pytest.mark.skipif(
    not suits_onednn(torch.empty(512, 512), torch.float32), reason="oneDNN is used on x86 alone"
)

KERNELS = Kernels(layers="cpu")
AT_ANY_SIZE = """
import pathlib, torch
from rlhf.kernels import matmul
from rlhf.models import recompute
matmul.IS_AMD, matmul.SMALLEST_FOR_ONEDNN, recompute.MOST_KEPT = True, 1, 2 * {tokens} * 32
def checkpointed(*given, real=recompute._checkpointed, **rest):
    if torch.is_grad_enabled():
        pathlib.Path("{folder}", "kept" if given[3].numel() <= given[2] else "recomputed").touch()
    return real(*given, **rest)
recompute._checkpointed = checkpointed
"""


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr("rlhf.kernels.matmul.SMALLEST_FOR_ONEDNN", 1)
    monkeypatch.setattr("rlhf.kernels.matmul.IS_AMD", True)


def products_in(work):
    with TensorShapes() as watch:
        work()
    return watch.calls[torch.ops.mkldnn._linear_pointwise.default]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_and_gradients_equal_the_oracle(family):
    model = tiny.language_model(family, KERNELS)
    assert products_in(lambda: model(pack(some_groups(), CPU), 1.0)) > 0
    assert_equals_oracle(model, tiny.network(family), limits=[70])


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_prepacked_weights_change_no_result_and_leave_the_model_as_it_was(family):
    model = tiny.language_model(family, KERNELS)
    before = [vars(module).get("forward") for module in model.modules()]
    with prepacked_weights(model):
        found = model(pack(some_groups(), CPU), 0.7).logprobs
    torch.testing.assert_close(found, by_oracle(tiny.network(family), some_groups()), rtol=1e-4, atol=1e-5)
    assert [vars(module).get("forward") for module in model.modules()] == before


@pytest.mark.skipif(not suits_onednn(torch.empty(512, 512), torch.bfloat16), reason="oneDNN has no bf16 here")
@pytest.mark.parametrize("family", ["qwen2", "phi with a head bias"])
@torch.no_grad()
def test_prepacked_weights_in_bf16_give_autocasts_results(family):
    model, batch = tiny.language_model(family, KERNELS), pack(some_groups(), CPU)
    model.compute_dtype = torch.bfloat16
    with prepacked_weights(model):
        assert products_in(lambda: model(batch, 1.0)) > 0
        found = model(batch, 1.0).logprobs
    torch.testing.assert_close(found, model(batch, 1.0).logprobs, rtol=0, atol=0.03)


@torch.no_grad()
def test_on_intel_only_prepacked_weights_go_through_it(monkeypatch):
    monkeypatch.setattr("rlhf.kernels.matmul.IS_AMD", False)
    model, batch = tiny.language_model("llama", KERNELS), pack(some_groups(), CPU)
    assert products_in(lambda: model(batch, 1.0)) == 0
    with prepacked_weights(model):
        assert products_in(lambda: model(batch, 1.0)) > 0


@torch.no_grad()
def test_projections_of_one_input_are_one_product_and_of_several_are_still_right():
    model = tiny.language_model("qwen2", KERNELS)
    attention, (one, other) = model.network.model.layers[0].self_attn, torch.randn(2, 5, 32)
    layers = [attention.q_proj, attention.k_proj, attention.k_proj, attention.v_proj]
    inputs = [one, other, other, one]
    with prepacked_weights(model):
        assert products_in(lambda: [layer(one) for layer in (layers[0], *layers[2:])]) == 1
        found = [layer(states) for layer, states in zip(layers, inputs, strict=True)]
    torch.testing.assert_close(found, list(map(nn.Linear.forward, layers, inputs)))


@pytest.mark.parametrize(("model_type", "own"), [("olmo", {"clip_qkv": 0.5}), ("gpt_neox", {"rotary_pct": 0.5})])
def test_a_product_may_be_edited_in_place_and_a_part_of_a_head_rotated(model_type, own, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, model_type, (model_type, tiny.FAMILIES["qwen2"][1] | own))
    assert_equals_oracle(tiny.language_model(model_type, KERNELS), tiny.network(model_type), limits=[70])


@pytest.mark.parametrize("rows", [(), (0,), (3,), (2, 3)])
def test_a_linear_layer_takes_any_shape_and_strides(rows):
    inputs = [torch.randn(*shape, 2, requires_grad=True)[..., 0] for shape in ((*rows, 6), (5, 6), (5,))]
    results = [linear(*inputs) for linear in (layers_cpu.linear, nn.functional.linear)]
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sin().sum(), inputs)) for each in results))


def test_selective_checkpointing_keeps_its_products():
    def products(wanted):
        model = tiny.language_model("llama", KERNELS)
        choose_recomputation(model, wanted)
        return products_in(lambda: model(pack(some_groups(), CPU), 1.0).logprobs.sum().backward())

    assert products(False) == products("selective") < products(True)


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"]])
def test_a_resumed_run_is_the_same_to_the_bit(runner, more):
    unbroken = runner.train(*UNEVEN, *more, name="unbroken")
    assert "head=c attention=c layers=c decoding=c" in runner.err
    runner.train(*UNEVEN, *more, "train.steps=2")
    runner.train(*UNEVEN, *more).assert_same_run(unbroken)


@layouts("single", "fsdp", "fsdp context", "zero2", "zero3", "zero3 context")
def test_a_run_equals_the_oracle_though_only_some_passes_recompute(runner, model_folder, layout):
    settings = [*ADAM, "train.batch_size=3", "train.micro_batch_tokens=32", *layout]
    tokens = 14 if "strategy.context_parallel=2" in layout else 28
    replay(runner.launch(*settings, before=AT_ANY_SIZE.format(tokens=tokens, folder=runner.path)), model_folder)
    assert (runner.path / "kept").exists()
    assert (runner.path / "recomputed").exists()
