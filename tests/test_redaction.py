import pytest

from rlhf import api
from rlhf.config.command_line import plan
from rlhf.errors import UserError
from rlhf.redaction import redact
from rlhf.report import report
from support.reports import sample, write_run

SECRET = "hf_plantedForThisTest"
FUNCTION = ["reward=function", "reward.function.path=a.py:b", "data=gsm8k"]


@pytest.fixture(autouse=True)
def _planted(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("OPENAI_API_KEY", "none")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"Bearer {SECRET}.", "Bearer [hidden]."),
        ("at https://me:p@ss@host.test/a@b now", "at https://[hidden]@host.test/a@b now"),
        ("https://abc@host.test", "https://[hidden]@host.test"),
        ("postgres://me:pass@host.test:5/db", "postgres://[hidden]@host.test:5/db"),
        ("http://host.test/?a=1&api_key=abc&b=2", "http://host.test/?a=1&api_key=[hidden]&b=2"),
        *((text, text) for text in ("none", "ssh://git@host.test:22/a", r".*?key=(\w+)", "http://host.test:1 me@a")),
    ],
)
def test_secrets_are_hidden_and_other_text_is_left(text, shown):
    assert redact(text) == shown


def test_a_report_hides_the_secrets_that_its_run_holds(tmp_path):
    samples = [sample(1, 0, f"HF_TOKEN={SECRET}", 1, prompt="https://me:hunter2@host.test")]
    kwargs = {"api_key": "typed-out-hunter2", "hosts": ["http://me:hunter2@host.test"], "eos_token": "<|end_of_text|>"}
    kwargs["label_key"] = "gsm8k_ground_truth_answer"
    text = report([write_run(tmp_path / "run", {"reward": [1]}, samples, kwargs=kwargs)]).read_text()
    assert SECRET not in text
    assert "hunter2" not in text
    assert text.count("[hidden]") == 4
    assert "end_of_text" in text


@pytest.mark.parametrize(
    "setting",
    [
        "reward.function.kwargs.mine=${oc.env:HF_TOKEN}",
        "reward.function.kwargs.api_key=typed-out-hunter2",
        "reward.function.kwargs.password=hunter2abc",
        "reward.function.kwargs.db.passwd=1234",
        "reward.function.kwargs.client_secret=typed-out-hunter2",
        "reward.function.kwargs.token=hf_hunter2hunter2hunter2",
        "reward.function.kwargs.openai_key=sk-hunter2hunter2hunter2",
        "reward.function.kwargs.hosts=[http://me:hunter2@host.test]",
        "model.path=https://me:hunter2@host.test/model",
    ],
)
def test_a_setting_that_holds_a_secret_is_refused_without_repeating_it(setting):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]} holds a password or key") as caught:
        plan([*FUNCTION, setting])
    assert SECRET not in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_dummy_key_is_accepted_but_no_report_shows_it(tmp_path):
    assert plan([*FUNCTION, "reward.function.kwargs.api_key=EMPTY", "reward.function.kwargs.needs_password=true"])
    kwargs = {"api_key": "hunter2a", "password": "hunter2abc"}
    assert "hunter2" not in report([write_run(tmp_path / "run", {"reward": [1]}, [], kwargs=kwargs)]).read_text()


def test_a_short_password_is_in_no_file(runner):
    assert "hunter2abc" not in runner.error("reward.function.kwargs.password=hunter2abc")
    assert "hunter2abc" not in runner.error("-m", "seed=0,1", "reward.function.kwargs.password=hunter2abc")
    assert sorted(path.name for path in runner.path.iterdir()) == ["data.jsonl", "reward.py"]


LEAKING = """
import os
def score(completions):
    raise ValueError("https://bob:" + "hunter2" * 2 + "@localhost/ " + os.environ["MY_API_KEY"] + " \\x1b[2J\\r\\x9b")
"""


@pytest.mark.parametrize("key", ["sk-plantedForThisTest", "abc123xyz"])
@pytest.mark.parametrize("overrides", [[], ["reward.function.fallback=0"], ["dry_run=true"]])
def test_secrets_and_control_codes_in_an_exception_reach_no_console(runner, monkeypatch, key, overrides):
    monkeypatch.setenv("MY_API_KEY", key)
    runner.set_reward(LEAKING)
    runner.main(runner.arguments(*overrides))
    assert "https://[hidden]@localhost/ [hidden] \\x1b[2J" in runner.err
    assert [text for text in ("hunter2hunter2", key, "\x1b", "\r", "\x9b") if text in runner.err + runner.out] == []


def test_the_apis_error_hides_them_too(runner, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", SECRET)
    runner.set_reward(LEAKING)
    with pytest.raises(UserError, match=r"https://\[hidden\]@localhost/ \[hidden\] \\x1b"):
        api.run(api.compose(*runner.arguments()))
