import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rlhf.kernels.attention import AttentionOptions
from rlhf.models.language_model import LanguageModel
from rlhf.models.packing import pack
from rlhf.models.probe import choose_paths, choose_recomputation
from rlhf.types import Branch, Group
from support import oracle, tiny
from support.comparison import CPU, TEMPERATURE, assert_equals_oracle, by_oracle, some_groups
from support.memory import TensorShapes


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("recomputation", [False, True])
def test_logprobs_and_gradients_equal_the_oracle_for_any_split(family, recomputation):
    model = tiny.language_model(family)
    assert model.paths.packed_attention == (family in tiny.PACKED)
    assert model.paths.fused_head is not None
    choose_recomputation(model, recomputation)
    assert_equals_oracle(model, tiny.network(family))


@pytest.mark.parametrize(
    ("family", "without"),
    [
        ("qwen2_moe with a window", {"sliding_window": 200}),
        ("mistral with a window", {"sliding_window": 200}),
        ("gemma2 with soft caps", {"sliding_window": 200}),
        ("gemma2 with soft caps", {"attn_logit_softcapping": None}),
        ("gemma2 with soft caps", {"final_logit_softcapping": None}),
        ("cohere with a logit scale", {"logit_scale": 1.0}),
        ("granite with a logit divisor", {"logits_scaling": 1.0}),
    ],
)
def test_the_windows_caps_and_scales_above_really_bite(family, without):
    with_it, without_it = (by_oracle(tiny.network(family, **changes), some_groups()) for changes in ({}, without))
    assert oracle.relative_error(without_it, with_it) > 1e-2


def test_a_head_that_does_something_unknown_falls_back_alone(caplog):
    def twisted():
        network = tiny.network("qwen2")
        network.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.sin() * 3))
        return network

    network = twisted()
    model = LanguageModel(network, choose_paths(network))
    assert model.paths.packed_attention
    assert model.paths.fused_head is None
    assert "own head" in caplog.text
    assert_equals_oracle(model, twisted())


@pytest.mark.parametrize("span", [{"attention_chunk_size": 20}, {"floor_scale": 20, "no_rope_layers": [0, 0]}])
def test_llama4s_chunks_and_its_scale_by_place_in_the_row_get_the_plain_path(span, monkeypatch, caplog):
    settings = {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, **span}
    monkeypatch.setitem(tiny.FAMILIES, "llama4", ("llama4_text", tiny.FAMILIES["qwen2"][1] | settings))
    model = tiny.language_model("llama4")
    assert not model.paths.packed_attention
    assert "plain attention" in caplog.text
    assert_equals_oracle(model, tiny.network("llama4"), limits=[70])


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "qwen2_moe with a window", *tiny.RECURRENT, "llama with dynamic rope"]
)
@pytest.mark.parametrize("wanted", [True, "selective"])
def test_gradient_checkpointing_recomputes_and_changes_nothing(family, wanted):
    def bytes_kept_for_backward():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            model(pack(some_groups(), CPU), TEMPERATURE)
        return sum(sizes)

    model = tiny.language_model(family)
    before = bytes_kept_for_backward()
    choose_recomputation(model, wanted)
    assert bytes_kept_for_backward() < before / 2
    assert_equals_oracle(model, tiny.network(family), limits=[70])


def test_a_cpu_recomputes_only_in_a_long_pass(monkeypatch):
    monkeypatch.setattr("rlhf.models.recompute.MOST_KEPT", 2 * 70 * 32)
    model, calls = tiny.language_model("llama"), []
    model.network.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[1]))
    choose_recomputation(model, "long")
    for length in (70, 71):
        model(pack([Group([1] * length, [Branch([2])])], CPU), TEMPERATURE).logprobs.sum().backward()
    assert calls == [70, 71, 71]
    assert_equals_oracle(model, tiny.network("llama"))


