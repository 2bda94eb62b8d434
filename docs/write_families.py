"""Writes docs/model-families.md: builds each causal family of transformers tiny, and holds it to its own plain code.

python docs/write_families.py [FAMILY ...]    # with names, it only prints their rows
"""

import copy
import logging
import multiprocessing
import random
import sys
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlhf.config.command_line import plan
from rlhf.config.validation import validate
from rlhf.errors import UserError
from rlhf.models.language_model import LanguageModel
from rlhf.models.packing import pack
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from rlhf.types import Branch, Group, Request

PAGE = Path(__file__).with_name("model-families.md")
TOLERANCE = 1e-4
VOCABULARY, WINDOW, MOST_PARAMETERS, SECONDS = 128, 12, 30_000_000, 120
SHAPES = [(30, [25, 1, 14]), (1, [20, 2]), (70, [40, 7, 3])]
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd n_embed embedding_size word_embed_proj_dim embedding_dim lru_width emb_dim dim "
    "input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size",
    16: "head_dim d_head kv_channels v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size global_head_dim "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size qk_head_dim "
    "expert_ffn_hidden_size hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_chunk_size "
    "chunk_size index_head_dim swa_head_dim linear_head_dim o_lora_rank moe_latent_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_dt_rank "
    "time_step_rank laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_kv_heads linear_num_value_heads linear_num_key_heads linear_num_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads index_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads num_hidden_layers n_layer n_layers num_layers decoder_layers "
    "encoder_layers",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts depth zero_expert_num o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = {"num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts"}  # even if None by default
# What doesn't follow from the sizes above.
_MAMBA = {"mamba_d_head": 32}
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "dots1": {"n_shared_experts": 1},
    "zamba2": {"hybrid_layer_ids": [1, 3], "kv_channels": 16, "num_query_groups": 4},
    **{
        family: {"global_head_dim": 32, "num_kv_shared_layers": 2}
        for family in ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    },
}


def shrunk(config: PreTrainedConfig, own: dict[str, Any]) -> PreTrainedConfig:
    """Returns a configuration with small sizes and short windows, in which each kind of layer is left."""
    values, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    changes: dict[str, Any] = {"is_decoder": True} if "is_decoder" in values else {}
    for name, value in values.items():
        if name in config.sub_configs and isinstance(part := getattr(config, name), PreTrainedConfig):
            changes[name] = shrunk(part, own if part is config.get_text_config() else {})
        elif name in SIZE_OF and (type(value) is int or (value is None and name in NEEDED)):
            changes[name] = SIZE_OF[name]
        elif name.endswith("token_id") and value is not None:
            changes[name] = 1 if name in ("pad_token_id", "bos_token_id", "eos_token_id") else VOCABULARY
        elif isinstance(value, list) and len(value) == layers:
            kinds = [each for place, each in enumerate(value) if each not in value[:place]]
            changes[name] = [SIZE_OF[name]] * 4 if name in SIZE_OF else (kinds * 4)[:4]
        elif name == "initializer_range":
            changes[name] = 0.1
    if "qk_rope_head_dim" in values and "head_dim" in values:
        changes["head_dim"] = SIZE_OF["qk_rope_head_dim"]
    return type(config)(**changes | (own if config is config.get_text_config() else {}))


def loaded(plain: Any) -> LanguageModel:
    """Saves a model, and loads it as a run does."""
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        words = Tokenizer(BPE({chr(token): token for token in range(VOCABULARY)}, []))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        settings = validate(*plan([f"model.path={folder}"])).model
        pretrained = Pretrained(settings)
        assert pretrained.size.parameters
        return LanguageModelSpec(pretrained).load(torch.device("cpu"), torch.float32)


def logprobs(network: Any, prompt: list[int], response: list[int]) -> torch.Tensor:
    logits = network(input_ids=torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


def gradient(network: torch.nn.Module, values: torch.Tensor) -> torch.Tensor:
    loss = (values * torch.arange(len(values)).cos()).sum()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.grad is not None])


def sampler_gap(model: LanguageModel, plain: Any, prompts: list[list[int]]) -> float:
    settings = validate(*plan(["generator=hf", "generator.max_new_tokens=20"])).generator
    generator = settings.build_colocated(None, range(1, 7))
    generator.load_weights(SimpleNamespace(replica=lambda: nullcontext(model)))
    with generator.awake(), torch.no_grad():
        generator.submit([Request(prompt, [1, 2]) for prompt in prompts])
        gaps = []
        while generator.is_busy:
            for request, group in generator.step(bool):
                gaps += [
                    logprobs(plain, request.prompt_ids, each.token_ids.tolist()) - torch.tensor(each.logprobs)
                    for each in group
                ]
    return float(torch.cat(gaps).abs().mean())


