"""Tiny random models of real families, and a tokenizer for them."""

import string
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from rlhf.kernels.backends import Kernels
from rlhf.models.language_model import LanguageModel
from rlhf.models.probe import choose_paths

SPECIALS = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>"]
TOKENS = [*SPECIALS, *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n", "ab"]
BOS, EOS = 1, 2
WINDOW = 12  # longer than the probe's own, shorter than the tests' inputs
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% if enable_thinking %}<think>{% endif %}{% endif %}"
)

_IDS = {"vocab_size": len(TOKENS), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # so that attention is far from uniform
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_DELTA_RULE = _SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}

PACKED = {
    "llama": ("llama", _SIZES | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", _SIZES),
    "qwen3": ("qwen3", _SIZES | {"head_dim": 16}),
    "qwen2_moe with a window": (
        "qwen2_moe",
        _SIZES | _MIXED | _EXPERTS | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    ),
    "gpt2": (
        "gpt2",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2}
        | {"attn_pdrop": 0.5, "resid_pdrop": 0.5, "embd_pdrop": 0.5},
    ),
    "mistral with a window": ("mistral", _SIZES | {"sliding_window": WINDOW}),
    "gemma2 with soft caps": (
        "gemma2",
        _SIZES
        | _MIXED
        | {"head_dim": 8, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.5},
    ),
    "cohere with a logit scale": ("cohere", _SIZES | {"logit_scale": 0.25}),
    "granite with a logit divisor": ("granite", _SIZES | {"logits_scaling": 4.0, "attention_multiplier": 0.5}),
    "phi with a head bias": ("phi", _SIZES),
    "lfm2, a convolutional hybrid": ("lfm2", _SIZES | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5, with a delta rule": ("qwen3_5_text", _DELTA_RULE),
    "granitemoehybrid, with mamba": (
        "granitemoehybrid",
        _SIZES
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16}
        | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "gpt_oss, a moe with sinks": (
        "gpt_oss",
        _SIZES | _MIXED | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _ROPE},
    ),
}
PLAIN = {
    "llama with dynamic rope": (
        "llama",
        _SIZES | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "bloom, with attention of its own": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
}
FAMILIES = PACKED | PLAIN
RECURRENT = [name for name in PACKED if name.startswith(("lfm2", "qwen3_5", "granitemoehybrid"))]
# These add no new kind of layer, so only some tests take them.
OTHERS = {
    # With larger weights, three steps of plain training in fp32 and in fp64 differ by half the tests' tolerance.
    "qwen3_next": (
        "qwen3_next",
        _DELTA_RULE | _EXPERTS | {"shared_expert_intermediate_size": 16, "initializer_range": 0.1},
    ),
    "qwen3_moe": ("qwen3_moe", _SIZES | _EXPERTS | {"head_dim": 8}),
    "nemotron_h": (
        "nemotron_h",
        {name: size for name, size in _SIZES.items() if name != "num_hidden_layers"}
        | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "head_dim": 8, "chunk_size": 8}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2}
        | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    ),
    "gemma4, which shares keys among layers": (
        "gemma4_text",
        _SIZES
        | {"num_hidden_layers": 4, "layer_types": 2 * _MIXED["layer_types"], "sliding_window": WINDOW}
        | {"head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
        | {"vocab_size_per_layer_input": len(TOKENS)},
    ),
    "mamba2, without attention": (
        "mamba2",
        {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1}
        | {"chunk_size": 8},
    ),
}
# With the settings of their text and of their vision tower.
MULTIMODAL = {
    "qwen3_5 with vision": ("qwen3_5", _DELTA_RULE, _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
    "gemma3 with vision": (
        "gemma3",
        _SIZES | _MIXED | {"head_dim": 8},
        _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64},
    ),
}


def network(family, seed=0, **changes):
    """With eager attention, which applies a soft cap in every release of transformers."""
    model_type, settings, *vision = (FAMILIES | OTHERS | MULTIMODAL)[family]
    torch.manual_seed(seed)
    settings = _IDS | settings | changes
    config = AutoConfig.for_model(
        model_type, **{"text_config": settings, "vision_config": vision[0]} if vision else settings
    )
    kind = AutoModelForImageTextToText if vision else AutoModelForCausalLM
    built = kind.from_config(config, attn_implementation="eager").eval()
    for name, weight in built.named_parameters():
        if name.endswith(("bias", "sinks")):
            torch.nn.init.normal_(weight, std=0.2)
        elif model_type == "gemma4_text" and name.endswith("q_norm.weight"):
            # Only this scales its scores. At 1, fp32's rounding grows a hundredfold in each step of plain training too.
            torch.nn.init.constant_(weight, len(weight) ** -0.5)
    return built


def language_model(family, kernels=None, **changes):
    built = network(family, **changes)
    return LanguageModel(built, replace(choose_paths(built), kernels=kernels or Kernels()))


def tokenizer(template=TEMPLATE):
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=SPECIALS[3:],
        chat_template=template,
    )


def save(family, folder, **changes):
    network(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
