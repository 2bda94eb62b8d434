import json

import pytest

from support import tiny
from support.layouts import case
from support.offline import ROWS
from support.replay import ADAM
from support.runs import read_jsonl, write_jsonl

# Step 4 ends the epoch with one row, so ranks are left idle.
UNEVEN = ["train.batch_size=3", "train.micro_batch_tokens=64", "optimizer.weight_decay=0.1"]
CACHED = "algorithm.reference.cache=true"


@pytest.mark.parametrize(
    ("layout", "algorithm"),
    [
        *(case(name, "sft") for name in ("ddp on three", "fsdp context")),
        *(case(name, "distill model.gradient_checkpointing=auto") for name in ("fsdp context", "zero3")),
        case("ddp", "distill"),
        *(case(name, "dpo") for name in ("fsdp", "zero2")),
        *(case(name, f"dpo {CACHED}") for name in ("ddp", "fsdp context", "zero3")),
        case("fsdp", f"dpo {CACHED} algorithm.reference.path=other algorithm.loss=kto_pair"),
        case("fsdp", "kto"),
        case("zero2 context", f"kto {CACHED}"),
        *(case(name, "reward_model") for name in ("ddp", "fsdp context", "zero3")),
        case("fsdp", "reward_model model.lora.rank=2"),
        *(case(name, "prm") for name in ("fsdp", "ddp context", "zero2")),
    ],
)
def test_every_layout_gives_the_run_of_one_process(runner, layout, algorithm):
    tiny.save("qwen2", runner.path / "other", seed=1)
    settings = [*algorithm.split(), *UNEVEN, *["algorithm.teacher.path=other"] * ("distill" in algorithm)]
    others = json.loads(json.dumps(ROWS[settings[0]]).replace("Count to", "Go up to"))
    settings += [f"data.eval={write_jsonl(runner.path / 'held_out.jsonl', others)}"]
    alone, run = runner.learn(*settings, name="alone"), runner.learn(*settings, *layout, train=runner.launch)
    assert run.steps()[-1]["rows"] == 1
    assert "Warning" not in runner.err
    run.assert_close_run(alone)
    ours, theirs = (json.loads((each.path / "model/config.json").read_text()) for each in (run, alone))
    for name in ["mean", "std"] * ("reward_model" in algorithm):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "algorithm"),
    [case("fsdp", "iterative_dpo"), case("zero3 context", "iterative_dpo"), case("ddp", "rejection_sampling")],
)
def test_rounds_with_little_or_nothing_to_train_on_hang_nobody(runner, layout, algorithm):
    runner.set_reward(
        "def score(completions, trainer_state):\n"
        "    return [sum(map(str.isdigit, text)) * (trainer_state.global_step != 1) for text in completions]"
    )
    settings = [f"algorithm={algorithm}", *ADAM, "train.steps=3", "algorithm.mini_batches=3"]
    settings += ["model.gradient_checkpointing=false"]
    settings += ["algorithm.min_reward=1"] * (algorithm == "rejection_sampling")
    alone, run = runner.train(*settings, name="alone"), runner.launch(*settings, *layout)
    assert [line["rows"] > 0 for line in run.steps()] == [True, False, True]
    run.assert_close_run(alone)
    assert read_jsonl(run.path / "rounds/round-3.jsonl") == read_jsonl(alone.path / "rounds/round-3.jsonl")
