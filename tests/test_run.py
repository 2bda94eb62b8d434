import os
import pty
import subprocess

import pytest
import torch
import yaml
from transformers import AutoTokenizer, GenerationConfig

from rlhf.models.pretrained import Pretrained
from rlhf.strategies.learner import TorchLearner
from support import tiny
from support.runs import read_jsonl, write_jsonl


def test_the_run_folder(runner):
    evaluation = [f"data.eval={{a:{runner.data},b:{runner.data}}}", "train.eval_every=2"]
    run = runner.train("reward=[math,format]", "train.steps=null", "train.sample_groups=3", *evaluation)
    lines = read_jsonl(run.path / "metrics.jsonl")
    assert [(line["step"], "loss" in line) for line in lines] == [(0, 0), (1, 1), (2, 1), (2, 0), (3, 1), (3, 0)]
    assert {"eval/a/reward", "eval/a/accuracy", "eval/b/reward"} <= lines[0].keys()
    assert {"lr", "grad_norm", "reward", "reward/math", "reward/format", "response_tokens"} <= lines[1].keys()
    assert lines[1]["time/step"] > lines[1]["time/generate"] + lines[1]["time/update"]
    assert "kl" not in lines[1]
    assert [sample["step"] for sample in run.samples()] == [1] * 12 + [2] * 12 + [3] * 8
    for sample in run.samples():
        assert sample["prompt"].startswith(f"Count to {sample['label']}")
        assert sample["prompt"] in tiny.tokenizer().decode(sample["prompt_ids"])
        assert sample["completion"] == tiny.tokenizer().decode(sample["completion_ids"], skip_special_tokens=True)
        assert sample["finished"] == (sample["completion_ids"][-1] == tiny.EOS)
        assert sample["reward"] == sample["reward/math"] + sample["reward/format"]
        assert {"group", "advantage", "answer"} <= sample.keys()
    assert yaml.safe_load((run.path / "config.yaml").read_text())["train"]["sample_groups"] == 3
    assert sorted(path.name for path in run.path.iterdir()) == [
        ".lock",
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model",
        "report.html",
        "samples.jsonl",
    ]


def test_the_model_is_saved_with_the_template_and_eos_ids_it_was_trained_with(runner):
    (runner.path / "mine.jinja").write_text("Q: {{ messages[0].content }} A:")
    folder = runner.train("data.chat_template=mine.jinja", "generator.eos_token_ids=[2,60]").path / "model"
    assert AutoTokenizer.from_pretrained(folder).chat_template == "Q: {{ messages[0].content }} A:"
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, 60]
    assert len(runner.train(f"model.path={folder}", name="next").steps()) == 2


def test_evaluation_does_not_change_training_and_the_seed_does(runner):
    plain = runner.train()
    assert runner.train(f"data.eval={runner.data}", "train.eval_every=1", name="evaluated").steps() == plain.steps()
    assert runner.train("seed=1", name="other").samples() != plain.samples()


def test_equal_prompts_are_separate_groups_with_their_own_samples(runner):
    write_jsonl(runner.data, [{"prompt": "Same"}] * 4)
    assert len({tuple(sample["completion_ids"]) for sample in runner.train().samples()}) > 28


def test_a_sweep_runs_each_job_in_its_own_folder_and_reports_failures(runner):
    assert runner.main(["-m", *runner.arguments("seed=0,1")]) == 0
    assert runner.folder("run/seed=0").samples() != runner.folder("run/seed=1").samples()
    assert runner.main(["-m", *runner.arguments("data.train=lost.jsonl,data.jsonl", name="partly")]) == 1
    assert "1 of 2 jobs failed" in runner.err
    assert len(runner.folder("partly/data.train=data.jsonl").steps()) == 2
    assert runner.main(["-m", *runner.arguments("algorithm.group_size=2,1", name="invalid")]) == 1
    assert not (runner.path / "invalid").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=1", "Did you mean train.steps?"),
        ("data.train=dta.jsonl", "no file dta.jsonl. Did you mean data.jsonl?"),
        ("data.columns.prompt=text", "no column 'text'"),
        ("model.path=./lost", "no folder lost"),
        ("model.path=nobody/nothing", "can't load the configuration of nobody/nothing"),
        ("reward.function.path=lost.py:f", "no file lost.py"),
        ("reward=[]", "needs at least one"),
        ("reward=math data.train=unlabelled.jsonl", "unlabelled.jsonl, line 1: reward.math needs an answer"),
        ("reward=math data.eval=unlabelled.jsonl", "unlabelled.jsonl, line 1: reward.math needs an answer"),
        ("generator.max_new_tokens=256", "leaves no room"),
        ("generator.eos_token_ids=[5000]", "the model's ids end at"),
        ("algorithm.mini_batches=17", "only 16 responses"),
        ("algorithm.reference.path=other", "would go unused"),
        ("algorithm.kl.coef=1 algorithm.reference.path=./lost", "algorithm.reference.path: there is no folder"),
        ("output_dir=data.jsonl", "is a file"),
    ],
)
def test_a_mistake_is_found_before_weights_load_or_a_folder_is_made(runner, monkeypatch, overrides, message):
    write_jsonl(runner.path / "unlabelled.jsonl", [{"prompt": "Hi"}])
    monkeypatch.setattr(Pretrained, "load_network", None)
    assert message in runner.error(*overrides.split())
    assert not (runner.path / "run").exists()


@pytest.mark.parametrize(("result", "message"), [("[float('nan')] * 16", "returned NaN"), ("[1]", "1 values for 16")])
def test_a_bad_reward_stops_the_run(runner, result, message):
    runner.set_reward(f"def score(**_): return {result}")
    assert message in runner.error()


def test_rewards_that_never_apply_are_null_and_warned_of(runner):
    runner.set_reward("def score(completions): return [None] * len(completions)")
    line = runner.train().steps()[0]
    assert (line["reward"], line["unscored"], line["grad_norm"]) == (None, 16, 0)
    assert "None for 16 of 16 responses" in runner.err
    assert "nothing was learnt" in runner.err


def test_a_tokenizer_with_more_ids_than_the_model_is_named(runner):
    folder = tiny.save("llama", runner.path / "small", vocab_size=20)
    assert "its ids end at 19" in runner.error(f"model.path={folder}")


def test_running_out_of_gpu_memory_outside_a_pass_gives_advice(runner, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(TorchLearner, "step", exhausted)
    assert "dry_run=true shows what takes the memory" in runner.error()


def test_plain_lines_when_the_output_is_no_terminal(runner, monkeypatch):
    monkeypatch.setattr("rlhf.train.progress._SECONDS_BETWEEN_LINES", 0)
    runner.train("train.micro_batch_tokens=30")
    assert "step 1/2: generate" in runner.err
    assert "step 2/2: update" in runner.err
    assert [line.split("  ")[0] for line in runner.out.splitlines()] == ["step 1/2", "step 2/2"]
    assert "\r" not in runner.err + runner.out


def test_bars_on_a_terminal(runner):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TQDM_NCOLS": "100", "TQDM_NROWS": "40"}
    with subprocess.Popen(
        runner.command("algorithm.kl.coef=0.1"), stdout=terminal, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        while chunk := _read(screen):
            shown += chunk
    os.close(screen)
    assert process.returncode == 0
    for phase in ("generate", "reward", "reference_logprobs", "update"):
        assert f"\rstep 2/2: {phase}   0%|".encode() in shown


def _read(screen):
    try:
        return os.read(screen, 4096)
    except OSError:  # how Linux says that the other end has closed
        return b""
