import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rlhf.models.partial_loading import empty_network, load_first_layers, whole_config
from rlhf.models.pretrained import Pretrained
from support import tiny
from support.layouts import UNEVEN, layouts
from support.replay import ADAM, replay
from support.settings import job

DEEP = {"num_hidden_layers": 5}
# It fails a rank on which transformers loads more than two layers, and counts the numbers that each rank reads.
SPY = """
import sys
from rlhf.models import spec
from rlhf.models.pretrained import Pretrained
load, read_parts, numbers = Pretrained.load_network, spec._read_parts, [0]
def load_network(*arguments, **options):
    network = load(*arguments, **options)
    if network.config.num_hidden_layers > 2:
        sys.exit("a whole model was loaded")
    return network
def counted(read, parts):
    def counting(name, index):
        numbers[0] += (found := read(name, index)).numel()
        return found
    read_parts(counting, parts)
    print(f"read {numbers[0]} numbers", file=sys.stderr)
Pretrained.load_network, spec._read_parts = load_network, counted
"""


def files(folder):
    return Pretrained(job(f"model.path={folder}").model)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.OTHERS])
def test_any_part_of_any_weight_is_what_transformers_loads(tmp_path, family):
    pretrained = files(tiny.save(family, tmp_path))
    network, read = empty_network(pretrained, whole_config(pretrained, load_first_layers(pretrained)))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for name, weight in theirs.named_parameters():
        for index in [(), (slice(1, 3),), (slice(None), slice(1, 2))][: 1 + weight.ndim]:
            assert read(name, index).equal(weight[index]), name
    torch.testing.assert_close(dict(network.named_buffers()), dict(theirs.named_buffers()), rtol=0, atol=0)


def test_the_probed_copy_has_one_layer_of_each_kind(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"]
    pretrained = files(tiny.save("gemma2 with soft caps", tmp_path, **DEEP, layer_types=kinds))
    assert load_first_layers(pretrained).config.layer_types == kinds[:3]


@layouts("fsdp on three", "zero3 on three", "tensor")
def test_each_rank_reads_only_its_share(runner, layout):
    folder = tiny.save("qwen2", runner.path / "start", **DEEP)
    replay(runner.launch(*ADAM, f"model.path={folder}", *layout, before=SPY), folder)
    whole = sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values())
    most = max(int(line.split()[-2]) for line in runner.err.splitlines() if line.endswith(" numbers"))
    assert whole / 3 <= most <= (0.5 if "strategy.tensor_parallel=2" in layout else 0.36) * whole


@layouts("single", "fsdp")
def test_lora_in_bf16_loads_and_exports_without_a_whole_copy_in_fp32(runner, layout):
    folder = tiny.save("qwen2", runner.path / "start", **DEEP)
    lora = ["model.lora.rank=4", "model.lora.trainable_token_indices=[3,4]", "strategy.precision=bf16"]
    (first, _) = runner.launch(f"model.path={folder}", *lora, "algorithm.kl.coef=0.1", *layout, before=SPY).steps()
    assert first["kl"] < 1e-4
    assert first["sampler_gap"] < 0.1


@layouts("fsdp", "zero3")
def test_what_only_transformers_can_load_is_sent_by_the_first_rank(runner, layout):
    adapter = runner.train(*ADAM, "model.lora.rank=4", name="adapted").path / "adapter"
    same = [*UNEVEN, "train.steps=2", f"model.path={adapter}", "model.lora.rank=2", "algorithm.kl.coef=0.3"]
    same.append("model.lora.trainable_token_indices=[3,4]")
    run = runner.launch(*same, *layout)
    assert "The first rank holds all of" in runner.err
    run.assert_close_run(runner.train(*same, name="alone"))


@pytest.mark.ranks
@pytest.mark.parametrize("fault", ["missing", "too small"])
def test_a_faulty_weight_beyond_the_probed_layers_is_refused(runner, fault):
    folder, name = tiny.save("qwen2", runner.path / "start", **DEEP), "model.layers.4.mlp.up_proj.weight"
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    faulty = tensors.pop(name)[1:]
    save_file(tensors | ({} if fault == "missing" else {name: faulty}), folder / "model.safetensors")
    launch = runner.start(f"model.path={folder}", "cluster.processes=2")
    assert launch.wait() == 1
    (message,) = [line for line in launch.err.splitlines() if "configured size" in line]
    assert name in message
    assert "Traceback" not in launch.err


@pytest.mark.ranks
def test_a_head_of_its_own_is_kept_although_the_configuration_ties_it(runner):
    folder = tiny.save("llama", runner.path / "start", **DEEP, tie_word_embeddings=False)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    replay(runner.launch(*ADAM, f"model.path={folder}", "cluster.processes=2"), folder)