def cells(family: str) -> list[str] | None:
    """Returns a family's attention, head, sampler and reasons, or None if its own code can't run it tiny."""
    torch.manual_seed(0)
    draw = random.Random(0)
    tokens = range(2, VOCABULARY)
    groups = [Group(draw.choices(tokens, k=n), [Branch(draw.choices(tokens, k=m)) for m in ms]) for n, ms in SHAPES]
    try:
        config = shrunk(AutoConfig.for_model(family), OWN_SETTINGS.get(family, {}))
        with torch.device("meta"):
            assert AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() < MOST_PARAMETERS
        plain = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        pairs = [(group.prompt_ids, each.token_ids.tolist()) for group in groups for each in group.branches]
        expected = gradient(plain, torch.cat([logprobs(plain, *pair) for pair in pairs]))
        assert expected.isfinite().all()
        assert type(plain.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    except Exception:
        logging.getLogger(__name__).debug("%s doesn't build", family, exc_info=True)
        return None
    reasons: list[str] = []
    logging.getLogger("rlhf.models.probe").addFilter(
        lambda record: reasons.extend(record.args if record.msg.startswith("Using") else [])
    )
    logging.getLogger("rlhf.generators.decoders").addFilter(lambda _: reasons.append("it decodes without its cache"))
    try:
        model = loaded(plain)
    except UserError as error:
        if "isn't causal" not in str(error):
            raise
        return ["Refused", "", "", "it isn't causal"]
    network = model.network
    found = gradient(network, model(pack(groups, torch.device("cpu")), 1.0).logprobs)
    if not (error := float((found - expected).norm() / expected.norm())) < TOLERANCE:
        raise ArithmeticError(f"the gradient is off by {error:.2g}")
    try:
        gap = sampler_gap(model, plain, [group.prompt_ids for group in groups])
        sampler = "Agrees" if gap < TOLERANCE else f"Off by {gap:.1g}"
    except Exception as reason:
        sampler, _ = "Fails", reasons.append(f"decoding raises {type(reason).__name__}")
    path = (
        ("Packed, with forked states" if model.is_recurrent else "Packed") if model.paths.packed_attention else "Plain"
    )
    return [path, "Plain" if model.paths.fused_head is None else "Fused", sampler, "; ".join(reasons)]


def main(families: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger(__name__).setLevel(logging.DEBUG if families else logging.WARNING)
    rows, unbuilt, faults = [], [], []
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = {
            name: pool.apply_async(cells, [name]) for name in families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        }
        for name, result in results.items():
            try:
                found = result.get(SECONDS)
            except Exception as error:
                faults.append(f"{name}: {error!r:.300}")
                continue
            if found is None:
                unbuilt.append(f"`{name}`")
            else:
                rows.append(" | ".join(["", f"`{name}`", *(cell.replace("|", "/") for cell in found), ""]).strip())
    if families or faults:
        print(*rows, f"Not built: {' '.join(unbuilt)}", sep="\n")
        sys.exit("\n".join(faults) or None)
    PAGE.write_text(
        TEXT.format(version=transformers.__version__, rows="\n".join(rows), unbuilt=", ".join(unbuilt)),
        encoding="utf-8",
    )


TEXT = """# Model families

`python docs/write_families.py` writes this page, here for transformers {version}. It builds each causal family with
four small layers, random weights and short windows, on a CPU in fp32. A run
[probes its own model](architecture.md#the-probe), so a real checkpoint with other settings may take another path.

For every family in the table that isn't refused, the gradient of a packed micro-batch is within 1e-4 of the one that
the family's own code gives for a sequence at a time. The script fails otherwise.

| Column | Meaning |
|---|---|
| Attention | Packed computes each prompt once. Plain takes a sequence at a time |
| Head | Fused holds no full logits |
| Sampler | Whether `generator=hf` draws with the log-probs of the family's own forward pass, within 1e-4 on average |

| Family | Attention | Head | Sampler | Why it falls back |
|---|---|---|---|---|
{rows}

These didn't run in their own code at the script's sizes, so nothing is known of them: {unbuilt}.
"""

if __name__ == "__main__":
    main(sys.argv[1:])
