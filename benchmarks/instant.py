"""A generator and a model that answer at once, so that all that is left of a step is rlhf's own work."""

import json
import random
from collections.abc import Callable
from pathlib import Path

import workloads
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlhf.generators.hf import HFGenerator
from rlhf.train.loop import TrainingLoop
from rlhf.types import Completion, TokenScores

GROUP_SIZE = 8


def write_inputs(folder: Path, responses: int) -> list[str]:
    """Writes a tiny model with a real tokenizer, and one step's prompts. Returns the settings of a run on them."""
    if not (model := folder / "model").exists():
        heads = {"head_dim": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
        config = AutoConfig.from_pretrained(workloads.MODEL, hidden_size=8, num_hidden_layers=1, **heads)
        AutoModelForCausalLM.from_config(config).save_pretrained(model)
        AutoTokenizer.from_pretrained(workloads.MODEL).save_pretrained(model)
    prompts = responses // GROUP_SIZE
    rows = folder / f"{prompts}.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"What is {n} + 1?"}) + "\n" for n in range(prompts)))
    return [
        *(f"model.path={model}", f"data.train={rows}", f"train.batch_size={prompts}", "logger=[]"),
        *("reward=format", "reward.format.pattern=^[^a]{20}", "train.micro_batch_tokens=16384"),
        "algorithm.entropy_coef=0.1",  # so that no response is skipped
    ]


def answer_at_once(length: Callable[[random.Random], int]) -> None:
    """Replaces generation and the forward pass in this process. `length` draws the length of a response."""

    def completion(seed):
        token_ids = [1000 + (seed + n) % 1000 for n in range(length(random.Random(seed)))]
        return Completion(token_ids, [-1 / token for token in token_ids], "length")

    def submit(generator, requests):
        generator._rows |= dict.fromkeys(requests)

    def step(generator, _):
        requests, generator._rows = generator._rows, {}
        return [(request, list(map(completion, request.seeds))) for request in requests]

    def run(loop, run_loop=TrainingLoop.run):
        """Replaces the forward pass only now, since the probe at start-up has to see the real model."""
        model, _ = loop.trainer.learner.parts()

        def forward(batch, temperature):
            zeros = (0 * model.network.model.norm.weight.sum()).expand(len(batch.targets))
            return TokenScores(zeros, zeros, zeros)

        model.forward = forward
        run_loop(loop)

    HFGenerator.submit, HFGenerator.step, TrainingLoop.run = submit, step, run
