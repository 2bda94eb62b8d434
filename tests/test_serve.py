import importlib.util
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest
from transformers import AutoModelForSequenceClassification

from rlhf import serve
from rlhf.rewards.external.openrlhf import RewardRequest
from support import tiny

TOKEN = "a-long-secret"
BONUS = """
import signal
def f(solution_str):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # raises off the main thread
    if solution_str == "crash":
        raise RuntimeError("the cause")
    return len(solution_str)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    (path := tmp_path_factory.mktemp("served") / "bonus.py").write_text(BONUS)
    settings = ["reward=[math,function]", f"reward.function.path={path}:f", "reward.math.weight=100"]
    command = [sys.executable, "-m", "rlhf.serve", "--port=0", "--max-request-mb=1", *settings]
    environment = os.environ | {"RLHF_REWARD_TOKEN": TOKEN}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            greeting = next(line for line in process.stderr if line.startswith("Serving"))
            url = re.search(r"http://127\.0\.0\.1:\d+/get_reward", greeting)[0]
            with httpx2.Client(headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=60) as client:
                yield SimpleNamespace(url=url, post=lambda **parts: client.post(url, **parts), log=process.stderr)
        finally:
            process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
        assert TOKEN not in greeting + process.stderr.read()


def test_it_scores_the_response_less_its_prompt_and_special_tokens(served):
    prompt = "<|user|>Is it #### 5?<|assistant|>"
    body = {"query": [f"<s>{prompt}#### 5<|im_end|><pad>", f"{prompt}No"], "prompts": [prompt] * 2, "labels": ["5", 5]}
    assert served.post(json=body).json() == {"rewards": [106, 2], "extra_logs": {"math": [1, 0], "function": [6, 2]}}
    assert served.post(json={"query": [], "prompts": [], "labels": []}).json()["rewards"] == []


@pytest.mark.parametrize(
    ("parts", "status", "message"),
    [
        ({"headers": {"Authorization": "Bearer wrong"}}, 401, "token"),
        ({"headers": {"Authorization": ""}}, 401, "token"),
        ({"headers": {"Origin": "http://localhost"}}, 403, "browser"),
        ({"content": "{"}, 422, "Invalid JSON"),
        ({"json": {"query": "a"}}, 422, "query: "),
        ({"json": {"query": ["a"], "labels": []}}, 422, "labels has 0 items"),
        ({"json": {"query": ["a"]}}, 422, "has no label"),
        ({"json": {"query": ["a" * 2**20]}}, 413, "Too Large"),
        ({"content": [b" " * 2**19] * 3}, 413, "Too Large"),
    ],
)
def test_bad_requests_are_refused(served, parts, status, message):
    reply = served.post(**parts)
    assert (reply.status_code, message in reply.text) == (status, True)


def test_a_failing_reward_is_an_error_and_the_server_goes_on(served):
    assert served.post(json={"query": ["crash"], "labels": [1]}).status_code == 500
    assert "RuntimeError: the cause\n" in iter(served.log.readline, "")
    assert served.post(json={"query": ["1"], "labels": [1]}).json()["rewards"] == [101]


def test_a_run_trains_against_it(served, runner, monkeypatch):
    monkeypatch.setenv("RLHF_REWARD_TOKEN", TOKEN)
    settings = ["reward=remote", f"reward.remote.url={served.url}", "reward.remote.batch_size=3", "train.steps=1"]
    samples = [each for each in runner.train(*settings).samples() if min(each["completion_ids"][:-1], default=5) > 4]
    plain = [each for each in samples if each["completion_ids"][-1] > 1]
    assert len(plain) > 4
    assert [each["reward/remote/function"] for each in plain] == [len(each["completion"]) for each in plain]


@pytest.mark.parametrize(
    ("query", "prompt", "text", "finished"),
    [
        ("<s> [INST] Hi [/INST] Yes</s></s>", "<s>[INST] Hi [/INST]", " Yes", True),
        ("Q<answer>1</answer>", "Q", "<answer>1</answer>", False),
        ("QA<end_of_turn>\n<eos>", "Q", "A", True),
        ("All of it", "Other", "All of it", False),
    ],
)
def test_finding_the_response_in_a_query(query, prompt, text, finished):
    (response,) = RewardRequest(query=[query], prompts=[prompt]).responses()
    assert (response.text, response.completion.finished, response.transcript) == (text, finished, query)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.steps=1", "takes only reward"),
        ("reward=[]", "nothing to serve"),
        ("reward=function", "reward.function.path must be set"),
        ("reward=function reward.function.path=ids.py:f", "needs a response's tokens"),
        ("reward=length_penalty", "needs a response's tokens"),
        ("reward.math.normalize=true", "needs a whole step"),
        ("--port=70000", "between 0 and 65535"),
        ("--port={taken}", "Give another --host or --port"),
    ],
)
def test_mistakes_are_named(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ids.py").write_text("def f(completion_ids): pass")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert serve.main(["--port=0", *arguments.format(taken=taken.getsockname()[1]).split()]) == 1
    assert message in capsys.readouterr().err


def test_a_reward_models_device_is_logged(capsys, tmp_path, monkeypatch):
    config = tiny.network("llama", num_labels=1).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("rlhf.rewards.server.RewardServer.answer_next", lambda _: signal.raise_signal(signal.SIGTERM))
    assert serve.main(["--port=0", "reward=model", f"reward.model.path={tmp_path}"]) == 128 + signal.SIGTERM
    assert f"Loaded {tmp_path} for cpu, as reward.model." in capsys.readouterr().err


def test_help_and_a_missing_extra(capsys, monkeypatch):
    assert serve.main(["reward=judge", "--help"]) == 0
    assert "reward.judge.prompt_file=???" in capsys.readouterr().out
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "uvicorn" else find(name))
    assert serve.main([]) == 1
    assert ".[serve]" in capsys.readouterr().err
