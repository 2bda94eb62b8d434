"""An adapter given as `model.path` becomes the function that peft computes with it, or is refused by name."""

import copy
import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from support import tiny
from support.layouts import layouts
from support.settings import job

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZE = len(tiny.TOKENS)
ENDS = ["embed_tokens", "lm_head"]


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | options)


def save_adapter(path, config, family="llama", size=SIZE, **save_options):
    """Returns peft's own model, with every trainable weight moved as training would."""
    base = AutoModelForCausalLM.from_pretrained(tiny.save(family, path / "base"))
    base.resize_token_embeddings(size, mean_resizing=False)
    adapted = peft.get_peft_model(base, copy.deepcopy(config)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(path / "adapter", **save_options)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<|new{n}|>" for n in range(size - SIZE)], special_tokens=True)
    tokenizer.save_pretrained(path / "adapter")
    return adapted


def files(path):
    return Pretrained(job(f"model.path={path / 'adapter'}").model)


def assert_same_function(ours, theirs):
    ids = torch.arange(theirs.config.vocab_size)[None]
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, rtol=1e-4, atol=1e-4)


AT_THE_ENDS = {
    "both saved whole": lambda size: lora(modules_to_save=ENDS),
    "the embeddings saved whole": lambda size: lora(modules_to_save=ENDS[:1]),
    "the head saved whole": lambda size: lora(modules_to_save=ENDS[1:]),
    "saved whole and kept tied": lambda size: lora(modules_to_save=ENDS, ensure_weight_tying=True),
    "LoRA on the embeddings": lambda size: lora(target_modules=ENDS[:1]),
    "LoRA on the head": lambda size: lora(target_modules=ENDS[1:]),
    "LoRA on both": lambda size: lora(target_modules=ENDS),
    "DoRA on both": lambda size: lora(target_modules=ENDS, use_dora=True),
    "LoRA on both, kept tied": lambda size: lora(target_modules=ENDS, ensure_weight_tying=True),
    "token rows": lambda size: lora(trainable_token_indices=[2, size - 1]),
    "other rows at each end": lambda size: lora(trainable_token_indices={ENDS[0]: [2], ENDS[1]: [size - 1]}),
    "token rows alone": lambda size: peft.TrainableTokensConfig(token_indices=[2, size - 1]),
    "neither touched": lambda size: lora(),
}


@pytest.mark.parametrize("size", [SIZE, SIZE + 1, SIZE - 1], ids=["as it was", "grown", "shrunk"])
@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["tied", "untied"])
@pytest.mark.parametrize("kind", AT_THE_ENDS)
def test_an_adapter_at_the_embeddings_or_the_head(tmp_path, kind, family, size):
    theirs = save_adapter(tmp_path, AT_THE_ENDS[kind](size), family, size)
    assert files(tmp_path).vocabulary_size == size
    if kind in ("LoRA on the embeddings", "LoRA on the head", "token rows alone") and (family, size) == (
        "qwen2",
        SIZE + 1,
    ):
        with pytest.raises(UserError, match=f"no numbers for token {SIZE}"):  # peft saved only one of the two matrices
            files(tmp_path).load_network()
        return
    network = files(tmp_path).load_network()
    network.save_pretrained(tmp_path / "merged")
    for ours in (network, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert_same_function(ours, theirs)
    if kind in ("neither touched", "token rows", "saved whole and kept tied"):
        assert (network.lm_head.weight is network.model.embed_tokens.weight) == (family == "llama")


IN_THE_BODY = {
    "DoRA": lambda: lora(use_dora=True),
    "rsLoRA with patterns": lambda: lora(use_rslora=True, rank_pattern={"q_proj": 4}, alpha_pattern={"down_proj": 3}),
    "trained biases": lambda: lora(bias="all"),
    "lora_bias": lambda: lora(lora_bias=True, target_modules=["q_proj"]),
    "dropout": lambda: lora(lora_dropout=0.5),
    "PiSSA": lambda: lora(init_lora_weights="pissa"),
    "norms saved whole": lambda: lora(modules_to_save=["norm", "input_layernorm"]),
    "fused experts": lambda: lora(target_modules=["q_proj"], target_parameters=["experts.down_proj"]),
    "IA3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "LoHa": lambda: peft.LoHaConfig(target_modules=["q_proj"]),
    "OFT": lambda: peft.OFTConfig(target_modules=["q_proj"], oft_block_size=8),
    "VeRA": lambda: peft.VeraConfig(target_modules=["q_proj"], r=4),
    "LN tuning": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
}


@pytest.mark.parametrize("kind", IN_THE_BODY)
def test_an_adapter_in_the_body(tmp_path, kind):
    theirs = save_adapter(tmp_path, IN_THE_BODY[kind](), "qwen2_moe with a window" if "experts" in kind else "qwen2")
    network = files(tmp_path).load_network()
    assert_same_function(network, theirs)
    assert all(weight.requires_grad for weight in network.parameters())


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lora(alora_invocation_tokens=[4]), "it is an aLoRA"),
        (lora(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING .* virtual tokens"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING .* virtual tokens"),
    ],
)
def test_what_can_never_be_merged_is_refused_before_any_weights_load(tmp_path, config, reason):
    save_adapter(tmp_path, config)
    with pytest.raises(UserError, match=reason):
        files(tmp_path)


