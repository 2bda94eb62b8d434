from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

from rlhf.kernels import logprobs
from rlhf.models.probe import choose_paths
from rlhf.train.update import Trainer
from support import tiny
from support.memory import TensorShapes
from support.offline import CHATS
from support.offline_oracle import Imitation, check
from support.online_oracle import load

PLAIN = "llama with dynamic rope"


@pytest.mark.parametrize(("turns", "tokens"), [("all", 1), ("all", 10_000), ("last", 60)])
def test_sft_equals_the_oracle_however_it_is_split(runner, model_folder, turns, tokens):
    run = runner.learn("sft", f"algorithm.turns={turns}", f"train.micro_batch_tokens={tokens}")
    assert [line["rows"] for line in run.steps()] == [4, 4, 2, 4]
    check(run, load(model_folder), Imitation(turns == "last"), CHATS, CHATS[:5])


def test_sft_on_the_plain_path(runner):
    folder = tiny.save(PLAIN, runner.path / "start")
    check(runner.learn("sft", f"model.path={folder}"), load(folder), Imitation(), CHATS, CHATS[:5])


def test_a_base_model_is_saved_to_stop_where_its_new_template_ends_a_turn(runner):
    (runner.path / "mine.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }}<|user|>{% endfor %}")
    run = runner.train("algorithm=sft", "data.chat_template=mine.jinja")
    assert GenerationConfig.from_pretrained(run.path / "model").eos_token_id == [tiny.EOS, 3]


@pytest.mark.parametrize(
    ("student", "teacher", "changes", "tokens"),
    [
        ("llama", "qwen2", {"hidden_size": 64, "vocab_size": 128}, 1),
        ("phi with a head bias", "gemma2 with soft caps", {}, 120),
        ("gemma2 with soft caps", PLAIN, {}, 10_000),
    ],
)
def test_distill_equals_the_oracle(runner, student, teacher, changes, tokens):
    start, taught = tiny.save(student, runner.path / "start"), tiny.save(teacher, runner.path / "t", seed=1, **changes)
    settings = [f"model.path={start}", f"algorithm.teacher.path={taught}", f"train.micro_batch_tokens={tokens}"]
    run = runner.learn("distill", *settings, "algorithm.teacher_coef=0.7")
    check(run, load(start), Imitation(teacher=load(taught), coef=0.7), CHATS, CHATS[:5])


def test_no_step_of_distill_holds_whole_logits(runner, monkeypatch):
    start, shapes, update = tiny.save("llama", runner.path / "start", vocab_size=1001), TensorShapes(), Trainer.update

    def watched(*arguments):
        with shapes:
            return update(*arguments)

    monkeypatch.setattr(Trainer, "update", watched)
    monkeypatch.setattr(logprobs, "CPU_SLICE_ELEMENTS", 4096)
    runner.train("algorithm=distill", f"model.path={start}", f"algorithm.teacher.path={start}", "train.steps=1")
    assert {shape for shape in shapes.seen if 1001 in shape} == {torch.Size([1001, 32])}


def test_a_teacher_that_cannot_teach_is_refused_before_a_model_loads(runner):
    assert "algorithm.teacher.path" in runner.error("algorithm=distill")
    assert "algorithm.teacher.path" in runner.error("algorithm=distill", "algorithm.teacher.path=null")
    other, tokenizer = tiny.save("llama", runner.path / "other"), tiny.tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(other)
    assert "another vocabulary" in runner.error("algorithm=distill", f"algorithm.teacher.path={other}")
    assert "Loaded" not in runner.err


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("reward=math", "reward would go unused"), ("data.max_prompt_tokens=9", "set data.max_tokens")],
)
def test_settings_for_generating_are_refused(runner, setting, expected):
    assert expected in runner.error("algorithm=sft", setting)


@pytest.mark.parametrize(("family", "key"), [("llama", "model.path"), ("qwen2", "algorithm.teacher.path")])
def test_a_head_that_cannot_be_fused_is_named(runner, monkeypatch, family, key):
    def choose(network, processor):
        paths = choose_paths(network, processor)
        return replace(paths, fused_head=None) if network.config.model_type == family else paths

    monkeypatch.setattr("rlhf.models.inspection.choose_paths", choose)
    teacher = tiny.save("qwen2", runner.path / "teacher")
    assert runner.error("algorithm=distill", f"algorithm.teacher.path={teacher}").startswith(key)


@pytest.mark.parametrize("algorithm", ["sft", "reward_model"])
def test_the_template_that_was_trained_with_is_saved_although_its_file_has_changed(runner, monkeypatch, algorithm):
    (file := runner.path / "mine.jinja").write_text(template := tiny.TEMPLATE.replace("{{ m.content", ":{{ m.content"))
    update = Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda *given: (file.write_text(tiny.TEMPLATE), update(*given))[1])
    run = runner.train(f"algorithm={algorithm}", "data.chat_template=mine.jinja", "train.steps=1")
    assert (run.path / "model/chat_template.jinja").read_text() == template
