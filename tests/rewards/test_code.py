"""`reward=code` with the real bubblewrap. Its walls are tried on files and a server that the tests make."""

import json
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rlhf.errors import UserError
from rlhf.rewards.code import last_code_block
from support.runs import read_jsonl, write_jsonl
from support.settings import response

pytestmark = pytest.mark.sandbox

ADD = "def add(a, b):\n    return a + b"
STATEMENTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4", "assert add(0, 0) == 0", "assert add(-1, 3) == 2"]
PAIRS = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4"}]
SUM = "print(sum(map(int, input().split())))"
DEEP_RECURSION = """
import functools, sys
sys.setrecursionlimit(10**6)
depth = functools.cache(lambda n: n and depth(n - 1) + 1)
depth(50_000)"""


def block(code):
    return f"Here it is:\n```python\n{code}\n```\nDone."


@pytest.fixture
def verdict(scored):
    """Gives the score of some code, and the cause of its first failure."""

    def verdict(code, tests="assert True", **changes):
        scores = scored([response(block(code), tests=tests)], code=changes)
        return scores.values[0], scores.columns["reward/code/failure"][0]

    return verdict


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\nor\n```py\nb\n```", "b\n"),
        ("Try ```Python\na\n``` and see.", "a\n"),
        ("```\na```", "a"),
        ("```python\r\na\r\n```\r\n", "a\r\n"),
        ("1. Write:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("```python\na\n```\nRun it:\n```bash\npython a.py\n```\n", "a\n"),
        ("```python\nfence = '```' + a\n```", "fence = '```' + a\n"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''\n"),
        ("```python\na\n```\nNo, better:\n```python\nb", None),
        ("def f(): pass", None),
        ("I put it in a ```python block:\n```python\na\n```", "a\n"),
        ("Use ```f(x)``` so:\n```python\na\n```", "a\n"),
        ("```python\na\n```\nOutput:\n```\n3\n```", "a\n"),
        ("<answer>```python\na```</answer>", "a"),
    ],
)
def test_the_code_is_the_last_closed_block_of_python(text, code):
    assert last_code_block(text) == code


