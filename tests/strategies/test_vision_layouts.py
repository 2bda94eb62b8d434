"""Images on several ranks, which have different numbers of them in a pass, or none."""

import pytest

from support import vision
from support.layouts import case
from support.replay import ADAM
from support.runs import write_jsonl

# A pass holds one or two rows, and the second step has a single row, so that a rank is left idle.
UNEVEN = [*ADAM, "train.batch_size=5", "train.steps=3", "train.micro_batch_tokens=96", "optimizer.weight_decay=0.1"]
VARIANTS = {
    "frozen": [],
    "trained": ["model.freeze_vision=false", "model.gradient_checkpointing=true"],
    "lora": ["model.freeze_vision=false", "model.lora.rank=2", "model.gradient_checkpointing=false"],
}


def settings_of(runner, family, algorithm, variant):
    vision.write_pictures(runner.path)
    rows = [row | {"completion": f"It is {n}"} if algorithm == "sft" else row for n, row in enumerate(vision.PROMPTS)]
    data, folder = write_jsonl(runner.path / "pictures.jsonl", rows), vision.save(family, runner.path / "start")
    own = ["algorithm=sft"] if algorithm == "sft" else ["algorithm.kl.coef=0.3", "train.steps=2"]
    return [f"model.path={folder}", f"data.train={data}", *UNEVEN, *own, *VARIANTS[variant]]


@pytest.mark.parametrize(
    ("layout", "family", "algorithm", "variant"),
    [
        case("zero3", "qwen3_vl", "grpo", "trained"),
        case("zero3", "smolvlm", "sft", "frozen"),
        case("zero2", "gemma3", "sft", "trained"),
        case("fsdp", "qwen3_5", "grpo", "lora"),
        case("fsdp context", "gemma3", "sft", "trained"),
    ],
)
def test_every_layout_gives_the_run_of_one_process(runner, layout, family, algorithm, variant):
    settings = settings_of(runner, family, algorithm, variant)
    alone = runner.train(*settings, name="alone")
    runner.launch(*settings, *layout).assert_close_run(alone)
