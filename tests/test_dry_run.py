import re
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from support import tiny
from support.offline import ROWS
from support.runs import write_jsonl

DRY = "dry_run=true"


@pytest.fixture
def weightless(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))


def page(runner, *overrides):
    assert runner.main(runner.arguments(*overrides, DRY)) == 0, runner.err
    return runner.out


def row(text, name):
    return re.search(rf"^  {re.escape(name)}  +(.*)$", text, re.MULTILINE)[1].split()


@pytest.mark.parametrize("algorithm", [*ROWS, "grpo", "ppo", "rejection_sampling", "iterative_dpo", "generate"])
def test_each_algorithm_needs_no_weights_and_writes_no_folder(runner, weightless, algorithm):
    teacher = [f"algorithm.teacher.path={weightless}"] * (algorithm == "distill")
    text = page(runner, f"algorithm={algorithm}", f"model.path={weightless}", *teacher)
    assert row(text, "train")[:2] == ["10", "0"]
    beside = {"ppo": {"reference", "critic"}, "distill": {"teacher"}}
    beside |= {name: {"reference"} for name in ("dpo", "ipo", "kto", "iterative_dpo")}
    assert {name for name in ("reference", "critic", "teacher") if f"\n  {name} " in text} == beside.get(
        algorithm, set()
    )
    assert ("KV cache" in text) == (algorithm not in ROWS)
    assert ("optimizer" in text) == (algorithm != "generate")
    assert not (runner.path / "run").exists()


def test_lengths_dropped_rows_steps_and_parameters_are_the_real_runs(runner, model_folder):
    rows = [{"input_ids": [5] * n, "labels": [-100] + [5] * (n - 1)} for n in range(2, 108)]
    given = ["algorithm=sft", f"data.train={write_jsonl(runner.path / 'ids.jsonl', rows)}", "data.max_tokens=101"]
    given += ["train.steps=null", "train.epochs=2", "train.batch_size=48"]
    text = page(runner, *given)
    assert row(text, "train") == ["100", "6", "2", "51", "91", "100", "101"]
    assert f"has {AutoModelForCausalLM.from_pretrained(model_folder).num_parameters():,} parameters" in text
    assert f"  {len(runner.train(*given).steps())} steps of 48 rows" in text


def test_the_adapters_count_is_the_checkpoints(runner):
    given = ["model.lora.rank=3", "model.lora.target_modules=[k_proj,down_proj]"]
    text, state = page(runner, *given), runner.train(*given).state()
    trained = sum(tensor.numel() for key, tensor in state.items() if key.startswith("weight/"))
    assert f"of which {trained:,} are trained" in text


def test_trained_tokens_are_marked_and_text_cannot_steer_the_terminal(runner):
    turns = [("user", "One?"), ("assistant", "1\n."), ("user", "Two?"), ("assistant", "2")]
    chat = write_jsonl(runner.path / "chat.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    text = page(runner, "algorithm=sft", f"data.train={chat}")
    assert "[[1\\n.</s>]]<|user|>Two?</s><|assistant|>[[2</s>]]" in text
    write_jsonl(runner.data, [{"prompt": "\x1b[2J\u202e", "answer": "\x07"}])
    assert "\\x1b[2J\\u202e" in page(runner)
    assert runner.out.replace("\n", "").isprintable()


def test_cheap_rewards_are_called_once_and_dear_ones_never(runner):
    runner.set_reward("def score(completions, **_):\n    open('calls', 'a').write('x')\n    return [0.25, 0.5]")
    config = tiny.network("llama", id2label={0: "score"}).config
    AutoModelForSequenceClassification.from_config(config).config.save_pretrained(runner.path / "scorer")
    tiny.tokenizer().save_pretrained(runner.path / "scorer")
    dear = [f"reward.model.path={runner.path}/scorer", "reward.remote.url=http://127.0.0.1:1"]
    text = page(runner, "reward=[function,math,model,remote]", *dear)
    assert (row(text, "function"), row(text, "math")) == (["0.25", "0.5"], ["1", "0"])
    assert row(text, "model") == row(text, "remote") == ["not", "called"] * 2
    assert (runner.path / "calls").read_text() == "x"
    assert "\n  reward.model " in text


def test_scoring_tries_a_row_of_the_data_without_any_model(runner):
    write_jsonl(runner.data, [{"prompt": "1+1", "completion": "\\boxed{2}", "label": 2}])
    assert row(page(runner, "algorithm=score", "reward=math", "model.path=./absent"), "math") == ["1"]


def test_all_faults_are_listed_after_the_page(runner, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    runner.set_reward("def score(completions, **_): return 1 / 0")
    cluster = ["cluster=slurm", "cluster.gpus_per_node=0", "model.kernels.attention=varlen"]
    assert runner.main(runner.arguments(DRY, *cluster, f"output_dir={runner.data}/run")) == 1
    for fault in ("cluster=slurm", "varlen needs a GPU", "no folder that you can write to", "ZeroDivisionError"):
        assert fault in runner.err.partition("Error: ")[2]
    assert "total" in runner.out


def test_it_tells_whether_a_folder_would_resume(runner):
    before = runner.train().lines()
    page(runner, "train.steps=3")
    assert "would resume after step 2" in runner.err
    assert "optimizer.lr: 0.001 -> 0.5" in runner.error(DRY, "optimizer.lr=0.5")
    assert runner.folder().lines() == before


def test_it_tells_whether_generating_would_resume(runner):
    runner.train("algorithm=generate", "train.steps=1")
    page(runner, "algorithm=generate")
    assert "would resume after row 4" in runner.err
    assert "seed: 0 -> 1" in runner.error(DRY, "algorithm=generate", "seed=1")


def test_a_sweep_is_tried_job_by_job(runner):
    assert runner.main(runner.arguments("-m", DRY, "memory.gigabytes=0.1,100")) == 1
    assert runner.out.count("Memory in GB") == 2
    assert re.findall(r"^Dry run for .*=(.*)", runner.out, re.MULTILINE) == ["0.1", "100"]
    assert "1 of 2 jobs failed" in runner.err