@pytest.mark.parametrize(("family", "expected"), [("llama", "long"), ("llama with dynamic rope", "selective")])
def test_the_plain_path_always_recomputes_since_its_layers_see_one_sequence(runner, family, expected, monkeypatch):
    asked = []
    monkeypatch.setattr("rlhf.models.inspection.choose_recomputation", lambda _, wanted: asked.append(wanted))
    runner.train(f"model.path={tiny.save(family, runner.path / 'start')}", "train.steps=1")
    assert asked == [expected]


def test_selective_checkpointing_repeats_no_matrix_product():
    def flops(wanted):
        model = tiny.language_model("llama")
        choose_recomputation(model, wanted)
        with FlopCounterMode(display=False) as counter:
            model(pack(some_groups(), CPU), TEMPERATURE).logprobs.sum().backward()
        return counter.get_total_flops()

    assert flops(False) == flops("selective") < flops(True)


def test_a_layer_that_edits_a_product_in_place_is_recomputed_whole(monkeypatch, caplog):
    monkeypatch.setitem(tiny.FAMILIES, "olmo", ("olmo", tiny.FAMILIES["qwen2"][1] | {"clip_qkv": 0.5}))
    model = tiny.language_model("olmo")
    choose_recomputation(model, "selective")
    assert "Recomputing whole layers" in caplog.text
    assert_equals_oracle(model, tiny.network("olmo"), limits=[70])


def test_packed_rows_do_not_see_each_other():
    model, groups = tiny.language_model("llama"), [Group([1], [Branch([2, 3])]), Group([4], [Branch([5])])]
    expected = by_oracle(tiny.network("llama"), groups)
    torch.testing.assert_close(model(pack(groups, CPU), TEMPERATURE).logprobs, expected, atol=1e-5, rtol=0)


def test_entropy_equals_the_oracle():
    group = some_groups()[0]
    plain = [
        oracle.distributions(tiny.network("llama"), group.prompt_ids, b.token_ids.tolist(), TEMPERATURE)
        for b in group.branches
    ]
    expected = torch.distributions.Categorical(logits=torch.cat(plain)).entropy()
    torch.testing.assert_close(tiny.language_model("llama")(pack([group], CPU), TEMPERATURE).entropy, expected)


@pytest.mark.parametrize("family", ["llama", "llama with dynamic rope"])
def test_no_pass_holds_logits_for_all_tokens(family):
    model, batch = tiny.language_model(family, vocab_size=40_000), pack(some_groups(), CPU)
    with TensorShapes() as shapes:
        model(batch, TEMPERATURE).logprobs.sum().backward()
    assert shapes.most_elements() == model.network.get_output_embeddings().weight.numel() < len(batch.targets) * 20_000


@pytest.mark.parametrize(
    "family",
    ["qwen3", "gpt2", "gemma2 with soft caps", "qwen2_moe with a window", *tiny.RECURRENT, "llama with dynamic rope"],
)
def test_bf16_compute_stays_close_and_leaves_fp32_gradients(family):
    network = tiny.network(family)
    model = LanguageModel(network, choose_paths(network), torch.bfloat16)
    choose_recomputation(model, "selective")
    found = model(pack(some_groups(), CPU), TEMPERATURE).logprobs
    found.sum().backward()
    assert 1e-5 < oracle.relative_error(found, by_oracle(tiny.network(family), some_groups())) < 0.05
    assert {weight.grad.dtype for weight in model.parameters()} == {torch.float32}


def test_a_long_response_needs_no_mask(monkeypatch):
    monkeypatch.setattr("rlhf.kernels.attention.LARGE_MASK_ELEMENTS", 0)
    monkeypatch.setattr(AttentionOptions, "suits_cpu_kernel", lambda *_: False)  # as on a GPU in fp32
    model, groups = tiny.language_model("llama"), [Group([5, 6, 7], [Branch(list(range(10, n))) for n in (31, 47)])]
    with TensorShapes() as shapes:
        found = model(pack(groups, CPU), TEMPERATURE).logprobs
    assert not {(20, 23), (36, 39)} & shapes.seen
    assert oracle.relative_error(found, by_oracle(tiny.network("llama"), groups)) < 1e-5
    assert_equals_oracle(model, tiny.network("llama"))
