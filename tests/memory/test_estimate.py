"""Large models are only their configurations here. benchmarks/estimate.py compares with measured peaks."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlhf.memory import hardware
from rlhf.models.pretrained import Pretrained
from rlhf.strategies.learner import TorchLearner
from support import tiny
from support.runs import write_jsonl
from support.settings import job

SHAPES = {  # width, inner width, layers, heads, key heads, and whether the head is tied
    "qwen7b": (3584, 18944, 28, 28, 4, False),
    "qwen1_5b": (1536, 8960, 28, 12, 2, True),
    "qwen0_5b": (896, 4864, 24, 14, 2, True),
    "smollm135m": (576, 1536, 30, 9, 3, True),
    "qwen32b": (5120, 27648, 64, 40, 8, False),
    "llama8b": (4096, 14336, 32, 32, 8, False),
    "llama70b": (8192, 28672, 80, 64, 8, False),
}
_SIDES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_SIDES += "num_key_value_heads", "head_dim"
RECENT = {  # the family, the sides above, other settings, and the billions of parameters that are loaded
    "qwen3_8b": ("qwen3", (151936, 4096, 12288, 36, 32, 8, 128), {}, 8.2),
    "qwen3_5_4b": ("qwen3_5", (248320, 2560, 9216, 32, 16, 4, 256), {"tie_word_embeddings": True}, 4.2),
    "qwen3_30b_a3b": ("qwen3_moe", (151936, 2048, 6144, 48, 32, 4, 128), {}, 30.5),
    "gpt_oss_20b": (
        "gpt_oss",
        (201088, 2880, 2880, 24, 64, 8, 64),
        {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
        20.9,
    ),
}
BILLIONS = 7.6156
H100 = "memory.hardware=h100"


@pytest.fixture(scope="module")
def presets(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in SHAPES}
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    for name, shape in SHAPES.items():
        values = dict(zip((*keys, "tie_word_embeddings"), shape, strict=True))
        vocabulary = 49152 if name == "smollm135m" else 128256 if "llama" in name else 152064
        AutoConfig.for_model("qwen2", vocab_size=vocabulary, **values).save_pretrained(folders[name])
        tiny.tokenizer().save_pretrained(folders[name])
    return folders


@pytest.fixture
def tried(runner, presets, monkeypatch):
    """The presets' paths lead to their stand-ins, so that advice can be followed as it is written."""
    monkeypatch.setattr("rlhf.train.preflight.free_bytes", lambda _: 1e15)
    for name in ("qwen7b", "qwen1_5b", "qwen0_5b", "smollm135m"):
        (link := runner.path / job(f"model={name}").model.path).parent.mkdir(exist_ok=True)
        link.symlink_to(presets[name])

    def tried(*overrides):
        return runner.main(runner.arguments("dry_run=true", f"model.path={presets['qwen7b']}", *overrides))

    return tried


def assert_within_stated_node(recipe, page):
    """The largest recipes state their nodes' host memory and their disk, in TB."""
    if recipe in ("llama70b_ppo", "qwen3_30b_a3b_grpo"):
        comment = " ".join(Path(__file__).parents[2].joinpath(f"recipes/{recipe}.yaml").read_text().split())
        host, disk = (float(re.search(rf"([\d.]+) TB of (# )?{kind}", comment)[1]) for kind in ("host", "disk"))
        assert float(re.search(r"A node needs ([\d.]+) GB", page)[1]) < 1000 * host
        assert gigabytes(page, "free space needed, at most") < 1000 * disk


def gigabytes(text, part):
    """The greatest over the phases."""
    found = re.search(rf"^  {part}  +([\d. ]+)$", text, re.MULTILINE)
    return max(map(float, found[1].split())) if found else 0


