"""Writes LoRA runs with the rlhf that is importable, on models in which later releases adapt other weights.

    PYTHONPATH=RELEASED_CLONE/src python tests/stored/write_lora_runs.py tests/stored/format-1-lora.tar.gz

Each run stops after two steps. `NAME-unbroken/` holds what the same release made of four.
"""

import contextlib
import json
import os
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

SUPPORT = Path(__file__).absolute().parents[1] / "support"
COMMON = "algorithm=sft data.train=sft.jsonl model.lora.rank=2 train.batch_size=2 optimizer.lr=0.01 optimizer.eps=1e-3"
RUNS = {
    "mixture": ("qwen2_moe with a window", ""),
    "named": ("qwen2_moe with a window", "model.lora.target_modules=[q_proj,down_proj]"),
    "mamba": ("granitemoehybrid, with mamba", ""),
    "gemma3": ("gemma3 with vision", ""),
    "qwen3_5": ("qwen3_5 with vision", ""),
}


def write(archive):
    from rlhf.run import main

    rows, tiny = (runpy.run_path(str(SUPPORT / name)) for name in ("offline.py", "tiny.py"))
    Path("sft.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows["ROWS"]["sft"]))
    for name, (family, settings) in RUNS.items():
        start = family.split()[0].rstrip(",") + "-start"
        tiny["network"](family).bfloat16().save_pretrained(start)
        tiny["tokenizer"]().save_pretrained(start)
        for folder, steps in ((name, 2), (f"{name}-unbroken", 4)):
            assert main(f"{COMMON} model.path={start} {settings} train.steps={steps} output_dir={folder}".split()) == 0
            shutil.rmtree(f"{folder}/model")
            Path(folder, "report.html").unlink()
        shutil.rmtree(f"{name}-unbroken/checkpoints")
    with tarfile.open(archive, "w:gz") as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(destination)
