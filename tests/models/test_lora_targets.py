import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from rlhf.errors import UserError
from support import tiny
from support.settings import job

MIXTURE = "qwen2_moe with a window"
UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


def settings(*overrides):
    return job("model.lora.rank=2", *(f"model.lora.{each}" for each in overrides)).model.lora


def within_layers(names):
    return {re.sub(r".*\.\d+\.", "", name) for name in names}


@pytest.mark.parametrize(
    ("given", "linears", "stacks"),
    [
        ("[q_proj]", {"self_attn.q_proj"}, set()),
        ("[experts]", set(), {UP, DOWN}),
        ("[experts.gate_up_proj]", set(), {UP}),
        ("[down_proj]", {"mlp.shared_expert.down_proj"}, {DOWN}),
        ("[gate_proj]", {"mlp.shared_expert.gate_proj"}, {UP}),
        ("[shared_expert.down_proj]", {"mlp.shared_expert.down_proj"}, set()),
        ("[q_proj,k_proj,v_proj,shared_expert.up_proj,shared_expert.down_proj]", None, set()),
        ("null", None, {UP, DOWN}),
    ],
)
def test_target_modules_takes_experts_or_leaves_them_and_peft_loads_the_same(tmp_path, given, linears, stacks):
    """The model has enough layers that peft shortens the list of targets."""
    deep = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
    lora, network = settings(f"target_modules={given}"), tiny.network(MIXTURE, **deep)
    parts = lora.parts(network)
    assert within_layers(parts.stacks) == stacks
    assert linears in (None, within_layers(parts.linears))
    adapted = lora.add_adapter(network, parts, seed=0)
    trained = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    assert len(trained) == 2 * len(parts.linears + parts.stacks)
    for weight in trained.values():
        torch.nn.init.normal_(weight)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = PeftModel.from_pretrained(tiny.network(MIXTURE, **deep), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), adapted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "stacks"),
    [
        ("qwen3_moe", {UP, DOWN}),
        ("qwen3_next", {UP, DOWN}),
        ("gpt_oss, a moe with sinks", {UP, DOWN}),
        ("nemotron_h", {"mixer.experts.up_proj", "mixer.experts.down_proj"}),
        (
            "granitemoehybrid, with mamba",
            {"block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"},
        ),
        ("mamba2, without attention", set()),
    ],
)
def test_the_default_takes_every_stack_of_experts_and_no_convolution(family, stacks):
    assert within_layers(settings().parts(tiny.network(family)).stacks) == stacks


@pytest.mark.parametrize(
    ("model_type", "left_out"),
    [
        ("jamba", {"feed_forward.router", "mamba.out_proj", "mamba.dt_proj"}),
        ("phimoe", {"mlp.router"}),
        ("deepseek_v4", {"self_attn.o_a_proj"}),
        ("lfm2", set()),
        ("qwen3_next", set()),
        ("mamba2", {"mixer.out_proj"}),
    ],
)
def test_the_default_leaves_out_routers_and_layers_that_an_adapter_would_not_fit(model_type, left_out):
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
    linears = {name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear)}
    assert within_layers(linears - {*settings().parts(network).linears}) == {"lm_head", *left_out}


@pytest.mark.parametrize("given", ["null", "[q_proj]"])
@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_only_the_text_decoder_of_a_multimodal_model_is_adapted(family, given):
    linears = settings(f"target_modules={given}").parts(tiny.network(family)).linears
    assert {name.partition(".layers.")[0] for name in linears} == {"model.language_model"}


def test_mistakes_are_named():
    with pytest.raises(UserError, match=r"Did you mean experts\?"):
        settings("target_modules=[expert]").parts(tiny.network(MIXTURE))
    lora, network = settings("target_modules=[out_proj]"), tiny.network("nemotron_h")
    with pytest.raises(UserError, match=r"(?s)Name others in model\.lora\.target_modules.*'out_proj' is incompatible"):
        lora.add_adapter(network, lora.parts(network), seed=0)
