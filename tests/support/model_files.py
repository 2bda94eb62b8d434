"""Reads and rewrites the files of tiny models, and compares an export with the files that it came from."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tiny

UNTRAINED = ("mtp.", "visual.", "vision_", "multi_modal_projector.")
PROCESSOR = {"preprocessor_config.json": '{"size": 64}', "processor_config.json": '{"image_seq_length": 4}'}


def tensors(folder):
    return {name: each for file in folder.glob("model*.safetensors") for name, each in load_file(file).items()}


def write_tensors(folder, named):
    save_file({name: each.clone() for name, each in named.items()}, folder / "model.safetensors", {"format": "pt"})


def config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config(folder) | changes))


def published(family, folder, **changes):
    """As its makers publish it: with a processor if it has vision, and with Qwen's multi-token prediction."""
    tiny.save(family, folder, **changes)
    if family.startswith(("qwen3_5", "qwen3_next")):
        write_tensors(folder, tensors(folder) | {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
    for name, text in PROCESSOR.items() if family in tiny.MULTIMODAL else ():
        (folder / name).write_text(text)
    return folder


def assert_same_model(start, export, dtype=torch.float32):
    """The class, configuration, names and untrained tensors are the start's, and the trained matrices have moved."""
    before, after = tensors(start), tensors(export)
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    untrained = {name for name in before if any(part in name for part in UNTRAINED)}
    for name in untrained:
        assert after[name].dtype == before[name].dtype, name
        assert after[name].equal(before[name]), name
    trained = [name for name in before.keys() - untrained if "q_proj.weight" in name or "qkv" in name]
    assert {after[name].dtype for name in trained} == {dtype}
    assert not any(after[name].equal(before[name].to(dtype)) for name in trained)
    assert _without_types(config(export)) == _without_types(config(start))
    network, report = getattr(transformers, config(start)["architectures"][0]).from_pretrained(
        export, output_loading_info=True
    )
    assert not any(report.values()), report
    assert network.dtype == dtype
    own = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}
    for file in start.iterdir():
        assert file.name in own or (export / file.name).read_bytes() == file.read_bytes(), file.name
    assert {file.name for file in export.iterdir()} - {"step.txt", "adapter", "ema"} == {
        f.name for f in start.iterdir()
    }


def _without_types(values):
    if not isinstance(values, dict):
        return values
    return {key: _without_types(each) for key, each in values.items() if key != "dtype"}


def store_in_fp8(folder, block, scale="weight_scale_inv"):
    """Quantises the projections, a block at a time. Returns the plain tensors that the files then stand for."""
    stored, plain = tensors(folder), tensors(folder)
    for name in [name for name in plain if name.endswith(("_proj.weight", "mtp.fc.weight")) and plain[name].ndim == 2]:
        plain[name] = plain[name].float().clone()
        stored[name], scales = torch.empty_like(plain[name], dtype=torch.float8_e4m3fn), []
        for band, stored_band in zip(plain[name].split(block[0]), stored[name].split(block[0]), strict=True):
            scales.append([])
            for part, codes in zip(band.split(block[1], 1), stored_band.split(block[1], 1), strict=True):
                scales[-1].append(factor := part.abs().max() / 448)
                part.copy_(codes.copy_(part / factor).float() * factor)
        stored[name.removesuffix("weight") + scale] = torch.tensor(scales)
    write_tensors(folder, stored)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return plain


def store_in_mxfp4(folder):
    """Gives gpt-oss random experts of two 4-bit codes a byte. Returns the plain tensors that the files stand for."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    stored, plain = tensors(folder), tensors(folder)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-7, -4, codes.shape[:-1])
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (powers + 127).to(torch.uint8)
        plain[name] = (torch.cat([values, -values])[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
    write_tensors(folder, stored)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return plain