@pytest.mark.parametrize(
    ("config", "size", "reason"),
    [
        (lora(lora_bias=True), SIZE, "lora_bias"),
        (peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1), SIZE, "ADAPTION_PROMPT"),
        (lora(trainable_token_indices=[SIZE]), SIZE + 1, f"no numbers for token {SIZE} in lm_head.weight"),
        (lora(target_modules=ENDS), SIZE + 1, "size mismatch"),
    ],
)
def test_what_fails_to_merge_is_refused_with_the_reason(tmp_path, config, size, reason):
    save_adapter(tmp_path, config, "mistral with a window", size, save_embedding_layers=False)
    with pytest.raises(UserError, match=reason):
        files(tmp_path).load_network()


def test_new_tokens_may_come_as_rows_alone(tmp_path):
    theirs = save_adapter(tmp_path, lora(trainable_token_indices=[SIZE]), size=SIZE + 1, save_embedding_layers=False)
    assert_same_function(files(tmp_path).load_network(), theirs)


def test_peft_warns_only_of_weights_that_are_really_left_out(tmp_path):
    save_adapter(tmp_path, lora(modules_to_save=ENDS), size=SIZE + 1)
    with warnings.catch_warnings(action="error", category=UserWarning):
        files(tmp_path).load_network()
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["q_proj"]}))
    with pytest.warns(UserWarning, match=r"unexpected adapter keys: .*down_proj\.lora_A"):
        files(tmp_path).load_network()


def test_a_merge_that_gives_another_function_is_refused(tmp_path, monkeypatch):
    save_adapter(tmp_path, lora())
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(UserError, match="other logits than peft"):
        files(tmp_path).load_network()


def test_missing_weights_and_unknown_methods_are_refused(tmp_path):
    save_adapter(tmp_path, lora())
    weights, config = tmp_path / "adapter/adapter_model.safetensors", tmp_path / "adapter/adapter_config.json"
    save_file({k.replace(".layers.", ".language_model.layers."): v for k, v in load_file(weights).items()}, weights)
    with pytest.raises(UserError, match="missing adapter keys"):
        files(tmp_path).load_network()
    weights.unlink()
    with pytest.raises(UserError, match=r"has no adapter_model\.safetensors"):
        files(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_type": "NEWER"}))
    with pytest.raises(UserError, match=r"NEWER .* doesn't know that method"):
        files(tmp_path)


@layouts("single", "fsdp")
def test_an_adapter_with_an_added_token_trains_and_is_exported(runner, layout):
    theirs = save_adapter(runner.path, lora(modules_to_save=ENDS), size=SIZE + 1)
    rows = [{"prompt": "Say it", "completion": "<|new0|>"}] * 4
    settings, train = ["model.path=adapter", "train.steps=2", *layout], runner.launch
    still = runner.learn("sft", *settings, "optimizer.lr=0", rows=rows, name="full", train=train)
    assert_same_function(AutoModelForCausalLM.from_pretrained(still.path / "model"), theirs)
    assert AutoTokenizer.from_pretrained(still.path / "model").convert_tokens_to_ids("<|new0|>") == SIZE
    run = runner.learn("sft", *settings, "model.lora.rank=2", rows=rows, train=train)
    assert run.steps()[1]["loss"] < run.steps()[0]["loss"] == pytest.approx(still.steps()[0]["loss"])
    chained = Pretrained(job(f"model.path={run.path / 'adapter'}").model).load_network()
    assert_same_function(AutoModelForCausalLM.from_pretrained(run.path / "model"), chained)


def test_a_scorer_starts_from_an_adapter_with_an_added_token(runner):
    save_adapter(runner.path, lora(modules_to_save=ENDS), size=SIZE + 1)
    run = runner.train("algorithm=reward_model", "model.path=adapter", "model.lora.rank=2")
    assert AutoModelForSequenceClassification.from_pretrained(run.path / "model").config.vocab_size == SIZE + 1
    assert "is a peft adapter" in runner.error("reward=model", "reward.model.path=run/adapter", name="rewarded")