@pytest.mark.parametrize("family", tiny.FAMILIES | tiny.OTHERS | tiny.MULTIMODAL)
def test_counts_are_those_of_the_loaded_model(family, tmp_path):
    size = Pretrained(job(f"model.path={tiny.save(family, tmp_path)}").model).size
    network = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert size.parameters == network.num_parameters()
    assert 0 < size.active < size.parameters - size.head
    assert size.towers == sum(
        w.numel() for name, w in network.named_parameters() if "vision" in name or "modal" in name
    )
    if family not in tiny.PLAIN:
        output = network(torch.tensor([[5]]), use_cache=True)
        layers = (output.cache_params if "cache_params" in output else output.past_key_values).layers

        def held(*names):
            parts = [getattr(layer, name, None) for layer in layers for name in names]
            parts = [each for part in parts for each in (part.values() if isinstance(part, dict) else [part])]
            return sum(each.numel() for each in parts if each is not None)

        # Half of that Gemma 4's layers read the others' keys. Our generator caches them for each layer all the same.
        assert size.cached_per_token == held("keys", "values") * (2 if family.startswith("gemma4") else 1)
        assert size.state_per_row == held("conv_states", "recurrent_states")


@pytest.mark.parametrize(
    ("overrides", "each"),
    [
        ([], {"weights": 4, "optimizer": 8, "reference": 2 + 2 * 0.0716, "critic": 12}),
        (["cluster.processes=8"], {"weights": 0.5, "optimizer": 1, "reference": 0.25, "critic": 1.5}),
        (["cluster.processes=8", "strategy.shard_size=2"], {"optimizer": 4, "reference": 1}),
        (["cluster.processes=8", "strategy=ddp"], {"optimizer": 8, "reference": 0.5}),
        (["cluster.processes=8", "strategy.offload=true"], {"weights": 0, "optimizer": 0, "critic": 0}),
        (["algorithm.critic.shared=true", "algorithm.kl.coef=0"], {"reference": 0, "critic": 0}),
        (["model.lora.rank=16"], {"optimizer": 8 * 0.0053, "reference": 0}),
        (["algorithm.ema_decay=0.9", "strategy.precision=fp32"], {"average": 4, "reference": 4}),
    ],
)
def test_bytes_a_parameter_follow_the_layout(runner, tried, overrides, each):
    assert tried("algorithm=ppo", H100, "memory.check=false", *overrides) == 0, runner.err
    found = {part: gigabytes(runner.out, part) / BILLIONS for part in each}
    assert found == pytest.approx(each, abs=0.005)


def test_the_cache_holds_each_prompt_once_up_to_its_limit(runner, tried):
    token = 2 * 28 * 4 * 128 * 2 / 1e9
    given = [H100, "memory.check=false", "generator=hf", "train.steps=3", "generator.max_new_tokens=2000"]
    tried(*given)
    assert gigabytes(runner.out, "KV cache") == pytest.approx(token * (4 * 23 + 16 * 2000), abs=0.01)
    tried(*given, "generator.max_cache_tokens=10000")
    assert gigabytes(runner.out, "KV cache") == pytest.approx(token * 10000, abs=0.01)


