import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from rlhf.agent import Task
from support.offline import PAIRS
from support.pages import ROOT, read, shell_commands
from support.runs import write_jsonl

EXAMPLES = Path(__file__).parents[1] / "examples"
calculate = runpy.run_path(str(EXAMPLES / "calculator.py"))["calculate"]
CodeTests = runpy.run_path(str(EXAMPLES / "code_tests.py"))["CodeTests"]


def test_the_calculator_does_arithmetic_and_nothing_else():
    assert list(map(calculate, [" (17 + 8) * 1.5", "-2 ** 10", "0.1 + 0.2", "7 // 2"])) == ["37.5", "-1024", "0.3", "3"]
    assert calculate("7**30 % 10") == "9"
    with pytest.raises(ValueError, match="no arithmetic"):
        calculate("print(1)")
    with pytest.raises(OverflowError):
        calculate("9 ** 9 ** 9 ** 9")


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("def is_palindrome(text): return text.lower() == text.lower()[::-1]", None),
        ("def is_palindrome(text): return text == text[::-1]", "AssertionError"),
        ("import sys; sys.exit(0)", "exited before"),
        ("while True: pass", "longer than 1 s"),
        ("bytearray(1 << 30)", "MemoryError"),
    ],
)
def test_code_earns_only_by_passing_its_tests_within_the_limits(code, complaint):
    row = json.loads((EXAMPLES / "code_tasks.jsonl").read_text().splitlines()[0])
    environment = CodeTests(seconds=1 if "while" in code else 60)
    environment.reset(Task(row["prompt"], "", None, row, 0))
    step = environment.step(f"Here:\n```python\n{code}\n```")
    assert (step.reward, step.done) == ((1, True) if complaint is None else (0, False))
    assert (complaint or "") in step.observation


def test_the_reward_pays_for_a_right_and_short_answer(runner, model_folder):
    score = runpy.run_path(str(EXAMPLES / "brevity.py"))["score"]
    assert score(["25", "17 + 8 = 25", "a b c d e f g h 25", "25 or 26", ""], [25] * 5) == [1.4375, 1.1875, 1, 0, 0]
    given = ["recipe=quickstart", "reward=function", f"reward.function.path={EXAMPLES}/brevity.py:score"]
    given += [f"model.path={model_folder}", "train.steps=1", "data.eval_rows=2", "output_dir=run"]
    assert runner.main(given) == 0, runner.err
    samples = runner.folder().samples()
    assert [line["reward"] for line in samples] == score(
        *([s[key] for s in samples] for key in ("completion", "label"))
    )


def test_the_environment_plays_in_a_run(runner):
    data = write_jsonl(runner.path / "tasks.jsonl", [{"prompt": "Write f.", "tests": "assert f() == 1"}])
    given = ["environment=custom", f"environment.path={EXAMPLES}/code_tests.py:CodeTests", "reward=environment"]
    given += ["environment.max_turns=2", "environment.max_turn_tokens=4", "generator.max_new_tokens=200"]
    samples = runner.train(*given, f"data.train={data}", "train.steps=1").samples()
    assert {line["reward"] for line in samples} == {0}
    assert any([turn["role"] for turn in line["turns"]] == ["assistant", "user", "assistant"] for line in samples)


def test_the_algorithm_widens_the_margin(runner, model_folder):
    given = ["algorithm=custom_offline", f"algorithm.path={EXAMPLES}/hinge.py:loss", "algorithm.needs_reference=true"]
    given += [f"data.train={write_jsonl(runner.path / 'pairs.jsonl', PAIRS)}", f"model.path={model_folder}"]
    assert runner.main([*given, "train.steps=3", "optimizer.lr=1e-3", "output_dir=run"]) == 0, runner.err
    first, _, last = runner.folder().steps()
    assert (first["loss"], first["custom/margin"]) == pytest.approx((1, 0), abs=1e-5)
    assert last["custom/margin"] > 0.1


def test_the_tutorials_commands_run_one_after_the_other(runner, model_folder):
    (runner.path / "examples").symlink_to(EXAMPLES)
    page = read(ROOT / "docs/tutorial.md")
    commands = [shlex.split(line)[3:] for line in shell_commands(page) if line.startswith("python -m rlhf.run")]
    for arguments in commands:
        start = [f"model.path={model_folder}"] * ("algorithm=sft" in arguments)
        assert runner.main([re.sub(r"steps=\d+", "steps=2", each) for each in arguments] + start) == 0, runner.err
    assert len((runner.path / "outputs/tickets_answers/outputs.jsonl").read_text().splitlines()) == 120
    assert re.search(r"```python\n(.*?)```", page, re.DOTALL)[1] in (EXAMPLES / "tickets.py").read_text()
