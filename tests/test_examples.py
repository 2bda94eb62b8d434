import json
import runpy
from pathlib import Path

import pytest

from rlhf.agent import Task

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