LONG = ["generator.max_new_tokens=4000", "train.batch_size=10", "algorithm.group_size=8"]
CRITIC_APART = ["algorithm=ppo", "cluster=ray", "cluster.gpus_per_node=8", "cluster.nodes=4", "cluster.apart.critic=2"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([H100], ["cluster.processes=2", "strategy.offload=true", "model.lora.rank=16", "Qwen2.5-1.5B"]),
        (
            ["memory.hardware=l4", "memory.gigabytes=16", "algorithm=sft", "strategy=single"],
            ["strategy=fsdp", "lora.quantize=true"],
        ),
        (["memory.hardware=l4", "algorithm=ppo"], ["cluster=slurm"]),
        ([H100, "cluster.processes=4", "model.gradient_checkpointing=false", *LONG], ["same result"]),
        (["memory.gigabytes=16", "model.revision=v1"], ["0.5B-Instruct model.revision=null", "dry_run=true memory."]),
        (["memory.hardware=v100-32gb", "algorithm=sft", "model.lora.rank=16"], ["precision=fp16"]),
        ([H100, "memory.gigabytes=16", "cluster.processes=8", "model.lora.rank=16"], ["generator=vllm"]),
        (["memory.hardware=a100-40gb", *CRITIC_APART], ["cluster.apart.critic=8"]),
        (["memory.hardware=t4", "algorithm=generate"], ["Qwen2.5-1.5B", "generator=vllm cluster.processes="]),
    ],
)
def test_what_does_not_fit_is_refused_with_overrides_that_do(runner, tried, monkeypatch, overrides, expected):
    monkeypatch.setattr("rlhf.cluster.slurm.SlurmSettings.check", lambda _: None)
    monkeypatch.setattr("rlhf.cluster.ray.RaySettings.check", lambda _: None)
    monkeypatch.setattr("rlhf.generators.vllm.require", lambda *_: None)
    assert tried(*overrides) == 1
    message = runner.err.partition("Error: ")[2]
    assert all(each in message for each in ("won't fit", "memory.check=false", *expected)), message
    for line in re.findall(r"^  [^:]+: (.*)$", message, re.MULTILINE):
        assert tried(*overrides, *line.split()) == 0, runner.err
        assert "may not fit" not in runner.err


@pytest.fixture
def with_vllm(monkeypatch):
    monkeypatch.setattr("rlhf.generators.vllm.require", lambda *_: None)
    monkeypatch.setattr("rlhf.cluster.slurm.SlurmSettings.check", lambda _: None)


def table(text):
    """The memory's cells, by phase and part. A cell ends where its column's name does."""
    head, *rows = text.partition("Memory in GB")[2].partition("  total")[0].splitlines()[1:]
    ends = {found[0]: found.end() for found in re.finditer(r"\S+( \S+)?", head)}
    names = [row.strip().partition("  ")[0] for row in rows]
    cells = [{found.end(): float(found[0]) for found in re.finditer(r"\d+\.\d\d", row)} for row in rows]
    return {phase: {n: c[end] for n, c in zip(names, cells, strict=True) if end in c} for phase, end in ends.items()}


def test_shared_engines_cost_a_context_while_they_sleep_and_buffers_while_they_get_weights(runner, tried, with_vllm):
    embeddings = 2 * 152064 * 3584 / 1e9
    assert tried(H100, "cluster.processes=8", "generator=vllm") == 0, runner.err
    found = table(runner.out)
    assert found["update"]["sleeping engine"] == 1.5
    assert found["transfer"]["copy of weights"] == pytest.approx(2 * BILLIONS, abs=0.01)
    assert 3 * embeddings < found["transfer"]["transfer buffers"] < 7 * embeddings
    assert tried(H100, "cluster.processes=8", "generator=hf") == 0
    assert "transfer" not in table(runner.out)
    assert "sleeping engine" not in runner.out


def test_engines_that_run_ahead_hold_the_reward_models_too(runner, tried, presets, with_vllm):
    given = [H100, "cluster.processes=4", "generator=vllm", "reward=model", f"reward.model.path={presets['qwen7b']}"]
    assert tried(*given, "generator.placement=own") == 0, runner.err
    assert "reward.model" not in table(runner.out)["engine"]
    assert tried(*given, "algorithm.max_staleness=1") == 1
    found = table(runner.out)
    assert found["engine"]["reward.model"] == found["update"]["reward.model"] > 14
    assert found["engine"]["transfer buffers"] > 0
    (advised,) = re.findall(r"same result: (generator.options.gpu_memory_utilization=\S+)", runner.err)
    assert tried(*given, "algorithm.max_staleness=1", advised) == 0
    assert "may not fit" not in runner.err


