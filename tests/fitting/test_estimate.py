"""Large models are only their configurations here. benchmarks/estimate.py compares with measured peaks."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlhf.fitting import hardware
from rlhf.models.pretrained import Pretrained
from rlhf.strategies.placed import TorchLearner
from support import tiny
from support.runs import write_jsonl
from support.settings import job

SHAPES = {  # of Qwen2.5: width, inner width, layers, heads, key heads, and whether the head is tied
    "qwen7b": (3584, 18944, 28, 28, 4, False),
    "qwen1_5b": (1536, 8960, 28, 12, 2, True),
    "qwen0_5b": (896, 4864, 24, 14, 2, True),
    "smollm135m": (576, 1536, 30, 9, 3, True),
}
BILLIONS = 7.6156
H100 = "memory.hardware=h100"


@pytest.fixture(scope="module")
def presets(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in SHAPES}
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    for name, shape in SHAPES.items():
        values = dict(zip((*keys, "tie_word_embeddings"), shape, strict=True))
        vocabulary = 49152 if name == "smollm135m" else 152064
        AutoConfig.for_model("qwen2", vocab_size=vocabulary, **values).save_pretrained(folders[name])
        tiny.tokenizer().save_pretrained(folders[name])
    return folders


@pytest.fixture
def tried(runner, presets):
    """The presets' paths lead to their stand-ins, so that advice can be followed as it is written."""
    for name, folder in presets.items():
        (link := runner.path / job(f"model={name}").model.path).parent.mkdir(exist_ok=True)
        link.symlink_to(folder)

    def tried(*overrides):
        return runner.main(runner.arguments("dry_run=true", f"model.path={presets['qwen7b']}", *overrides))

    return tried


def gigabytes(text, part):
    """The greatest over the phases."""
    found = re.search(rf"^  {part}  +([\d. ]+)$", text, re.MULTILINE)
    return max(map(float, found[1].split())) if found else 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_counts_are_those_of_the_loaded_model(family, tmp_path):
    size = Pretrained(job(f"model.path={tiny.save(family, tmp_path)}").model).size
    network = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert size.parameters == network.num_parameters()
    assert 0 < size.active < size.parameters - size.head
    if family in tiny.PACKED:
        layers = network(torch.tensor([[5]]), use_cache=True).past_key_values.layers
        assert size.cached_per_token == sum(layer.keys.numel() + layer.values.numel() for layer in layers)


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
        (["memory.hardware=l4", "strategy=single"], ["strategy=fsdp", "model.lora.quantize=true"]),
        (["memory.hardware=l4", "algorithm=ppo"], ["cluster=slurm"]),
        ([H100, "cluster.processes=4", "model.gradient_checkpointing=false", *LONG], ["same result"]),
        (["memory.gigabytes=16", "model.revision=v1"], ["0.5B-Instruct model.revision=null", "dry_run=true memory."]),
        (["memory.hardware=rtx4090", "algorithm=sft", "model.lora.rank=16"], ["same result: strategy=fsdp"]),
        (["memory.hardware=t4", "cluster.processes=8", "model.lora.rank=16"], ["generator=vllm"]),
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
        assert "Warning" not in runner.err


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
    loading, rollout = map(float, re.search(r"^  weights +(.*)", runner.out, re.MULTILINE)[1].split())
    assert (loading / BILLIONS, rollout / BILLIONS) == pytest.approx((4, 2 + 2 * 0.0716), abs=0.005)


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
    assert "train.micro_batch_tokens" in runner.error()


@pytest.mark.parametrize("algorithm", ["grpo", "generate"])
def test_running_out_while_loading_names_what_can_help_there(runner, monkeypatch, algorithm):
    monkeypatch.setattr(Pretrained, "network", lambda *_, **__: torch.empty(1 << 55))
    error = runner.error(f"algorithm={algorithm}")
    assert "The models themselves don't fit" in error
    assert "micro_batch_tokens" not in error
