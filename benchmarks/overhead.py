"""rlhf's own cost a sample, as a step grows: python benchmarks/overhead.py

It is a real asynchronous step, in which the engine and the model answer at once. What is left is queues, transfer
between processes, decoding, a format reward, advantages, packing and the loss. Prompts have about 40 tokens, and
responses 64.
"""

import json
import os
import tempfile
from pathlib import Path

import instant
import torch

from rlhf.cluster import handles
from rlhf.run import main as run

RESPONSE_TOKENS = 64


def main():
    # A fork hangs in OpenMP if its parent has used several threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    handles.START_METHOD = "fork"  # so that the engine answers at once too
    instant.answer_at_once(lambda _: RESPONSE_TOKENS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for samples in (1_000, 10_000, 100_000):
            settings = [*instant.write_inputs(folder, samples), f"output_dir={folder}/{samples}"]
            assert run([*settings, "algorithm.max_staleness=1", "train.steps=3"]) == 0
            middle = json.loads((folder / f"{samples}/metrics.jsonl").read_text().splitlines()[1])
            print(f"{samples:>7} samples: {middle['time/step'] / samples * 1e6:.0f} µs each", flush=True)


if __name__ == "__main__":
    main()
