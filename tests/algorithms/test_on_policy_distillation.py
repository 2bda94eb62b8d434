import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import oracle, tiny
from support.layouts import UNEVEN, layouts
from support.replay import ADAM


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save("qwen2", tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def distil(teacher):
    return [*ADAM, "algorithm=on_policy_distill", f"algorithm.teacher.path={teacher}"]


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize("has_reward", [False, True])
def test_the_run_is_that_of_plain_transformers(runner, model_folder, teacher, distil, has_reward):
    coef, rewards = (0.5, ["algorithm.teacher_coef=0.5"]) if has_reward else (1, ["reward=[]"])
    run, student, grader = runner.train(*distil, *rewards), plain(model_folder), plain(teacher)
    adam = torch.optim.AdamW(student.parameters(), lr=0.01, eps=1e-3, weight_decay=0)
    for line in run.steps():
        samples, gaps, losses = [each for each in run.samples() if each["step"] == line["step"]], [], []
        for _, members in itertools.groupby(samples, lambda each: each["group"]):
            group = list(members)
            of_reward = oracle.advantages([each["reward"] for each in group]) if has_reward else [0] * len(group)
            for sample, score in zip(group, of_reward, strict=True):
                own = oracle.logprobs(student, sample["prompt_ids"], sample["completion_ids"])
                gaps.append((own - oracle.logprobs(grader, sample["prompt_ids"], sample["completion_ids"])).detach())
                assert sample["advantage"] == pytest.approx(score - coef * gaps[-1][0].item(), abs=1e-4)
                losses.append(-(score - coef * gaps[-1]) * own)
        assert line["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), rel=1e-4)
        adam.zero_grad()
        torch.cat(losses).mean().backward()
        assert line["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(student.parameters(), 1).item(), 1e-4)
        adam.step()
    torch.testing.assert_close(plain(run.path / "model").state_dict(), student.state_dict(), atol=1e-5, rtol=1e-4)


def test_it_needs_no_reward_or_label_and_the_held_out_kl_falls(runner, model_folder, distil):
    (runner.path / "prompts.csv").write_text("prompt\n" + "".join(f"Say {n}\n" for n in range(16)))
    given = [*distil, f"model.path={model_folder}", "data.train=prompts.csv", f"data.eval={runner.data}"]
    given += ["generator.max_new_tokens=6", "eval.samples=8", "train.steps=12", "output_dir=run"]
    assert runner.main([*given, "dry_run=true"]) == 0, runner.err
    assert "\n  teacher " in runner.out
    assert runner.main(given) == 0, runner.err
    first, *_, last = runner.folder().lines()
    assert 0 < last["eval/teacher_kl"] < 0.8 * first["eval/teacher_kl"]
    assert not [name for line in runner.folder().lines() for name in line if "reward" in name or "pass@" in name]


@layouts("fsdp")
def test_two_ranks_and_a_resume_give_the_run_of_one_process(runner, distil, layout):
    settings = [*distil, *UNEVEN, "reward=[]", "algorithm.mini_batches=2", f"data.eval={runner.data}"]
    runner.train(*settings, "train.steps=2", "train.eval_every=2")
    resumed = runner.launch(*settings, "train.eval_every=2", *layout)
    alone = runner.train(*settings, "train.eval_every=2", name="alone")
    for ours, theirs in zip(resumed.samples(), alone.samples(), strict=True):
        assert ours == theirs | {"advantage": pytest.approx(theirs["advantage"], abs=1e-4)}
    for ours, theirs in zip(resumed.lines(), alone.lines(), strict=True):
        name = "teacher_kl" if "loss" in theirs else "eval/teacher_kl"
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
    torch.testing.assert_close(resumed.weights(), alone.weights(), rtol=1e-4, atol=1e-5)


def test_a_teacher_with_another_vocabulary_is_refused_before_any_weights_load(runner, distil):
    other, tokenizer = runner.path / "other", tiny.tokenizer()
    tiny.network("llama").config.save_pretrained(other)
    tokenizer.add_tokens(["one more"])
    tokenizer.save_pretrained(other)
    assert "has another vocabulary" in runner.error(*distil, f"algorithm.teacher.path={other}")
    assert "needs at least 2" in runner.error(*distil, "algorithm.group_size=1")
    assert "acts on the rewards" in runner.error(
        *distil, "reward=[]", "algorithm.kl.coef=1", "algorithm.kl.placement=reward"
    )
