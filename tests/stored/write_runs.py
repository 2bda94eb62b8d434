"""Writes a run of each kind of algorithm with the rlhf that is importable, for later releases to resume.

    PYTHONPATH=RELEASED_CLONE/src python tests/stored/write_runs.py tests/stored/format-1-algorithms.tar.gz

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

STORED = Path(__file__).parent.absolute()
ROWS = runpy.run_path(str(STORED.parent / "support/offline.py"))["ROWS"]
COMMON = "model.path=start train.batch_size=2 optimizer.lr=0.01 optimizer.eps=1e-3"
SAMPLING = "data.train=data.jsonl reward=function reward.function.path=reward.py:score generator.max_new_tokens=6"
RUNS = {
    "ppo": f"{SAMPLING} algorithm.kl.coef=0.1 algorithm.kl.controller=adaptive algorithm.kl.target=0.01 "
    "algorithm.kl.horizon=10 algorithm.ema_decay=0.5 algorithm.critic.lr=0.01",
    "dapo": f"{SAMPLING} algorithm.group_size=4",
    "iterative_dpo": f"{SAMPLING} algorithm.group_size=4",
    "generate": SAMPLING,
    "sft": "data.train=sft.jsonl data.holdout=2 checkpoint.keep_best=eval/loss train.eval_every=2",
    "dpo": "data.train=dpo.jsonl model.lora.rank=2 algorithm.reference.cache=true",
    "kto": "data.train=kto.jsonl",
    "reward_model": "data.train=dpo.jsonl",
}
COMPARED = ("metrics.jsonl", "samples.jsonl", "outputs.jsonl", "model.safetensors")


def write(archive):
    from rlhf.run import main

    with tarfile.open(STORED / "format-1.tar.gz") as first:
        first.extractall(
            members=[each for each in first if not each.name.startswith(("run", "unbroken"))], filter="data"
        )
    for name in ("sft", "dpo", "kto"):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[name]))
    for name, settings in RUNS.items():
        for folder, steps in ((name, 2), (f"{name}-unbroken", 4)):
            assert main(f"algorithm={name} {COMMON} {settings} train.steps={steps} output_dir={folder}".split()) == 0
        shutil.rmtree(f"{name}-unbroken/checkpoints", ignore_errors=True)
        for path in Path(f"{name}-unbroken").rglob("*"):
            if path.is_file() and path.name not in COMPARED:
                path.unlink()
    with tarfile.open(archive, "w:gz") as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(destination)
