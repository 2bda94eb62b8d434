"""Checkpoints that are stored quantised."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from rlhf.models.pretrained import Pretrained
from support import tiny
from support.model_files import config, edit_config, published, store_in_fp8, store_in_mxfp4, tensors, write_tensors
from support.settings import job

SFT = ["algorithm=sft", "optimizer.lr=1e-4"]
GPT_OSS = "gpt_oss, a moe with sinks"
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def loaded(folder):
    return Pretrained(job(f"model.path={folder}").model).load_network().state_dict()


def assert_loads_as(folder, plain):
    ours = loaded(folder)
    write_tensors(folder, plain)
    edit_config(folder, quantization_config=None)
    torch.testing.assert_close(ours, AutoModelForCausalLM.from_pretrained(folder).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5 with vision"])
@pytest.mark.parametrize(
    ("block", "scale", "stated"),
    [
        ([20, 24], "weight_scale_inv", None),  # the last blocks are cut short
        ([1, 1000], "weight_scale", COMPRESSED),
        ([1000, 1000], "weight_scale", {"quant_method": "fp8"}),
    ],
)
def test_fp8_is_the_stored_numbers_times_their_scales(tmp_path, family, block, scale, stated):
    plain = store_in_fp8(tiny.save(family, tmp_path), block, scale)
    if stated:
        edit_config(tmp_path, quantization_config=stated)
    assert_loads_as(tmp_path, plain)


def test_fp8_agrees_with_transformers(tmp_path):
    store_in_fp8(tiny.save("qwen3_moe", tmp_path), [8, 8])
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))
    torch.testing.assert_close(loaded(tmp_path), theirs.state_dict(), rtol=0, atol=0)


def test_mxfp4_is_the_stored_codes_times_their_powers_of_two(tmp_path):
    assert_loads_as(tmp_path, store_in_mxfp4(tiny.save(GPT_OSS, tmp_path, intermediate_size=64)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5 with vision", []),
        ("qwen3_5 with vision", ["model.lora.rank=2", "model.lora.quantize=true"]),
        (GPT_OSS, []),
        (GPT_OSS, ["model.lora.rank=2"]),
        pytest.param(GPT_OSS, ["strategy=fsdp", "cluster.processes=2"], marks=pytest.mark.ranks),
    ],
)
def test_the_export_is_the_plain_model_that_the_dequantised_files_would_give(runner, family, settings):
    start = published(family, runner.path / "start", intermediate_size=64)
    plain = store_in_mxfp4(start) if family == GPT_OSS else store_in_fp8(start, [8, 8])
    train = runner.launch if "strategy=fsdp" in settings else runner.train
    after = (run := train(*SFT, f"model.path={start}", *settings)).weights()
    assert after.keys() == plain.keys()
    assert "quantization_config" not in (run.path / "model/config.json").read_text()
    assert config(run.path / "model")["architectures"] == config(start)["architectures"]
    write_tensors(start, plain)
    edit_config(start, quantization_config=None)
    expected = train(*SFT, f"model.path={start}", *settings, name="plain").weights()
    torch.testing.assert_close(after, expected, rtol=0, atol=0)


def test_fp8_without_its_scale_is_refused(runner):
    store_in_fp8(start := tiny.save("qwen3", runner.path / "start"), [8, 8], scale="weight_factor")
    assert "_proj.weight has no scale" in runner.error(*SFT, f"model.path={start}")


@pytest.mark.parametrize("dry_run", ["false", "true"])
@pytest.mark.parametrize("stated", [{"quant_method": "awq"}, COMPRESSED | {"format": "pack-quantized"}])
def test_other_formats_are_refused_with_the_way_out(runner, stated, dry_run):
    edit_config(start := tiny.save("qwen3", runner.path / "start"), quantization_config=stated)
    message = runner.error(*SFT, f"model.path={start}", f"dry_run={dry_run}")
    assert f"is quantised by {stated['quant_method']}" in message
    assert "Give the model that it was quantised from." in message


def test_a_model_stored_in_4_bits_trains_by_qlora_alone(runner):
    plain, start = tiny.save("qwen3", runner.path / "plain"), runner.path / "start"
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(plain, quantization_config=in_4_bits, device_map="cpu").save_pretrained(start)
    tiny.tokenizer().save_pretrained(start)
    assert "model.lora.quantize=true" in runner.error(*SFT, f"model.path={start}")
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        run = runner.train(*SFT, f"model.path={start}", "model.lora.rank=2", "model.lora.quantize=true")
    assert run.weights().keys() == tensors(plain).keys()
    assert "quantization_config" not in config(run.path / "model")