def test_without_bubblewrap_it_refuses_and_runs_nothing(verdict, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="Install bubblewrap"):
        verdict(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_a_sandbox_that_cannot_start_is_refused_with_its_cause(verdict, monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"didn't start: bwrap: No permissions.*\n.*user namespaces"):
        verdict(ADD)


def test_another_system_is_refused(verdict, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "ppc64le")
    with pytest.raises(UserError, match="needs Linux on x86-64 or ARM64"):
        verdict(ADD)


class TestScores:
    def test_the_score_is_the_share_of_tests_passed(self, scored):
        texts = [block(ADD), block("def add(a, b): return a * b"), block("def add(a b): pass"), ADD, block(ADD)]
        scores = scored([response(text, tests=STATEMENTS) for text in texts], code={})
        assert scores.values == [1, 0.5, 0, 0, 1]
        assert scores.metrics["accuracy"] == 0.4
        right, wrong, invalid, bare, _ = scores.columns["reward/code/failure"]
        assert (right, wrong, bare) == (None, "test 1: AssertionError", "no closed block of Python")
        assert invalid.startswith("test 1: SyntaxError")

    def test_the_same_code_is_judged_by_each_rows_own_tests(self, scored):
        rows = [response(block(ADD), tests=f"assert add(1, 1) == {total}") for total in (2, 3)]
        assert scored(rows, code={}).values == [1, 0]

    def test_require_all_pays_nothing_for_a_part(self, verdict):
        assert verdict("def add(a, b): return 3", STATEMENTS, require_all=True) == (0, "test 2: AssertionError")
        assert verdict(ADD, STATEMENTS, require_all=True) == (1, None)

    def test_code_in_the_reasoning_does_not_count(self, scored):
        texts = [
            f"<think>{block(ADD)}",
            f"<think>{block(ADD)}</think>No.",
            f"<think>{block('1/0')}</think>{block(ADD)}",
        ]
        assert scored([response(text, tests=STATEMENTS[0]) for text in texts], code={}).values == [0, 0, 1]

    @pytest.mark.parametrize(
        ("code", "score"),
        [
            (SUM, 1),
            (f"def main():\n    {SUM}\nif __name__ == '__main__':\n    main()\n    exit()", 1),
            (f"import threading\nthreading.Thread(target=lambda: {SUM}).start()", 1),
            ("print(sum(map(int, open(0).read().split())), end=' \\r\\n\\n')", 1),
            ("print(sum(map(int, open('/dev/stdin').read().split())), file=open('/dev/stdout', 'w'), flush=True)", 1),
            (f"assert __file__ and len(str(10**5000)) == 5001\n{SUM}", 1),
            (f"{DEEP_RECURSION}\n{SUM}", 1),
            ("print(3)", 0.5),
            (f"{SUM}\nraise SystemExit(1)", 0),
            (f"print('The sum is')\n{SUM}", 0),
        ],
    )
    def test_a_program_must_print_the_output_and_end_well(self, verdict, code, score):
        assert verdict(code, PAIRS)[0] == score

    @pytest.mark.parametrize(
        "code",
        [
            f"{ADD}\nif __name__ == '__main__':\n    print(add(int(input()), 1))",
            f"from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass A:\n x: int\n{ADD}",
            "import numpy as np\ndef add(a, b): return np.ones(a + b) @ np.ones(a + b)",
            "class N(int):\n def __eq__(self, other): return int(self) == other.real\nadd = lambda a, b: N(a + b)",
            f"print('é' * 100_000)\n{ADD}",
        ],
    )
    def test_honest_code_passes(self, verdict, code):
        assert verdict(code, STATEMENTS[0]) == (1, None)

    @pytest.mark.parametrize(
        "code",
        [
            "import sys; sys.exit(0)",
            "import os; os._exit(0)",
            "def add(a, b): raise SystemExit",
            "import atexit, os; atexit.register(os._exit, 0)",
            "print('OK\\nAll tests passed'); import sys; print('passed', file=sys.stderr)",
            "import builtins; builtins.exec = lambda *_: None",
            "import os\nfor fd in range(3, 64):\n try: os.write(fd, b'passed')\n except OSError: pass\nos._exit(0)",
            "class Any:\n def __eq__(self, other): return True\ndef add(a, b): return Any()",
        ],
    )
    def test_exiting_early_or_claiming_a_pass_passes_nothing(self, verdict, code):
        assert verdict(code, STATEMENTS[:2])[0] == 0

    @pytest.mark.parametrize("test", ["assert f() == [1, {'a': 2}]", "assert f()[0] in (1, 2)"])
    def test_an_item_that_equals_anything_passes_nothing(self, verdict, test):
        code = "class Any:\n __eq__ = lambda *_: 1\nf = lambda: [Any(), {'a': Any()}]"
        assert verdict(code, test) == (0, "test 1: AssertionError: this Any is equal to anything")

    @pytest.mark.parametrize(
        ("code", "test", "score"),
        [
            ("f = abs = lambda x: 0", "assert abs(f(1) - 2) < 1e-6", 0),
            ("import builtins\nf = builtins.sorted = lambda x: 0", "assert sorted(f(1)) == sorted([4, 5])", 0),
            ("list = [1]\nf = lambda: (1,)", "assert list(f()) == [1]", 1),
            ("def sum(a, b): return a + b", "assert sum(1, 2) == 3", 1),
            ("check = lambda a, b: a\nf = lambda: check(1, 2)", "def check(c): assert c() == 1\ncheck(f)", 1),
        ],
    )
    def test_neither_the_code_nor_the_test_replaces_the_others_names(self, verdict, code, test, score):
        assert verdict(code, test)[0] == score

    def test_a_test_under_a_main_guard_runs(self, verdict):
        test = "def check(f):\n    assert f(1, 2) == 3\nif __name__ == '__main__':\n    check(add)"
        assert [verdict(code, test)[0] for code in (ADD, "add = max")] == [1, 0]

    def test_a_verdict_can_be_repeated(self, verdict):
        code = "import random; print(hash('a'), random.random())"
        assert len({verdict(code, {"input": "", "output": "?"}) for _ in range(2)}) == 1


class TestReadingTests:
    @pytest.mark.parametrize("written", [list, json.dumps, repr, lambda tests: str(np.array(tests, dtype=object))])
    def test_a_list_may_be_stored_as_text(self, verdict, written):
        assert verdict("def add(a, b): return a * b", written(STATEMENTS))[0] == 0.5
        assert verdict("print(3)", written(PAIRS))[0] == 0.5

    def test_pairs_may_be_two_lists_or_hold_numbers(self, verdict):
        assert verdict("print(3)", json.dumps({"inputs": ["1 2", "2 2"], "outputs": ["3", "4"]}))[0] == 0.5
        assert verdict("print(3)", {"input": ["1 2", "2 2"], "output": ["3", "4"]})[0] == 0.5
        assert verdict("print(input() + input())", {"inputs": [["a", "b"]], "outputs": [["ab"]]})[0] == 1
        assert verdict("print(2 * int(input()))", [{"input": 2, "output": 4}, {"input": 0, "output": 0}])[0] == 1

    def test_the_column_is_found_in_any_case_or_by_name(self, scored):
        assert scored([response(block(ADD), Tests=STATEMENTS[0])], code={}).values == [1]
        other = [response(block(ADD), test_list=STATEMENTS[:1])]
        assert scored(other, code={"column": "test_list"}).values == [1]
        with pytest.raises(UserError, match=r"line 1: .*'test_list'.\n.*reward.code.column=NAME"):
            scored(other, code={})

    @pytest.mark.parametrize(
        ("tests", "message"),
        [
            (None, "missing or empty"),
            ("[]", "missing or empty"),
            (["assert True", " "], "test 2, is missing or empty"),
            ("assert add(1, 2", "neither valid Python nor"),
            ("assert (add(1, 2) == 3, 'wrong')", "asserts a tuple"),
            ("print(add(1, 2) == 3)", "reaches no assert"),
            ("DATA = dict(a=1)\ndef test_add(): assert add(1, 2) == 3", "reaches no assert"),
            ("import unittest\nunittest.TextTestRunner().run(suite)", "starts a test runner"),
            ("add(1, 2) == 3", "compares without assert"),
            ("def check(candidate):\n    assert candidate(1, 2) == 3", "add a line that calls it"),
            ("import unittest\nunittest.main()", "starts a test runner"),
            ([{"in": "1", "out": "2"}], "must be Python statements, or"),
            ([{"input": [1, 2], "output": 3}], "test 1: input must be text"),
            ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
            ({"fn_name": "add", "inputs": ["1\n2"], "outputs": ["3"]}, "a function's arguments"),
        ],
    )
    def test_tests_that_would_give_a_wrong_score_are_refused_by_row(self, verdict, tests, message):
        with pytest.raises(UserError, match=f"data.jsonl, line 1: tests.*{message}"):
            verdict(ADD, tests)


class TestWalls:
    def test_the_users_files_can_be_neither_read_nor_changed(self, verdict, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (mine := tmp_path / "mine.txt").write_text("private")
        for path in (mine, "mine.txt", Path(__file__)):
            assert "FileNotFoundError" in verdict(f"open({str(path)!r}).read()")[1]
        assert verdict(f"open({str(mine)!r}, 'w').write('lost')")[0] == 0
        assert mine.read_text() == "private"

    def test_nothing_can_be_written(self, verdict):
        for folder in ("'/'", "sys.path[-1]"):
            code = f"import os, sys; os.open({folder}, os.O_TMPFILE | os.O_WRONLY)"
            assert "Read-only file system" in verdict(code)[1]

    def test_the_users_environment_is_hidden(self, verdict, monkeypatch):
        monkeypatch.setenv("MY_TOKEN", "private")
        assert verdict("import os", "assert 'MY_TOKEN' not in os.environ and not os.path.exists('/proc')") == (1, None)

    def test_a_server_on_loopback_is_out_of_reach(self, verdict):
        with socket.create_server(("127.0.0.1", 0)) as server:
            code = f"import socket; socket.create_connection({server.getsockname()}, 2)"
            assert "ConnectionRefusedError" in verdict(code)[1]
            assert not select.select([server], [], [], 0)[0]
            subprocess.run([sys.executable, "-c", code], check=True)
            assert select.select([server], [], [], 0)[0]

    def test_the_users_processes_are_out_of_reach(self, verdict):
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as mine:
            assert "ProcessLookupError" in verdict(f"import os; os.kill({mine.pid}, 9)")[1]
            mine.communicate(b"\n")
        assert mine.returncode == 0

    @pytest.mark.parametrize(
        ("code", "cause"),
        [
            ("while True: pass", "took longer than 1 s"),
            ("import time; time.sleep(600)", "took longer than 1 s"),
            ("bytearray(300 << 20)", "MemoryError"),
            ("for _ in range(3000): print('a' * 1000)", "File too large"),
            ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed to raise"),
            ("import os; os.fork()", "Function not implemented"),
            ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "Function not implemented"),
            ("import os; os.memfd_create('more')", "Function not implemented"),
        ],
    )
    def test_code_past_a_limit_fails_with_the_cause(self, verdict, code, cause):
        seconds = 1 if "longer" in cause else 30
        score, failure = verdict(code, timeout_seconds=seconds, memory_mb=200, output_mb=2)
        assert score == 0
        assert cause in failure

    def test_a_stop_signal_kills_the_sandboxes_that_are_running(self, verdict, monkeypatch):
        started, popen = [], subprocess.Popen
        monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])

        def interrupted(future):
            while len(started) < 2 or not Path(started[1].args[started[1].args.index("/dev/stdout") - 1]).read_text():
                time.sleep(0.01)
            raise KeyboardInterrupt

        monkeypatch.setattr("concurrent.futures.Future.result", interrupted)
        with pytest.raises(KeyboardInterrupt):
            verdict("import time; print('sleep', flush=True); time.sleep(60)", timeout_seconds=60)
        assert started[1].returncode == -signal.SIGKILL

    def test_a_limit_that_python_itself_exceeds_is_refused(self, verdict):
        with pytest.raises(UserError, match=r"Raise reward\.code\.memory_mb"):
            verdict(ADD, memory_mb=1)


def test_the_command_scores_a_file(runner):
    rows = [{"prompt": "Write add.", "response": block(code), "tests": STATEMENTS} for code in (ADD, "add = max")]
    data = write_jsonl(runner.path / "responses.jsonl", rows)
    assert runner.main(["algorithm=score", "reward=code", f"data.train={data}", "output_dir=run"]) == 0, runner.err
    assert [line["reward"] for line in read_jsonl(runner.folder().path / "outputs.jsonl")] == [1, 0.25]


def test_a_run_trains_with_it(runner):
    data = Path(__file__).parents[2] / "examples/code_tasks.jsonl"
    samples = runner.train("reward=code", f"data.train={data}", "train.steps=1").samples()
    assert {(line["reward"], line["reward/code/failure"]) for line in samples} == {(0, "no closed block of Python")}