@pytest.mark.parametrize(
    ("recipe", "model", "processes"),
    [
        ("qwen7b_grpo", "qwen7b", 8),
        ("qwen7b_grpo_lora", "qwen7b", 1),
        ("qwen7b_rejection_sampling", "qwen7b", 8),
        ("qwen7b_iterative_dpo", "qwen7b", 8),
        ("llama8b_ppo", "llama8b", 8),
        ("qwen32b_dapo_async", "qwen32b", 4),
        ("llama70b_ppo", "llama70b", 8),
    ],
)
def test_recipes_with_engines_fit_the_gpus_that_they_name(runner, tried, presets, with_vllm, recipe, model, processes):
    rows = write_jsonl(runner.path / "long.jsonl", [{"prompt": "7" * 500, "answer": n} for n in range(2048)])
    given = [f"recipe={recipe}", "dry_run=true", H100, f"cluster.processes={processes}", "generator=vllm"]
    given += [f"model.path={presets[model]}", f"data.train={rows}", "data.subset=null", "data.eval=null"]
    given += [f"reward.model.path={presets['llama8b']}"] * recipe.endswith("_ppo")
    assert runner.main([*given, "data.holdout=null"]) == 0, runner.err
    assert "may not fit" not in runner.err
    assert "mostly idle" not in runner.err
    assert_within_stated_node(recipe, runner.out)


def recent(name, folder):
    model_type, sides, settings, _ = RECENT[name]
    settings = dict(zip(_SIDES, sides, strict=True)) | settings
    if model_type == "qwen3_5":
        settings = {"text_config": settings, "tie_word_embeddings": True}
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "gpu", "processes"),
    [
        ("qwen3_8b_grpo", "h100", 8),
        ("qwen3_5_4b_grpo_lora", "h100", 1),
        ("qwen3_30b_a3b_grpo", "h200", 8),
        ("gpt_oss_20b_grpo", "h100", 8),
    ],
)
def test_recipes_of_recent_models_fit_the_gpus_that_they_name(runner, tried, with_vllm, recipe, gpu, processes):
    preset = recipe.partition("_grpo")[0]
    assert job(f"recipe={recipe}").model.path == job(f"model={preset}").model.path
    folder = recent(preset, runner.path / "model")
    assert Pretrained(job(f"model.path={folder}").model).size.parameters / 1e9 == pytest.approx(
        RECENT[preset][3], abs=0.05
    )
    rows = write_jsonl(runner.path / "long.jsonl", [{"prompt": "7" * 500, "answer": n} for n in range(256)])
    given = [f"recipe={recipe}", "dry_run=true", f"memory.hardware={gpu}", f"cluster.processes={processes}"]
    given += [f"model.path={folder}", f"data.train={rows}", "data.subset=null", "data.eval=null", "data.holdout=null"]
    assert runner.main(given) == 0, runner.err
    assert "mostly idle" not in runner.err
    assert_within_stated_node(recipe, runner.out)
    assert "may not fit" not in runner.err


def test_a_hybrid_holds_a_state_for_each_row_and_keys_only_in_its_attention_layers(runner, tried):
    given = [H100, "memory.check=false", "generator=hf", "train.steps=3", "generator.max_new_tokens=2000"]
    tried(*given, f"model.path={recent('qwen3_5_4b', runner.path / 'model')}")
    token, row = 2 * 8 * 4 * 256 * 2 / 1e9, 24 * (32 * 128 * 128 + 8192 * 4) * 4 / 1e9
    assert gigabytes(runner.out, "KV cache") == pytest.approx(token * (4 * 23 + 16 * 2000), abs=0.01)
    assert gigabytes(runner.out, "recurrent states") == pytest.approx(16 * row, abs=0.01)


