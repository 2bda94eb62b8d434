"""The real library, offline. The outages alone go online, and only to loopback."""

import json
import shutil
import signal
import struct
import subprocess
from contextlib import closing

import pytest

from rlhf.config.command_line import plan
from rlhf.errors import UserError
from rlhf.loggers.wandb import WandbLogger
from support.processes import wait_until
from support.runs import REWARD, read_jsonl, write_jsonl
from support.servers import HANG, Server
from support.settings import job

pytestmark = pytest.mark.monitoring

KEY, TOKEN, PASSWORD = "0123456789abcdef" * 2 + "01234567", "hf_plantedForThisTest", "hunter2"
BLOCK = 2**15


@pytest.fixture(autouse=True)
def _private_home(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    (tmp_path / "home").mkdir()


def records(path):
    """A .wandb file is a LevelDB log: pieces of at most a block, of which kinds 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
        at += left if (left := -at % BLOCK) < 7 else 0


class Written:
    """What one start of a run has left for `wandb sync`."""

    def __init__(self, path):
        found = list(records(path))
        self.run = next(each.run for each in found if each.HasField("run"))
        self.config = {item.key: json.loads(item.value_json) for item in self.run.config.update}
        self.axes = {each.metric.glob_name: each.metric.step_metric for each in found if each.HasField("metric")}
        (self.exit_code,) = (each.exit.exit_code for each in found if each.HasField("exit"))
        self.lines, self.tables = [], {}
        for items in (each.history.item for each in found if each.HasField("history")):
            line = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            self.lines.append({name: value for name, value in line.items() if not name.startswith(("_", "samples."))})
            if "samples.path" in line:
                table = json.loads((path.parent / "files" / line["samples.path"]).read_text())
                self.tables[line["step"]] = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def written(run):
    paths = sorted(run.path.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return list(map(Written, paths))


def assert_no_secret(runner):
    files = {path: path.read_bytes() for path in runner.path.rglob("*") if path.is_file() and ".git" not in path.parts}
    assert any(path.name == "debug-internal.log" for path in files)
    files["output"] = (runner.out + runner.err).encode()
    assert [
        (path, each) for path, data in files.items() for each in (KEY, TOKEN, PASSWORD) if each.encode() in data
    ] == []


def test_names_settings_metrics_and_samples_arrive(runner):
    own = {"project": "maths", "entity": "team", "name": "first", "every": 4, "samples_every": 3, "samples": 6}
    settings = ["train.steps=5", f"data.eval={runner.data}", "train.eval_every=2", "reward=[math,function]"]
    run = runner.train("logger=wandb", *(f"logger.wandb.{key}={value}" for key, value in own.items()), *settings)
    (sent,) = written(run)
    assert (sent.run.project, sent.run.entity, sent.run.display_name) == ("maths", "team", "first")
    assert (sent.run.run_group, sent.exit_code, sent.axes["*"]) == ("", 0, "step")
    assert (sent.config["optimizer"]["lr"], sent.config["defaults"]["algorithm"]) == (1e-3, "grpo")
    due = [line for line in read_jsonl(run.path / "metrics.jsonl") if line["step"] in (1, 4, 5) or "time/eval" in line]
    assert [line for line in sent.lines if line != {"step": 3}] == due
    assert list(sent.tables) == [1, 3, 5]
    columns = ("step", "group", "prompt", "completion", "reward", "advantage", "finished")
    for row, line in zip(sent.tables[3], [line for line in run.samples() if line["step"] == 3][:6], strict=True):
        shown = {"label": str(line["label"]), "answer": line["answer"] or "(none found)"}
        assert row == {name: line[name] for name in columns} | shown
    assert f"wandb sync {run.path}/wandb" in runner.err
    assert "logger.wandb" not in runner.err


def test_a_resume_is_the_same_run_and_a_fresh_start_is_another(runner):
    runner.set_reward(REWARD.replace("**_):", "trainer_state):\n    assert trainer_state.global_step < 2"))
    assert runner.main(runner.arguments("logger=wandb", "train.steps=3")) == 1
    runner.set_reward(REWARD)
    run = runner.train("logger=wandb", "train.steps=3")
    for name in ("model", "checkpoints"):
        shutil.rmtree(run.path / name)
    failed, resumed, fresh = written(runner.train("logger=wandb"))
    assert failed.run.run_id == resumed.run.run_id != fresh.run.run_id
    assert [[line["step"] for line in each.lines] for each in (failed, resumed)] == [[1, 2], [3]]
    assert (failed.exit_code, resumed.exit_code) == (1, 0)


def test_the_jobs_of_a_sweep_are_runs_of_one_group(runner):
    assert runner.main(["-m", *runner.arguments("logger=wandb", "algorithm=generate", "seed=0,1", name="seeds")]) == 0
    (first,), (second,) = (written(runner.folder(f"seeds/seed={seed}")) for seed in (0, 1))
    assert [(each.run.run_group, each.run.display_name) for each in (first, second)] == [
        ("seeds", "seed=0"),
        ("seeds", "seed=1"),
    ]
    assert first.run.run_id != second.run.run_id
    outputs = read_jsonl(runner.path / "seeds/seed=0/outputs.jsonl")
    assert [row["completion"] for row in first.tables[1]] == [line["completion"] for line in outputs[:4]]
    (own, _) = plan(["-m", "logger=wandb", "logger.wandb.group=mine", "seed=0,1"])
    assert own.values["logger"]["wandb"]["group"] == "mine"


def test_a_project_that_wandb_would_refuse_is_refused_with_the_settings():
    with pytest.raises(UserError, match=r"logger\.wandb\.project"):
        job("logger=wandb", "logger.wandb.project=team/maths")


@pytest.fixture
def planted(runner, monkeypatch):
    url = f"http://me:{PASSWORD}@127.0.0.1:1"
    for name, value in {"WANDB_API_KEY": KEY, "HF_TOKEN": TOKEN, "HF_ENDPOINT": url, "WANDB_BASE_URL": url}.items():
        monkeypatch.setenv(name, value)
    subprocess.run(f"git init -q && git remote add origin {url}/code.git", shell=True, check=True)


@pytest.mark.usefixtures("planted")
def test_no_secret_lands_in_a_file_or_the_output(runner):
    assert written(runner.train("logger=[console,wandb,tensorboard]"))[0].tables
    assert_no_secret(runner)


@pytest.mark.usefixtures("planted")
def test_a_secret_in_a_sample_is_not_sent(runner):
    write_jsonl(runner.data, [{"prompt": f"It is {TOKEN}"}] * 4)
    (sent,) = written(runner.train("logger=wandb"))
    assert {row["prompt"] for row in sent.tables[1]} == {"It is [hidden]"}


@pytest.mark.usefixtures("planted")
@pytest.mark.parametrize("outage", ["no key", "refused key", "closed port", "no answer"])
def test_a_run_that_cannot_go_online_is_kept_offline(runner, monkeypatch, outage):
    with closing(Server(HANG if outage == "no answer" else 401)) as server:
        port = 1 if outage == "closed port" else server.server_port
        monkeypatch.setenv("WANDB_BASE_URL", f"http://me:{PASSWORD}@127.0.0.1:{port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        if outage == "no key":
            monkeypatch.delenv("WANDB_API_KEY")
        (sent,) = written(runner.train("logger=wandb", "logger.wandb.finish_seconds=40"))
    assert [line["step"] for line in sent.lines] == [1, 2]
    assert "logger.wandb can't go online" in runner.err
    assert bool(server.seen) == (outage in ("refused key", "no answer"))
    assert_no_secret(runner)


def test_training_ends_although_wandb_hangs(runner, monkeypatch):
    workers = []

    def frozen(logger, *line):
        logger._worker.send_signal(signal.SIGSTOP)
        workers.append(logger._worker)

    monkeypatch.setattr(WandbLogger, "log", frozen)
    try:
        assert (runner.train("logger=wandb", "logger.wandb.finish_seconds=1").path / "model").is_dir()
    finally:
        wait_until(lambda: len(workers) == 2)
        workers[0].kill()
    assert "logger.wandb failed: it didn't finish within 1 s" in runner.err


def test_training_goes_on_when_wandb_dies(runner, monkeypatch):
    log = WandbLogger.log

    def killed(logger, *line):
        logger._worker.kill()
        logger._worker.wait()
        log(logger, *line)

    monkeypatch.setattr(WandbLogger, "log", killed)
    assert len(runner.train("logger=wandb").steps()) == 2
    assert runner.err.count("logger.wandb failed: its process has ended") == 1
