"""Tiny models are too small for oneDNN, so these tests lower its threshold."""

import pytest
import torch
from torch import nn

from rlhf.generators.prepacked import prepacked_weights
from rlhf.kernels.backends import Kernels
from rlhf.kernels.products import suits_onednn
from rlhf.models.packing import pack
from rlhf.models.probe import choose_recomputation
from support import tiny
from support.comparison import CPU, assert_equals_oracle, by_oracle, some_groups
from support.layouts import UNEVEN, layouts
from support.memory import TensorShapes
from support.replay import ADAM, replay

pytestmark = pytest.mark.skipif(not suits_onednn(torch.empty(512, 512)), reason="oneDNN is used on x86 alone")

KERNELS = Kernels(layers="cpu")
AT_ANY_SIZE = """
from rlhf.kernels import products
from rlhf.models import recompute
products.SMALLEST_FOR_ONEDNN, recompute.LONGEST_KEPT = 1, 24
"""


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr("rlhf.kernels.products.SMALLEST_FOR_ONEDNN", 1)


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


def test_selective_checkpointing_keeps_its_products():
    def products(wanted):
        model = tiny.language_model("llama", KERNELS)
        choose_recomputation(model, wanted)
        return products_in(lambda: model(pack(some_groups(), CPU), 1.0).logprobs.sum().backward())

    assert products(False) == products("selective") < products(True)


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"]])
def test_a_resumed_run_is_the_same_to_the_bit(runner, more):
    unbroken = runner.train(*UNEVEN, *more, name="unbroken")
    assert "layers=cpu" in runner.err
    runner.train(*UNEVEN, *more, "train.steps=2")
    runner.train(*UNEVEN, *more).assert_same_run(unbroken)


@layouts("single", "fsdp", "fsdp context", "zero2", "zero3", "zero3 context")
def test_a_run_equals_the_oracle_though_only_some_passes_recompute(runner, model_folder, layout):
    settings = [*ADAM, "train.batch_size=3", "train.micro_batch_tokens=32", *layout]
    replay(runner.launch(*settings, before=AT_ANY_SIZE), model_folder)