@pytest.mark.parametrize(("kind", "in_layers", "elsewhere"), [("muon", 4, 8), ("adamw_8bit", 2.04, 2.04)])
def test_another_optimizers_state_is_spread_over_the_ranks_by_whole_weights(runner, tried, kind, in_layers, elsewhere):
    head = 152064 * 3584 / 1e9  # and the embeddings are as large
    whole = in_layers * (BILLIONS - 2 * head) + elsewhere * 2 * head
    given = [H100, "memory.check=false", f"optimizer.kind={kind}"]
    tried(*given)
    assert gigabytes(runner.out, "optimizer") == pytest.approx(whole, abs=0.06)
    tried(*given, "cluster.processes=8", "strategy=ddp")
    assert whole / 8 < gigabytes(runner.out, "optimizer") <= whole / 8 + elsewhere * head


def test_a_frozen_tower_has_no_optimizer_state(runner, tried):
    AutoConfig.for_model("gemma3").save_pretrained(folder := runner.path / "model")
    tiny.tokenizer().save_pretrained(folder)
    size = Pretrained(job(f"model.path={folder}").model).size
    tried(H100, "memory.check=false", f"model.path={folder}")
    assert size.towers > 5e7
    assert gigabytes(runner.out, "optimizer") == pytest.approx(8 * (size.parameters - size.towers) / 1e9, abs=0.06)


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_expandable_segments_are_refused_where_weights_go_by_ipc(runner, with_vllm, monkeypatch, name):
    def status(*overrides):
        return runner.main(runner.arguments("dry_run=true", "generator=vllm", *overrides))

    monkeypatch.setenv(name, "max_split_size_mb:512, expandable_segments:True")
    assert status(H100) == 1
    assert f"Error: {name} sets expandable_segments:True" in runner.err
    for fix in ("generator.transfer=host", "generator.placement=own", "algorithm=generate", "algorithm=sft"):
        assert status(H100, fix) == 0, runner.err
    assert status() == 0, runner.err
    monkeypatch.setattr("rlhf.generators.vllm.VLLMSettings.transfer_backend", lambda *_: "ipc")  # as on a GPU
    assert name in runner.error("generator=vllm")
    assert not (runner.path / "run").exists()


def test_a_real_run_is_refused_before_its_weights_or_folder_unless_overruled(runner, presets):
    assert "model.path=Qwen/Qwen2.5-0.5B" in runner.error(f"model.path={presets['qwen7b']}", "memory.gigabytes=16")
    assert not (runner.path / "run").exists()
    assert "won't fit" in runner.error("algorithm=generate", "memory.gigabytes=0.1")
    assert len(runner.train("memory.gigabytes=0.1", "memory.check=false").steps()) == 2


def test_a_real_run_says_that_it_is_not_on_the_named_gpu(runner):
    runner.train(H100)
    assert "memory.hardware is for dry runs" in runner.err


def test_generating_holds_its_linear_layers_in_the_type_it_computes_in(runner, tried):
    assert tried("algorithm=generate", H100) == 0
    assert gigabytes(runner.out, "weights") / BILLIONS == pytest.approx(2 + 2 * 0.0716, abs=0.005)


def test_lora_on_7b_fits_a_small_gpu_since_its_base_never_comes_in_fp32(runner, tried):
    assert tried("memory.hardware=rtx4090", "algorithm=sft", "model.lora.rank=16") == 0, runner.err


TWO_NODES = ["algorithm=sft", "cluster=ray", "cluster.nodes=2", "cluster.gpus_per_node=8", H100]


@pytest.mark.parametrize(
    ("overrides", "chosen", "optimizer"),
    [
        ([], "strategy.shard_size=8, strategy.sync_gradients=update.", 1),
        (["memory.gigabytes=40"], "strategy.shard_size=8.", 1),
        (["memory.gigabytes=20"], "strategy=fsdp.", 0.5),
        (["strategy.shard_size=16", "strategy.sync_gradients=pass"], "strategy=fsdp.", 0.5),
    ],
)
def test_spare_memory_goes_to_replicas_and_then_to_fewer_reductions(
    runner, tried, monkeypatch, overrides, chosen, optimizer
):
    monkeypatch.setattr("rlhf.cluster.ray.RaySettings.check", lambda _: None)
    assert tried(*TWO_NODES, *overrides) == 0, runner.err
    assert f"{chosen}\n" in runner.out
    assert gigabytes(runner.out, "optimizer") / BILLIONS == pytest.approx(optimizer, abs=0.005)


