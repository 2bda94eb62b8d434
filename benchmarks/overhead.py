"""rlhf's own cost a sample, as a step grows: python benchmarks/overhead.py

It is a real asynchronous step, in which the engine and the model answer at once. What is left is queues, transfer
between processes, decoding, a format reward, advantages, packing and the loss. Prompts have about 40 tokens, and
responses 64.
"""

import json
import tempfile
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlhf.cluster import handles
from rlhf.generators.hf import HFEngine
from rlhf.run import main as run
from rlhf.train.loop import TrainingLoop
from rlhf.types import Completion, TokenScores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, RESPONSE_TOKENS = 8, 64


def generate(engine, requests, *_):
    def completion(seed):
        return Completion([1000 + (seed + n) % 1000 for n in range(RESPONSE_TOKENS)], [0.0] * RESPONSE_TOKENS, "length")

    return [list(map(completion, request.seeds)) for request in requests]


def forward(model, batch, temperature):
    zeros = (0 * model.network.model.norm.weight.sum()).expand(len(batch.targets))
    return TokenScores(zeros, zeros, zeros)


def run_with_an_instant_model(loop, run_loop=TrainingLoop.run):
    """Replaces the forward pass only now, since the probe at start-up has to see the real model."""
    loop.trainer.learner.parts()[0].forward = forward.__get__(loop.trainer.learner.parts()[0])
    run_loop(loop)


def main():
    handles.START_METHOD, HFEngine.generate, TrainingLoop.run = "fork", generate, run_with_an_instant_model
    sizes = {
        "hidden_size": 8,
        "head_dim": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **sizes)).save_pretrained(folder / "model")
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
        for samples in (1_000, 10_000, 100_000):
            rows = "".join(json.dumps({"prompt": f"What is {n} + 1?"}) + "\n" for n in range(samples // GROUP))
            (folder / "rows.jsonl").write_text(rows)
            settings = [
                f"model.path={folder}/model",
                f"data.train={folder}/rows.jsonl",
                f"output_dir={folder}/{samples}",
            ]
            settings += ["reward=format", "reward.format.pattern=^[^a]{20}", "algorithm.entropy_coef=0.1", "logger=[]"]
            settings += ["algorithm.max_staleness=1", "train.steps=3", f"train.batch_size={samples // GROUP}"]
            assert run([*settings, "train.micro_batch_tokens=16384"]) == 0
            middle = json.loads((folder / f"{samples}/metrics.jsonl").read_text().splitlines()[1])
            print(f"{samples:>7} samples: {middle['time/step'] / samples * 1e6:.0f} µs each")


if __name__ == "__main__":
    main()
