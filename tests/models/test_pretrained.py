import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from support import tiny
from support.settings import job


def pretrained(path):
    return Pretrained(job(f"model.path={path}").model)


def load(path):
    return LanguageModelSpec(pretrained(path)).load(torch.device("cpu"), torch.float32)


@pytest.fixture
def copy(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


def test_eos_ids_come_from_every_file_of_the_model(copy):
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 60]}))
    assert pretrained(copy).eos_token_ids() == [1, tiny.EOS, 60]
    (copy / "generation_config.json").unlink()
    assert pretrained(copy).eos_token_ids() == [tiny.EOS]


def test_bf16_files_give_fp32_master_weights(copy):
    tiny.network("llama").bfloat16().save_pretrained(copy)
    assert {weight.dtype for weight in load(copy).parameters()} == {torch.float32}


@pytest.mark.parametrize("family", ["gemma2 with soft caps", "qwen2_moe with a window", "gpt2"])
def test_a_model_from_files_takes_the_packed_path(family, tmp_path):
    assert load(tiny.save(family, tmp_path)).paths.packed_attention


def test_a_missing_weight_is_refused_rather_than_random(copy):
    weights = load_file(copy / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(UserError, match=r"no weights .* for model\.norm\.weight"):
        load(copy)


@pytest.mark.parametrize(
    ("lost", "part"), [("config.json", "configuration"), ("tokenizer*", "tokenizer"), ("model.safetensors", "weights")]
)
def test_a_missing_file_is_named_by_its_part(copy, lost, part):
    for path in copy.glob(lost):
        path.unlink()
    with pytest.raises(UserError, match=f"can't load the {part}"):
        load(copy)


def test_weights_of_another_size_are_refused_rather_than_random(copy):
    tiny.network("llama", intermediate_size=64).config.save_pretrained(copy)
    with pytest.raises(UserError, match=r"configured size for model\.layers\.0\.mlp"):
        load(copy)