@pytest.mark.parametrize(("group_size", "warns"), [(8, True), (16, False)])
def test_too_few_responses_for_the_engines_are_warned_of(runner, tried, with_vllm, group_size, warns):
    given = [H100, "generator=vllm", "cluster.processes=8", "generator.tensor_parallel=2", "train.batch_size=8"]
    assert tried(*given, f"algorithm.group_size={group_size}") == 0, runner.err
    assert ("only 64 responses for 4 engines" in runner.err and "train.batch_size=16" in runner.err) == warns
    assert ("mostly idle" in runner.err) == warns


@pytest.mark.parametrize("rank", [0, 8])
def test_decoding_holds_a_copy_of_the_experts_only_if_it_merges_an_adapter_into_them(runner, tried, rank):
    def copied(experts):
        folder = runner.path / f"mixture-{experts}"
        AutoConfig.for_model("qwen3_moe", num_hidden_layers=2, num_experts=experts).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        tried(H100, f"model.path={folder}", f"model.lora.rank={rank}", "strategy.precision=fp32")
        return gigabytes(runner.out, "copy of weights")

    more = 4 * 2 * 128 * 3 * 2048 * 768 / 1e9  # bytes, layers, experts, matrices, and their sides
    assert copied(256) - copied(128) == pytest.approx(more if rank else 0, abs=0.02)


def test_documents_that_are_mixed_in_count(runner, tried):
    documents = write_jsonl(runner.path / "documents.jsonl", [{"input_ids": [5] * 4000}])
    given = [H100, "cluster.processes=8", f"algorithm.pretrain.data={documents}", "algorithm.pretrain.max_tokens=4000"]
    assert tried(*given) == 0, runner.err
    mixed = runner.out
    assert tried(*given[:2], "algorithm=pretrain", f"data.train={documents}", "data.max_tokens=4000") == 0, runner.err
    assert gigabytes(mixed, "activations") == gigabytes(runner.out, "activations") > 1
    assert re.search(r"^  pretrain +1 +0 +4,000", mixed, re.MULTILINE)


def test_a_near_fit_only_warns(runner):
    runner.train("memory.gigabytes=0.58")
    assert "Warning: This run may not fit" in runner.err


def test_a_clusters_gpus_must_be_named_to_be_judged(runner, tried, monkeypatch):
    monkeypatch.setattr("rlhf.cluster.slurm.SlurmSettings.check", lambda _: None)
    assert tried("cluster=slurm", "cluster.nodes=8", "cluster.gpus_per_node=8") == 0
    assert "64 processes" in runner.out
    assert "memory.hardware=h100" in runner.err
    assert "Did you mean h100?" in runner.error("memory.hardware=h10")


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("1000000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "own").write_text("3:cpu:/other\n0::/job/step\n")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    assert hardware.this_machine(torch.device("cpu")).device_bytes == 1e6


def test_running_out_of_a_cpus_memory_names_the_keys_to_lower(runner, monkeypatch):
    monkeypatch.setattr(TorchLearner, "backward", lambda *_: torch.empty(1 << 55))
    assert "data.max_tokens or generator.max_new_tokens" in runner.error()  # smaller passes have been tried


@pytest.mark.parametrize("algorithm", ["grpo", "generate"])
def test_running_out_while_loading_names_what_can_help_there(runner, monkeypatch, algorithm):
    monkeypatch.setattr(Pretrained, "load_network", lambda *_, **__: torch.empty(1 << 55))
    error = runner.error(f"algorithm={algorithm}")
    assert "The models themselves don't fit" in error
    assert "micro_batch_tokens" not in error
